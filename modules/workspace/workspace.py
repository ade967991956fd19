"""Puts the application's parts together.

Their plain methods may use the database, so they are for threads. Their coroutines go to threads themselves.
"""

from modules.services import Services
from modules.workspace.characters import CharacterCommands
from modules.workspace.chats import ChatCommands
from modules.workspace.comparison import Comparison
from modules.workspace.documents import Bin
from modules.workspace.events import Events
from modules.workspace.inspection import Inspection
from modules.workspace.jobs import Jobs
from modules.workspace.models import ModelCommands
from modules.workspace.notebooks import NotebookCommands
from modules.workspace.settings import SettingsBook
from modules.workspace.templates import TemplateCommands
from modules.workspace.typed import TypedFields


class Workspace:
    def __init__(self, services: Services) -> None:
        """On the event loop."""
        self.services, self.events = services, Events()
        self.jobs = Jobs(self.events)
        self.settings = SettingsBook(services, self.events)
        self.characters = CharacterCommands(services.database, self.events)
        self.chats = ChatCommands(services, self.events, self.jobs, self.settings)
        self.notebooks = NotebookCommands(services, self.events, self.jobs, self.settings)
        self.typed = TypedFields(self.chats.store, self.characters.store, services.preferences, self.events)
        self.bin = Bin(self.chats, self.notebooks, self.characters)
        self.inspection = Inspection(services, self.settings, self.chats, self.notebooks)
        self.comparison = Comparison(services)
        self.models = ModelCommands(services, self.events)
        self.templates = TemplateCommands(services, self.events)

    def saved_texts(self) -> list[str]:
        return self.chats.store.all_texts() + self.notebooks.store.all_texts()

    async def close(self) -> None:
        await self.jobs.stop_all()
        self.events.publish("closing")
