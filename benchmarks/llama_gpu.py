"""Checks llama.cpp on a GPU against llama.cpp on the CPU, and the plan's estimate against what llama.cpp took.

It makes tiny random models. Any GPU back end will do, even Vulkan on Mesa's software driver, with
GGML_VK_VISIBLE_DEVICES=0 and GGML_VK_DISABLE_COOPMAT=1 (its cooperative matrices spoil an image's last rows).
The status is 1 if a check fails.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.support.engines import Driver, Feeder
from benchmarks.support.models import write_gguf, write_tiny
from benchmarks.support.pictures import noise, write_tiny_seeing
from benchmarks.support.projectors import write_seeing_gguf
from modules.chat.chat import Chat
from modules.chat.image_files import read_image
from modules.engine.sequence import Chunk
from modules.loaders.batch import ControlVector
from modules.loaders.llama_cpp.footprint import read_footprint
from modules.loaders.llama_cpp.gpus import find_gpus
from modules.loaders.llama_cpp.loader import GgufLoader
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.loaders.planning.gpu_placement import place_on_gpus
from modules.processes import exit_at_once

_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("qwen3", {}),
    "windowed": ("gemma3_text", {"sliding_window": 16, "query_pre_attn_scalar": 64}),
    "hybrid": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"] * 3, "block_auto_adjust_ff_dim": False, "hidden_size": 256},
    ),
    "experts": ("qwen3_moe", {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}),
}
_TOKENS = list(range(300, 340))
_ROUNDING = 0.05  # of the logits' spread. The CPU rounds its inputs to the weights' type, and a GPU may not.
_ESTIMATE_ERROR = 0.1


class Check(NamedTuple):
    name: str
    value: float
    limit: float

    def __str__(self) -> str:
        return f"{self.name} {self.value:.1%}{'' if abs(self.value) <= self.limit else ' FAILED'}"


def _difference(name: str, values: Any, expected: Any) -> Check:
    """The spread of a difference of logits is that of the logprobs' difference too."""
    return Check(name, float(np.mean((values - expected).std(axis=-1) / expected.std(axis=-1))), _ROUNDING)


def _logits(loader: GgufLoader) -> Any:
    """Of two prompts in a batch, and then of single tokens."""
    feeder = Feeder(loader)
    first, second = feeder.start(_TOKENS), feeder.start(_TOKENS[::-1])
    steps = [((first, 36, 4), (second, 20, 2)), ((first, 37, 1), (second, 21, 1)), ((first, 38, 1),)]
    return np.concatenate([feeder.feed(*step) for step in steps])


def _steered(loader: GgufLoader, control: ControlVector | None) -> tuple[Any, Any]:
    """The logits of a plain sequence and of a steered one in one batch, and the latter's hidden states."""
    assert loader.hidden_states_shape is not None
    feeder, states = Feeder(loader), np.zeros((2, *loader.hidden_states_shape), np.float32)
    plain, steered = feeder.start(_TOKENS[:8]), feeder.start(_TOKENS[:8])
    steered.control = control
    assert feeder.cache.reserve(plain, 8) and feeder.cache.reserve(steered, 8)
    logits = feeder.cache.forward([Chunk(plain, plain.tokens, 2), Chunk(steered, steered.tokens, 2, states)])
    return logits.copy(), states[:, :-1]


def _dials(loader: GgufLoader, on_cpu: GgufLoader) -> Iterator[Check]:
    assert on_cpu.hidden_states_shape is not None
    unsteered, states = _steered(on_cpu, None)
    directions = np.random.default_rng(0).standard_normal(on_cpu.hidden_states_shape) * np.median(np.abs(states))
    control = ControlVector.of(directions.astype(np.float32), 5)
    (logits, states), (expected, expected_states) = (_steered(each, control) for each in (loader, on_cpu))
    assert _difference("", expected[2:], unsteered[2:]).value > 2 * _ROUNDING, "the vector must matter"
    yield _difference("dials", logits, expected)
    yield _difference("hidden states", states, expected_states)


