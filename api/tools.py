"""Converts OpenAI's messages and tools to a `Chat`."""

import json

from api.files import RequestFiles
from api.http import Json
from api.schemas import AllowedTools, ChatCompletion, Message, Tool
from modules.chat.chat import Chat
from modules.chat.effort import switched
from modules.errors import BadRequest


def chat_from(body: ChatCompletion, files: RequestFiles) -> Chat:
    tools, must_call = _callable_tools(body)
    if must_call and not tools:
        raise BadRequest("tool_choice", "a call is required, but there are no tools")
    last = body.messages[-1]
    is_begun_reply = last.role == "assistant" and not last.tool_calls
    return Chat(
        [_with_parsed_arguments(message) | {"content": files.text_of(message.content)} for message in body.messages],
        is_begun_reply if body.continue_final_message is None else body.continue_final_message,
        [tool.model_dump(exclude_none=True) for tool in tools],
        ({} if body.enable_thinking is None else switched(body.enable_thinking)) | body.chat_template_kwargs,
        must_call,
        one_call=not body.parallel_tool_calls,
        images=files.images,
    )


def _callable_tools(body: ChatCompletion) -> tuple[list[Tool], bool]:
    """Returns the tools that the model may call, and whether it must call one."""
    choice = body.tool_choice
    if isinstance(choice, str):
        return [] if choice == "none" else body.tools, choice == "required"
    allowed = choice.allowed_tools if isinstance(choice, AllowedTools) else None
    by_name = {tool.function.name: tool for tool in reversed(body.tools)}
    names = [tool.function.name for tool in (allowed.tools if allowed else [choice]) if isinstance(tool, Tool)]
    for name in names:
        if name not in by_name:
            raise BadRequest("tool_choice", f"{name!r} is not among the tools")
    return [by_name[name] for name in dict.fromkeys(names)], allowed is None or allowed.mode == "required"


def _with_parsed_arguments(message: Message) -> Json:
    fields = message.model_dump(exclude_none=True)
    for call in fields.get("tool_calls", ()):
        if isinstance(arguments := call["function"]["arguments"], str):
            try:
                call["function"]["arguments"] = json.loads(arguments or "{}")
            # An earlier reply may have been cut off inside a call, and the model should still see what it wrote.
            except (ValueError, RecursionError):
                call["function"]["arguments"] = {"arguments": arguments}
    return fields
