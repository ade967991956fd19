"""What can be done to a notebook."""

import dataclasses
import math
import secrets
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, Field

from modules.errors import BadRequest
from modules.router.request import Input, Prepared
from modules.services import Services
from modules.store.documents import Run
from modules.store.notebooks import EMPTY, Node, Notebooks, Tree
from modules.text.decoding import Decoder
from modules.ui.jobs import Completion, Job, Jobs, page_request
from modules.ui.shared_routes import Json, position_in, prepared_again

Token = tuple[int, str, float]

_CHARACTERS_A_TOKEN = 16  # far more than any tokenizer averages
_NODES_SHOWN = 300


class Action(BaseModel):
    id: int = 0
    revision: int = 0
    node: int = EMPTY
    text: str = ""
    cursor: int = 0  # in code points
    count: int = Field(1, ge=1, le=8)
    index: int = 0
    token: int = 0
    logprob: float = 0
    colours: bool = False
    settings: dict[str, Any] = {}


def _units(text: str) -> int:
    """Its length as JavaScript counts."""
    return len(text) if text.isascii() else len(text.encode("utf-16-le")) // 2


def _marks(tree: Tree, current: int) -> list[tuple[int, int, int, int, float]]:
    """Start, end, node, index and probability of each generated token that no edit has cut."""
    marks, offset = [], 0
    for piece in tree.pieces(current):
        run, at, place = piece.node.run, 0, None
        for index, (_, text, logprob) in enumerate(run.tokens if run else ()):
            if text and piece.start <= at and at + len(text) <= piece.end:
                place = offset + _units(piece.node.text[piece.start : at]) if place is None else place
                marks.append((place, place + _units(text), piece.node.id, index, round(math.exp(logprob), 3)))
                place += _units(text)
            at += len(text)
        offset += _units(piece.text)
    return marks


