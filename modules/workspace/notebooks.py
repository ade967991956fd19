"""What can be done to a notebook. Places in a text count as JavaScript does, in UTF-16's units."""

import asyncio
import dataclasses
import math
import secrets
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import PurePath
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from modules.errors import BadRequest, StorageError
from modules.router.preprocessing import prepare
from modules.router.request import Input, Prepared
from modules.services import Services
from modules.settings import Settings
from modules.store.documents import Run
from modules.store.files import decode_text
from modules.store.notebooks import EMPTY, Node, Notebooks, Version
from modules.text.decoding import Decoder
from modules.text.splices import Splice
from modules.workspace.documents import DocumentCommands
from modules.workspace.events import Events, Json
from modules.workspace.jobs import Completion, Jobs, Written, check_author, page_request, shaping_settings
from modules.workspace.settings import SettingsBook

Token = tuple[int, str, float]
Count = Annotated[int, Field(ge=1, le=8)]

_CHARACTERS_A_TOKEN = 16  # far more than any tokenizer averages
_REMEMBERED = 200  # edits, and jumps
_NOTHING = Version(EMPTY, 0)


class Edit(BaseModel):
    id: str  # so that one whose answer was lost can be sent again
    start: NonNegativeInt
    removed: NonNegativeInt
    text: str


