"""The processor's architecture. The web process asks too, so this must not import Numba."""

import platform


def is_arm() -> bool:
    return platform.machine().lower() in ("arm64", "aarch64")
