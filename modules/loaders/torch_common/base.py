"""The base classes of the loaders that compute with torch."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from modules.loaders.batch import Batch, Feed, Ints
from modules.loaders.contract import CacheSize, Loader, Logits, ModelInfo, PagedLoader
from modules.loaders.precision import BFLOAT16_CAPABILITY
from modules.loaders.torch_common.hidden_state_hook import decoder_layers
from modules.loaders.torch_common.paged_kv import PagedKv
from modules.models.rope import cos_sin_tables, turn_by
from modules.models.sizes import KvShape
from modules.models.spec import ModelSpec

# On `mps` torch raises a plain RuntimeError with the first or the second, and CUDA's driver reports the third.
_OUT_OF_MEMORY = ("MPS backend out of memory", "Invalid buffer size", "CUDA error: out of memory")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(each in str(error) for each in _OUT_OF_MEMORY)


@contextmanager
def inference() -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MemoryError from error
        raise


def has_bfloat16(index: int | None = None) -> bool:
    """Whether that CUDA device supports bf16. With None, all devices must support it."""
    indices = range(torch.cuda.device_count()) if index is None else [index]
    return all(torch.cuda.get_device_capability(each)[0] >= BFLOAT16_CAPABILITY for each in indices)


class TorchLoader(Loader):
    """Turns torch's tensors and its lack of memory into what the contract asks for."""

    @abstractmethod
    def _logits(self, batch: Batch) -> torch.Tensor:
        """Returns the batch's logits, on the model's device."""

    def forward(self, batch: Batch) -> Logits:
        with inference():
            logits = self._logits(batch)[:, : len(self.info.vocabulary)]
            return logits.float().contiguous().cpu().numpy()  # This is the step's only copy to the host.


class ModuleLoader(TorchLoader):
    """Runs transformers' own modules."""

    def __init__(self, module: Any, info: ModelInfo) -> None:
        self.info, self._module = info, module
        self._device = module.get_input_embeddings().weight.device
        config = module.config.get_text_config(decoder=True)
        kv = KvShape.from_config(
            config.to_dict() | {name: getattr(config, name, None) for name in config.attribute_map}
        )
        self.token_bytes = kv.token_bytes(4 if self._device.type == "cpu" else module.dtype.itemsize)
        if layers := decoder_layers(module):
            self.hidden_states_shape = len(layers), config.hidden_size
        if self._device.type != "cpu":
            self.mixed_prefill_chunk, self.prefill_chunk = 512, 1024

    @cached_property
    def default_cache_bytes(self) -> int:  # type: ignore[override]
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self._device)[0] // 2
        from modules.hardware.free_memory import default_cpu_cache_bytes  # benchmarks.gpu must run without psutil

        return default_cpu_cache_bytes()

    def _tensor(self, values: Sequence[int] | Ints) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)


class PagedModuleLoader(ModuleLoader, PagedLoader):
    """Runs transformers' modules on a whole batch at once, with attention of its own over the pool's blocks."""

    def __init__(self, module: Any, info: ModelInfo) -> None:
        super().__init__(module, info)
        self._kv = PagedKv()

    def allow_shifts(self, spec: ModelSpec) -> None:
        """Turns context shifts on. They need the spec, because it says how the keys were rotated."""
        self.can_shift, self._rope_tables = True, spec.rope_tables
        self._cos_sin = cos_sin_tables(spec, self.info.context_size, torch)

    def allocate(self, size: CacheSize) -> None:
        self._kv = PagedKv(size.blocks)

    def forward(self, batch: Batch) -> Logits:
        with inference():
            self._kv.reach(max(max([*feed.blocks, *feed.source_blocks]) for feed in batch.feeds))
        return super().forward(batch)

    def copy_block(self, source: int, target: int) -> None:
        with inference():
            self._kv.copy_block(source, target)

    def save_kv(self, source: Feed) -> tuple[int, dict[int, list[torch.Tensor]]]:
        with inference():
            return source.start, self._kv.gather(self._tensor(Batch([source]).slot_mapping))

    def restore_kv(self, saved: tuple[int, dict[int, list[torch.Tensor]]], target: Feed) -> None:
        start, layers = saved
        with inference():
            self._kv.reach(max(target.blocks))
            slots = self._tensor(Batch([target]).slot_mapping)
            turns = torch.from_numpy(turn_by(self._cos_sin, target.start - start))
            for layer, (keys, values) in layers.items():
                if (table := self._rope_tables[layer]) >= 0:
                    cos, sin = turns[table].to(keys.device).chunk(2)
                    low, high = keys[..., : 2 * len(cos)].float().chunk(2, -1)
                    keys[..., : 2 * len(cos)] = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
                self._kv.write(layer, slots, keys, values)
