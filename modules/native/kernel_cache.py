"""Finds damaged files in Numba's cache, which would raise errors in it or crash the process."""

import contextlib
import logging
import pickle
import zlib
from pathlib import Path

import numba

import modules.native.compiler  # noqa: F401 (it sets the folder)

logger = logging.getLogger(__name__)

_OURS = ("fused", "hf", "native", "sampling")  # the user's own NUMBA_CACHE_DIR may hold others


def mend_kernel_cache() -> None:
    """Deletes them, so that they are compiled again. Compiled code gets a checksum when it is first seen."""
    for path in (path for name in _OURS for path in Path(numba.config.CACHE_DIR).glob(f"{name}_*/*.nb[ic]")):
        seal = path.with_suffix(".crc")
        with contextlib.suppress(OSError):
            checksum = str(zlib.crc32(path.read_bytes())).encode()
            is_sealed = path.suffix == ".nbc" and seal.exists()
            if not (seal.read_bytes() == checksum if is_sealed else _unpickles(path)):
                logger.warning("%s is damaged, and is compiled again", path)
                seal.unlink(missing_ok=True)
                path.unlink()
            elif path.suffix == ".nbc" and not is_sealed:
                seal.write_bytes(checksum)


def _unpickles(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            for _ in range(2 if path.suffix == ".nbi" else 1):  # an index begins with Numba's version
                pickle.load(file)
        except Exception:
            return False
    return True
