"""OpenAI's messages and tools, as a chat that any template can render."""

import json
from typing import Any

from api.http import Json
from api.schemas import ChatCompletion, Message, Tool
from modules.errors import BadRequest
from modules.text.chat_template import Chat

_INSTRUCTIONS = """You can call these tools:
{tools}
To call one, reply with:
<tool_call>{{"name": "the tool's name", "arguments": {{...}}}}</tool_call>"""


def callable_tools(body: ChatCompletion) -> list[Tool]:
    if isinstance(body.tool_choice, Tool):
        name = body.tool_choice.function.name
        if named := [tool for tool in body.tools if tool.function.name == name]:
            return named[:1]
        raise BadRequest("tool_choice", f"{name!r} is not among the tools")
    if body.tool_choice == "required" and not body.tools:
        raise BadRequest("tool_choice", "a call is required, but there are no tools")
    return [] if body.tool_choice == "none" else body.tools


def forced_call_schema(body: ChatCompletion) -> Json | None:
    if body.tool_choice in ("none", "auto"):
        return None
    tools = callable_tools(body)
    blank = {"type": "object", "additionalProperties": False}
    return {
        "$defs": {
            f"t{n}": _rebased(tool.function.parameters or blank, f"#/$defs/t{n}") for n, tool in enumerate(tools)
        },
        "anyOf": [
            {
                "type": "object",
                "properties": {"name": {"const": tool.function.name}, "arguments": {"$ref": f"#/$defs/t{n}"}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for n, tool in enumerate(tools)
        ],
    }


def _rebased(node: Any, root: str) -> Any:
    """A schema's references to itself must follow it into the larger schema."""
    if isinstance(node, dict):
        return {
            key: root + value[1:] if key == "$ref" and str(value).startswith("#") else _rebased(value, root)
            for key, value in node.items()
        }
    return [_rebased(item, root) for item in node] if isinstance(node, list) else node


def chat_from(body: ChatCompletion, template_knows_tools: bool) -> Chat:
    messages = [_with_parsed_arguments(message) for message in body.messages]
    tools = [tool.model_dump(exclude_none=True) for tool in callable_tools(body)]
    if not template_knows_tools:
        messages, tools = _spelt_out(messages, tools), []
    last = body.messages[-1]
    is_begun_reply = last.role == "assistant" and not last.tool_calls
    continues = is_begun_reply if body.continue_final_message is None else body.continue_final_message
    thinking = {} if body.enable_thinking is None else {"enable_thinking": body.enable_thinking}
    return Chat(messages, continues, tools, thinking | body.chat_template_kwargs)


def _with_parsed_arguments(message: Message) -> Json:
    fields = message.model_dump(exclude_none=True)
    for call in fields.get("tool_calls", ()):
        if isinstance(arguments := call["function"]["arguments"], str):
            try:
                call["function"]["arguments"] = json.loads(arguments or "{}")
            except (ValueError, RecursionError):
                raise BadRequest(
                    "messages", f"the arguments of a call of {call['function']['name']} are not JSON"
                ) from None
    return fields


def _spelt_out(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Tools, calls and results as plain text, for a template that has no place for them."""
    plain = []
    for message in messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls", ())]
        message["content"] += "".join(f"<tool_call>{call}</tool_call>" for call in calls)
        is_result = message["role"] == "tool"
        plain.append(
            {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
            if is_result
            else message
        )
    if tools:
        text = _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
        if plain[0]["role"] == "system":
            text = f"{plain.pop(0)['content']}\n\n{text}"
        plain.insert(0, {"role": "system", "content": text})
    return plain
