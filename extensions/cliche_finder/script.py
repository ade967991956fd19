"""Mines the user's own texts for overused phrases, and offers them as banned strings."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from modules.extensions.interface import Extension, Panel

from .mining import find_cliches


class Texts(BaseModel):
    texts: list[str]
    least_uses: int = Field(3, ge=2)


def routes(router: APIRouter) -> None:
    @router.post("/find")
    def find(body: Texts) -> list[dict[str, str | int]]:
        return [{"phrase": phrase, "uses": uses} for phrase, uses in find_cliches(body.texts, body.least_uses)]


def panel(page: Panel) -> None:
    import gradio as gr  # The worker loads this script too, and should not have to import Gradio.

    pasted = gr.Textbox(label="More text to search, besides your chats and notebooks", lines=3, max_lines=8)
    search = gr.Button("Find overused phrases")
    phrases = gr.CheckboxGroup(label="Overused phrases", choices=[])
    ban = gr.Button("Ban the ticked phrases")

    def offer(text: str) -> gr.CheckboxGroup:
        found = find_cliches([*page.saved_texts(), text])
        if not found:
            gr.Info("No phrase is used three times or more.")
        return gr.CheckboxGroup(choices=[(f"{phrase} ({uses})", phrase) for phrase, uses in found], value=[])

    def add(ticked: list[str], lines: str) -> str:
        return "\n".join(dict.fromkeys([*lines.splitlines(), *ticked]))

    search.click(offer, pasted, phrases)
    ban.click(add, [phrases, page.controls["banned_strings"]], page.controls["banned_strings"])


extension = Extension(panel=panel, routes=routes)
