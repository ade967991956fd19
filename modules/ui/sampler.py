"""The Sampler tab's layout: the settings and presets, beside the chart and the other ways to study them."""

import html
import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import gradio as gr

from modules.errors import BadRequest
from modules.extensions.interface import Panel
from modules.router.dependencies import MOST_TOKENS
from modules.services import Services
from modules.settings import listing
from modules.store.presets import RECOMMENDED
from modules.ui.comparison import comparison
from modules.ui.controls import control_for, control_updates
from modules.ui.parts import Page, button, call, explained, fragment, script

FIRST_PRESET = "Balanced"


def sampler_tab(page: Page, services: Services, saved_texts: Callable[[], list[str]]) -> None:
    with gr.Row(elem_id="sampler-tab"):
        with gr.Column(scale=2, min_width=300):
            with gr.Group():
                preset = gr.Dropdown(
                    services.presets.names(),
                    value=None,
                    label="Preset",
                    info=f"{RECOMMENDED} is there when the model's makers give settings.",
                    allow_custom_value=False,
                    interactive=True,
                )
                name = gr.Textbox(label="Save as", placeholder="A name for these settings", max_lines=1)
            with gr.Row():
                button("Save preset", "sampler.savePreset", [name], size="sm")
                button("Import presets", "sampler.importPresets", size="sm")
                button("Export preset", "sampler.exportPreset", [name], size="sm")
            controls = _controls(services)
        with gr.Column(scale=3, min_width=300, elem_id="studies"):
            fragment("chart")
            with gr.Accordion("Blind comparison", open=False):
                compared = comparison(page, services)
            with gr.Accordion("Dependency graph", open=False):
                prompt = gr.Textbox(
                    label="Prompt for the graph",
                    info="Shows which tokens the model had right before their predecessors were final.",
                )
                length = gr.Slider(4, MOST_TOKENS, 16, step=1, label="Tokens in the graph", interactive=True)
                button("Draw graph", "sampler.drawGraph", [prompt, length])
                fragment("graph")
            for title, extension in services.extensions.by_name.items():
                if extension.panel is not None:
                    with gr.Accordion(title, open=False), services.extensions.setting_up(title):
                        extension.panel(Panel(controls=controls, saved_texts=saved_texts))
    _wire(page, services, controls, preset, compared)


def _controls(services: Services) -> dict[str, Any]:
    fields, groups = services.extensions.settings_model.model_fields, defaultdict(list)
    for name, field in fields.items():
        groups[listing(field).group].append(name)
    controls: dict[str, Any] = {}
    for group, names in groups.items():
        with gr.Accordion(group, open=group == "Common") as section:
            call(section.expand, "sampler.sectionOpened")
            if group == "Order":
                fragment("order")
            controls |= {name: control_for(name, fields[name]) for name in names}
    return {name: controls[name] for name in fields}


def _wire(page: Page, services: Services, controls: dict[str, Any], preset: Any, compared: list[Any]) -> None:
    components = list(controls.values())
    named = f"Object.fromEntries({json.dumps(list(controls))}.map((name, place) => [name, values[place]]))"
    page.trigger("settings")(None, components, js=script("sampler.receive", named), trigger_mode="multiple")
    for name, component in controls.items():
        component.change(None, component, js=script("sampler.changed", json.dumps(name), "values[0]"))
    for name in ("sampler_priority", "banned_strings"):
        call(page.trigger(name), "sampler.takeValue", outputs=[controls[name]])

    def menus(chosen: str | None) -> list[Any]:
        names = services.presets.names()
        return [gr.update(choices=names, value=chosen), *(gr.update(choices=names) for _ in compared)]

    @explained
    async def choose(name: str) -> list[Any]:
        reading = services.read_settings({}, name)
        for warning in reading.warnings:
            gr.Warning(html.escape(warning))
        return [*menus(name), *control_updates(reading.settings)]

    async def restore() -> list[Any]:
        stored = services.preferences.get("settings", None)
        first = None if stored is not None else RECOMMENDED if RECOMMENDED in services.presets.names() else FIRST_PRESET
        try:
            settings = services.read_settings(stored or {}, first).settings
        except BadRequest as error:
            gr.Warning(html.escape(f"The saved settings cannot be used ({error}); these are the defaults."))
            settings = services.extensions.settings_model()
        return [*menus(first), *control_updates(settings)]

    async def follow_model() -> list[Any]:
        """Settings that the user has never touched follow the model's makers."""
        if services.preferences.get("settings", None) is None:
            return await restore()
        return [gr.update(choices=services.presets.names()) for _ in (preset, *compared)] + [gr.skip()] * len(
            components
        )

    shown = {"outputs": [preset, *compared, *components], "preprocess": False, "show_progress": "hidden"}
    for event in (page.load(restore, **shown), page.trigger("loaded")(follow_model, **shown)):
        event.then(None, components, js=script("sampler.replaced", named))
    for event in (
        preset.select(choose, preset, **shown),
        page.trigger("preset")(choose, preset, js=script("sampler.takeValue"), **shown),
    ):
        event.success(None, components, js=script("sampler.presetChosen", named))
