"""Reads uploaded files in a sandbox, since a PDF, a picture or an archive can crash its reader or keep it busy."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from modules.errors import StorageError
from modules.router.sandbox import Sandbox, SandboxFailed

Result = TypeVar("Result")


class Uploads:
    def __init__(self) -> None:
        self._sandbox: Sandbox[Any] = Sandbox(operator.call, cpu_seconds=60, megabytes=1000)

    def read(self, reader: Callable[[bytes, str], Result], data: bytes, name: str) -> Result:
        try:
            return self._sandbox(reader, data, name)
        except SandboxFailed as error:
            raise StorageError(f"{name} is damaged or too large: reading it {error}.") from None
