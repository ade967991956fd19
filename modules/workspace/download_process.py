"""Runs the page's download in a child process, because huggingface_hub has no way to cancel one."""

import multiprocessing
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from modules.errors import LoadError
from modules.hub.destinations import Downloaded
from modules.hub.downloads import DownloadProgress, download
from modules.hub.repositories import HubName
from modules.logs import configure_logging
from modules.processes import become_child


class DownloadProcess:
    """A download, which starts as soon as this object is made."""

    def __init__(self, name: HubName, models_folder: Path) -> None:
        self.name, self.progress = name, DownloadProgress()
        self.outcome: str | None = None  # a message for the user, once the download has ended
        self.model: str | None = None  # the name by which to load the model, once it is complete
        self.is_cancelled = False
        threading.Thread(target=self._run, args=(models_folder,), daemon=True).start()

    def cancel(self) -> None:
        self.is_cancelled = True

    def _run(self, models_folder: Path) -> None:
        try:
            result = self._follow_child(models_folder)
        except (EOFError, OSError):
            result = "The download stopped unexpectedly. Download it again to resume."
        if isinstance(result, Downloaded):
            self.model, result = result.name, f"Downloaded {result.name}."
        self.outcome = result

    def _follow_child(self, models_folder: Path) -> Downloaded | str:
        """Runs the download. The child has exited when this returns, so its files may be deleted or resumed."""
        context = multiprocessing.get_context("spawn")
        inbox, outbox = context.Pipe(duplex=False)
        child = context.Process(
            target=_main, args=(self.name, models_folder, outbox), name="tiller-download", daemon=True
        )
        with outbox:
            child.start()
        try:
            while not self.is_cancelled:
                if inbox.poll(0.1):
                    if not isinstance(message := inbox.recv(), DownloadProgress):
                        return message
                    self.progress = message
            return (
                f"Cancelled. Download {self.name.repository} again to resume; what has arrived is kept for two weeks."
            )
        finally:
            child.kill()
            child.join()
            inbox.close()


def _main(name: HubName, models_folder: Path, outbox: Connection) -> None:
    become_child()
    configure_logging()
    try:
        outbox.send(download(name, models_folder, outbox.send, to_cache=False))
    except LoadError as error:
        outbox.send(str(error))
