"""The Model tab's editor for the loaded model's chat template, with the prompt that it makes."""

import asyncio
import html
from collections.abc import Callable
from typing import Any

import gradio as gr

from modules.chat.built_in import built_in_templates
from modules.chat.chat import Chat
from modules.chat.format import ChatFormat
from modules.errors import BadRequest, TillerError, Unavailable
from modules.services import Services
from modules.template_choices import OWN
from modules.ui.parts import explained

_OWN_NAME = "The model's own"
_SAMPLE = (
    ("system", "You are a ferryman."),
    ("user", "When do we cross?"),
    ("assistant", "At dusk."),
    ("user", "Why so late?"),
)
_QUIET = {"preprocess": False, "show_progress": "hidden"}


def template_editor(services: Services, after_loading: list[Callable[..., Any]]) -> None:
    """`after_loading` are the events after which another model may be loaded."""
    built_in = built_in_templates()
    with gr.Accordion("Chat template", open=False, elem_id="chat-template") as section:
        with gr.Row():
            start = gr.Dropdown([_OWN_NAME, *built_in], value=None, label="Start from", interactive=True)
            state = gr.Textbox(label="In use", interactive=False)
        with gr.Row():
            editor = gr.Textbox(label="Template", info="Jinja, as in a tokenizer's files.", lines=14, max_lines=14)
            preview = gr.Textbox(
                label="Prompt for a sample chat",
                info="It follows as you type.",
                lines=14,
                max_lines=14,
                interactive=False,
            )
        use = gr.Button("Use this template", variant="primary", size="md")

    def own_source() -> str:
        return ChatFormat(services.router.model.vocabulary).source

    def in_use() -> tuple[str, str]:
        try:
            model = services.router.model
        except Unavailable as error:
            return str(error), ""
        source = model.prompts.chat_format.source
        names = {text: name for name, text in built_in.items()} | {own_source(): "Its own template"}
        return f"{names.get(source, 'Your template')}, for {model.info.name}", source

    def refreshed() -> tuple[None, str, str]:
        return None, *in_use()

    def previewed(source: str) -> str:
        try:
            chat_format = ChatFormat(services.router.model.vocabulary, source or None)
            prompt = chat_format.render(Chat([{"role": role, "content": text} for role, text in _SAMPLE])).text
        except TillerError as error:
            return str(error)
        if source and chat_format.failure:
            return f"This template does not work: {chat_format.failure}"
        return "".join(f"This template {problem}\n\n" for problem in chat_format.problems) + prompt

    @explained
    async def chosen(name: str) -> str:
        return built_in.get(name) or await asyncio.to_thread(own_source)

    @explained
    async def use_edited(source: str) -> None:
        model = services.router.model
        source = OWN if not source.strip() or source == await asyncio.to_thread(own_source) else source
        prompts = await asyncio.to_thread(model.prompts_with, source or None)
        if source and prompts.chat_format.failure:
            raise BadRequest("Template", f"it does not work: {prompts.chat_format.failure}")
        services.templates.remember(model.info.name, source)
        model.prompts = prompts
        gr.Info(html.escape(f"Chats with {model.info.name} now use this template."))

    for event in (section.expand, *after_loading):
        event(refreshed, outputs=[start, state, editor], **_QUIET)
    start.select(chosen, start, editor, **_QUIET)
    editor.change(previewed, editor, preview, trigger_mode="always_last", **_QUIET)
    use.click(use_edited, editor, **_QUIET).success(refreshed, outputs=[start, state, editor], **_QUIET)
