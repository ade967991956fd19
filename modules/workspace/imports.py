"""The page's commands for a file that the user chose in the Import of another kind of file."""

from modules.formats.file_kinds import Kind, kinds_of
from modules.services import Services
from modules.workspace.events import Events, Json


class ImportCommands:
    def __init__(self, services: Services, events: Events) -> None:
        self._services, self._events = services, events

    def kinds(self, data: bytes, name: str) -> list[Kind]:
        return self._services.uploads.read(kinds_of, data, name)

    def add_preset(self, data: bytes, name: str) -> Json:
        """Saves a preset without choosing it, since the user did not ask to change any settings."""
        _, preset = self._services.presets.import_file(data, name)
        self._events.publish("settings")
        return {"warnings": preset.warnings}
