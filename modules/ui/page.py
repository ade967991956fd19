"""Puts the tabs together and mounts them on the server."""

import gradio as gr
from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.staticfiles import StaticFiles

from modules.services import Services
from modules.ui.chat import chat_tab
from modules.ui.chat_actions import ChatActions
from modules.ui.chat_routes import chat_routes
from modules.ui.gradio_guard import GradioGuard
from modules.ui.model import ModelTab
from modules.ui.notebook import notebook_tab
from modules.ui.notebook_actions import NotebookActions
from modules.ui.notebook_routes import notebook_routes
from modules.ui.parts import STATIC, Page, fragment
from modules.ui.sampler import sampler_tab
from modules.ui.sampler_routes import sampler_routes

_HEAD = '<link rel="stylesheet" href="/ui/static/page.css"><script type="module" src="/ui/static/main.js"></script>'


def mount_page(app: FastAPI, services: Services) -> None:
    chats, notebooks, model = ChatActions(services), NotebookActions(services), ModelTab(services)
    with gr.Blocks(title="Tiller", analytics_enabled=False, fill_width=True) as blocks:
        page = Page(blocks)
        fragment("header")
        with gr.Tabs():
            with gr.Tab("Chat"):
                chat_tab(page, chats.characters)
            with gr.Tab("Notebook"):
                notebook_tab()
            with gr.Tab("Sampler"):
                sampler_tab(page, services, lambda: chats.chats.all_texts() + notebooks.notebooks.all_texts())
            with gr.Tab("Model"):
                model.build(page)
        page.render_triggers()
    blocks.queue(default_concurrency_limit=None)
    # Gradio has no option for these. Its idle queue would wake a thousand times a second, on the model's cores.
    blocks._queue.sleep_when_free, blocks._queue.progress_update_sleep_when_free = 0.05, 0.5  # noqa: SLF001
    for routes in (chat_routes(services, chats), notebook_routes(notebooks), sampler_routes(services), model.routes()):
        app.include_router(routes, include_in_schema=False)
    app.mount("/ui/static", StaticFiles(directory=STATIC))
    theme = gr.themes.Default(
        primary_hue="teal",
        neutral_hue="stone",
        font=["system-ui", "sans-serif"],
        font_mono=["ui-monospace", "monospace"],
    ).set(
        block_info_text_color="*neutral_500",
        block_title_text_color="*neutral_700",
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_hover="*primary_800",
    )
    gr.mount_gradio_app(
        app,
        blocks,
        "/",
        theme=theme,
        head=_HEAD,
        footer_links=[],
        favicon_path=str(STATIC / "icon.svg"),
        ssr_mode=False,
        enable_monitoring=False,
        run_history=False,
        app_kwargs={"middleware": [Middleware(GradioGuard)]},
    )
