"""The Chat tab's layout. The transcript is drawn by static/chat.js, so that a token costs the same in any chat."""

from typing import Any

import gradio as gr

from modules.store.characters import Characters
from modules.ui.parts import Page, button, call, explained, fragment, script


def chat_tab(page: Page, characters: Characters) -> None:
    with gr.Row(elem_id="chat-tab"):
        with gr.Column(scale=4, min_width=300, elem_classes="main"):
            fragment("transcript")
            with gr.Row(elem_id="composer"):
                message = gr.Textbox(
                    label="Message",
                    show_label=False,
                    placeholder="Write a message",
                    max_lines=10,
                    scale=10,
                    container=False,
                    elem_id="message",
                    interactive=True,
                )
                button("Send", "chat.send", variant="primary", scale=0, elem_id="send")
                button("Stop", "chat.stop", scale=0, elem_id="chat-stop")
            with gr.Row(elem_classes="tools"):
                gr.Textbox(
                    label="Start the reply with",
                    show_label=False,
                    placeholder="Start the reply with…",
                    container=False,
                    scale=3,
                    elem_id="lead",
                    interactive=True,
                    max_lines=1,
                )
                button("Attach", "chat.attach", size="sm")
                button("Write my turn", "chat.impersonate", size="sm", min_width=110)
                button("Show prompt", "chat.showPrompt", size="sm", min_width=110)
        with gr.Column(scale=1, min_width=260, elem_classes="side"):
            with gr.Row():
                button("New chat", "chat.startNew", variant="secondary")
                button("Import", "chat.importChats")
            fragment("chat_list")
            _setup(page)
            _characters(page, characters)
    call(page.trigger("message"), "chat.takeMessage", outputs=[message])


def _setup(page: Page) -> None:
    with gr.Accordion("System prompt and persona", open=False, elem_id="chat-setup"):
        fields = [
            gr.Textbox(label="System prompt", lines=3, max_lines=12),
            gr.Textbox(label="Your name", max_lines=1),
            gr.Textbox(label="Persona", info="Who you are in this chat.", lines=2, max_lines=8),
        ]
    for field in fields:
        call(field.change, "chat.changeSetup", fields)
    call(page.trigger("setup"), "chat.takeSetup", outputs=fields)


def _characters(page: Page, characters: Characters) -> None:
    with gr.Accordion("Characters", open=False):
        chosen = gr.Dropdown([("New character", 0)], value=0, label="Character", interactive=True)
        button("Chat with character", "chat.begin", [chosen], variant="primary")
        name = gr.Textbox(label="Character's name", max_lines=1)
        description = gr.Textbox(label="Description", lines=3, max_lines=10)
        greeting = gr.Textbox(label="Greeting", lines=2, max_lines=8)
        save = gr.Button("Save character", size="md")
        with gr.Row():
            button("Import cards", "chat.importCards", size="sm")
            button("Export card", "chat.exportCard", [chosen], size="sm")
    fields = [name, description, greeting]

    @explained
    async def show(number: int | None) -> tuple[Any, str, str, str]:
        character = characters.get(number)
        menu = gr.update(choices=[("New character", 0), *characters.names()], value=number if character else 0)
        return (menu, character.name, character.description, character.first_mes) if character else (menu, "", "", "")

    @explained
    async def store(number: int, name: str, description: str, greeting: str) -> Any:
        return await show(characters.edit(number, name=name.strip(), description=description, first_mes=greeting))

    shown = {"inputs": chosen, "outputs": [chosen, *fields], "preprocess": False, "show_progress": "hidden"}
    chosen.input(show, **shown)
    page.load(show, **shown)
    page.trigger("characters")(show, js=script("chat.takeCharacter"), **shown)
    save.click(store, [chosen, *fields], [chosen, *fields], preprocess=False, show_progress="hidden")
