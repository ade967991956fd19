"""A GGUF file's vocabulary, read as llama.cpp reads it."""

from enum import IntEnum
from typing import Literal

from pydantic import BaseModel

from modules.models.fast_tokenizer import byte_level
from modules.models.gguf.bpe import PRE_TOKENIZERS, bpe_tokenizer
from modules.models.gguf.header import Metadata, Unsupported
from modules.models.gguf.spm import SpmTokenizer
from modules.text.vocabulary import Tokenizer, Vocabulary

_PREFIX = "tokenizer.ggml."
# Tokens of these names end a reply, whatever the file says of them.
_ENDS = frozenset(
    {
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|eom_id|>"),
        *("<|eot_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
        *("<EOT>", "_<EOT>", "[EOT]", "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
        *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    }
)
_ENDING_ROLES = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class _Kind(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


class _Keys(BaseModel):
    model: Literal["gpt2", "llama"]
    pre: str = "default"
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int = 1
    eos_token_id: int = 2
    add_bos_token: bool | None = None
    add_space_prefix: bool = True
    add_eos_token: bool = False  # This key and the following ones are accepted, but ignored.
    add_sep_token: bool = False
    remove_extra_whitespaces: bool = False
    clean_spaces: bool = False


def _keys(metadata: Metadata) -> _Keys:
    given = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    model, pre = str(given.get("model")), str(given.get("pre"))
    if model != "llama" and not (model == "gpt2" and pre in PRE_TOKENIZERS):
        raise Unsupported(f"the tokenizer {model[:40]!r} with {pre[:40]!r}")
    for key in given:
        if key not in _Keys.model_fields and not (key.endswith("_token_id") or key.startswith("normalizer.")):
            raise Unsupported(f"the tokenizer's {key[:80]!r}")
    return _Keys.model_validate(given)


def gguf_vocabulary(metadata: Metadata) -> Vocabulary:
    """Returns the file's vocabulary. Raises `Unsupported`, or a `ValueError` if the metadata is inconsistent."""
    keys = _keys(metadata)
    pieces, is_bpe = [piece or f"[EMPTY_{token}]" for token, piece in enumerate(keys.tokens)], keys.model == "gpt2"
    kinds, scores = keys.token_type or [_Kind.NORMAL] * len(pieces), keys.scores or [0.0] * len(pieces)
    if not len(set(pieces)) == len(pieces) == len(kinds) == len(scores):
        raise ValueError("its tokens are repeated, or their lists differ in length")
    kinds = [_Kind.CONTROL if piece in _ENDS else kind for piece, kind in zip(pieces, kinds, strict=True)]
    spelt_as_is = (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
    whole = {piece: token for token, piece in enumerate(pieces) if kinds[token] in spelt_as_is}

    def spelling(piece: str, kind: int) -> bytes:
        if kind == _Kind.NORMAL:
            return byte_level(piece) if is_bpe else piece.replace("▁", " ").encode()
        return piece.encode() if kind in spelt_as_is else bytes.fromhex(piece[3:5]) if kind == _Kind.BYTE else b""

    token_bytes, tokens = list(map(spelling, pieces, kinds)), range(len(pieces))
    is_phi3 = "phi3" in str(metadata.get("general.name")).lower().replace("phi-3", "phi3")
    # Phi-3's special tokens swallow the spaces after them.
    stripping = whole.keys() - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()
    tokenizer: Tokenizer
    if is_bpe:
        tokenizer = bpe_tokenizer(pieces, keys.merges, keys.pre, whole, stripping)
    else:
        tokenizer = SpmTokenizer(pieces, scores, whole, stripping, keys.add_space_prefix)
    adds_bos = not is_bpe or PRE_TOKENIZERS[keys.pre].adds_bos if keys.add_bos_token is None else keys.add_bos_token
    bos, eos = keys.bos_token_id, keys.eos_token_id
    named = [eos, *(metadata.get(f"{_PREFIX}{role}_token_id") for role in _ENDING_ROLES)]
    template, tool_template = (metadata.get(f"tokenizer.chat_template{name}") for name in ("", ".tool_use"))
    return Vocabulary(
        token_bytes=token_bytes,
        special=frozenset(t for t in tokens if kinds[t] in (_Kind.UNKNOWN, _Kind.CONTROL) or not token_bytes[t]),
        end_tokens=frozenset(t for t in tokens if pieces[t] in _ENDS or t in named),
        tokenizer=tokenizer,
        opening=(bos,) if adds_bos and bos in tokens else (),
        pads_first_word=not is_bpe and keys.add_space_prefix,
        chat_template=str(template) if template else None,
        bos_text=token_bytes[bos].decode(errors="replace") if bos in tokens else "",
        eos_text=token_bytes[eos].decode(errors="replace") if eos in tokens else "",
        tool_template=str(tool_template) if tool_template else None,
    )
