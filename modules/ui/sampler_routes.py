"""The routes that the Sampler tab's script calls."""

import dataclasses
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel

from modules.drawing import dependency_graph
from modules.router.dependencies import find_dependencies
from modules.router.request import Request as GenerationRequest
from modules.router.token_views import TokenViews
from modules.sampling import stages
from modules.services import Reading, Services
from modules.store.presets import preset_text
from modules.ui.controls import fields_from
from modules.ui.shared_routes import Json


class Controls(BaseModel):
    values: dict[str, Any] = {}  # as the controls hold them
    remember: bool = False
    name: str = ""


class Question(Controls):
    prompt: list[int]
    reply: list[int]
    fixed: dict[str, Any]


class Graph(BaseModel):
    prompt: str
    tokens: int


def sampler_routes(services: Services) -> APIRouter:
    routes, model = APIRouter(prefix="/ui/sampler"), services.extensions.settings_model

    def read(body: Controls, **fixed: Any) -> Reading:
        return services.read_settings(fields_from(body.values, model) | fixed)

    def changed_fields(reading: Reading) -> Json:
        fields = reading.settings.model_dump(mode="json", exclude_defaults=True)
        return fields | ({"seed": str(fields["seed"])} if abs(fields.get("seed", 0)) > 2**53 else {})  # for JavaScript

    @routes.post("/check")
    async def check(body: Controls) -> Json:
        reading = read(body)
        order = stages.in_order(services.extensions.stage_kinds, reading.settings)
        running = stages.running(services.extensions.stage_kinds, reading.settings)
        if body.remember:
            # What belongs to an extension that is off today is kept for the day that it is on again.
            absent = {k: v for k, v in services.preferences.get("settings", {}).items() if k not in model.model_fields}
            services.preferences.set("settings", absent | changed_fields(reading))
        return {
            "fields": changed_fields(reading),
            "ignored": [dataclasses.asdict(each) for each in reading.ignored],
            "order": [(kind.name, kind in running) for kind in order if kind.name not in stages.STEERING],
        }

    @routes.post("/what-if")
    async def what_if(body: Question) -> Json:
        has_own_seed = str(body.values.get("seed", "")).strip() not in ("", "-1")
        fixed = {name: value for name, value in body.fixed.items() if name != "seed" or not has_own_seed}
        request = GenerationRequest([body.prompt], read(body, **fixed).settings, origin="page")
        outcome, vocabulary = await services.what_if.ask(request, body.reply), services.router.model.vocabulary
        special = [token for stage in outcome.trace for token, _ in stage.top if token in vocabulary.special]
        return TokenViews(vocabulary).trace(outcome.cursor, outcome.token, outcome.trace) | {"special": special}

    @routes.post("/save")
    async def save(body: Controls) -> None:
        services.presets.save(body.name.strip(), changed_fields(read(body)))

    @routes.post("/export")
    async def export(body: Controls) -> str:
        return preset_text(changed_fields(read(body)))

    @routes.post("/import")
    async def import_preset(name: str, request: Request) -> Json:
        saved_as, preset = services.presets.import_file(await request.body(), name)
        return {"name": saved_as, "warnings": preset.warnings}

    @routes.post("/graph")
    async def graph(body: Graph) -> str:
        return dependency_graph(await find_dependencies(services.router, body.prompt, body.tokens, "page"))

    return routes
