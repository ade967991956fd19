"""The joints between Gradio's components and the page's scripts."""

import json
from typing import Any

import gradio as gr

_MAIN = "import(new URL('ui/static/main.js', document.baseURI).href)"


def screen(name: str, options: object = None, **arguments: Any) -> Any:
    """An element that a script fills in. Gradio runs this as code, so no user's text goes here."""
    return gr.HTML(
        f'<div class="own" id="{name}"></div>',
        js_on_load=f"{_MAIN}.then((main) => main.mount('{name}', {json.dumps(options)}, trigger));",
        apply_default_css=False,
        padding=False,
        **arguments,
    )


def script(function: str, *arguments: str) -> str:
    """For a Gradio event whose inputs are `values`: a call of one of static/gradio_controls.js's functions."""
    return f"async (...values) => (await {_MAIN}).controls.{function}({', '.join(arguments)})"
