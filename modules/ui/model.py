"""The Model tab: load, unload, download, and how the loaded model is doing."""

import asyncio
import dataclasses
import html
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import APIRouter

from modules.drawing import time_plot
from modules.errors import BadRequest, Unavailable
from modules.loaders.contract import LoadOptions
from modules.loaders.downloads import Download, gguf_choices
from modules.loaders.estimate import memory_estimate
from modules.services import Services
from modules.ui.parts import Page, explained, fragment, script
from modules.ui.shared_routes import Json

_QUIET = {"preprocess": False, "show_progress": "hidden"}


def _whole_number(field: str, text: str, lowest: int) -> int | None:
    try:
        if not text.strip() or lowest <= int(text) <= 2**24:
            return int(text) if text.strip() else None
    except ValueError:
        pass
    raise BadRequest(field, f"should be empty, or a whole number from {lowest}")


class ModelTab:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._download: Download | None = None

    def build(self, page: Page) -> None:
        with gr.Row():
            with gr.Column(scale=2, min_width=300):
                self._loading(page)
                self._downloading()
            with gr.Column(scale=3, min_width=300):
                fragment("status")

    def _loading(self, page: Page) -> None:
        services = self._services
        with gr.Group():
            model = gr.Dropdown(
                [],
                label="Model to load",
                info="Those in the models folder and in Hugging Face's cache.",
                interactive=True,
            )
            options = [
                gr.Dropdown(
                    ["auto", "int8", "none", "nf4"],
                    label="Quantisation",
                    info="For safetensors models.",
                    interactive=True,
                ),
                gr.Textbox(label="Context size", placeholder="The model's, at most 8192", max_lines=1),
                gr.Textbox(label="GPU layers", info="For GGUF files.", placeholder="All", max_lines=1),
            ]
            estimate = gr.Textbox(label="Memory estimate", interactive=False)
        with gr.Row():
            load, unload = gr.Button("Load", variant="primary", size="md"), gr.Button("Unload", size="md")

        async def chosen(name: str | None, quantize: str, context: str, layers: str) -> tuple[LoadOptions, Json]:
            if name is None or name not in (*await services.model_names(), services.options.model):
                raise BadRequest("model", "choose one from the list")
            gpu_layers = _whole_number("GPU layers", layers, -1)
            changes: Json = {"quantize": quantize, "ctx_size": _whole_number("context size", context, 16)}
            changes["gpu_layers"] = -1 if gpu_layers is None else gpu_layers
            return dataclasses.replace(services.options_for(name), **changes), changes

        @explained
        async def estimated(*values: Any) -> str:
            return await asyncio.to_thread(memory_estimate, (await chosen(*values))[0]) if values[0] else ""

        @explained
        async def show(name: str | None) -> list[Any]:
            names = list(dict.fromkeys(filter(None, [*await services.model_names(), services.options.model])))
            name = next((each for each in (name, services.loaded.model, self._loaded_name()) if each in names), None)
            known = services.options_for(name) if name else services.options
            layers = "" if known.gpu_layers == -1 else str(known.gpu_layers)
            return [gr.update(choices=names, value=name), known.quantize, str(known.ctx_size or ""), layers]

        @explained
        async def load_chosen(*values: Any) -> None:
            load_options, changes = await chosen(*values)
            await asyncio.shield(services.load(load_options))
            services.preferences.set(f"model/{load_options.model}", changes)
            gr.Info(html.escape(f"Loaded {load_options.model}."))

        async def unload_model() -> None:
            services.router.unload()

        shown = {"inputs": model, "outputs": [model, *options], **_QUIET}
        downloaded = page.trigger("models")(show, js=script("model.takeDownloaded"), **shown)
        for event in (
            page.load(show, **shown).then,
            model.select(show, **shown).then,
            downloaded.then,
            options[0].select,
            options[1].blur,
        ):
            event(estimated, [model, *options], estimate, **_QUIET)
        load.click(load_chosen, [model, *options], **_QUIET)
        unload.click(unload_model, **_QUIET)

    def _downloading(self) -> None:
        with gr.Accordion("Download", open=True):
            repository = gr.Textbox(
                label="Name on Hugging Face", placeholder="HuggingFaceTB/SmolLM2-360M-Instruct", max_lines=1
            )
            file = gr.Dropdown([], label="File to download", visible=False, interactive=True)
            with gr.Row():
                start, cancel = gr.Button("Download", size="md"), gr.Button("Cancel download", size="md")
            fragment("download")

        @explained
        async def download(name: str, chosen: str | None) -> Any:
            if self._download is not None and self._download.outcome is None:
                raise BadRequest("download", f"{self._download.repository} is still being downloaded")
            name = name.strip().removeprefix("https://huggingface.co/").strip("/")
            choices = await asyncio.to_thread(gguf_choices, name)
            if len(choices) > 1 and chosen not in choices:
                gr.Info("Choose a file, then press Download again.")
                return gr.update(choices=choices, value=None, visible=True)
            self._download = Download(
                name, chosen if chosen in choices else "", Path(self._services.options.model_dir or "")
            )
            return gr.update(visible=len(choices) > 1)

        start.click(download, [repository, file], file, **_QUIET)
        cancel.click(lambda: self._download.cancel() if self._download else None, **_QUIET)

    def _loaded_name(self) -> str | None:
        try:
            return self._services.router.model.info.name
        except Unavailable:
            return None

    def routes(self) -> APIRouter:
        routes, router = APIRouter(prefix="/ui/model"), self._services.router

        @routes.post("/status")
        async def status() -> Json:
            try:
                info = router.model.info
                summary, how = info.name, f"{info.method}; context of {info.context_size}"
            except Unavailable as error:
                summary, how = str(error), ""
            steps, step, totals = list(router.statistics.steps), router.statistics.last_step, router.statistics.totals
            recent, download = steps[-32:], self._download
            return {
                "state": router.state,
                "summary": summary,
                "how": how,
                "rate": sum(count for _, count in recent) / sum(seconds for seconds, _ in recent) if recent else None,
                "running": step.running,
                "waiting": step.waiting,
                "cache": step.cache_used / step.cache_size if step.cache_size else None,
                "acceptance": totals["accepted_tokens"] / totals["drafted_tokens"]
                if totals["drafted_tokens"]
                else None,
                "plot": time_plot([1000 * seconds / count for seconds, count in steps[-200:]]),
                "download": download
                and {name: getattr(download, name) for name in ("done_bytes", "total_bytes", "outcome", "model")},
            }

        return routes
