"""The Model tab: load, unload, download, and how the loaded model is doing."""

import asyncio
import dataclasses
import html
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import APIRouter
from pydantic.fields import FieldInfo

from modules.drawing import time_plot
from modules.errors import BadRequest, Unavailable
from modules.loaders.contract import ModelInfo
from modules.loaders.downloads import Download, gguf_choices
from modules.loaders.estimate import memory_estimate
from modules.loaders.hub import HubName
from modules.loaders.options import LoadOptions, usage
from modules.services import Services
from modules.settings import choices
from modules.ui.parts import Page, explained, fragment, script
from modules.ui.shared_routes import Json
from modules.ui.template_editor import template_editor

_QUIET = {"preprocess": False, "show_progress": "hidden"}


def _control(field: FieldInfo) -> Any:
    offered = usage(field)
    common = {"label": offered.label, "info": field.description, "interactive": True}
    if listed := choices(field.annotation):
        return gr.Dropdown(listed, **common)
    return gr.Textbox(placeholder=offered.default_text.capitalize(), max_lines=1, **common)


def _shown(field: FieldInfo, value: Any) -> str:
    """A box is empty at the default, which its placeholder explains."""
    return "" if value == field.default and not choices(field.annotation) else str(value)


def _with_typed(options: LoadOptions, texts: Sequence[str]) -> LoadOptions:
    fields = LoadOptions.per_model_fields()
    try:
        return options.changed(
            {name: text.strip() or field.default for (name, field), text in zip(fields.items(), texts, strict=True)}
        )
    except BadRequest as error:
        raise BadRequest(str(usage(fields[error.field]).label), error.problem) from None


