"""Mistral's Tekken vocabulary is cut into words as its makers cut it, whatever its `tokenizer.json` says."""

import json
import socket

import pytest
import tokenizers
import transformers
from tokenizers import decoders, pre_tokenizers

from modules.loaders.torch_common.vocabulary import read_vocabulary
from modules.models.fast_tokenizer import byte_level

SIZE = 131_072
# Llama 3's, which the converter wrote into Mistral's files.
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MERGES = [("'", "T"), ("T", "h"), ("Th", "e"), ("h", "e"), ("1", "2"), ("e", "B")]
TEXT = "'The' eBay 123, a café ß"


def write(folder, config, special_tokens=1000, tokenizer_class="LlamaTokenizerFast"):
    """Tekken has 1,000 special tokens, and then the bytes in their order."""
    pieces = [f"<SPECIAL_{n}>" for n in range(special_tokens)]
    pieces += sorted(pre_tokenizers.ByteLevel.alphabet(), key=byte_level) + [left + right for left, right in MERGES]
    pieces += [f"unused{n}" for n in range(SIZE - len(pieces))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, MERGES))
    split = pre_tokenizers.Split(tokenizers.Regex(PATTERN), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([split, as_bytes]), decoders.ByteLevel()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    (folder / "config.json").write_text(json.dumps({"transformers_version": "4.50.0"} | config))
    return folder


def ids(folder):
    return read_vocabulary(folder, SIZE, []).tokenizer.encode(TEXT)


def ids_of_transformers(folder, **options):
    return transformers.AutoTokenizer.from_pretrained(folder, **options).encode(TEXT, add_special_tokens=False)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mistral"},
        {"model_type": "mistral3"},
        {"model_type": "llava", "text_config": {"model_type": "mistral"}},  # Pixtral
        {"model_type": "mistral", "transformers_version": "5.1.0"},  # a fine-tune, which transformers does not mend
    ],
)
def test_tekken_gives_the_makers_ids_without_the_network(tmp_path, monkeypatch, config):
    published = write(tmp_path / "published", {"model_type": "mistral"})
    expected = ids_of_transformers(published, fix_mistral_regex=True)
    assert expected != ids_of_transformers(published)
    connections = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: connections.append(address))
    assert ids(write(tmp_path / "model", config)) == expected and not connections


@pytest.mark.parametrize(("model_type", "special_tokens"), [("mistral", 0), ("llama", 1000)])
def test_no_other_tokenizer_changes(tmp_path, model_type, special_tokens):
    folder = write(tmp_path / "model", {"model_type": model_type}, special_tokens, "PreTrainedTokenizerFast")
    assert ids(folder) == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
