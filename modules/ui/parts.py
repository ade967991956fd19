"""Small pieces that every tab is built from."""

import functools
import html
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from modules.errors import TillerError

STATIC = Path(__file__).with_name("static")


def fragment(name: str, **options: Any) -> Any:
    """Fixed markup that the page's script fills in. Gradio runs a template as code, so no user's text goes here."""
    return gr.HTML(
        (STATIC / f"{name}.html").read_text(encoding="utf-8"), js_on_load=None, apply_default_css=False, **options
    )


def script(function: str, *arguments: str) -> str:
    """JavaScript for a Gradio event, whose inputs are `values`. The page's script may still be loading."""
    listed = ", ".join([f"'{function}'", *arguments])
    return f"async (...values) => (await import('/ui/static/main.js')).run({listed})"


def call(event: Any, function: str, inputs: Sequence[Any] = (), outputs: Sequence[Any] = ()) -> Any:
    """Has a Gradio event run one of the script's functions, in the browser."""
    js = script(function, f"...values.slice(0, {len(inputs)})")
    return event(None, list(inputs), list(outputs), trigger_mode="multiple", js=js)


def button(label: str, function: str, inputs: Sequence[Any] = (), **options: Any) -> Any:
    component = gr.Button(label, **{"size": "md", "min_width": 72, **options})
    call(component.click, function, inputs)
    return component


class Page:
    """The events that belong to no visible control."""

    def __init__(self, blocks: Any) -> None:
        self.load = blocks.load
        self._triggers: dict[str, Any] = {}

    def trigger(self, name: str) -> Any:
        """The click of an unseen button, through which the script starts a Gradio event."""
        if name not in self._triggers:
            self._triggers[name] = gr.Button(name, elem_id=f"trigger-{name}", elem_classes="trigger", render=False)
        return self._triggers[name].click

    def render_triggers(self) -> None:
        """Outside the tabs, because Gradio builds a tab only when it is first opened."""
        for unseen in self._triggers.values():
            unseen.render()


def explained(handler: Callable[..., Any]) -> Callable[..., Any]:
    """Shows an async handler's error as a message. Gradio reads messages as HTML."""

    @functools.wraps(handler)
    async def guarded(*values: Any) -> Any:
        try:
            return await handler(*values)
        except TillerError as error:
            raise gr.Error(html.escape(str(error)), print_exception=False) from None

    return guarded
