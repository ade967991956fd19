"""Tries a faster strategy for running a model against the model's plain forward pass."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from modules.loaders.batch import Batch, Feed, blocks_for
from modules.loaders.contract import Loader, Logits, ModelInfo

_TEXTS = (
    "The old lighthouse keeper climbed the stairs and lit the lamp. Out at sea, a boat turned towards the harbour.",
    "def add(a, b):\n    return a + b\n",
)
_TIMES_THE_NOISE = 3

Cuts = Sequence[Sequence[int]]  # for each of two sequences, where its parts end
SHORT: Cuts = ((4, 5, 12), (4, 5, 9))
# These cuts test two prompts, single tokens, drafts that cross a block's edge, and then one sequence alone.
LONG: Cuts = ((62, 63, 69, 70, 71, 72, 73), (20, 21, 24, 24, 24, 24, 24))


def deviation(logits: Logits, expected: Logits) -> float:
    """How far the logits are from the expected ones, as a share of their spread."""
    return float((logits - expected).std(axis=1).mean() / expected.std(axis=1).mean())


def sample_texts(info: ModelInfo, lengths: Sequence[int]) -> list[list[int]]:
    texts = zip(map(info.vocabulary.encode_prompt, _TEXTS), lengths, strict=True)
    return [(tokens * length)[: min(length, info.context_size)] for tokens, length in texts]


def has_finite_logits(module: Any, info: ModelInfo) -> bool:
    """A model's largest activations are at its first tokens, so a short text shows most overflows."""
    device = module.get_input_embeddings().weight.device
    names = ("input_ids", "decoder_input_ids") if info.decoder_start else ("input_ids",)
    with torch.inference_mode():
        for text in sample_texts(info, [32] * len(_TEXTS)):
            logits = module(**dict.fromkeys(names, torch.tensor([text], device=device)), use_cache=False).logits
            if not logits.amax(-1).isfinite().all():  # Some models rule tokens out with minus infinity.
                return False
    return True


def verdict(worst: float, limit: float) -> str | None:
    return None if worst <= limit else f"its logits differ by {worst:.1%} of their spread, and {limit:.1%} is the limit"


class Trial:
    def __init__(
        self, module: Any, info: ModelInfo, tolerance: float, cuts: Cuts = SHORT, at_full_context: bool = False
    ) -> None:
        """The limit is at least `tolerance`. `at_full_context` makes LongRoPE choose its factors as Tiller does."""
        self._info, self._cuts = info, cuts if cuts[0][-1] <= info.context_size else SHORT
        self._texts = sample_texts(info, [own[-1] for own in self._cuts])
        self._source = tuple(self._texts[0]) if info.decoder_start else ()
        self._expected = [self._plain(module, text, at_full_context) for text in self._texts]
        self.limit, embeddings = tolerance, module.get_input_embeddings()
        if embeddings(torch.tensor([0], device=embeddings.weight.device)).dtype != torch.float32:
            # Changing the inputs' last bit measures how much rounding alone, as in another kernel, moves the logits.
            with embeddings.register_forward_hook(lambda _module, _inputs, output: _nudged(output)):
                noise = deviation(self._plain(module, self._texts[0], at_full_context), self._expected[0])
            self.limit = max(tolerance, _TIMES_THE_NOISE * noise)

    def _plain(self, module: Any, text: list[int], at_full_context: bool) -> Logits:
        inputs = {"input_ids": self._source, "decoder_input_ids": text} if self._source else {"input_ids": text}
        if at_full_context:
            inputs = {"input_ids": [*text, 0], "position_ids": [*range(len(text)), self._info.context_size - 1]}
        device = module.get_input_embeddings().weight.device
        tensors = {name: torch.tensor([values], device=device) for name, values in inputs.items()}
        with torch.inference_mode():
            logits = module(**tensors, use_cache=False).logits
            return logits[0, : len(text), : len(self._info.vocabulary)].float().cpu().numpy()

    def worst(self, loader: Loader) -> float:
        """Feeds the sequences in a batch, part by part. The prompts count apart, since they take other kernels."""
        tables = [[n + 2 * index for index in range(blocks_for(len(text)))] for n, text in enumerate(self._texts)]
        for_sources = [[2], [3]] if self._source else [[], []]
        logits, expected = [], []
        for parts in zip(*(pairwise((0, *own)) for own in self._cuts), strict=True):
            feeds = [
                Feed(self._texts[n][start:end], start, end - start, tables[n], n, self._source, for_sources[n])
                for n, (start, end) in enumerate(parts)
                if start < end
            ]
            logits.append(loader.forward(Batch(feeds)).copy())
            expected.append(np.concatenate([self._expected[feed.slot][feed.start : feed.end] for feed in feeds]))
        later = deviation(np.concatenate(logits[1:]), np.concatenate(expected[1:]))
        return float(np.maximum(deviation(logits[0], expected[0]), later))

    def difference(self, loader: Loader) -> str | None:
        """Describes how far the loader's logits are off, or returns None if they agree."""
        return verdict(self.worst(loader), self.limit)


def _nudged(values: torch.Tensor) -> torch.Tensor:
    steps = torch.randint(-1, 2, values.shape, generator=torch.Generator().manual_seed(0)).to(values.device)
    return (values.float() * (1 + steps * torch.finfo(values.dtype).eps)).to(values.dtype)
