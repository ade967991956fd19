"""Connects Gradio's components to the page's scripts."""

import json
from typing import Any

import gradio as gr

_MAIN = "import(new URL('ui/static/main.js', document.baseURI).href)"


def screen(name: str, options: object = None, **arguments: Any) -> Any:
    """Adds an empty element for a script to fill. Gradio runs its template as code, so never pass user text."""
    return gr.HTML(
        f'<div class="own" id="{name}"></div>',
        js_on_load=f"{_MAIN}.then((main) => main.mount('{name}', {json.dumps(options)}, trigger));",
        apply_default_css=False,
        padding=False,
        **arguments,
    )


def script(function: str, *arguments: str) -> str:
    """Returns JavaScript for a Gradio event that calls a `GradioControls` method. The event's inputs are `values`."""
    return f"async (...values) => (await {_MAIN}).controls.{function}({', '.join(arguments)})"
