"""What the loaders that compute with torch share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from modules.loaders.batch import Batch, Ints
from modules.loaders.contract import CacheSize, Loader, Logits, ModelInfo, PagedLoader
from modules.loaders.hf.paged_kv import PagedKv
from modules.loaders.memory import default_cpu_cache_bytes
from modules.loaders.spec import KvShape


@contextmanager
def inference() -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except torch.OutOfMemoryError as error:
        raise MemoryError from error


class TorchLoader(Loader):
    """Turns torch's tensors and its lack of memory into what the contract asks for."""

    @abstractmethod
    def _logits(self, batch: Batch) -> torch.Tensor:
        """On the model's device."""

    def forward(self, batch: Batch) -> Logits:
        with inference():
            logits = self._logits(batch)[:, : len(self.info.vocabulary)]
            return logits.float().contiguous().cpu().numpy()  # the step's one crossing to the host


class ModuleLoader(TorchLoader):
    """Runs transformers' own modules."""

    def __init__(self, module: Any, info: ModelInfo) -> None:
        self.info, self._module = info, module
        self._device = module.get_input_embeddings().weight.device
        config = module.config.get_text_config(decoder=True)
        kv = KvShape.from_config(
            config.to_dict() | {name: getattr(config, name, None) for name in config.attribute_map}
        )
        if self._device.type == "cuda":
            self.mixed_prefill_chunk, self.prefill_chunk = 512, 1024
            self.token_bytes, self.default_cache_bytes = (
                kv.token_bytes(2),
                torch.cuda.mem_get_info(self._device)[0] // 2,
            )
        else:
            self.token_bytes, self.default_cache_bytes = kv.token_bytes(4), default_cpu_cache_bytes()

    def _tensor(self, values: Sequence[int] | Ints) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)


class PagedModuleLoader(ModuleLoader, PagedLoader):
    """Runs them on a whole batch at once, with attention of its own over the pool's blocks."""

    def __init__(self, module: Any, info: ModelInfo) -> None:
        super().__init__(module, info)
        self._kv = PagedKv()

    def allocate(self, size: CacheSize) -> None:
        self._kv = PagedKv(size.blocks)

    def forward(self, batch: Batch) -> Logits:
        with inference():
            self._kv.reach(max(max([*feed.blocks, *feed.source_blocks]) for feed in batch.feeds))
        return super().forward(batch)

    def copy_block(self, source: int, target: int) -> None:
        with inference():
            self._kv.copy_block(source, target)

    def _logit_rows(self, batch: Batch) -> torch.Tensor:
        """At least one, because the modules take no empty input."""
        return self._tensor(batch.logit_rows if len(batch.logit_rows) else [0])
