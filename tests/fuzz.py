"""Fuzzes a parser, guided by coverage. Needs atheris: `python -m tests.fuzz TARGET -max_total_time=60`."""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

PARSERS = ["modules.chat", "modules.story", "modules.models.gguf", "modules.store", "modules.text"]

with atheris.instrument_imports(include=[*PARSERS, "modules.settings"]):
    from modules.errors import TillerError
    from tests.support.fuzz_targets import SEEDS

if __name__ == "__main__":
    target = next(target for target in SEEDS if target.__name__ == sys.argv[1])

    def run(data):
        with contextlib.suppress(TillerError):
            target(data)

    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, f"-artifact_prefix={tempfile.gettempdir()}/", *sys.argv[2:]], run)
        atheris.Fuzz()
