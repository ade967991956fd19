"""The routes that OpenAI's clients use."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from api import requests, schemas
from api.answers import Answer, ChatAnswer, TextAnswer
from api.http import EventStream, Json, json_response, read_body, unless_disconnected
from modules.errors import BadRequest, Unavailable
from modules.router.generation import Generation
from modules.router.request import Request as GenerationRequest
from modules.services import Services


def openai_routes(services: Services, stall_seconds: float) -> APIRouter:
    routes, settings_model = APIRouter(prefix="/v1"), services.extensions.settings_model

    def model_entry() -> Json:
        info = services.router.model.info
        return {"id": info.name, "object": "model", "created": 0, "owned_by": "tiller"}

    async def respond(
        http: Request,
        body: Json,
        fields: schemas.Generating,
        request: GenerationRequest,
        answer_for: Callable[[Generation], Answer],
    ) -> Response:
        try:
            generation = await services.router.start(request)
        except BadRequest as error:
            raise (
                BadRequest(requests.schema_field(body), error.problem) if error.field == "json_schema" else error
            ) from None
        answer = answer_for(generation)
        if fields.stream:
            return EventStream(generation, answer.events(bool(fields.stream_options.include_usage)), stall_seconds)
        with generation:
            return json_response(await unless_disconnected(http, answer.whole()))

    @routes.get("/models")
    async def list_models() -> Response:
        try:
            return json_response({"object": "list", "data": [model_entry()]})
        except Unavailable:
            return json_response({"object": "list", "data": []})

    @routes.get("/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        return json_response(model_entry())

    @routes.post("/completions", openapi_extra=schemas.documented(schemas.Completion, settings_model))
    async def complete(http: Request) -> Response:
        body = await read_body(http)
        fields, request, reading = requests.read_completion(services, body)
        return await respond(
            http, body, fields, request, lambda generation: TextAnswer(generation, reading, fields.echo)
        )

    @routes.post("/chat/completions", openapi_extra=schemas.documented(schemas.ChatCompletion, settings_model))
    async def chat(http: Request) -> Response:
        body = await read_body(http)
        fields, request, reading = requests.read_chat(services, body)
        deltas = bool(fields.stream_options.include_argument_deltas)
        return await respond(http, body, fields, request, lambda generation: ChatAnswer(generation, reading, deltas))

    return routes
