"""Plays two presets on one prompt without saying which is which, and keeps the score."""

import html
import random
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import gradio as gr

from modules.chat.chat import Chat
from modules.chat.folding import Folding
from modules.errors import BadRequest, TillerError
from modules.services import Services
from modules.ui.jobs import page_request
from modules.ui.parts import Page

_TOKENS = 200


def comparison(page: Page, services: Services) -> list[Any]:
    """Returns its menus of presets."""
    names = services.presets.names()
    with gr.Row():
        menus = [
            gr.Dropdown(names, value=None, label=label, interactive=True, min_width=140)
            for label in ("First preset", "Second preset")
        ]
    prompt = gr.Textbox(label="Prompt to compare on", lines=2)
    play = gr.Button("Compare", variant="primary", size="md")
    with gr.Row():
        replies = [
            gr.Textbox(label=label, lines=6, interactive=False, min_width=200) for label in ("Reply A", "Reply B")
        ]
    with gr.Row():
        votes = [gr.Button(label, size="md", min_width=90) for label in ("A is better", "A tie", "B is better")]
    score = gr.Textbox(label="Score", interactive=False)
    hidden_order = gr.Textbox(visible=False)  # gr.State would hold a connection open, and a browser allows only six

    async def write(first: str | None, second: str | None, text: str) -> AsyncIterator[tuple[Any, ...]]:
        try:
            if not (first and second and first != second and text.strip()):
                raise BadRequest("comparison", "it needs two different presets and a prompt")
            order, texts, chat = random.sample([first, second], 2), ["", ""], Chat([{"role": "user", "content": text}])
            for side, preset in enumerate(order):
                settings = services.read_settings({"max_tokens": _TOKENS, "buffer_tokens": 8}, preset).settings
                with await services.router.start(page_request(services.router, chat, settings)) as generation:
                    folding = Folding(generation.prepared[0].prompt.reply_format)
                    async for piece in generation.pieces():
                        texts[side] += folding.feed(piece.text, piece.ending is not None)
                        yield *texts, ""
            yield *texts, "\n".join(order)
        except TillerError as error:
            raise gr.Error(html.escape(str(error)), print_exception=False) from None

    def table() -> str:
        results = services.preferences.get("comparisons", [])
        return "\n".join(
            f"{first} {wins} : {losses} {second} (ties: {ties})" for first, second, wins, ties, losses in results
        )

    def vote(verdict: int, names: str) -> tuple[str, str]:
        if len(order := (names or "").split("\n")) != 2:
            raise gr.Error("Compare two presets first, and wait for both replies.", print_exception=False)
        pair = sorted(order)
        with services.database.transaction():
            results = services.preferences.get("comparisons", [])
            if not any(row[:2] == pair for row in results):
                results.append([*pair, 0, 0, 0])
            next(row for row in results if row[:2] == pair)[2 + (verdict if order == pair else 2 - verdict)] += 1
            services.preferences.set("comparisons", results)
        return f"A was {order[0]}, B was {order[1]}.\n{table()}", ""

    play.click(write, [*menus, prompt], [*replies, hidden_order], show_progress="hidden")
    for verdict, component in enumerate(votes):
        component.click(partial(vote, verdict), hidden_order, [score, hidden_order], show_progress="hidden")
    page.load(table, outputs=score, show_progress="hidden")
    return menus
