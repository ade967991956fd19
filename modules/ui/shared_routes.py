"""What the routes of chats and notebooks have in common. Routes under /ui are private to the page."""

import asyncio
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Response
from pydantic import BaseModel

from modules.errors import BadRequest
from modules.router.preprocessing import prepare
from modules.router.request import Input, Prepared
from modules.services import Services
from modules.store.documents import Documents, Run
from modules.ui.jobs import Jobs, page_request

Json = dict[str, Any]


class About(BaseModel):
    id: int = 0
    text: str = ""


def download(text: str, name: str) -> Response:
    disposition = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    return Response(text, media_type="application/octet-stream", headers={"Content-Disposition": disposition})


async def prepared_again(services: Services, given: Input, run: Run) -> Prepared:
    """The prompt that this run had."""
    model = services.router.model
    if run.model not in (model.info.name, model.info.target_name):
        raise BadRequest("model", f"this text was written by {run.model}; load that model first")
    request = page_request(services.router, given, services.read_settings(run.settings).settings)
    return (await asyncio.to_thread(prepare, model, request))[0]


def position_in(run: Run, prepared: Prepared, index: int) -> Json:
    """What the Sampler tab needs to ask about the run's token at `index`."""
    if not 0 <= index < len(run.tokens):
        raise BadRequest("token", "it is no longer there")
    ids, given = [token for token, _, _ in run.tokens], min(run.forced, index)
    return {
        "prompt": [*prepared.sampler_input.prompt, *ids[:given]] if given else prepared.prompt.tokens,
        "reply": ids[given:index],
        "fixed": {
            "seed": run.settings.get("seed", 0),
            "token_healing": bool(prepared.sampler_input.healed_stem) and not given,
        },
        "written": ids[index],
        "before": "".join(text for _, text, _ in run.tokens[max(index - 12, 0) : index]),
    }


def document_routes(documents: Documents, jobs: Jobs) -> APIRouter:
    routes = APIRouter(prefix=f"/ui/{documents.kind}")

    @routes.post("/list")
    def search(body: About) -> list[tuple[int, str]]:
        return documents.search(body.text)

    @routes.post("/rename")
    async def rename(body: About) -> None:
        if not body.text.strip():
            raise BadRequest("title", "should not be empty")
        documents.rename(body.id, body.text.strip())

    @routes.post("/delete")
    async def delete(body: About) -> None:
        await jobs.stop(body.id)
        documents.set_deleted(body.id, True)

    @routes.post("/restore")
    async def restore(body: About) -> None:
        documents.set_deleted(body.id, False)

    @routes.post("/stop")
    async def stop(body: About) -> None:
        await jobs.stop(body.id)

    return routes
