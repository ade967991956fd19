"""A short seeded run over each parser. FUZZ_RUNS=100000 makes it long, and tests/fuzz.py guides one by coverage."""

import contextlib
import os
import random

import pytest

from benchmarks.support.models import write_raw_gguf
from modules.errors import TillerError
from modules.models.gguf.header import read_metadata
from tests.support.fuzz_targets import SEEDS

RUNS = int(os.environ.get("FUZZ_RUNS", 300))
ODD = [
    b"\0",
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    b"\1",
    b"\x09",
    b"null",
    b"-1",
    b"1e999",
    b"[]",
    b"{}",
    b'""',
    b"\\ud800",
]


def mutated(rng, seeds):
    data = bytearray(rng.choice(seeds))
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, donor = rng.randrange(len(data) + 1), rng.choice(seeds)
        piece = rng.choice([rng.randbytes(1), rng.choice(ODD), donor[rng.randrange(len(donor)) :][: rng.randrange(20)]])
        data[at : at + rng.choice([len(piece), len(piece), 0, rng.randrange(9)])] = piece
    return bytes(data)


@pytest.mark.parametrize("target", SEEDS, ids=lambda target: target.__name__)
@pytest.mark.slow
def test_a_parser_only_ever_refuses(target):
    rng = random.Random(0)
    for seed in SEEDS[target]:
        target(seed)
    for _ in range(RUNS):
        with contextlib.suppress(TillerError):
            target(mutated(rng, SEEDS[target]))


@pytest.mark.parametrize("changes", [{"x.block_count": 2**31}, {"x.attention.head_count": "9"}])
def test_a_gguf_files_sizes_are_checked_whatever_its_architecture(tmp_path, changes):
    with pytest.raises(TillerError, match=f"{next(iter(changes))} should be a number"):
        read_metadata(write_raw_gguf(tmp_path / "a.gguf", "x", changes))
