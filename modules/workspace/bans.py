"""The page's commands for ban lists: turning them on and off, and editing them."""

import contextlib
import threading
import time

from modules.errors import BadRequest, Stale
from modules.services import Services
from modules.store.bin import BinStore, Item
from modules.store.documents import settings_scopes
from modules.workspace.events import Events, Json
from modules.workspace.settings import SettingsBook

_PAUSE = 60  # An edit after a pause of this many seconds begins a new version of a list.


class BanCommands:
    def __init__(self, services: Services, events: Events, settings: SettingsBook) -> None:
        self._lists, self._transaction = services.router.ban_lists, services.database.transaction
        self._events, self._settings = events, settings
        self._database, self._bin = services.database, BinStore(services.database)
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
        self._lists.write(name, text, lambda: self._keep_if_overwritten(name, text))
        self._events.publish("settings")

    def delete(self, name: str) -> int:
        """Moves the user's list to the Bin and returns its id there. A built-in list of that name shows again."""
        with self.lock:
            if not self._lists.is_saved(name):
                raise BadRequest("ban_lists", f"{name} is not one of your own")
            is_gone, key = not self._lists.is_shipped(name), name.casefold()
            uses = [(scope, True) for scope in settings_scopes(self._database) if key in self._used(scope)]
            number = self._bin.keep_file("bans", self._lists.path(name), **({"uses": uses} if is_gone else {}))
            self._lists.delete(name)
        if is_gone:
            self._settings.remove_everywhere("ban_lists", lambda each: str(each).casefold() == key)
        self._events.publish("settings")
        return number

    def use_again(self, item: Item, name: str) -> None:
        """Turns a list that is back from the Bin on again, wherever it was on."""
        scopes = settings_scopes(self._database)
        for scope, _ in item.details.get("uses", ()):
            if scope in scopes:
                with contextlib.suppress(BadRequest):  # A list that cannot be used there now comes back turned off.
                    self.turn(scope, name, is_on=True)

    def export(self, name: str) -> tuple[str, str]:
        return f"{name}.txt", self._lists.text(name)

    def _keep_if_overwritten(self, name: str, text: str) -> None:
        """Keeps the old list in the Bin if lines are lost. Typing on in one line is saved too often to count."""
        path, lost = self._lists.path(name), set(self._lists.text(name).split("\n")) - {"", *text.split("\n")}
        if self._lists.is_saved(name) and (len(lost) > 1 or (lost and time.time() - path.stat().st_mtime > _PAUSE)):
            self._bin.keep_file("bans", path, is_replaced=True)

    def _used(self, document: int) -> dict[str, str]:
        return {name.casefold(): name for name in self._settings.settings(document).ban_lists}
