"""What can be done to a chat."""

import asyncio
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from modules.chat.chat import Chat
from modules.chat.folding import unfolded
from modules.errors import BadRequest
from modules.services import Services
from modules.store import roleplay
from modules.store.characters import Characters
from modules.store.chats import Attachment, Chats, Message, Setup, Version
from modules.store.documents import title_from
from modules.ui.jobs import Completion, Job, Jobs, page_request
from modules.ui.markdown import Markdown
from modules.ui.shared_routes import Json, position_in, prepared_again

UNTITLED = "New chat"


class Action(BaseModel):
    id: int = 0  # 0 is a chat that has not been stored yet
    revision: int = 0
    shown: int = 40
    message: int = 0
    number: int = 0  # a version, or a token
    text: str = ""
    lead: str = ""
    attachments: list[Attachment] = []
    setup: Setup = Setup()
    settings: dict[str, Any] = {}


class ChatActions:
    def __init__(self, services: Services) -> None:
        self._services = services
        self.chats, self.characters = Chats(services.database), Characters(services.database)
        self.jobs, self.markdown = Jobs(), Markdown()

    def setup_of(self, chat: int) -> Setup:
        return Setup.model_validate(
            self.chats.get(chat).details if chat else self._services.preferences.get("setup", {})
        )

    def view(self, chat: int, shown: int) -> Json:
        setup, job = self.setup_of(chat), self.jobs.running(chat)
        document, messages = self.chats.get(chat) if chat else None, self.chats.messages(chat, shown + 1)
        return {
            "id": chat,
            "title": document.title if document else UNTITLED,
            "revision": document.revision if document else 0,
            "setup": setup.model_dump(),
            "names": roleplay.speaker_names(
                document.details if document else dict(setup), self.characters.get(setup.character)
            ),
            "has_picture": self.characters.picture(setup.character) is not None,
            "has_earlier": len(messages) > shown,
            "messages": [self._message_view(message) for message in messages[-shown:]],
            "writing": job.targets[0] if job else None,
        }

    def _message_view(self, message: Message) -> Json:
        version = message.version
        thinking, content = unfolded(version.text) if message.role == "assistant" else ("", version.text)
        return {
            "id": message.id,
            "role": message.role,
            "is_hidden": message.is_hidden,
            "text": version.text,
            "html": self.markdown.render(content),
            "thinking": thinking,
            "current": message.current,
            "versions": len(message.versions),
            "attachments": [attachment.name for attachment in message.attachments],
            "has_tokens": bool(version.run and version.run.tokens),
        }

    def create(self, setup: Setup) -> int:
        character = self.characters.get(setup.character)
        title = character.name if character else UNTITLED
        return self.chats.create_with(title, setup.model_dump(), roleplay.greeting(setup, character))

    def _conversation(
        self, chat: int, messages: Sequence[Message], lead: str = "", role: str = "assistant"
    ) -> tuple[Chat, list[int]]:
        setup = self.setup_of(chat)
        details = self.chats.get(chat).details if chat else {}
        character = self.characters.get(setup.character) or roleplay.imported_character(details)
        turns, origins = roleplay.turns(setup, character, messages, role, lead)
        return Chat(turns, continues=bool(lead) or role == "user"), origins

    def _before(self, action: Action) -> list[Message]:
        return [message for message in self.chats.messages(action.id) if message.id < action.message]

    async def _complete(
        self, action: Action, messages: Sequence[Message], lead: str, role: str = "assistant"
    ) -> Completion:
        settings = self._services.read_settings(action.settings).settings
        chat, _ = await asyncio.to_thread(self._conversation, action.id, messages, lead, role)
        return await Completion.start(self._services.router, page_request(self._services.router, chat, settings), lead)

    def _write_into(
        self, chat: int, message: Message, completion: Completion, new_messages: Sequence[Message] = ()
    ) -> None:
        """Nothing is stored until the request has been accepted, so a refusal leaves the chat as it was."""

        def save(job: Job) -> None:
            message.versions[message.current] = Version(text=completion.text, run=completion.run)
            if job.done and not completion.text and len(message.versions) > 1:
                del message.versions[message.current]
                message.current -= 1
            self.chats.save(message)

        try:
            with self.chats.database.transaction():
                for new in new_messages:
                    self.chats.add(chat, new)
                self.chats.save(message)
                self.chats.touch(chat)
        except BaseException:
            completion.generation.cancel()
            raise
        self.jobs.add(chat, Job([completion], [message.id], save))

    async def send(self, action: Action) -> None:
        asked = []
        if action.text.strip() or action.attachments:
            asked = [Message(role="user", versions=[Version(text=action.text)], attachments=action.attachments)]
        history = [*self.chats.messages(action.id), *asked]
        if not history or (not asked and history[-1].role != "user"):
            raise BadRequest("message", "write something first")
        completion, reply = (
            await self._complete(action, history, action.lead),
            Message(role="assistant", versions=[Version(text=action.lead)]),
        )
        self._write_into(action.id, reply, completion, [*asked, reply])
        if asked and self.chats.get(action.id).title == UNTITLED:
            self.chats.rename(action.id, title_from(action.text) or action.attachments[0].name)

    async def regenerate(self, action: Action) -> None:
        message = self.chats.message(action.id, action.message)
        completion = await self._complete(action, self._before(action), action.lead)
        message.versions.append(Version(text=action.lead))
        message.current = len(message.versions) - 1
        self._write_into(action.id, message, completion)

    async def extend(self, action: Action) -> None:
        message = self.chats.message(action.id, action.message)
        self._write_into(
            action.id, message, await self._complete(action, self._before(action), message.version.text, message.role)
        )

    async def impersonate(self, action: Action) -> None:
        completion = await self._complete(action, self.chats.messages(action.id), action.text, "user")
        self.jobs.add(action.id, Job([completion], [0], lambda job: None))

    async def swipe(self, action: Action) -> None:
        message = self.chats.message(action.id, action.message)
        message.current = action.number % len(message.versions)
        self._store(action.id, message)

    async def edit(self, action: Action) -> None:
        """The text before the edit stays as a version."""
        message = self.chats.message(action.id, action.message)
        if action.text != message.version.text:
            message.versions.append(Version(text=action.text))
            message.current = len(message.versions) - 1
            self._store(action.id, message)

    async def remove(self, action: Action) -> None:
        with self.chats.database.transaction():
            self.chats.remove(self.chats.message(action.id, action.message))
            self.chats.touch(action.id)

    async def branch(self, action: Action) -> None:
        document, last = self.chats.get(action.id), self.chats.message(action.id, action.message)
        action.id = self.chats.create_with(
            f"{document.title} (branch)", document.details, [*self._before(action), last]
        )

    def _store(self, chat: int, message: Message) -> None:
        with self.chats.database.transaction():
            self.chats.save(message)
            self.chats.touch(chat)

    def context(self, action: Action) -> Json:
        """The prompt that the next reply would get."""
        messages, router = self.chats.messages(action.id), self._services.router
        if action.text or not messages or messages[-1].role != "user":
            messages.append(Message(role="user", versions=[Version(text=action.text)], attachments=action.attachments))
        chat, origins = self._conversation(action.id, messages, action.lead)
        request = page_request(router, chat, self._services.read_settings(action.settings).settings)
        prompt = router.model.prompts.build(request, chat)
        return {
            "prompt": prompt.text,
            "used": len(prompt.tokens),
            "size": router.model.info.context_size,
            "first_kept": origins[prompt.dropped_messages] if prompt.dropped_messages else None,
        }

    async def position(self, action: Action) -> Json:
        message = self.chats.message(action.id, action.message)
        run = message.version.run
        if run is None:
            raise BadRequest("token", "this message was not generated")
        chat, _ = self._conversation(action.id, self._before(action), run.lead, message.role)
        return position_in(run, await prepared_again(self._services, chat, run), action.number)
