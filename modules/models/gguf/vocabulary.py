"""A GGUF file's vocabulary, read as llama.cpp reads it."""

from typing import Literal

from pydantic import BaseModel, Field

from modules.models.fast_tokenizer import byte_level
from modules.models.gguf.bpe import PRE_TOKENIZERS, byte_level_tokenizer, gemma4_tokenizer
from modules.models.gguf.header import Metadata, Unsupported
from modules.models.gguf.spm import SpmTokenizer
from modules.models.gguf.token_roles import TokenType, corrected_types_and_ends
from modules.text.vocabulary import Tokenizer, Vocabulary

_PREFIX = "tokenizer.ggml."
_HIDDEN = (TokenType.UNKNOWN, TokenType.CONTROL)
_SPELT_AS_IS = (*_HIDDEN, TokenType.USER_DEFINED)


class _Keys(BaseModel):
    model: Literal["gpt2", "llama", "gemma4"]
    pre: str = "default"
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    suppress_tokens: list[int] = []
    roles: dict[str, int] = Field(alias="*_token_id")  # `_keys` gathers these, such as "eos" from `eos_token_id`.
    add_bos_token: bool | None = None
    add_space_prefix: bool = True
    add_eos_token: bool = False  # This key and the following ones are accepted, but ignored.
    add_sep_token: bool = False
    remove_extra_whitespaces: bool = False
    clean_spaces: bool = False


def _keys(metadata: Metadata) -> _Keys:
    given = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    model, pre = str(given.get("model")), str(given.get("pre"))
    if model not in ("llama", "gemma4") and not (model == "gpt2" and pre in PRE_TOKENIZERS):
        raise Unsupported(f"the tokenizer {model[:40]!r} with {pre[:40]!r}")
    roles = {key.removesuffix("_token_id"): given.pop(key) for key in list(given) if key.endswith("_token_id")}
    for key, value in given.items():
        # llama.cpp applies no normalizer to these tokenizers, and no prepend scheme to SentencePiece.
        is_idle_scheme = key == "metaspace.prepend_scheme" and (model == "llama" or value == "never")
        if key not in _Keys.model_fields and not key.startswith("normalizer.") and not is_idle_scheme:
            raise Unsupported(f"the tokenizer's {key[:80]!r}")
    return _Keys.model_validate(given | {"*_token_id": roles})


def _roles(keys: _Keys) -> dict[str, int]:
    """Returns the ids of roles such as "bos". llama.cpp's default stands where the file has no valid id."""
    defaults = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}, "gemma4": {}}[keys.model]
    if keys.model == "gpt2" and not PRE_TOKENIZERS[keys.pre].has_default_bos:
        del defaults["bos"]
    return {role: token for role, token in (*defaults.items(), *keys.roles.items()) if 0 <= token < len(keys.tokens)}


def _adds_bos(keys: _Keys) -> bool:
    if keys.model == "gemma4":
        return True  # Gemma 4 needs BOS, although early files of it say otherwise.
    if keys.add_bos_token is not None:
        return keys.add_bos_token
    return keys.model == "llama" or PRE_TOKENIZERS[keys.pre].adds_bos


def _token_bytes(piece: str, token_type: int, is_byte_level: bool) -> bytes:
    if token_type == TokenType.NORMAL:
        return byte_level(piece) if is_byte_level else piece.replace("▁", " ").encode()
    if token_type == TokenType.BYTE:
        return bytes.fromhex(piece[3:5])
    return piece.encode() if token_type in _SPELT_AS_IS else b""


def _tokenizer(keys: _Keys, ids: dict[str, int], whole: dict[str, int], model_name: str) -> Tokenizer:
    is_phi3 = "phi3" in model_name.lower().replace("phi-3", "phi3")
    # Phi-3's special tokens swallow the spaces after them.
    stripping = whole.keys() - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()
    if keys.model == "gpt2":
        return byte_level_tokenizer(ids, keys.merges, keys.pre, whole, stripping)
    if keys.model == "gemma4":
        return gemma4_tokenizer(ids, keys.merges, whole, stripping)
    return SpmTokenizer(list(ids), keys.scores or [0.0] * len(ids), whole, stripping, keys.add_space_prefix)


def gguf_vocabulary(metadata: Metadata) -> Vocabulary:
    """Returns the file's vocabulary. Raises `Unsupported`, or a `ValueError` if the metadata is inconsistent."""
    keys = _keys(metadata)
    ids = {piece or f"[EMPTY_{token}]": token for token, piece in enumerate(keys.tokens)}
    tokens = range(len(keys.tokens))
    stored_types = keys.token_type or [TokenType.NORMAL] * len(tokens)
    if not len(ids) == len(tokens) == len(stored_types) == len(keys.scores or tokens):
        raise ValueError("its tokens are repeated, or their lists differ in length")
    roles = _roles(keys)
    types, end_tokens = corrected_types_and_ends(ids, stored_types, roles)
    whole = {piece: token for piece, token in ids.items() if types[token] in _SPELT_AS_IS}
    token_bytes = [_token_bytes(piece, types[token], keys.model == "gpt2") for piece, token in ids.items()]
    texts = {role: token_bytes[token].decode(errors="replace") for role, token in roles.items()}
    template, tool_template = (metadata.get(f"tokenizer.chat_template{name}") for name in ("", ".tool_use"))
    return Vocabulary(
        token_bytes=token_bytes,
        special=frozenset(token for token in tokens if types[token] in _HIDDEN or not token_bytes[token]),
        end_tokens=end_tokens,
        tokenizer=_tokenizer(keys, ids, whole, str(metadata.get("general.name"))),
        opening=(roles["bos"],) if _adds_bos(keys) and "bos" in roles else (),
        pads_first_word=keys.model == "llama" and keys.add_space_prefix,
        chat_template=str(template) if template else None,
        bos_text=texts.get("bos", ""),
        eos_text=texts.get("eos", ""),
        tool_template=str(tool_template) if tool_template else None,
        suppressed=frozenset(token for token in keys.suppress_tokens if token in tokens),
    )
