"""What int8 costs in accuracy, against transformers in 32-bit floats, and what it takes in memory."""

import argparse
import gc
import math
import tempfile
import threading
import time

import psutil
import torch
import transformers

from benchmarks.support.engines import last_logits
from benchmarks.workloads import MEDIUM, prose
from modules.hub.locating import locate
from modules.loaders.contract import Loader
from modules.loaders.opening import open_model
from modules.loaders.options import LoadOptions
from modules.models.tensors import SafetensorsSource

WINDOW = 512


def load_and_report_memory(model: str) -> Loader:
    """The runtime is what the process holds with a model of almost no weights and the same tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.LlamaConfig(
            vocab_size=transformers.AutoConfig.from_pretrained(locate(model)).vocab_size, **sizes
        )
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(locate(model)).save_pretrained(folder)
        open_model(LoadOptions(model=folder, device="cpu", quantize="int8"))
    gc.collect()
    process, loaded = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not loaded.is_set():
            samples.append(process.memory_info().rss)
            time.sleep(0.002)

    threading.Thread(target=watch).start()
    try:
        loader = open_model(LoadOptions(model=model, device="cpu", quantize="int8"))
    finally:
        loaded.set()
    weights, growth = sum(map(math.prod, SafetensorsSource(locate(model)).shapes.values())), max(samples) - samples[0]
    print(f"Peak memory while loading: {growth / 1e6:.0f} MB over the runtime's {samples[0] / 1e6:.0f} MB,", end=" ")
    print(f"{growth / weights:.2f}x the {weights / 1e6:.0f} MB of int8 weights")
    return loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--windows", type=int, default=6, help=f"of {WINDOW} tokens each")
    flags = parser.parse_args()
    loader = load_and_report_memory(flags.model)
    reference = transformers.AutoModelForCausalLM.from_pretrained(locate(flags.model), dtype=torch.float32)
    text, figures = loader.info.vocabulary.encode_prompt(prose()), []
    for window in range(flags.windows):
        tokens = torch.tensor(text[window * 4 * WINDOW :][: WINDOW + 1])
        with torch.inference_mode():
            exact = reference(tokens[None, :-1]).logits[0].log_softmax(1)
        rough = torch.tensor(last_logits(loader, tokens[:-1].tolist(), WINDOW)).log_softmax(1)
        losses = [float(torch.nn.functional.nll_loss(each, tokens[1:])) for each in (exact, rough)]
        agreement = float((exact.argmax(1) == rough.argmax(1)).float().mean())
        figures.append([float((exact.exp() * (exact - rough)).sum(1).mean()), agreement, *losses])
    means = torch.tensor(figures).mean(0)
    exact, rough = means[2:].exp()
    print(f"KL from 32-bit floats {means[0]:.4f}; same top token {means[1]:.1%}")
    print(f"Perplexity {rough:.3f} against {exact:.3f}: {rough / exact - 1:+.2%}")


if __name__ == "__main__":
    main()
