"""Reads what a GGUF file's header says of its model: the spec, where the tensors lie, and the vocabulary."""

from pathlib import Path

from pydantic import ValidationError

from modules.models.gguf.header import Unsupported, damaged, read_tensors
from modules.models.gguf.metadata import family_of, prediction_blocks, spec_from_gguf
from modules.models.gguf.source import gguf_source
from modules.models.gguf.vocabulary import gguf_vocabulary
from modules.models.model_files import weight_files
from modules.models.sizes import gguf_trained_length
from modules.models.spec import ModelSpec
from modules.models.tensor_names import MissingTensor, StoredTensors
from modules.models.tensors import FileSource
from modules.text.vocabulary import Vocabulary


def describe_gguf(path: Path) -> tuple[ModelSpec, FileSource, Vocabulary, int | None]:
    parts = [read_tensors(file) for file in weight_files(path)]
    metadata, places = parts[0][0], {name: place for _, own in parts for name, place in own.items()}
    try:
        source = gguf_source(places, family_of(metadata), prediction_blocks(metadata))
        spec = spec_from_gguf(metadata, source)
        if unused := [name for name in StoredTensors(spec, source).unused if not name.startswith("rope_")]:
            raise Unsupported(f"the tensor {unused[0]}")
        vocabulary = gguf_vocabulary(metadata)
        if len(vocabulary) != spec.vocabulary_size:
            raise ValueError(f"it has {len(vocabulary)} tokens and {spec.vocabulary_size} embeddings")
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "literal_error":  # llama.cpp may know the other values.
            raise Unsupported(f"this value of {first['loc'][0]}") from None
        raise damaged(path, f"{first['loc'][0]}: {first['msg'].lower()}") from None
    except MissingTensor as tensor:
        raise damaged(path, f"its metadata calls for {tensor}") from None
    except ValueError as error:
        raise damaged(path, str(error)) from None
    return spec, source, vocabulary, gguf_trained_length(metadata)
