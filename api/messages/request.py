"""The schema of a Messages request, and its translation to a chat completion."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from api.http import Json
from api.schemas import ANY_CASE, MOST_MESSAGES, Dialect, as_parts, unsupported_tool
from modules.errors import BadRequest
from modules.sampling.effects import Ignored
from modules.settings import Many


class Text(BaseModel):
    type: Literal["text"]
    text: str


class Source(BaseModel):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class Attachment(BaseModel):
    type: Literal["image", "document"]
    source: Source
    title: str | None = None
    context: str | None = None


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[Annotated[Text | Attachment, Field(discriminator="type")]], as_parts("text")] = []
    is_error: bool | None = False


class Thought(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_Block = Annotated[Text | Attachment | ToolUse | ToolResult | Thought, Field(discriminator="type")]


class Message(BaseModel):
    role: Annotated[Literal["user", "assistant", "system"], ANY_CASE]
    content: Annotated[Many[_Block], as_parts("text")]


class Tool(BaseModel):
    type: Annotated[str, BeforeValidator(lambda kind: kind or "custom")] = "custom"
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Json | None = None


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = False


class Thinking(BaseModel):
    type: str
    budget_tokens: int | None = Field(None, ge=0)


class Format(BaseModel):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class Output(BaseModel):
    format: Format | None = None
    effort: str | None = None


class Body(Dialect, BaseModel):
    messages: Many[Message] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: Annotated[Many[Text], as_parts("text")] = []
    stop_sequences: Many[str] | None = None
    tools: Many[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: Output = Output()

    def as_chat(self) -> Json:
        system = [{"role": "system", "content": _parts(self.system)}] if self.system else []
        choice, thinking, wanted = self.tool_choice, self.thinking, self.output_config.format
        choices: dict[str, Any] = {"any": "required", "tool": {"function": {"name": choice.name}}}
        return {
            "messages": system + [each for message in self.messages for each in _messages(message)],
            "stop": self.stop_sequences,
            "tools": [
                {"function": {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}}
                for tool in self.tools
                if tool.type == "custom"
            ],
            "tool_choice": choices.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "enable_thinking": thinking and thinking.type != "disabled",
            "reasoning_budget": thinking and thinking.budget_tokens,
            "reasoning_effort": None if thinking and thinking.type == "disabled" else self.output_config.effort,
            "json_schema": wanted and wanted.schema_,
        }

    def left_out(self) -> list[Ignored]:
        return [unsupported_tool(tool.type) for tool in self.tools if tool.type != "custom"]


def _parts(blocks: Iterable[Text | Attachment]) -> list[Json]:
    return [part for block in blocks for part in _parts_of(block)]


def _parts_of(block: Text | Attachment) -> list[Json]:
    if isinstance(block, Text):
        return [{"type": "text", "text": block.text}]
    source = block.source
    if block.type == "image":
        return [{"type": "image_url", "image_url": source.url or f"data:{source.media_type};base64,{source.data}"}]
    if source.type == "base64":
        notes = [{"type": "text", "text": block.context}] if block.context else []
        return [*notes, {"type": "file", "file": {"filename": block.title, "file_data": source.data}}]
    if source.type != "text":
        raise BadRequest(
            "messages", "a document's source should have the type text or base64; the server fetches no URL"
        )
    return [{"type": "text", "text": text} for text in (block.title, block.context, source.data) if text]


def _messages(message: Message) -> Iterator[Json]:
    blocks = message.content
    results = [block for block in blocks if isinstance(block, ToolResult)]
    for result in results:
        parts = [{"type": "text", "text": "Error:"}] * bool(result.is_error) + _parts(result.content)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": parts}
    if len(results) < len(blocks) or not results:
        calls = [
            {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
            for block in blocks
            if isinstance(block, ToolUse)
        ]
        yield {
            "role": message.role,
            "content": _parts(block for block in blocks if isinstance(block, Text | Attachment)),
            "reasoning_content": "".join(block.thinking for block in blocks if isinstance(block, Thought)) or None,
            "tool_calls": calls or None,
        }
