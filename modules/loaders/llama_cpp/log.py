"""llama.cpp's log, which is the only place where it says why a load failed and how much memory it took."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from modules.loaders.extras import import_extra

_OUT_OF_MEMORY = re.compile(r"(failed|unable) to allocate|out ?of ?(device ?)?memory", re.IGNORECASE)
_BUFFER = re.compile(r"(\S+) +(?:model|KV|RS|compute) buffer size = +([\d.]+) MiB")


class Log:
    def __init__(self) -> None:
        self.text = ""

    @property
    def is_out_of_memory(self) -> bool:
        return bool(_OUT_OF_MEMORY.search(self.text))

    @property
    def reason(self) -> str:
        """Why a model did not load, or a context could not be made."""
        found = re.search(r"(?:error loading model|llama_init_from_model)[^:\n]*: (.*)", self.text)
        return found[1][:300] if found else "no reason was given"

    @property
    def buffer_bytes(self) -> Counter[str]:
        """The total size of the logged buffers, by device name."""
        sizes = Counter[str]()
        for device, mebibytes in _BUFFER.findall(self.text):
            sizes[device] += int(float(mebibytes) * 2**20)
        return sizes


@contextmanager
def captured_log() -> Iterator[Log]:
    """Outside such a block llama.cpp prints nothing, since it logs several lines whenever a dial changes."""
    api, logger, log = import_extra("gguf"), import_extra("gguf", "_logger"), Log()

    @api.llama_log_callback
    def keep(_level: int, text: bytes, _user_data: Any) -> None:
        log.text += text.decode(errors="replace")

    api.llama_log_set(keep, None)
    try:
        yield log
    finally:
        logger.logger.setLevel(logging.CRITICAL + 1)
        api.llama_log_set(logger.llama_log_callback, None)