class ModelTab:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._download: Download | None = None
        self._is_draft_download = False

    def build(self, page: Page) -> None:
        with gr.Row():
            with gr.Column(scale=2, min_width=300):
                after_loading = self._loading(page)
                self._offering([page.load, page.trigger("loaded"), *after_loading])
                self._downloading()
            with gr.Column(scale=3, min_width=300):
                fragment("status")
                template_editor(self._services, after_loading)

    def _loading(self, page: Page) -> list[Callable[..., Any]]:
        """Returns the events that follow a change of the model."""
        services, fields = self._services, LoadOptions.per_model_fields()
        with gr.Group():
            model = gr.Dropdown(
                [],
                label="Model to load",
                info="From the models folder and Hugging Face's cache. The options apply when you press Load.",
                interactive=True,
            )
            options = [_control(field) for field in fields.values()]
            estimate = gr.Textbox(label="Memory estimate", interactive=False)
        with gr.Row():
            load, unload = gr.Button("Load", variant="primary", size="md"), gr.Button("Unload", size="md")

        async def chosen(name: str | None, *texts: str) -> LoadOptions:
            if name is None or name not in (*await services.model_names(), services.options.model):
                raise BadRequest("model", "choose one from the list")
            return _with_typed(services.options_for(name), texts)

        @explained
        async def estimated(*values: Any) -> str:
            return await asyncio.to_thread(memory_estimate, await chosen(*values)) if values[0] else ""

        @explained
        async def show(name: str | None) -> list[Any]:
            names = list(dict.fromkeys(filter(None, [*await services.model_names(), services.options.model])))
            loaded = self._loaded()
            name = next((each for each in (name, services.loaded.model, loaded and loaded.name) if each in names), None)
            known = services.options_for(name) if name else services.options
            texts = [_shown(field, getattr(known, option)) for option, field in fields.items()]
            return [gr.update(choices=names, value=name), *texts]

        @explained
        async def load_chosen(*values: Any) -> None:
            load_options = await chosen(*values)
            info = await asyncio.shield(services.switch(load_options))
            services.remember_options(load_options)
            gr.Info(html.escape(f"Loaded {load_options.model}."))
            if info.context_size < (load_options.ctx_size or 0):
                gr.Warning(f"Its context is {info.context_size}, the most that it is made for.")

        async def unload_model() -> None:
            services.router.unload()

        shown = {"inputs": model, "outputs": [model, *options], **_QUIET}
        downloaded = page.trigger("models")(show, js=script("model.takeDownloaded"), **shown)
        for event in (
            page.load(show, **shown).then,
            model.select(show, **shown).then,
            downloaded.then,
            *(control.select if isinstance(control, gr.Dropdown) else control.blur for control in options),
        ):
            event(estimated, [model, *options], estimate, **_QUIET)
        return [load.click(load_chosen, [model, *options], **_QUIET).then, unload.click(unload_model, **_QUIET).then]

    def _offering(self, events: list[Callable[..., Any]]) -> None:
        offer = gr.Button(visible=False, size="md")

        def offered() -> Any:
            name = (info := self._loaded()) and info.missing_draft_model
            label = f"Write the same text faster: download the draft model {name} and load again"
            return gr.update(value=label, visible=bool(name), interactive=True)

        @explained
        async def accepted() -> None:
            if (info := self._loaded()) and (name := HubName.parse(info.missing_draft_model or "")):
                gr.Info(html.escape(await asyncio.shield(self._add_draft_model(name, info))))

        busy = offer.click(
            lambda: gr.update(value="Getting the draft model…", interactive=False), None, offer, **_QUIET
        )
        for event in (*events, busy.then(accepted, **_QUIET).then):
            event(offered, outputs=offer, **_QUIET)

    async def _add_draft_model(self, name: HubName, info: ModelInfo) -> str:
        """It waits for running replies, and leaves alone a model that has been loaded meanwhile."""
        services, download = self._services, self._start_download(name, is_draft=True)
        while download.outcome is None or (download.model and services.router.has_work):
            await asyncio.sleep(0.2)
        if download.model is None or self._loaded() is not info:
            return download.outcome
        draft_model = (await services.switch(services.loaded)).draft_model
        return (
            f"{info.name} now has the draft model {draft_model}." if draft_model else f"{download.model} does not fit."
        )

    def _start_download(self, name: HubName, is_draft: bool = False) -> Download:
        if self._download is not None and self._download.outcome is None:
            raise BadRequest("download", f"{self._download.name.repository} is still being downloaded")
        self._download = Download(name, Path(self._services.options.model_dir or ""))
        self._is_draft_download = is_draft
        return self._download

    def _download_status(self) -> Json | None:
        if (download := self._download) is None:
            return None
        facts = {name: getattr(download, name) for name in ("done_bytes", "total_bytes", "outcome", "model")}
        return facts | {"model": None} if self._is_draft_download else facts  # so that the chosen model stays chosen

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
        async def download(typed: str, chosen: str | None) -> Any:
            if (name := HubName.parse(typed or "")) is None:
                raise BadRequest("Name on Hugging Face", "should be like owner/repository, or its address")
            files = await asyncio.to_thread(gguf_choices, name)
            if len(files) > 1 and chosen not in files:
                gr.Info("Choose a file, then press Download again.")
                return gr.update(choices=files, value=None, visible=True)
            name = dataclasses.replace(name, file=chosen) if chosen and chosen in files else name
            self._start_download(name)
            return gr.update(visible=len(files) > 1)

        start.click(download, [repository, file], file, **_QUIET)
        cancel.click(lambda: self._download.cancel() if self._download else None, **_QUIET)

    def _loaded(self) -> ModelInfo | None:
        try:
            return self._services.router.model.info
        except Unavailable:
            return None

    def routes(self) -> APIRouter:
        routes, router = APIRouter(prefix="/ui/model"), self._services.router

        @routes.post("/status")
        async def status() -> Json:
            try:
                info = router.model.info
                summary, how = info.name, f"{info.method}; context of {info.context_size}"
                how += f"; draft model {info.draft_model}" if info.draft_model else ""
            except Unavailable as error:
                summary, how = str(error), ""
            steps, step, totals = list(router.statistics.steps), router.statistics.last_step, router.statistics.totals
            recent = steps[-32:]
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
                "download": self._download_status(),
            }

        return routes
