"""Puts images and control vectors into the residual stream of transformers' layers, and reads its states."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from modules.loaders.batch import Batch


def decoder_layers(module: Any) -> Sequence[torch.nn.Module]:
    """Returns the decoder's layers, or nothing if they cannot be found."""
    count = getattr(module.config.get_text_config(decoder=True), "num_hidden_layers", None)
    lists = (each for each in module.get_decoder().modules() if isinstance(each, torch.nn.ModuleList))
    return () if module.config.is_encoder_decoder else next((list(each) for each in lists if len(each) == count), ())


class HiddenStateHook:
    """Changes and reads the residual stream in one batch's pass."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._steered = [(span, torch.tensor(directions, device=device)) for span, directions in batch.steered]
        self._hidden_state_spans = batch.hidden_state_spans
        self._image_spans = [(span, torch.tensor(features, device=device)) for span, features in batch.image_spans]

    @classmethod
    def if_needed(cls, batch: Batch, device: torch.device) -> "HiddenStateHook | None":
        return cls(batch, device) if batch.steered or batch.hidden_state_spans or batch.image_spans else None

    def before(self, hidden: torch.Tensor) -> None:
        """Replaces the embeddings of image placeholders with the images' features, in place."""
        for span, features in self._image_spans:
            hidden[span] = features[:, : hidden.shape[1]].to(hidden)

    def after(self, layer: int, hidden: torch.Tensor) -> None:
        """Changes `hidden`, which is [tokens, size], in place."""
        for span, features in self._image_spans:
            if (addition := features[:, (layer + 1) * hidden.shape[1] :][:, : hidden.shape[1]]).numel():
                hidden[span] += addition.to(hidden)
        for span, directions in self._steered:
            hidden[span] += directions[layer].to(hidden.device)
        for span, states in self._hidden_state_spans:
            states[:, layer] = hidden[span].float().cpu().numpy()


@contextmanager
def hooked(layers: Sequence[torch.nn.Module], hook: HiddenStateHook | None) -> Iterator[None]:
    """Calls the hook around each layer, during a pass in which all tokens lie in one row."""

    def after_layer(layer: int, _module: object, _inputs: object, output: Any) -> None:
        assert hook is not None
        hook.after(layer, (output if isinstance(output, torch.Tensor) else output[0])[0])

    with ExitStack() as handles:
        if hook and layers:
            handles.enter_context(layers[0].register_forward_pre_hook(lambda _layer, inputs: hook.before(inputs[0][0])))
        for index, layer in enumerate(layers if hook else ()):
            handles.enter_context(layer.register_forward_hook(partial(after_layer, index)))
        yield
