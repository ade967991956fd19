"""The image encoders of transformers' vision models. Each is loaded apart from its decoder."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import PIL.Image
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from modules.chat.image_files import pixels
from modules.chat.images import Image, Size
from modules.errors import BadRequest
from modules.loaders.torch_common.base import has_bfloat16, inference
from modules.loaders.vision import MOST_TILE_TOKENS, Features, ImageLayout, Tile, Vision

Inputs = Mapping[str, Any]  # from the image processor


class TorchVision(Vision):
    def __init__(self, folder: Path, device: str, threads: int) -> None:
        self._folder, self._device, self._threads = folder, device, threads
        self._inputs_of = lru_cache(2)(lambda image: self._processed(pixels(image)))

    @abstractmethod
    def _layout(self, inputs: Inputs) -> ImageLayout: ...

    @abstractmethod
    def _encode(self, inputs: Inputs, index: int) -> torch.Tensor: ...

    def _options(self) -> dict[str, Any]:
        """Returns extra arguments for the image processor."""
        return {}

    def layout(self, size: Size) -> ImageLayout:
        return self._layout(self._processed(PIL.Image.new("RGB", size)))

    def encode(self, image: Image, index: int) -> Features:
        torch.set_num_threads(self._threads)
        with inference():
            return self._encode(self._inputs_of(image), index).float().cpu().numpy()

    def _processed(self, picture: PIL.Image.Image) -> Inputs:
        processor, options = self._processor, self._options()
        try:
            return processor(picture, return_tensors="pt", input_data_format="channels_first", **options)
        except ValueError as error:
            raise BadRequest(
                "messages", f"the model takes no image of {picture.width} by {picture.height}: {error}"
            ) from None

    def _features(self, values: torch.Tensor, *others: torch.Tensor) -> Any:
        given = (values.to(self._device, self._module.dtype), *(each.to(self._device) for each in others))
        return self._module.get_image_features(*given, return_dict=True)

    @cached_property
    def _config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self._folder)

    @cached_property
    def _processor(self) -> Any:
        return AutoImageProcessor.from_pretrained(self._folder, backend="pil")

    @cached_property
    def _module(self) -> Any:
        """Loads the model with an empty decoder, so that transformers reads little but the image encoder."""
        transformers.logging.set_verbosity_error()
        config = transformers.AutoConfig.from_pretrained(self._folder)
        config.get_text_config().update({"num_hidden_layers": 0, "vocab_size": 1, "pad_token_id": None})
        # Some encoders overflow in float16, so the choice is bf16 or float32.
        is_half = self._device == "mps" or (self._device != "cpu" and has_bfloat16())
        options = {"dtype": torch.bfloat16 if is_half else torch.float32, "device_map": {"": self._device}}
        options |= {"ignore_mismatched_sizes": True, "use_kernels": False}  # No native code may come from the hub.
        return transformers.AutoModelForImageTextToText.from_pretrained(self._folder, config=config, **options).model


class Idefics3Vision(TorchVision):
    """Idefics3 encodes an image as a grid of tiles, and then the whole image as one more tile."""

    def _options(self) -> dict[str, Any]:
        return {"return_row_col_info": True}

    def _layout(self, inputs: Inputs) -> ImageLayout:
        vision, edge = self._config.vision_config, "<fake_token_around_image>"
        length = (vision.image_size // vision.patch_size // self._config.scale_factor) ** 2
        rows, columns = int(inputs["rows"][0][0]), int(inputs["cols"][0][0])
        texts = [
            "\n" * (row > 1 and column == 1) + f"{edge}<row_{row}_col_{column}>"
            for row in range(1, rows + 1)
            for column in range(1, columns + 1)
        ]
        texts.append("\n\n" * bool(texts) + f"{edge}<global-img>")
        return ImageLayout((*texts, edge), (Tile(length, length),) * len(texts))

    def _encode(self, inputs: Inputs, index: int) -> torch.Tensor:
        return self._features(inputs["pixel_values"][:, index : index + 1]).pooler_output[0]


class Gemma3Vision(TorchVision):
    """Gemma 3 encodes an image as one tile, whose tokens all attend to each other."""

    def _options(self) -> dict[str, Any]:
        return {"do_pan_and_scan": False}

    def _layout(self, inputs: Inputs) -> ImageLayout:
        length = self._config.mm_tokens_per_image
        tile = Tile(length, length, is_bidirectional=True, is_whole=True)
        return ImageLayout(("\n\n<start_of_image>", "<end_of_image>\n\n"), (tile,))

    def _encode(self, inputs: Inputs, index: int) -> torch.Tensor:
        return self._features(inputs["pixel_values"]).pooler_output[0]


class QwenVision(TorchVision):
    """Qwen encodes an image as one tile, with M-RoPE. From Qwen3-VL on, features are also added after early layers."""

    def _options(self) -> dict[str, Any]:
        processor = self._processor
        most = min(processor.size.longest_edge, MOST_TILE_TOKENS * (processor.patch_size * processor.merge_size) ** 2)
        return {"size": {"shortest_edge": min(processor.size.shortest_edge, most), "longest_edge": most}}

    def _layout(self, inputs: Inputs) -> ImageLayout:
        rows, columns = (inputs["image_grid_thw"][0, 1:] // self._processor.merge_size).tolist()
        return ImageLayout(("<|vision_start|>", "<|vision_end|>"), (Tile(rows * columns, max(rows, columns), columns),))

    def _encode(self, inputs: Inputs, index: int) -> torch.Tensor:
        output = self._features(inputs["pixel_values"], inputs["image_grid_thw"])
        return torch.cat([each[0] for each in (output.pooler_output, *(output.get("deepstack_features") or ()))], 1)
