"""What the rest of the app needs to know about a model in transformers' layout."""

import dataclasses
from pathlib import Path
from typing import Any

from modules.loaders.contract import ModelInfo
from modules.loaders.torch_common.vocabulary import read_vocabulary
from modules.models.model_files import read_json
from modules.models.sizes import trained_length


def describe(
    folder: Path, config: Any, name: str, method: str, context_size: int, trust_remote_code: bool = False
) -> ModelInfo:
    """The context may come out shorter, since transformers knows defaults that config.json leaves out."""
    text = config.get_text_config(decoder=True)
    stored = read_json(folder / "config.json")
    if (folder / "generation_config.json").is_file():
        stored |= {
            key: value for key, value in read_json(folder / "generation_config.json").items() if value is not None
        }

    def tokens(key: str) -> list[int]:
        value = stored.get(key, getattr(text, key, None))
        return [value] if isinstance(value, int) else value if isinstance(value, list) else []

    has_encoder = config.is_encoder_decoder
    start = (tokens("decoder_start_token_id") or tokens("bos_token_id")) + tokens("forced_bos_token_id")
    trained = trained_length(text.to_dict() | {"max_position_embeddings": getattr(text, "max_position_embeddings", 0)})
    vocabulary = read_vocabulary(folder, text.vocab_size, tokens("eos_token_id"), has_encoder, trust_remote_code)
    suppressed = frozenset(token for token in tokens("suppress_tokens") if token in range(text.vocab_size))
    return ModelInfo(
        name=name,
        method=method,
        vocabulary=dataclasses.replace(vocabulary, suppressed=suppressed),
        context_size=min(context_size, trained or context_size),
        decoder_start=tuple(start) if has_encoder else (),
        pad_token=next((token for token in tokens("pad_token_id") if 0 <= token < text.vocab_size), 0),
    )
