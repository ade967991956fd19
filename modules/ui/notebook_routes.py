"""The routes that the Notebook tab's script calls."""

from fastapi import APIRouter, Response

from modules.errors import BadRequest, Stale
from modules.ui.notebook_actions import Action, NotebookActions
from modules.ui.shared_routes import Json, document_routes, download


def notebook_routes(actions: NotebookActions) -> APIRouter:
    notebooks, jobs = actions.notebooks, actions.jobs
    routes = document_routes(notebooks, jobs)
    by_name = {
        each.__name__: each for each in (actions.generate, actions.retry, actions.replay, actions.fork, actions.go)
    }

    @routes.post("/view")
    async def view(action: Action) -> Json:
        newest = next((number for number, _ in notebooks.search(limit=1)), None)
        return actions.view(action.id or newest or notebooks.new(), action.colours)

    @routes.post("/new")
    async def new() -> Json:
        return actions.view(notebooks.new(), False)

    @routes.post("/save")
    async def save(action: Action) -> Json:
        try:
            notebooks.get(action.id)
        except Stale:  # deleted in another tab; typing into it is reason enough to bring it back
            notebooks.set_deleted(action.id, False)
        job = jobs.running(action.id)
        is_fresh = notebooks.save_typing(
            action.id, action.node, action.revision, action.text, bool(job and action.node in job.targets)
        )
        view = actions.view(action.id, action.colours)
        return view | {"was_stale": not is_fresh, "text": None if is_fresh else view["text"]}

    @routes.post("/change/{name}")
    async def change(name: str, action: Action) -> Json:
        if name not in by_name:
            raise BadRequest("action", "is unknown")
        async with jobs.idle(action.id):
            notebooks.get(action.id, action.revision)
            await by_name[name](action)
        return actions.view(action.id, action.colours)

    @routes.post("/follow")
    async def follow(action: Action) -> Response:
        return jobs.latest(action.id).follow(lambda texts: texts)

    @routes.post("/position")
    async def position(action: Action) -> Json:
        return await actions.position(action)

    @routes.get("/export")
    def export(id: int) -> Response:
        document = notebooks.get(id)
        return download(notebooks.tree(id).text(document.details["current"]), f"{document.title}.txt")

    return routes
