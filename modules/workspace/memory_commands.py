"""A chat's or a notebook's memory, and the summary that the model writes into it."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from modules.chat.chat import Chat
from modules.errors import BadRequest, Stale, TillerError
from modules.router.loaded_model import LoadedModel
from modules.services import Services
from modules.store.story_memory import Memory
from modules.story.prompt_parts import budgets, trimmed
from modules.text.prose import Length, paragraph_starts
from modules.text.splices import merge
from modules.workspace.context import ContextView, Cursor
from modules.workspace.events import Events, Json
from modules.workspace.jobs import Completion, page_request
from modules.workspace.prompts import Prompts, Stores

_NUMBERS = {"note_depth", "memory_budget", "summary_budget", "note_budget", "lore_budget"}
_LONGEST_CHUNK = 1500  # Small models summarise poorly when given more tokens than this.
_WORDS_PER_CHUNK = 45
_SUMMARISE = "{text}\n\nSummarise the text above in {length}. Say who does what, and keep the names."


class MemoryCommands:
    def __init__(
        self, services: Services, events: Events, stores: Stores, prompts: Prompts, context: ContextView
    ) -> None:
        self._router, self._transaction, self._events = services.router, services.database.transaction, events
        self._store, self._lorebooks, self._prompts, self._context = stores.memories, stores.lorebooks, prompts, context
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._progress: dict[int, float] = {}

    def view(self, id: int) -> Json:
        memory = self._store.get(id)
        books = [(number, name, number in memory.lorebooks) for number, name in self._lorebooks.listed()]
        return {
            "numbers": memory.model_dump(include=_NUMBERS),
            "lorebooks": books,
            "progress": self._progress.get(id),
            "can_take_back": memory.earlier_summary is not None,
        }

    def change(self, id: int, fields: Mapping[str, Any]) -> None:
        """Changes the memory's numeric settings. An empty value resets one to its default."""
        for name in fields.keys() - _NUMBERS:
            raise BadRequest(name, "is no setting here; reload the page")
        self._change(id, **{name: getattr(Memory(), name) if given == "" else given for name, given in fields.items()})

    def use_lorebook(self, id: int, book: int, is_used: bool) -> None:
        with self._transaction():
            others = [number for number in self._store.get(id).lorebooks if number != book]
            self._change(id, lorebooks=others + [book] * is_used)

    async def summarise(self, id: int, cursor: Cursor | None = None) -> None:
        """Summarises the text that has left the prompt since the last summary. The user can write meanwhile."""
        model = self._router.require_model()
        upcoming = await self._router.with_image_layouts(model, partial(self._context.next_prompt, model, id, cursor))
        if id in self._tasks:
            raise Stale("The model is summarising this already.")
        self._tasks[id] = asyncio.create_task(self._summarise(model, id, upcoming.dropped_text))

    async def stop(self, id: int) -> None:
        if task := self._tasks.get(id):
            task.cancel()

    async def stop_all(self) -> None:
        for task in (tasks := list(self._tasks.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def take_back(self, id: int) -> None:
        """Swaps the summary with the previous one, so that a second call undoes the first."""
        with self._transaction():
            memory = self._store.get(id)
            now = (memory.summary, memory.summarised)
            summary, summarised = memory.earlier_summary or now
            self._change(id, summary=summary, summarised=summarised, earlier_summary=now)

    async def _summarise(self, model: LoadedModel, document: int, story: str) -> None:
        notice = None
        try:
            memory, settings = await asyncio.to_thread(
                lambda: (self._store.get(document), self._prompts.settings(document))
            )
            await asyncio.to_thread(self._change, document, earlier_summary=(memory.summary, memory.summarised))
            count, size = model.prompts.count, model.info.context_size
            budget, most = (
                budgets(memory, self._prompts.room(model, settings))["summary"],
                min(size // 2, _LONGEST_CHUNK),
            )
            first = done = memory.summarised if memory.summary.strip() else 0
            while done < len(story):
                self._progress[document] = (done - first) / (len(story) - first)
                self._events.publish("memory", id=document)
                piece = await asyncio.to_thread(trimmed, story[done : done + 32 * most], most, count)
                end = len(piece) if done + len(piece) >= len(story) else paragraph_starts(piece)[-1]
                end = end if end > len(piece) // 2 else max(len(piece), 1)
                addition = await self._ask(model, piece[:end], "two or three sentences", _WORDS_PER_CHUNK)
                done += end
                await self._add(model, document, addition, done, budget)
        except TillerError as error:
            notice = str(error)
        finally:
            del self._tasks[document]
            self._progress.pop(document, None)
            self._events.publish("memory", id=document, notice=notice)

    async def _ask(self, model: LoadedModel, text: str, length: str, words: int) -> str:
        question = {"role": "user", "content": _SUMMARISE.format(text=text.strip(), length=length)}
        chat = Chat([question, {"role": "assistant", "content": "Summary:"}], continues=True)
        settings = model.extensions.settings_model(temperature=0.3, min_p=0.1, min_tokens=4)
        completion = await Completion.start(self._router, page_request(model, chat, settings), is_message=False)
        completion.length = Length(words, paragraphs=1)
        with completion.generation:
            if problem := await completion.write():
                raise TillerError(problem)
        return " ".join(completion.text.split())

    async def _add(self, model: LoadedModel, document: int, addition: str, summarised: int, budget: int) -> None:
        """Appends to the summary, and condenses it if it is over budget. The user's own lines are never condensed."""
        memory = await asyncio.to_thread(self._store.get, document)
        lines, count = [*memory.summary.rstrip().splitlines(), addition], model.prompts.count
        written = [line for line in lines if line == addition or line in memory.model_lines]
        if count("\n".join(lines)) > budget:
            users = [line for line in lines if line not in written]
            room = max(budget - count("\n".join(users)) - 1, budget // 4, 3)
            text = trimmed("\n".join(written), model.info.context_size // 2, count)
            if shorter := trimmed(await self._ask(model, text, f"about {room // 3} words", room // 3), room, count):
                lines, written = [*users, shorter], [shorter]

        def save() -> None:
            with self._transaction():
                merged = merge(memory.summary, self._store.get(document).summary, "\n".join(lines))
                self._change(document, summary=merged, summarised=summarised, model_lines=written)

        await asyncio.to_thread(save)

    def _change(self, document: int, **changes: Any) -> None:
        self._store.change(document, **changes)
        self._events.publish("memory", id=document)
        if "summary" in changes:
            self._events.publish("typed", key=f"memory/{document}/summary")
