"""Why a written token was chosen, and what today's settings would choose in its place."""

import asyncio
import dataclasses
import math
from typing import Literal

from modules.errors import Stale
from modules.router.request import Input, Request
from modules.router.token_views import TokenViews
from modules.services import Services
from modules.store.documents import Run
from modules.workspace.chats import ChatCommands
from modules.workspace.events import Json
from modules.workspace.jobs import check_author, page_request, shaping_settings
from modules.workspace.notebooks import NotebookCommands
from modules.workspace.settings import SettingsBook

Kind = Literal["chat", "notebook"]


class Inspection:
    def __init__(
        self, services: Services, settings: SettingsBook, chats: ChatCommands, notebooks: NotebookCommands
    ) -> None:
        self._services, self._settings, self._chats, self._notebooks = services, settings, chats, notebooks

    async def chart(self, kind: Kind, id: int, target: int, index: int) -> Json:
        """About the token at `index` in a message or a node."""
        request, run = await asyncio.to_thread(self._request, kind, id, target, index)
        ids = [token for token, _, _ in run.tokens]
        bans, then = set(request.settings.banned_strings), set(run.settings.get("banned_strings", ()))
        taken_back = run.taken_back.get(index, []) if then <= bans else []
        outcome = await self._services.what_if.ask(request, ids[min(run.forced, index) : index], taken_back=taken_back)
        vocabulary = self._services.router.model.vocabulary
        return TokenViews(vocabulary).trace(outcome.cursor, outcome.token, outcome.trace) | {
            "special": [token for token, _ in outcome.trace[0].top if token in vocabulary.special],
            "written": ids[index],
            "written_text": run.tokens[index][1],
            "written_probability": math.exp(run.tokens[index][2]),
            "before": "".join(text for _, text, _ in run.tokens[max(index - 8, 0) : index]),
        }

    def _request(self, kind: Kind, document: int, target: int, index: int) -> tuple[Request, Run]:
        router, given = self._services.router, None
        if kind == "chat":
            message = self._chats.store.message(document, target)
            if run := message.version.run:
                history = self._chats.before(document, target)
                given = self._chats.conversation(document, history, run.lead, message.role)[0]
        else:
            node, parent, run = self._notebooks.span(document, target)
        if run is None or not 0 <= index < len(run.tokens):
            raise Stale("That token is no longer there.")
        check_author(router, run)
        fixed = shaping_settings(run)
        if self._settings.settings(document).seed == -1:
            fixed["seed"] = run.settings.get("seed", 0)
        if forced := [token for token, _, _ in run.tokens[: min(run.forced, index)]]:
            tokens = [*self._notebooks.prepared(document, target).sampler_input.prompt, *forced]
            request = page_request(router, tokens, self._settings.settings(document, fixed | {"token_healing": False}))
            return dataclasses.replace(request, truncation_length=None), run
        prompt: Input = given or self._notebooks.prompt_text(document, parent, node.start)
        return page_request(router, prompt, self._settings.settings(document, fixed)), run
