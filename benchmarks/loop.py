"""The loop over HTTP: against transformers' `generate`, with many stop strings, and with buffering."""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import transformers

from benchmarks.comparing import compare
from benchmarks.harness import Body, tiller, tokens_a_second
from benchmarks.workloads import GREEDY, OPENINGS, SAMPLERS, SMALL, completions, unused_phrases
from modules.hub.locating import locate


def side(port: int, streams: int, tokens: int, settings: Body) -> Callable[[int], float]:
    return lambda seed: tokens_a_second(port, completions(streams, tokens, seed, settings))


def against_generate(port: int, model: str, rounds: int) -> None:
    module = transformers.AutoModelForCausalLM.from_pretrained(locate(model), dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(locate(model))(OPENINGS[0], return_tensors="pt")

    def generate(_: int) -> float:
        started = time.perf_counter()
        module.generate(**prompt, do_sample=False, min_new_tokens=64, max_new_tokens=64)
        return 64 / (time.perf_counter() - started)

    generate(0)
    ours = {f"Tiller, {streams} with samplers": side(port, streams, 64, SAMPLERS) for streams in (1, 8)}
    compare("Streams in 32-bit floats", {"generate, greedy": generate, **ours}, rounds)


@contextlib.contextmanager
def one_layer_model() -> Iterator[str]:
    """So small that what surrounds the model is the cost."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=384, **sizes)).save_pretrained(folder)
        transformers.ByT5Tokenizer().save_pretrained(folder)
        yield folder


def buffering(rounds: int) -> None:
    with one_layer_model() as folder, tiller("--model", folder) as port:
        for streams in (1, 8):
            sides = {
                f"buffer_tokens {count or 'default'}": side(
                    port, streams, 2000, GREEDY | {"buffer_tokens": count, "prompt": [40]}
                )
                for count in (1, 4, 16, 0)
            }
            compare(f"A random model of one layer and 384 tokens, {streams} at once", sides, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    with tiller("--model", flags.model, "--device", "cpu", "--quantize", "none") as port:
        against_generate(port, flags.model, flags.rounds)
        sides = {f"{count}": side(port, 1, 64, GREEDY | {"stop": unused_phrases(count)}) for count in (1, 1000)}
        compare("Stop strings", sides, 3 * flags.rounds)
    buffering(flags.rounds)


if __name__ == "__main__":
    main()
