"""What the flags say about who may ask."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Access:
    on_loopback: bool = True
    api_key: str | None = None
    admin_key: str | None = None
    origins: tuple[str, ...] = ()
    subpath: str = ""  # under which a proxy serves it
    stall_seconds: float = 60  # how long a stream waits for a client that has stopped reading
