"""The routes that the Chat tab's script calls."""

import asyncio
import dataclasses
import json

from fastapi import APIRouter, Request, Response

from modules.errors import BadRequest, Stale
from modules.services import Services
from modules.store import chat_files, roleplay
from modules.store.attachments import read_attachment
from modules.store.characters import parse_card, read_character
from modules.ui.chat_actions import Action, ChatActions
from modules.ui.markdown import GrowingMarkdown
from modules.ui.shared_routes import Json, document_routes, download


def chat_routes(services: Services, actions: ChatActions) -> APIRouter:
    chats, characters = actions.chats, actions.characters
    routes = document_routes(chats, actions.jobs)
    changes = (actions.send, actions.regenerate, actions.extend, actions.impersonate)
    by_name = {
        change.__name__: change for change in (*changes, actions.swipe, actions.edit, actions.remove, actions.branch)
    }

    @routes.post("/view")
    async def view(action: Action) -> Json:
        return actions.view(action.id, action.shown)

    @routes.post("/change/{name}")
    async def change(name: str, action: Action) -> Json:
        if name not in by_name:
            raise BadRequest("action", "is unknown")
        is_new = not action.id
        action.id = action.id or actions.create(action.setup.model_copy(update={"character": None}))
        try:
            async with actions.jobs.idle(action.id):
                chats.get(action.id, action.revision)
                await by_name[name](action)
        except BaseException:
            if is_new:
                chats.set_deleted(action.id, True)
            raise
        return actions.view(action.id, action.shown)

    @routes.post("/begin")
    async def begin(action: Action) -> Json:
        return actions.view(actions.create(action.setup), action.shown)

    @routes.post("/setup")
    async def set_up(action: Action) -> Json:
        if action.id:
            chats.get(action.id, action.revision)
            chats.touch(action.id, **action.setup.model_dump(exclude={"character"}))
        services.preferences.set("setup", action.setup.model_dump(exclude={"character"}))
        return {"revision": chats.get(action.id).revision if action.id else 0}

    @routes.post("/follow")
    async def follow(action: Action) -> Response:
        job, growing = actions.jobs.latest(action.id), GrowingMarkdown(actions.markdown)
        return job.follow(lambda texts: dataclasses.astuple(growing.add(texts[0])) if job.targets[0] else texts[0])

    @routes.post("/context")
    def context(action: Action) -> Json:
        return actions.context(action)

    @routes.post("/tokens")
    async def tokens(action: Action) -> Json:
        run = chats.message(action.id, action.message).version.run
        return run.model_dump(include={"lead", "tokens"}) if run else {"lead": "", "tokens": []}

    @routes.post("/position")
    async def position(action: Action) -> Json:
        return await actions.position(action)

    @routes.post("/attach")
    async def attach(name: str, request: Request) -> Json:
        return (await asyncio.to_thread(read_attachment, await request.body(), name)).model_dump()

    @routes.post("/import")
    async def import_chat(name: str, request: Request) -> int:
        chat = await asyncio.to_thread(chat_files.parse_chat, await request.body(), name)
        with chats.database.transaction():
            if chat.card:
                read_character(chat.card, f"The card in {name}")
                chat.details["character"] = characters.add(chat.card)
            return chats.create_with(chat.title, chat.details, chat.messages)

    @routes.get("/export")
    def export(id: int, suffix: str) -> Response:
        document, setup = chats.get(id), actions.setup_of(id)
        chat = chat_files.ChatFile(
            document.title, document.details, chats.messages(id), characters.card(setup.character)
        )
        if suffix == "json":
            return download(chat_files.to_json(chat), f"{document.title}.json")
        names = roleplay.speaker_names(document.details, characters.get(setup.character))
        return download(chat_files.to_markdown(chat, names), f"{document.title}.md")

    @routes.post("/import-card")
    async def import_card(name: str, request: Request) -> int:
        return characters.add(*await asyncio.to_thread(parse_card, await request.body(), name))

    @routes.get("/export-card")
    def export_card(id: int) -> Response:
        if (card := characters.card(id)) is None:
            raise Stale("There is no such character.")
        return download(json.dumps(card, ensure_ascii=False, indent=1), f"{read_character(card).name}.json")

    @routes.get("/picture")
    def picture(id: int) -> Response:
        return Response(characters.picture(id) or b"", media_type="image/png")

    return routes
