"""The page's commands for ban lists: turning them on and off, and editing them."""

import threading

from modules.errors import Stale
from modules.services import Services
from modules.workspace.events import Events, Json
from modules.workspace.settings import SettingsBook


class BanCommands:
    def __init__(self, services: Services, events: Events, settings: SettingsBook) -> None:
        self._lists, self._transaction = services.router.ban_lists, services.database.transaction
        self._events, self._settings = events, settings
        self.lock = threading.Lock()  # Hold this lock from reading a list until writing it back.

    def listed(self, id: int) -> list[Json]:
        """Lists the ban lists. One that is enabled but no longer exists is included, so that it can be turned off."""
        used, names = self._used(id), {name.casefold(): name for name in self._lists.names()}
        return [
            {"name": name, "is_on": key in used, "is_saved": key in names and self._lists.is_saved(name)}
            for key, name in (used | names).items()
        ]

    def turn(self, id: int, name: str, is_on: bool) -> None:
        if is_on:  # Compiling the lists now reports an unusable one before the next reply needs it.
            self._lists.table((), [*self._used(id).values(), name])
        with self._transaction():
            names = [each for key, each in self._used(id).items() if key != name.casefold()] + [name] * is_on
            self._settings.change(id, {"ban_lists": names})

    def create(self, id: int, name: str) -> str:
        self.turn(id, name := self._lists.create(name), is_on=True)
        return name

    def import_file(self, id: int, data: bytes, name: str) -> Json:
        imported = self._lists.import_file(data, name)
        self.turn(id, imported.name, is_on=True)
        return imported._asdict()

    def text(self, name: str) -> str:
        if name.casefold() not in map(str.casefold, self._lists.names()):
            raise Stale("This list of bans has been deleted.")
        return self._lists.text(name)

    def write(self, name: str, text: str) -> None:
        self._lists.write(name, text)
        self._events.publish("settings")

    def delete(self, name: str) -> None:
        """Deletes the user's list. A built-in list of the same name becomes visible again."""
        with self.lock:
            self._lists.delete(name)
        if name.casefold() not in map(str.casefold, self._lists.names()):
            self._settings.remove_everywhere("ban_lists", lambda each: str(each).casefold() == name.casefold())
        self._events.publish("settings")

    def export(self, name: str) -> tuple[str, str]:
        return f"{name}.txt", self._lists.text(name)

    def _used(self, document: int) -> dict[str, str]:
        return {name.casefold(): name for name in self._settings.settings(document).ban_lists}
