"""Formats one choice of a chat completion as an OpenAI message, or as its streamed deltas."""

import uuid

from api.http import Json
from modules.chat.events import Arguments, CallBegun, CallBroken, Content, Thinking, ToolCall
from modules.chat.reader import ReplyReader
from modules.chat.syntax import ReplyFormat
from modules.router.generation import Piece


class MessageWriter:
    def __init__(self, reply: ReplyFormat, streams_arguments: bool) -> None:
        self.reader, self._one_call, self._streams_arguments = ReplyReader(reply), reply.one_call, streams_arguments
        self.complete_calls = 0
        self._index = -1
        # After a malformed call, the content that follows has already been sent as the call's arguments.
        self._repeats_a_call = False

    def write(self, piece: Piece, streamed: bool) -> Json:
        ending = piece.ending
        events = self.reader.finish(piece.text, ending.reason != "stop") if ending else self.reader.feed(piece.text)
        thinking, content, calls = "", "", list[Json]()
        for event in events:
            if isinstance(event, Thinking):
                thinking += event.text
            elif isinstance(event, Content):
                content += "" if self._repeats_a_call else event.text
            elif not (self._one_call and self.complete_calls):
                self._add(event, calls, streamed)
        message: Json = {"content": content}
        if not streamed:
            message = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        return message | {
            key: value for key, value in (("reasoning_content", thinking), ("tool_calls", calls)) if value
        }

    def _add(self, event: CallBegun | Arguments | ToolCall | CallBroken, calls: list[Json], streamed: bool) -> None:
        self.complete_calls += isinstance(event, ToolCall)
        if not (streamed and self._streams_arguments):
            calls += [self._call(event.name, event.arguments, streamed)] if isinstance(event, ToolCall) else []
        elif isinstance(event, CallBegun):
            calls.append(self._call(event.name, "", streamed))
        elif isinstance(event, Arguments):
            calls += [] if calls else [{"index": self._index, "function": {"arguments": ""}}]
            calls[-1]["function"]["arguments"] += event.text
        else:
            self._repeats_a_call = isinstance(event, CallBroken)

    def _call(self, name: str, arguments: str, streamed: bool) -> Json:
        self._index += 1
        call = {
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        return call | ({"index": self._index} if streamed else {})
