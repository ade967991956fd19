"""The Notebook tab's layout. The editor is static/notebook.js's, so that a token costs the same in any text."""

import gradio as gr

from modules.ui.parts import button, call, fragment


def notebook_tab() -> None:
    with gr.Row(elem_id="notebook-tab"):
        with gr.Column(scale=4, min_width=300, elem_classes="main"):
            fragment("editor")
            with gr.Row(elem_classes="tools"):
                button("Generate", "notebook.generate", variant="primary", elem_id="generate", min_width=100)
                button("Stop", "notebook.stop", elem_id="notebook-stop")
                button("Undo", "notebook.undo")
                button("Retry", "notebook.retry")
                button("Replay", "notebook.replay")
                button("Ban selection", "notebook.banSelection", min_width=130)
            fragment("continuations")
        with gr.Column(scale=1, min_width=260, elem_classes="side"):
            button("New notebook", "notebook.startNew")
            fragment("notebook_list")
            with gr.Group():
                count = gr.Slider(
                    1, 4, 1, step=1, label="Continuations", info="Written side by side.", interactive=True
                )
                colours = gr.Checkbox(
                    label="Colour tokens by probability", info="Click one for its alternatives (Alt+A at the cursor)."
                )
            with gr.Accordion("History", open=True):
                fragment("tree")
    call(count.change, "notebook.setCount", [count])
    call(colours.change, "notebook.setColours", [colours])
