"""Runs llama.cpp's converter on each request that arrives as a line of JSON, and answers with a line.

This is a process of its own because the converter needs the `gguf` package of its own commit, which is newer than the
released one that Tiller imports. `converter.py` starts it, with both on its path.
"""

import contextlib
import importlib
import json
import sys
import traceback
from pathlib import Path
from typing import Any

import gguf


def _hyperparameters(conversion: Any, folder: Path) -> dict[str, Any]:
    """Returns the configuration as the converter expects it.

    The converter reads it through transformers, for the defaults. Newer versions of transformers than the converter's
    own also rename Granite's layer types, and give every Nemotron experts, so the file's own values go first.
    """
    written = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    if "hybrid_override_pattern" in written:
        return written
    completed = conversion.ModelBase.load_hparams(folder, is_mistral_format=False, guess=False)
    if "text_config" in written:
        written["text_config"] = completed["text_config"] | written["text_config"]
    return completed | written


def _has_prediction_block(folder: Path, layer_count: int | None) -> bool:
    utility: Any = gguf.utility
    for path in folder.glob("*.safetensors"):
        with utility.SafetensorsLocal(path) as tensors:
            if any(name.startswith(("mtp.", f"model.layers.{layer_count}.")) for name in tensors):
                return True
    return False


def _write_hollow(converter: Any) -> None:
    """Writes the tensors in F32, and leaves holes for the others, which the lazy converter then never reads."""
    converter.prepare_tensors()
    converter.prepare_metadata(vocab_only=False)
    writer = converter.gguf_writer
    writer.write_header_to_file(converter.fname_out)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    [file], [tensors] = writer.fout, writer.tensors
    end = writer.ggml_pad(file.tell(), writer.data_alignment)
    for each in tensors.values():
        if each.dtype == gguf.GGMLQuantizationType.F32:
            file.seek(end)
            each.tensor.tofile(file)
        end += writer.ggml_pad(each.nbytes, writer.data_alignment)
    file.truncate(end)
    writer.close()


def convert(folder: Path, path: Path, kind: str, metadata: dict[str, Any], hollow: dict[str, str] | None) -> None:
    conversion = importlib.import_module("conversion")
    hyperparameters = _hyperparameters(conversion, folder)
    family: Any = conversion.get_model_class(
        conversion.get_model_architecture(hyperparameters, conversion.ModelType.TEXT)
    )
    family = getattr(family, "Ministral3Model", family)  # Mistral 3's class only hands its work to this one.

    class Converter(family):
        model_arch = family.model_arch
        no_mtp = not _has_prediction_block(folder, hyperparameters.get("num_hidden_layers"))

        def set_vocab(self) -> None:
            """Writes the given metadata, since a family's own method accepts only that family's tokenizer."""
            types = gguf.GGUFValueType
            for key, value in metadata.items():
                self.gguf_writer.remove_key(key)
                if value is not None:
                    self.gguf_writer.add_key_value(
                        key, value, types.UINT32 if type(value) is int else types.get_type(value)
                    )

        def tensor_force_quant(self, name: str, new_name: str, layer: int | None, dimensions: int) -> Any:
            """Allows every type that the `gguf` package can quantise, where the converter offers only a few."""
            if hollow and new_name in hollow:
                return gguf.GGMLQuantizationType[hollow[new_name]]
            if forced := super().tensor_force_quant(name, new_name, layer, dimensions):
                return forced
            return not self._tensor_requires_f32(new_name, layer, dimensions) and gguf.GGMLQuantizationType[kind]

    file_type = gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]
    converter = Converter(folder, file_type, path, hparams=hyperparameters, eager=hollow is None)
    if hollow is None:
        converter.write()
    else:
        _write_hollow(converter)


def main() -> None:
    for line in sys.stdin:
        request, error = json.loads(line), None
        try:
            with contextlib.redirect_stdout(sys.stderr):
                convert(Path(request.pop("folder")), Path(request.pop("path")), **request)
        except Exception:
            error = traceback.format_exc()
        print(json.dumps(error), flush=True)


if __name__ == "__main__":
    main()
