"""The access rules that the command-line flags set: keys, allowed origins and the proxy's path."""

import hmac
from dataclasses import dataclass


@dataclass(frozen=True)
class Access:
    on_loopback: bool = True
    api_key: str | None = None
    admin_key: str | None = None
    origins: tuple[str, ...] = ()
    subpath: str = ""  # the path prefix under which a reverse proxy serves Tiller
    stall_seconds: float = 60  # how long a stream waits for a client that has stopped reading


def is_one_of(given: bytes, *keys: str | None) -> bool:
    """Compares a key that a client gave with the right ones, in constant time."""
    return any(key and hmac.compare_digest(given, key.encode(errors="surrogateescape")) for key in keys)
