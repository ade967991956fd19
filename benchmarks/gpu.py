"""Checks the GPU step against transformers, then measures it, on random weights in the shape of an 8B Llama.

It needs torch, transformers, Triton and Numba, and no network.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from benchmarks.comparing import in_turns
from modules.loaders.batch import Batch, Feed, blocks_for
from modules.loaders.contract import CacheSize, Loader, ModelInfo
from modules.loaders.precision import HALF
from modules.models.layers.attention import Attention, Rope
from modules.models.layers.feed_forward import Mlp
from modules.models.spec import LayerSpec, ModelSpec
from modules.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from modules.loaders.triton.loader import GpuLoader

_PROMPT, _TOKENS, _STREAMS, _CONTEXT = 512, 128, 8, 2048


class _Bytes:
    def encode(self, text: str) -> list[int]:
        return list(text.encode())


def _llama(is_tiny: bool, layers: int) -> ModelSpec:
    vocabulary, hidden, mlp, heads, key_heads = (256, 64, 96, 2, 1) if is_tiny else (128_256, 4096, 14_336, 32, 8)
    size = hidden // heads
    layer = LayerSpec(Attention(heads, key_heads, size, size**-0.5, Rope(500_000.0, size)), Mlp(mlp, "silu"))
    return ModelSpec(vocabulary, hidden, (layer,) * layers, norm_epsilon=1e-5)


def _random_model(spec: ModelSpec, device: str) -> Any:
    import torch
    import transformers

    from modules.loaders.torch_common.base import has_bfloat16

    attention, mlp = spec.layers[0].mixer, spec.layers[0].feed_forward
    assert isinstance(attention, Attention) and isinstance(mlp, Mlp)
    config = transformers.LlamaConfig(
        vocab_size=spec.vocabulary_size,
        hidden_size=spec.hidden_size,
        intermediate_size=mlp.size,
        num_hidden_layers=len(spec.layers),
        num_attention_heads=attention.heads,
        num_key_value_heads=attention.kv_heads,
        rms_norm_eps=spec.norm_epsilon,
        rope_parameters={"rope_type": "default", "rope_theta": spec.ropes[0].theta},
        initializer_range=spec.hidden_size**-0.5,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(device):
        dtype = torch.bfloat16 if device == "cuda" and has_bfloat16() else torch.float16
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _checked(module: Any, spec: ModelSpec) -> "GpuLoader":
    """Ends the program unless every part agrees with transformers. The loader that it returns has them all."""
    from benchmarks.support.tapes import Tape
    from modules.loaders.torch_common.forward import ModuleForward
    from modules.loaders.torch_common.trial import LONG, Trial
    from modules.loaders.triton.dense import DenseForward
    from modules.loaders.triton.graphs import WIDTHS, CudaCapture
    from modules.loaders.triton.loader import GpuLoader

    is_cuda = module.device.type == "cuda"
    vocabulary = Vocabulary([b""] * spec.vocabulary_size, frozenset(), frozenset(), _Bytes())
    info = ModelInfo("Llama", "random weights", vocabulary, _CONTEXT if is_cuda else 128)
    trial = Trial(module, info, HALF.tolerance, LONG)
    worst = {"Paged attention in transformers' modules": trial.worst(GpuLoader(module, info, ModuleForward(module)))}
    module.set_attn_implementation("sdpa")
    loader = GpuLoader(module, info, DenseForward(module, spec, info.context_size))
    worst["With fused layers"] = trial.worst(loader)
    loader.use_graphs(*((CudaCapture(module.device), trial, WIDTHS) if is_cuda else (Tape, trial, (1, 2, 9))))
    loader.allocate(CacheSize(_STREAMS * blocks_for(_PROMPT + _TOKENS + 1)))
    graphs = "From CUDA graphs" if is_cuda else "Replayed from a recording, as from a graph"
    worst[graphs] = loader.graphs_deviation
    print("\n| Logits against transformers' | Difference, as a share of their spread | Limit | |\n|---|---|---|---|")
    for name, share in worst.items():
        print(f"| {name} | {share:.2%} | {trial.limit:.2%} | {'passed' if share <= trial.limit else 'FAILED'} |")
    if not all(share <= trial.limit for share in worst.values()):
        sys.exit(1)
    return loader


def _operations(loader: Loader) -> int:
    """torch's and Triton's in a decoding step, and one for the graph."""
    from benchmarks.support.tapes import recording

    with recording() as calls:
        loader.forward(Batch([Feed([0], 1, 1, [0])]))
    return len(calls) + 1


def _decoding_rate(loader: Loader, streams: int) -> float:
    """Greedy, from the logits on the host."""
    width = blocks_for(_PROMPT + _TOKENS + 1)
    tables = [list(range(stream * width, (stream + 1) * width)) for stream in range(streams)]
    prompts = (Feed(range(stream, stream + _PROMPT), 0, 1, table) for stream, table in enumerate(tables))
    tokens = [int(loader.forward(Batch([feed])).argmax()) for feed in prompts]
    started = time.perf_counter()
    for position in range(_PROMPT, _PROMPT + _TOKENS):
        feeds = [Feed([token], position, 1, table) for token, table in zip(tokens, tables, strict=True)]
        tokens = loader.forward(Batch(feeds)).argmax(1).tolist()
    return streams * _TOKENS / (time.perf_counter() - started)


def _measure(module: Any, loader: Loader, rounds: int) -> None:
    import torch

    def seconds(work: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return time.perf_counter() - started

    def generate(tokens: int) -> float:
        prompt = torch.arange(_PROMPT, device=module.device)[None]
        return seconds(lambda: module.generate(prompt, max_new_tokens=tokens, do_sample=False, pad_token_id=0))

    source, target = torch.zeros(2, 1 << 29, dtype=torch.uint8, device=module.device)
    sides: dict[str, Callable[[int], float]] = {
        "bandwidth": lambda _: 100 * source.nbytes / seconds(lambda: [target.copy_(source) for _ in range(50)]),
        "generate": lambda _: _TOKENS / (generate(_TOKENS + 1) - generate(1)),
        "one": lambda _: _decoding_rate(loader, 1),
        "eight": lambda _: _decoding_rate(loader, _STREAMS),
    }
    results = in_turns(sides, rounds + 1)
    bandwidth, peer, one, eight = (statistics.median(values[1:]) for values in results.values())  # the first warms up
    weights = sum(each.nbytes for each in module.parameters()) - module.get_input_embeddings().weight.nbytes
    print(f"\n| {_TOKENS} tokens after {_PROMPT}, greedy | Measured | Ratio | Target |\n|---|---|---|---|")
    print(f"| Memory bandwidth (a copy's reads and writes) | {bandwidth / 1e9:.0f} GB/s | | |")
    print(f"| transformers' `generate` | {peer:.1f} tokens/s | | |")
    print(f"| One stream | {one:.1f} tokens/s | {one / peer:.2f}x `generate` | 3x |")
    print(f"| Its weights | {one * weights / 1e9:.0f} GB/s | {one * weights / bandwidth:.0%} of the bandwidth | 60% |")
    print(f"| Eight streams | {eight:.1f} tokens/s | {eight / one:.2f}x one stream | 6x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interpret", action="store_true", help="only the check, on a tiny model on the CPU")
    parser.add_argument("--layers", type=int, help="fewer than 32, for a card with less than 20 GB")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = str(int(flags.interpret))  # before anything imports Triton
    import torch

    if not (flags.interpret or torch.cuda.is_available()):
        sys.exit("torch finds no CUDA device. --interpret runs the check without one.")
    torch.backends.cuda.enable_cudnn_sdp(False)  # `generate` would plan again for every token
    spec = _llama(flags.interpret, flags.layers or (2 if flags.interpret else 32))
    try:
        module = _random_model(spec, "cpu" if flags.interpret else "cuda")
    except torch.OutOfMemoryError:
        sys.exit("The model does not fit on this card; try --layers 8.")
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers", "triton"))
    place = "Triton's interpreter" if flags.interpret else torch.cuda.get_device_name()
    print(f"{place}; {len(spec.layers)} layers in {module.dtype}; {versions}")
    loader = _checked(module, spec)
    print(f"\nOperations launched from Python in a decoding step: {_operations(loader)} (target: under 20)")
    if not flags.interpret:
        _measure(module, loader, flags.rounds)


if __name__ == "__main__":
    main()