def _units(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-16-le")) // 2


def _place(text: str, units: int) -> int:
    return (
        min(units, len(text))
        if text.isascii()
        else len(text.encode("utf-16-le")[: 2 * units].decode("utf-16-le", "ignore"))
    )


class NotebookCommands(DocumentCommands[Notebooks]):
    def __init__(self, services: Services, events: Events, jobs: Jobs, settings: SettingsBook) -> None:
        super().__init__(Notebooks(services.database), services, events, jobs, settings)
        self._transaction = services.database.transaction

    def latest(self) -> int:
        with self._transaction():
            return next((number for number, _ in self.store.newest(1)), None) or self.begin()

    def begin(self) -> int:
        with self._transaction():
            notebook = next((each.id for each in self.store.blanks()), None) or self.store.new()
            self.store.mark_blank(notebook)
        return self._changed(notebook)

    async def sync(self, id: int, version: Version = _NOTHING, edits: Sequence[Edit] = ()) -> Json:
        """Stores the edits if the tab has seen everything. Else it gets what it has missed, to move them over that.

        Typing stops the model.
        """
        if not edits:
            return await asyncio.to_thread(self._sync, id, version, edits)
        async with self._jobs.turn(id, stops=True):
            return await asyncio.to_thread(self._sync, id, version, edits)

    def _sync(self, notebook: int, version: Version, edits: Sequence[Edit]) -> Json:
        with self._transaction():
            if edits:
                self.store.revive(notebook)
            known, stored = dict(self.store.get(notebook).details.get("edits", {})), 0
            node = self.store.current(notebook)
            for edit in edits:
                if edit.id not in known and version == node.version:
                    text = self.store.text(notebook, node)
                    start, end = _place(text, edit.start), _place(text, edit.start + edit.removed)
                    node = self.store.edit(notebook, Splice(start, end - start, edit.text))
                    known[edit.id] = node.version
                if edit.id not in known:
                    break
                version, stored = Version(*known[edit.id]), stored + 1
            if stored:
                self.store.note(notebook, edits=dict(list(known.items())[-_REMEMBERED:]))
                self._changed(notebook)
            changes = [] if version == node.version else self._changes(notebook, version)
            return {"stored": stored, "changes": changes, **self._state(notebook, node)}

    def _changes(self, notebook: int, version: Version) -> list[Json]:
        text, changes = self.store.text_at(notebook, version), []
        for step in self.store.changes_since(notebook, version):
            start, removed = _units(text[: step.start]), _units(text[step.start : step.end])
            changes.append({"start": start, "removed": removed, "text": step.text})
            text = step.applied_to(text)
        return changes

    def _state(self, notebook: int, node: Node) -> Json:
        document, text, run = self.store.get(notebook), self.store.text(notebook, node), node.run
        siblings = self.store.children(notebook, node.parent) if run else []
        return {
            "title": document.title,
            "version": node.version,
            "length": _units(text),
            "start": _units(text[: node.start]),
            "can_undo": node.id != EMPTY,
            "can_redo": bool(document.details.get("undone") or self.store.children(notebook, node.id)),
            "run": run and {"model": run.model, "seed": str(run.settings.get("seed"))},
            "siblings": [(each.id, each.text) for each in siblings if each.stored_run and each.start == node.start],
            "writing": self._jobs.targets(notebook),
        }

    def marks(self, id: int) -> Json:
        """Start, end, node, index and probability of each generated token that no edit has cut."""
        with self._transaction():
            tree, current = self.store.tree(id), self.store.current(id)
        marks, offset = [], 0
        for piece in tree.pieces(current.id):
            run, at, place = piece.node.run, 0, None
            for index, (_, text, logprob) in enumerate(run.tokens if run else ()):
                if text and piece.start <= at and at + len(text) <= piece.end:
                    place = offset + _units(piece.node.text[piece.start : at]) if place is None else place
                    marks.append((place, place + _units(text), piece.node.id, index, round(math.exp(logprob), 3)))
                    place += _units(text)
                at += len(text)
            offset += _units(piece.text)
        return {"version": current.version, "marks": marks}

    def history(self, id: int, shown: int = 50) -> Json:
        nodes = self.store.newest_nodes(id, shown + 1)
        return {
            "nodes": [
                {"id": each.id, "is_generated": bool(each.stored_run), "text": each.text[:90], "removed": each.removed}
                for each in nodes[:shown]
            ],
            "has_more": len(nodes) > shown,
        }

    def import_file(self, data: bytes, name: str) -> int:
        if "\0" in (text := decode_text(data)):
            raise StorageError(f"{name} is not text or Markdown.")
        with self._transaction():
            notebook = self.store.new()
            self.store.edit(notebook, Splice(0, 0, text.encode(errors="replace").decode()))
            self.store.rename(notebook, PurePath(name).stem or name)
        return self._changed(notebook)

    def export(self, id: int, suffix: Literal["txt", "md"]) -> tuple[str, str]:
        """A file's name and its text."""
        return f"{self.store.get(id).title}.{suffix}", self.store.text(id, self.store.current(id))

    # One history, for typing and continuations alike.

    async def go(self, id: int, to: int | Literal["undo", "redo"]) -> None:
        async with self._jobs.turn(id, stops=True):
            await asyncio.to_thread(self._go, id, to)
        self._changed(id)

    def _go(self, notebook: int, to: int | Literal["undo", "redo"]) -> None:
        """Undo goes to the parent, unless the text came here by a jump. `undone` lists the way back."""
        with self._transaction():
            node, details = self.store.current(notebook), self.store.get(notebook).details
            undone, jumps = details.get("undone") or [], details.get("jumps", [])
            if to == "undo" and jumps and jumps[-1][1] == node.id:
                self.store.touch(notebook, current=jumps[-1][0], undone=[*undone, node.id], jumps=jumps[:-1])
            elif to == "undo" and node.id != EMPTY:
                self.store.touch(notebook, current=node.parent, undone=[*undone, node.id])
            elif to == "redo" and (way := undone or [child.id for child in self.store.children(notebook, node.id)]):
                self._move(notebook, way[-1], undone[:-1])
            elif isinstance(to, int) and to != node.id:
                self._move(notebook, to)

    def _move(self, notebook: int, to: int, undone: list[int] | None = None) -> None:
        details = self.store.get(notebook).details
        jump = [[details["current"], to]] * (self.store.node(notebook, to).parent != details["current"])
        self.store.touch(notebook, current=to, undone=undone, jumps=(details.get("jumps", []) + jump)[-_REMEMBERED:])

    # What makes the model write.

    async def generate(self, id: int, version: Version, cursor: NonNegativeInt, count: Count = 1) -> None:
        """`cursor` is a place in that version."""

        def place() -> tuple[Node, int]:
            with self._transaction():
                at = _place(self.store.text_at(id, version), cursor)
                for step in self.store.changes_since(id, version):
                    at = at if at < step.start else max(at, step.end) - step.removed + len(step.text)
                return self.store.current(id), at

        async with self._jobs.turn(id):
            await self._write_afresh(id, *await asyncio.to_thread(place), count)

    async def retry(self, id: int, node: int, count: Count = 1) -> None:
        async with self._jobs.turn(id, stops=True):
            own, parent, _ = await asyncio.to_thread(self.span, id, node)
            await self._write_afresh(id, parent, own.start, count)

    async def replay(self, id: int, node: int) -> None:
        async with self._jobs.turn(id):
            own, parent, run = await asyncio.to_thread(self.span, id, node)
            prepared, forced = await asyncio.to_thread(self.prepared, id, node), run.tokens[: run.forced]
            settings = self._settings.read(run.settings)[0].settings
            await self._write(id, parent, own.start, [settings], prepared, forced)

    async def fork(self, id: int, node: int, index: NonNegativeInt, token: int, probability: float) -> None:
        """Goes on from another token in the place of the one at `index`."""
        async with self._jobs.turn(id):
            own, parent, run = await asyncio.to_thread(self.span, id, node)
            prepared, kept = await asyncio.to_thread(self.prepared, id, node), run.tokens[:index]
            self._router.model.vocabulary.check_tokens("token", [token])
            decoder, cursor = Decoder(self._router.model.vocabulary), prepared.sampler_input.start
            for earlier, _, _ in kept:
                _, cursor = decoder.step(cursor, earlier)
            forced = [*kept, (token, decoder.step(cursor, token)[0], math.log(max(probability, 1e-40)))]
            settings = await asyncio.to_thread(self._settings.settings, id, shaping_settings(run))
            await self._write(id, parent, own.start, [settings], prepared, forced)

    def span(self, notebook: int, number: int) -> tuple[Node, Node, Run]:
        """A generated node, its parent and its run."""
        node = self.store.node(notebook, number)
        if (run := node.run) is None:
            raise BadRequest("text", "the last change was typed, not generated")
        return node, self.store.node(notebook, node.parent), run

    def prompt_text(self, notebook: int, parent: Node, cursor: int) -> str:
        """Only the end of a long text can fit, so only that is tokenised. The cut moves in large steps."""
        step = self._router.model.info.context_size * _CHARACTERS_A_TOKEN
        return self.store.text(notebook, parent)[max(cursor // step - 1, 0) * step : cursor]

    def prepared(self, notebook: int, number: int) -> Prepared:
        """The prompt that a generated node had."""
        node, parent, run = self.span(notebook, number)
        check_author(self._router, run)
        text, settings = self.prompt_text(notebook, parent, node.start), self._settings.read(run.settings)[0].settings
        return prepare(self._router.model, page_request(self._router, text, settings))[0]

    async def _write_afresh(self, notebook: int, parent: Node, cursor: int, count: int) -> None:
        settings = await asyncio.to_thread(self._settings.settings, notebook)
        seed = secrets.randbelow(2**31) if settings.seed == -1 else settings.seed
        each = [settings.model_copy(update={"seed": (seed + n) % 2**64 if n else seed}) for n in range(count)]
        await self._write(notebook, parent, cursor, each)

    async def _write(
        self,
        notebook: int,
        parent: Node,
        cursor: int,
        each_settings: Sequence[Settings],
        prepared: Prepared | None = None,
        forced: Sequence[Token] = (),
    ) -> None:
        """`forced` tokens follow the `prepared` prompt."""
        given: Input = await asyncio.to_thread(self.prompt_text, notebook, parent, cursor)
        if prepared and forced:
            given = [*prepared.sampler_input.prompt, *(token for token, _, _ in forced)]
        completions: list[Completion] = []
        nodes: list[int] = []

        def store() -> list[int]:
            with self._transaction():
                nodes.extend(self.store.add(notebook, parent.id, Splice(cursor, 0, c.text), c.run) for c in completions)
                self._move(notebook, nodes[0])
            return nodes

        def save(written: list[Written], _: bool) -> None:
            with self._transaction():
                for node, each in zip(nodes, written, strict=True):
                    self.store.save_span(node, *each)

        with ExitStack() as on_failure:
            for settings in each_settings:
                request = page_request(self._router, given, settings)
                if forced:
                    unhealed = settings.model_copy(update={"token_healing": False})
                    request = dataclasses.replace(request, settings=unhealed, truncation_length=None)
                completions.append(completion := await Completion.start(self._router, request))
                on_failure.enter_context(completion.generation)
                completion.text = "".join(text for _, text, _ in forced)
                completion.run.tokens, completion.run.forced = list(forced), len(forced)
                completion.run.settings |= {"token_healing": True} if settings.token_healing else {}
            on_failure.pop_all()
        await self._jobs.start(notebook, "notebook", completions, store, save)
