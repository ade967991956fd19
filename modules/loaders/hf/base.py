"""What the loaders that compute with torch share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from modules.loaders.contract import Feed, Loader, Logits, ModelInfo
from modules.loaders.options import LoadOptions
from modules.loaders.spec import KvShape


@contextmanager
def _inference() -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except torch.OutOfMemoryError as error:
        raise MemoryError from error


class TorchLoader(Loader):
    """Turns torch's tensors and its lack of memory into what the contract asks for."""

    @abstractmethod
    def _logits(self, feeds: Sequence[Feed]) -> torch.Tensor:
        """On the model's device."""

    @abstractmethod
    def _copy(self, source: int, target: int, length: int) -> int: ...

    def forward(self, feeds: Sequence[Feed]) -> Logits:
        with _inference():
            logits = self._logits(feeds)[:, : len(self.info.vocabulary)]
            return logits.float().contiguous().cpu().numpy()  # the step's one crossing to the host

    def copy(self, source: int, target: int, length: int) -> int:
        with _inference():
            return self._copy(source, target, length)


class ModuleLoader(TorchLoader):
    """Runs transformers' own modules."""

    def __init__(self, module: Any, info: ModelInfo, options: LoadOptions) -> None:
        self.info, self._module = info, module
        self._device = module.get_input_embeddings().weight.device
        config = module.config.get_text_config(decoder=True)
        kv = KvShape.from_config(
            config.to_dict() | {name: getattr(config, name, None) for name in config.attribute_map}
        )
        if self._device.type == "cuda":
            self.mixed_prefill_chunk, self.prefill_chunk = 512, 1024
            free = torch.cuda.mem_get_info(self._device)[0]
            self.cache_tokens = options.cache_tokens(info.context_size, kv.token_bytes(2), free)
        else:
            self.cache_tokens = options.cache_tokens(info.context_size, kv.token_bytes(4))

    def _tensor(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)
