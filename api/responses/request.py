"""The schema of a Responses request, and its translation to a chat completion."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from api.http import Json
from api.schemas import ANY_CASE, MOST_LOGPROBS, MOST_MESSAGES, Dialect, as_parts, unsupported_tool
from modules.errors import BadRequest
from modules.sampling.effects import Ignored
from modules.settings import Many, validated


class Part(BaseModel):
    type: Literal[
        "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image", "input_file"
    ]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    filename: str | None = None
    file_data: str | None = None


_Parts = Annotated[Many[Part], as_parts("input_text")]


class Message(BaseModel):
    type: Literal["message"]
    role: Annotated[Literal["system", "developer", "user", "assistant"], ANY_CASE]
    content: _Parts


class Call(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutput(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Parts


class Thought(BaseModel):
    type: Literal["reasoning"]
    content: _Parts = []
    summary: _Parts = []


class Items(BaseModel):
    input: Many[Annotated[Message | Call | CallOutput | Thought, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MOST_MESSAGES
    )


class Tool(BaseModel):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = None


class ToolChoice(Tool):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Tool] = []


class Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json | None = Field(None, alias="schema")


class TextOptions(BaseModel):
    format: Format | None = None
    verbosity: str | None = None


class Reasoning(BaseModel):
    effort: str | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class Body(Dialect, BaseModel):
    input: Annotated[Many[Json], BeforeValidator(_as_items, str | list[Json])] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: Many[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Many[str] = []
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    prompt_cache_key: Any = Field(None, description="Prompts are cached without it.")

    def as_chat(self, items: list[Json]) -> Json:
        """Translates the request to a chat completion. `items` includes those of the earlier responses."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        functions, wanted = _functions(self.tools), self.text.format
        return {
            "messages": system + _messages(items),
            "max_tokens": self.max_output_tokens,
            "tools": functions,
            "tool_choice": self._choice() if functions or not self.tools else "auto",
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": wanted and {"type": wanted.type, "json_schema": {"schema": wanted.schema_}},
            "reasoning_effort": self.reasoning.effort,
            "truncation_length": 2**31 if self.truncation == "auto" else None,
            "logprobs": "message.output_text.logprobs" in self.include,
            "top_logprobs": self.top_logprobs,
        }

    def left_out(self) -> list[Ignored]:
        ignored = [unsupported_tool(tool.type) for tool in self.tools if tool.type != "function"]
        if self.text.verbosity not in (None, "medium"):
            ignored.append(Ignored("text.verbosity", "unsupported", "ask for a length in the instructions"))
        return ignored

    def _choice(self) -> str | Json:
        if isinstance(choice := self.tool_choice, str):
            return choice
        if choice.type == "allowed_tools":
            return {"type": choice.type, choice.type: {"mode": choice.mode, "tools": _functions(choice.tools)}}
        return next(iter(_functions([choice])), "auto")


def _functions(tools: Iterable[Tool]) -> list[Json]:
    fields = {"name", "description", "parameters"}
    return [{"function": tool.model_dump(include=fields)} for tool in tools if tool.type == "function"]


def _content(parts: list[Part]) -> list[Json]:
    return list(map(_part, parts))


def _part(part: Part) -> Json:
    if part.type == "input_file":
        return {"type": "file", "file": {"filename": part.filename, "file_data": part.file_data}}
    if part.type != "input_image":
        return {"type": "text", "text": part.text or part.refusal}
    if not part.image_url:
        raise BadRequest("input", "an image needs an image_url with a data URL, since Tiller keeps no files")
    return {"type": "image_url", "image_url": part.image_url}


def _messages(items: list[Json]) -> list[Json]:
    """Converts items to chat messages. Consecutive thinking, text and calls merge into one assistant message."""
    messages: list[Json] = []
    for item in validated(Items, {"input": [{"type": "message", **item} for item in items]}).input:
        if isinstance(item, CallOutput):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
            continue
        if isinstance(item, Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": _content(item.content)})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        turn = messages[-1]
        if isinstance(item, Message):
            turn["content"] += _content(item.content)
        elif isinstance(item, Call):
            function = {"name": item.name, "arguments": item.arguments}
            turn.setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
        elif thought := "".join(part.text for part in item.content or item.summary):
            turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
    return messages
