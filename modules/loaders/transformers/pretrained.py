"""Has transformers read a model's config and its weights."""

from pathlib import Path
from typing import Any

import torch
import transformers

from modules.errors import LoadError
from modules.loaders.extras import import_extra
from modules.loaders.precision import AS_STORED, NF4, Precision
from modules.models.model_files import read_json


def read_config(folder: Path, name: str, trust_remote_code: bool) -> Any:
    stored = read_json(folder / "config.json")
    if stored.get("model_type") not in transformers.CONFIG_MAPPING:
        if "auto_map" not in stored:
            raise LoadError(f"transformers does not know {name}'s architecture, {stored.get('model_type')}.")
        if not trust_remote_code:
            raise LoadError(f"{name} comes with code of its own. If you trust it, add --trust-remote-code.")
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def model_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    only_sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return transformers.AutoModelForImageTextToText if only_sees else transformers.AutoModelForCausalLM


def load_module(
    config: Any,
    folder: Path,
    adapter: Path | None,
    device: str,
    precision: Precision,
    dtype: torch.dtype,
    trust_remote_code: bool,
) -> Any:
    peft = import_extra("lora") if adapter else None
    # By default transformers downloads native code from the hub at each load on a GPU, and runs it.
    arguments: dict[str, Any] = {"device_map": "auto" if device == "cuda" else {"": device}, "use_kernels": False}
    if precision is NF4 or "bitsandbytes" in str(read_json(folder / "config.json").get("quantization_config")):
        import_extra("nf4")
    if precision is NF4:
        arguments["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    module = model_class(config).from_pretrained(folder, dtype=dtype, trust_remote_code=trust_remote_code, **arguments)
    if peft is not None:
        try:
            adapted = peft.PeftModel.from_pretrained(module, str(adapter))
        except (RuntimeError, ValueError) as error:
            raise LoadError(f"The adapter {adapter} does not fit the model: {str(error)[:300]}") from None
        # Merging into quantised weights would round most of the adapter away.
        module = adapted.get_base_model() if precision in (NF4, AS_STORED) else adapted.merge_and_unload()
    return module.eval()
