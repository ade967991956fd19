"""The store's part of `scaling`: the page's routes on a library of one size and of ten times that."""

import asyncio
import gc
import json
import random
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from fastapi import FastAPI

from benchmarks.support.cards import world_info
from benchmarks.support.services import services_for
from benchmarks.workloads import prose
from modules.services import Services
from modules.store.chats import Chats, Message, Version
from modules.store.documents import Run
from modules.store.notebooks import EMPTY, Notebooks
from modules.text.splices import Splice
from modules.ui.routes import page_routes
from modules.workspace.workspace import Workspace


def _generated(text: str) -> Run:
    tokens = [(at, text[at : at + 4], -1.2345) for at in range(0, len(text), 4)]
    return Run(model="model", settings={"seed": 1}, tokens=tokens)


class Library:
    """At a scale of 1: 500 short chats, one of 500 messages, two notebooks and a lorebook of 2,000 entries."""

    def __init__(self, services: Services, scale: int) -> None:
        self.services, self._text, self._rng = services, prose(), random.Random(0)
        chats, notebooks = Chats(services.database), Notebooks(services.database)
        with services.database.transaction():
            for _ in range(500 * scale):
                self.short_chat = chats.create_with(self._words(30), {}, map(self._message, range(2)))
            self.chat = chats.create_with("Long", {}, map(self._message, range(500 * scale)))
            self.notebook = self._notebook(notebooks, 200_000 * scale, 2000 * scale)
            self.worn_notebook = self._notebook(notebooks, 200_000, 2000 * scale)
        for notebook in (self.notebook, self.worn_notebook):
            notebooks.update_checkpoint(notebook)  # The page does so with every edit.
        entries = ({"key": [f"key{number}"], "content": self._words(300)} for number in range(2000 * scale))
        self.lore_file = json.dumps(world_info(*entries)).encode()
        self.notebook_file = notebooks.text(self.notebook, notebooks.current(self.notebook)).encode()
        self.lorebook, self.chat_file = 0, b""

    def _words(self, length: int) -> str:
        return self._text[(start := self._rng.randrange(len(self._text) - length)) : start + length]

    def _message(self, number: int) -> Message:
        text = self._words(1200 if number % 2 else 200)
        version = Version(text=text, run=_generated(text) if number % 2 else None)
        return Message(role="assistant" if number % 2 else "user", versions=[version])

    def _notebook(self, notebooks: Notebooks, characters: int, edits: int) -> int:
        """Half of the edits are continuations, and half replace a few letters at a random place."""
        notebook, node, length = notebooks.new(), EMPTY, 0
        for _ in range(edits // 2):
            text = self._words(2 * characters // edits)
            node, length = notebooks.add(notebook, node, Splice(length, 0, text), _generated(text)), length + len(text)
            node = notebooks.add(notebook, node, Splice(self._rng.randrange(length - 5), 5, self._words(5)))
        notebooks.touch(notebook, current=node)
        return notebook


@dataclass
class Page:
    """The routes of a server that has just started, so none of Tiller's caches is warm."""

    library: Library
    client: httpx.AsyncClient

    async def ask(self, command: str, data: bytes | None = None, **fields: Any) -> Any:
        options: dict[str, Any] = {"json": fields} if data is None else {"params": fields, "content": data}
        return (await self.client.post(f"/ui/{command}", **options)).raise_for_status()

    async def download(self, path: str, **query: Any) -> bytes:
        return (await self.client.get(f"/ui/{path}/export", params=query)).raise_for_status().content

    def version(self) -> tuple[int, int]:
        return Notebooks(self.library.services.database).current(self.library.notebook).version

    async def type(self, times: int = 10) -> None:
        for _ in range(times):
            edit = {"id": str(time.monotonic()), "start": 100_000, "removed": 1, "text": "x"}
            await self.ask("notebook/sync", id=self.library.notebook, version=self.version(), edits=[edit])

    async def undo_and_redo(self) -> None:
        for step in ["undo"] * 5 + ["redo"] * 5:
            version = self.version()
            await self.ask("notebook/go", id=self.library.notebook, to=step)
            await self.ask("notebook/sync", id=self.library.notebook, version=version)

    async def save_lore_entry(self) -> None:
        for _ in range(10):
            fields = {"content": str(time.monotonic())}
            await self.ask("lorebook/edit", owner="lorebook", id=self.library.lorebook, entry="7", fields=fields)

    async def edit_message(self) -> None:
        [message] = Chats(self.library.services.database).messages(self.library.chat, 1)
        await self.ask("chat/edit", id=self.library.chat, message=message.id, text=str(time.monotonic()))

    async def import_lorebook(self) -> None:
        # A book that is there already would not be stored again.
        data = b'{"note": "%f", ' % time.monotonic() + self.library.lore_file[1:]
        self.library.lorebook = (await self.ask("lorebook/import_file", data, name="a.json")).json()["id"]

    async def longest_save_during(self, case: "Case") -> float:
        """Saves a draft every 10 ms meanwhile."""
        task, longest = asyncio.ensure_future(case(self)), 0.0
        while not task.done():
            due = time.perf_counter() + 0.01
            await asyncio.sleep(0.01)
            await self.ask("typed/sync", key=f"draft/{self.library.short_chat}/lead", base="", text=str(due))
            longest = max(longest, time.perf_counter() - due)
            await self.ask("typed/sync", key=f"draft/{self.library.short_chat}/lead", base=str(due), text="")
        task.result()
        return longest


Case = Callable[[Page], Awaitable[object]]

# The imports go last, since they make the library grow.
CASES: tuple[tuple[str, Case], ...] = (
    ("first search for t in the chats", lambda page: page.ask("chat/listed", words="t")),
    ("open the long chat", lambda page: page.ask("chat/view", id=page.library.chat)),
    ("save a message in it", Page.edit_message),
    ("export it", lambda page: page.download("chat", id=page.library.chat, suffix="json")),
    ("open the notebook", lambda page: page.ask("notebook/sync", id=page.library.notebook)),
    ("open one of which only the history grows", lambda page: page.ask("notebook/sync", id=page.library.worn_notebook)),
    ("its colours", lambda page: page.ask("notebook/marks", id=page.library.notebook)),
    ("five Undos and Redos", Page.undo_and_redo),
    ("save ten edits", Page.type),
    ("first search in the notebooks", lambda page: page.ask("notebook/listed", words="t")),
    ("export the notebook", lambda page: page.download("notebook", id=page.library.notebook, suffix="txt")),
    ("open the lorebook", lambda page: page.ask("lorebook/view", owner="lorebook", id=page.library.lorebook)),
    ("save an entry ten times", Page.save_lore_entry),
    ("export the lorebook", lambda page: page.download("lorebook", owner="lorebook", id=page.library.lorebook)),
    ("export everything", lambda page: page.download("everything")),
    ("make a backup", lambda page: page.download("backup")),
    ("import the long chat", lambda page: page.ask("chat/import_file", page.library.chat_file, name="a.json")),
    ("import the notebook", lambda page: page.ask("notebook/import_file", page.library.notebook_file, name="a.txt")),
    ("import the lorebook", Page.import_lorebook),
)


@contextmanager
def pages(scale: int) -> Iterator[Callable[[Case], Callable[[], Any]]]:
    """Gives a function that opens the page anew for a case, and returns the work that is to be measured."""
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        library = Library(services_for(Path(folder)), scale)

        async def open_page() -> Page:
            (app := FastAPI()).include_router(page_routes(Workspace(library.services)))
            page = Page(library, httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost"))
            await page.ask("backup/listed")  # FastAPI's own first request is slow.
            return page

        def prepared(case: Case) -> Callable[[], Any]:
            page = runner.run(open_page())
            gc.collect()  # The pages that were opened before are garbage that a server would not have.

            async def run() -> object:
                return await case(page)

            return lambda: runner.run(run())

        prepared(Page.import_lorebook)()
        library.chat_file = prepared(lambda page: page.download("chat", id=library.chat, suffix="json"))()
        yield prepared
        library.services.close_database()
