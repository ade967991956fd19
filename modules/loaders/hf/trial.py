"""Tries a faster way of running a model against the model's plain forward pass."""

from typing import Any

import numpy as np
import torch

from modules.loaders.batch import Batch, Feed
from modules.loaders.contract import Loader, ModelInfo

_TEXTS = ("The old lighthouse keeper climbed the stairs and lit the lamp.", "def add(a, b):\n    return a + b\n")


class Trial:
    def __init__(self, module: Any, info: ModelInfo, tolerance: float) -> None:
        """`tolerance` is a share of the logits' spread."""
        self._tolerance = tolerance
        self._texts = [
            (info.vocabulary.encode_prompt(text) * 4)[: min(n, info.context_size)]
            for text, n in zip(_TEXTS, (12, 9), strict=True)
        ]
        self._source = tuple(self._texts[0]) if info.decoder_start else ()
        device = module.get_input_embeddings().weight.device
        rows = []
        for text in self._texts:
            tokens = torch.tensor([text], device=device)
            source = torch.tensor([self._source], device=device)
            inputs = {"input_ids": source, "decoder_input_ids": tokens} if self._source else {"input_ids": tokens}
            with torch.inference_mode():
                rows.append(
                    module(**inputs, use_cache=False).logits[0, :, : len(info.vocabulary)].float().cpu().numpy()
                )
        self._expected = np.concatenate(rows)

    def difference(self, loader: Loader) -> str | None:
        """Feeds two uneven sequences in a batch, in three parts each. None if the logits agree."""
        rows: list[list[Any]] = [[], []]
        for start, end in ((0, 4), (4, 5), (5, None)):
            parts = [text[start:end] for text in self._texts]
            feeds = [Feed(part, start, len(part), [n], n, self._source, [2 + n]) for n, part in enumerate(parts)]
            logits = loader.forward(Batch(feeds))
            rows[0].append(logits[: len(parts[0])].copy())
            rows[1].append(logits[len(parts[0]) :].copy())
        errors = np.concatenate(rows[0] + rows[1]) - self._expected
        share = float(errors.std(axis=1).mean() / self._expected.std(axis=1).mean())
        return None if share <= self._tolerance else f"its logits differ by {share:.1%} of their spread"
