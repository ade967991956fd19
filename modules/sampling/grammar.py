"""JSON Schema, regex and GBNF, through llguidance."""

import json
from functools import cached_property

import llguidance
import numpy as np

from modules.errors import BadRequest, GenerationFailed
from modules.sampling import kernels
from modules.sampling.candidates import Candidates
from modules.sampling.processor import DeadEnd, Processor
from modules.settings import Settings
from modules.text.vocabulary import Vocabulary

GRAMMAR_SETTINGS = ("json_schema", "regex", "grammar_string")
_BOUNDED_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"


def grammar_source(settings: Settings, tokens: "GrammarTokens") -> str | None:
    """The request's grammar in llguidance's form. Raises `BadRequest` with the place of a mistake."""
    fields = [name for name in GRAMMAR_SETTINGS if getattr(settings, name)]
    if not fields:
        return None
    if len(fields) > 1:
        raise BadRequest(fields[1], f"cannot be combined with {fields[0]}; send one grammar")
    try:
        if settings.json_schema:
            source = llguidance.LLMatcher.grammar_from_json_schema(
                json.dumps(settings.json_schema, allow_nan=False), overrides={"whitespace_pattern": _BOUNDED_WHITESPACE}
            )
        elif settings.regex:
            source = llguidance.grammar_from("regex", settings.regex)
        else:
            source = llguidance.grammar_from("gbnf", settings.grammar_string.replace("\r\n", "\n").lstrip("\ufeff"))
    except ValueError as error:
        raise BadRequest(fields[0], str(error)[:1000]) from None
    matcher = llguidance.LLMatcher(tokens.tokenizer, source, log_level=0)
    matcher.compute_bitmask()
    if matcher.is_error():
        raise BadRequest(fields[0], matcher.get_error()[:1000])
    return source


class GrammarTokens:
    """The vocabulary in the shape that llguidance reads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens = list(vocabulary.token_bytes)
        self.special_token_ids = sorted(vocabulary.special)
        self.eos_token_id = min(vocabulary.end_tokens, default=0)
        self.bos_token_id = None

    @cached_property
    def tokenizer(self) -> llguidance.LLTokenizer:
        ends = sorted(self._vocabulary.end_tokens) or None
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=ends)

    @cached_property
    def _by_bytes(self) -> dict[bytes, int]:
        return {data: token for token, data in enumerate(self.tokens) if token not in self._vocabulary.special}

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly these bytes, which a tokenizer that pads or normalises may not."""
        tokens = self._vocabulary.tokenizer.encode(data.decode(errors="ignore"))
        if b"".join(self.tokens[token] for token in tokens) == data and self._vocabulary.special.isdisjoint(tokens):
            return tokens
        tokens, start = [], 0
        while piece := next((p for n in range(32, 0, -1) if (p := data[start : start + n]) in self._by_bytes), b""):
            tokens.append(self._by_bytes[piece])
            start += len(piece)
        return tokens


class Grammar(Processor):
    """Comes first, while the candidates are still the whole vocabulary."""

    def __init__(self, source: str, tokens: GrammarTokens) -> None:
        self._matcher = llguidance.LLMatcher(tokens.tokenizer, source, log_level=0)
        self._consumed = 0
        self._check()

    def apply(self, candidates: Candidates) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        self._check()
        kernels.keep_masked(candidates.logits, mask)
        candidates._changed()
        if candidates._highest() == -np.inf:
            raise DeadEnd("the model has no token that the grammar allows here")

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._consumed += 1

    def rewind(self, reply_length: int) -> None:
        self._matcher.rollback(self._consumed - reply_length)
        self._consumed = reply_length

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GenerationFailed(f"The grammar could not be followed: {self._matcher.get_error()[:500]}")
