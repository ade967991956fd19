"""Which of a GGUF file's tokens are special, and which end a reply.

Converters often mark tokens wrongly, so llama.cpp corrects a file by its tokens' names. Published files rely on that.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from types import MappingProxyType


class TokenType(IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


# Tokens of these names are control tokens and end a reply, whatever the file says of them.
_ENDS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|eom_id|>"),
    *("<|eot_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[e~[", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
)
# If the file gives no id for one of these fill-in-the-middle roles, a token with one of its names takes the role.
_USUAL_NAMES: Mapping[str, str] = MappingProxyType(
    {
        "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
        "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
        "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
        "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
        "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
        "fim_sep": "<|file_sep|>",
    }
)
_OLDER_ROLES: Mapping[str, str] = MappingProxyType({"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"})
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# gpt-oss's harmony format writes these inside a reply, so they stay visible.
_HARMONY_TAGS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


def corrected_types_and_ends(
    ids: Mapping[str, int], stored: Sequence[int], roles: Mapping[str, int]
) -> tuple[list[int], frozenset[int]]:
    """Returns each token's type and the end tokens. `roles` has the ids that the file gives, by roles such as "eos"."""
    types = list(stored)

    def mark(names: Sequence[str], token_type: TokenType) -> set[int]:
        tokens = {ids[name] for name in names if name in ids}
        for token in tokens:
            types[token] = token_type
        return tokens

    ends = mark(_ENDS, TokenType.CONTROL) | {roles[role] for role in _ENDING_ROLES if role in roles}
    for role, names in _USUAL_NAMES.items():
        if role not in roles and _OLDER_ROLES.get(role) not in roles:
            found = mark(names.split(), TokenType.CONTROL)
            if role in _ENDING_ROLES:
                ends |= found
    mark(_HARMONY_TAGS, TokenType.USER_DEFINED)
    if ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}:
        # In harmony, <|end|> closes one message, such as the thinking, and the reply goes on.
        ends -= mark(["<|end|>"], TokenType.USER_DEFINED)
    if "<|tool_response>" in ids:
        # In Gemma 4, </s> is HTML's closing tag.
        ends -= mark(["</s>"], TokenType.NORMAL)
    return types, frozenset(ends)