class NotebookActions:
    def __init__(self, services: Services) -> None:
        self._services, self._router = services, services.router
        self.notebooks, self.jobs = Notebooks(services.database), Jobs()

    def view(self, notebook: int, colours: bool) -> Json:
        document, tree, job = self.notebooks.get(notebook), self.notebooks.tree(notebook), self.jobs.running(notebook)
        current = document.details["current"]
        text, node = tree.text(current), tree.nodes.get(current)
        start, run = _units(text[: node.start]) if node else 0, node.run if node else None
        siblings = (
            [each for each in tree.children(node.parent) if each.stored_run and each.start == node.start]
            if node and run
            else []
        )
        return {
            "id": notebook,
            "title": document.title,
            "revision": document.revision,
            "text": text,
            "current": current,
            "parent": node.parent if node else None,
            "span": [start, start + (_units(node.text) if node else 0)],
            "seed": run and str(run.settings.get("seed")),
            "settings": run and {name: value for name, value in run.settings.items() if name != "seed"},
            "marks": _marks(tree, current) if colours else [],
            "siblings": [(each.id, each.text) for each in siblings],
            "tree": [
                (
                    each.id,
                    each.parent,
                    bool(each.stored_run),
                    each.text[:60] or (f"({each.removed} deleted)" if each.removed else "…"),
                )
                for each in list(tree.nodes.values())[-_NODES_SHOWN:]
            ],
            "writing": job.targets if job else None,
        }

    def _prompt_text(self, tree: Tree, parent: int, cursor: int) -> str:
        """Only the end of a long text can fit, so only that is tokenised. The cut moves in large steps."""
        step = self._router.model.info.context_size * _CHARACTERS_A_TOKEN
        return tree.text(parent)[max(cursor // step - 1, 0) * step : cursor]

    def _span(self, action: Action) -> tuple[Tree, Node, Run]:
        tree = self.notebooks.tree(action.id)
        node = tree.nodes.get(action.node)
        if node is None or (run := node.run) is None:
            raise BadRequest("text", "the last change was typed, not generated")
        return tree, node, run

    async def _prepared(self, tree: Tree, node: Node, run: Run) -> Prepared:
        return await prepared_again(self._services, self._prompt_text(tree, node.parent, node.start), run)

    async def _write(
        self,
        action: Action,
        parent: int,
        cursor: int,
        given: Input,
        each_fields: Sequence[Json],
        forced: Sequence[Token] = (),
    ) -> None:
        completions: list[Completion] = []
        try:
            for fields in each_fields:
                settings = self._services.read_settings(fields).settings
                request = page_request(
                    self._router, given, settings.model_copy(update={"token_healing": False}) if forced else settings
                )
                completion = await Completion.start(
                    self._router, dataclasses.replace(request, truncation_length=None) if forced else request
                )
                completion.run.tokens, completion.run.forced = list(forced), len(forced)
                completion.run.settings |= {"token_healing": True} if settings.token_healing else {}
                completion.parts.append("".join(text for _, text, _ in forced))
                completions.append(completion)
            with self.notebooks.database.transaction():
                nodes = [
                    self.notebooks.add(action.id, parent, cursor, 0, completion.text, completion.run)
                    for completion in completions
                ]
                self.notebooks.touch(action.id, current=nodes[0])
        except BaseException:
            for completion in completions:
                completion.generation.cancel()
            raise

        def save(_: Job) -> None:
            for node, completion in zip(nodes, completions, strict=True):
                self.notebooks.save_span(node, completion.text, completion.run)

        self.jobs.add(action.id, Job(completions, nodes, save))

    async def _write_afresh(self, action: Action, tree: Tree, parent: int, cursor: int) -> None:
        seed = self._services.read_settings(action.settings).settings.seed
        seed = secrets.randbelow(2**31) if seed == -1 else seed
        each_fields = [action.settings | {"seed": seed + n} for n in range(action.count)]
        await self._write(action, parent, cursor, self._prompt_text(tree, parent, cursor), each_fields)

    async def generate(self, action: Action) -> None:
        tree = self.notebooks.tree(action.id)
        await self._write_afresh(action, tree, action.node, min(max(action.cursor, 0), len(tree.text(action.node))))

    async def retry(self, action: Action) -> None:
        tree, node, _ = self._span(action)
        await self._write_afresh(action, tree, node.parent, node.start)

    async def replay(self, action: Action) -> None:
        tree, node, run = self._span(action)
        prepared, forced = await self._prepared(tree, node, run), run.tokens[: run.forced]
        given: Input = (
            [*prepared.sampler_input.prompt, *(token for token, _, _ in forced)]
            if forced
            else self._prompt_text(tree, node.parent, node.start)
        )
        await self._write(action, node.parent, node.start, given, [run.settings], forced)

    async def fork(self, action: Action) -> None:
        """Goes on from another token in the place of the one at `index`."""
        tree, node, run = self._span(action)
        prepared, kept = await self._prepared(tree, node, run), run.tokens[: action.index]
        self._router.model.vocabulary.check_tokens("token", [action.token])
        decoder, cursor = Decoder(self._router.model.vocabulary), prepared.sampler_input.start
        for token, _, _ in kept:
            _, cursor = decoder.step(cursor, token)
        forced = [*kept, (action.token, decoder.step(cursor, action.token)[0], action.logprob)]
        # These decide the prompt, so they stay as they were and a replay finds the same one.
        shaping = {name: run.settings.get(name) for name in ("max_tokens", "token_healing", "add_bos_token")}
        given = [*prepared.sampler_input.prompt, *(token for token, _, _ in forced)]
        await self._write(action, node.parent, node.start, given, [action.settings | shaping], forced)

    async def go(self, action: Action) -> None:
        self.notebooks.tree(action.id).pieces(action.node)
        self.notebooks.touch(action.id, current=action.node)

    async def position(self, action: Action) -> Json:
        tree, node, run = self._span(action)
        return position_in(run, await self._prepared(tree, node, run), action.index)
