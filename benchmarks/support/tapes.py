"""Records what a step launches, and replays it the way a CUDA graph does, with no GPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from modules.loaders.triton import attention_kernels, layer_kernels

KERNELS = (
    attention_kernels.store_kv,
    attention_kernels.paged_attention,
    attention_kernels.merge_splits,
    layer_kernels.add_rms_norm,
    layer_kernels.rope,
    layer_kernels.gated_activation,
)


class Call(NamedTuple):
    function: Any  # This is a torch operation or a Triton kernel.
    arguments: tuple[Any, ...]
    named: dict[str, Any]
    result: object = None

    def outline(self) -> tuple[Any, Any]:
        """Returns the call with each tensor replaced by its shape and type."""
        return self.function, tree_map(
            lambda leaf: (str(leaf.shape), leaf.dtype) if torch.is_tensor(leaf) else leaf, self[1:]
        )


class _Operations(TorchDispatchMode):
    def __init__(self, calls: list[Call]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(
        self, function: Any, types: object, arguments: tuple[Any, ...] = (), named: dict[str, Any] | None = None
    ) -> Any:
        result = function(*arguments, **named or {})
        self._calls.append(Call(function, arguments, named or {}, result))
        return result


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """Hides torch calls from the recording, because Triton's interpreter itself computes with torch."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():  # noqa: SLF001 (torch has no public name for it)
        yield


@contextlib.contextmanager
def recording(runs_kernels: bool = True) -> Iterator[list[Call]]:
    calls: list[Call] = []

    def watched(kernel: Any, run: Callable[..., Any]) -> Callable[..., Any]:
        def launch(*arguments: Any, **named: Any) -> Any:
            calls.append(Call(kernel, arguments, named))
            with _unseen():
                return run(*arguments, **named) if runs_kernels else None

        return launch

    for kernel in KERNELS:
        kernel.run = watched(kernel, kernel.run)
    try:
        with _Operations(calls):
            yield calls
    finally:
        for kernel in KERNELS:
            del kernel.run


class _StaysOnDevice(TorchFunctionMode):
    """Refuses calls that would stall a GPU or break a capture, but pass unnoticed on a CPU."""

    _READS = frozenset(
        ["item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"]
    )
    _SHAPED_BY_VALUES = frozenset(["nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"])
    _WRITES = frozenset(["tensor", "as_tensor", "new_tensor", "asarray"])

    def __torch_function__(
        self, function: Any, types: object, arguments: tuple[Any, ...] = (), named: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        assert name not in self._READS | self._SHAPED_BY_VALUES | self._WRITES, f"{name} in a captured step"
        if name in ("__getitem__", "__setitem__"):
            for index in arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]:
                assert not isinstance(index, list), "a list as an index in a captured step"
                assert not (torch.is_tensor(index) and index.dtype == torch.bool), "a mask in a captured step"
        return function(*arguments, **named or {})


class Tape:
    """Replays a step without its Python code: the same calls go to the same tensors, with the same numbers."""

    def __init__(self, step: Callable[[], object]) -> None:
        with recording(runs_kernels=False):  # This makes the cache, as the run before a real capture does.
            step()
        with _StaysOnDevice(), recording(runs_kernels=False) as self.calls:
            step()

    def __call__(self) -> None:
        with _unseen():
            for function, arguments, named, result in self.calls:
                if any(function is kernel for kernel in KERNELS):
                    type(function).run(function, *arguments, **named)
                    continue
                for old, new in zip(tree_leaves(result), tree_leaves(function(*arguments, **named)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)
