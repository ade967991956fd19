"""Formats a generation as an Anthropic message, or as its stream of events."""

import json
from collections.abc import Iterator

from api.blocks import Block, BlockAnswer
from api.errors import ApiError
from api.http import Json
from modules.errors import GenerationFailed
from modules.router.generation import Generation
from modules.router.reply import Token
from modules.services import ParsedSettings


class MessageAnswer(BlockAnswer):
    def __init__(self, generation: Generation, parsed: ParsedSettings) -> None:
        super().__init__(generation, parsed)
        self._stops = parsed.settings.stop  # These are the client's stop strings, without the chat template's.

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message() | {"content": []}}

    def started(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grown(self, block: Block, text: str, tokens: list[Token]) -> Iterator[Json]:
        kind, key = ("input_json", "partial_json") if block.kind == "call" else (block.kind, block.kind)
        yield _delta(block, kind, {key: text})

    def stopped(self, block: Block) -> Iterator[Json]:
        if block.kind == "thinking":
            yield _delta(block, "signature", {"signature": block.id})
        yield {"type": "content_block_stop", "index": block.index}

    def closing(self, result: Json) -> Iterator[Json]:
        delta = {key: result[key] for key in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": result["usage"], **self.report()}
        yield {"type": "message_stop"}

    def failed(self, error: GenerationFailed) -> Iterator[Json]:
        yield ApiError.of(error).for_anthropic()

    async def result(self) -> Json:
        cut = self.generation.replies[0].cut_text
        stop = min((stop for stop in self._stops if cut.startswith(stop)), key=len, default=None)
        reason = "tool_use" if self.has_called else "end_turn" if stop is None else "stop_sequence"
        if self.ending and self.ending.reason == "length":
            reason = "max_tokens"
        ending = {"stop_reason": reason, "stop_sequence": stop if reason == "stop_sequence" else None}
        return self._message() | {"content": list(map(_content, self.blocks))} | ending | self.report()

    def _message(self) -> Json:
        usage = self.generation.usage
        return {
            "id": f"msg_{self.generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self.generation.info.name,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage.prompt_tokens - usage.cached_tokens,
                "cache_creation_input_tokens": 0,
                "cache_read_input_tokens": usage.cached_tokens,
                "output_tokens": usage.completion_tokens,
            },
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.id}",
            "name": block.name,
            "input": json.loads(block.text or "{}"),
        }
    # Some clients drop thinking that has no signature, so the block's id serves as one. Tiller never checks it.
    signature = {"signature": block.text and block.id} if block.kind == "thinking" else {}
    return {"type": block.kind, block.kind: block.text, **signature}


def _delta(block: Block, kind: str, fields: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": f"{kind}_delta", **fields}}