def _drafts(loader: GgufLoader) -> Check:
    """The reply is kept to two tokens, so that lookup has guesses, some right and some wrong."""
    bias = dict.fromkeys(_TOKENS[:2], 100)
    fields: dict[str, Any] = {"max_tokens": 16, "temperature": 5, "logit_bias": bias, "speculate_block": 4}
    plain, drafted = (Driver(loader).run(_TOKENS[:2] * 4, speculate=method, **fields) for method in ("off", "lookup"))
    assert drafted.last is not None
    assert drafted.last.accepted_tokens < drafted.last.drafted_tokens, "a guess must be taken back"
    return Check("tokens changed by drafts", float(np.mean(np.not_equal(plain.tokens, drafted.tokens))), 0)


def _estimate(loader: GgufLoader) -> Check:
    assert loader.placement is not None
    taken = sum(loader.info.gpu_bytes.get(gpu.backend_name, 0) for gpu in loader.placement.gpus)
    return Check(
        f"estimate of {taken / 2**20:.0f} MB off by", sum(loader.placement.model_gpu_bytes) / taken - 1, _ESTIMATE_ERROR
    )


def _placements(path: Path, options: LoadOptions) -> Iterator[LoadOptions]:
    """All layers, half of them, and as much memory as leaves some of the experts on the CPU."""
    placement = place_on_gpus(read_footprint(path), None, options, find_gpus())
    yield options
    yield options.changed({"gpu_layers": placement.layer_count // 2})
    if experts := sum(layer.expert_bytes for layer in placement.footprint.layers):
        yield options.changed({"gpu_memory": (max(placement.gpu_bytes) - experts * 3 // 4) // 10**6})


def _open(options: LoadOptions) -> GgufLoader:
    loader = open_model(options)
    assert isinstance(loader, GgufLoader)
    return loader


def _options(path: Path) -> LoadOptions:
    return LoadOptions(model=str(path), loader="gguf", ctx_size=512, parallel=2)


def _check_model(path: Path) -> Iterator[tuple[GgufLoader, list[Check]]]:
    on_cpu = _open(_options(path).changed({"device": "cpu"}))
    for options in _placements(path, _options(path)):
        loader = _open(options)
        logprobs = _difference("logprobs", _logits(loader), _logits(on_cpu))
        yield loader, [logprobs, *_dials(loader, on_cpu), _drafts(loader), _estimate(loader)]


def _check_images(path: Path) -> Iterator[tuple[GgufLoader, list[Check]]]:
    def logits(loader: GgufLoader, seed: int) -> Any:
        image = read_image(noise(seed, (126, 126)))
        chat = Chat([{"role": "user", "content": f"{image.mark}What is it?"}], images={image.mark: image})
        last = Driver(loader).run(chat, {"logits_after": (5,)}, max_tokens=0).last
        assert last is not None
        return last.logits

    loader, on_cpu = _open(_options(path)), _open(_options(path).changed({"device": "cpu"}))
    expected = logits(on_cpu, 0)
    assert loader.is_encoder_on_gpu and _difference("", logits(on_cpu, 1), expected).value > 2 * _ROUNDING
    yield loader, [_difference("logprobs after an image", logits(loader, 0), expected)]


def _checks(folder: Path, files: list[Path]) -> Iterator[tuple[GgufLoader, list[Check]]]:
    for path in files:
        yield from _check_model(path)
    for name, (family, changes) in ({} if files else _FAMILIES).items():
        source = write_tiny(folder / name, family, num_hidden_layers=6, **changes)
        yield from _check_model(write_gguf(folder / f"{name}.gguf", source, "F16"))
    if not files:
        (seeing := folder / "seeing").mkdir()
        yield from _check_images(write_seeing_gguf(seeing, *write_tiny_seeing(seeing / "source", "gemma3")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="small GGUF files to check instead")
    files, has_failed = parser.parse_args().files, False
    if not find_gpus():
        sys.exit("The installed llama.cpp finds no GPU.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for loader, checks in _checks(Path(folder), files):
            print(f"{loader.info.name}: {loader.info.method}\n  {'; '.join(map(str, checks))}", flush=True)
            has_failed |= not all(abs(check.value) <= check.limit for check in checks)
    exit_at_once(has_failed)


if __name__ == "__main__":
    main()
