"""A small example of every hook but the panel. Copy its folder to start an extension of your own."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from modules.extensions.interface import Candidates, Context, Extension, Processor, Stage


class ExampleSettings(BaseModel):
    avoid_letter: str = Field("", max_length=1, description="Writes without this letter, as in a lipogram.")
    shout: bool = Field(False, description="Turns the user's text and the reply into capitals.")


class AvoidLetter(Processor):
    def __init__(self, settings: Any, context: Context) -> None:
        letter = settings.avoid_letter.lower()
        spelt = (data.decode(errors="ignore").lower() for data in context.token_bytes)
        self.tokens = [token for token, text in enumerate(spelt) if letter in text and token not in context.end_tokens]

    def apply(self, candidates: Candidates) -> None:
        candidates.remove(self.tokens)


class Capitals:
    def feed(self, text: str) -> str:
        return text.upper()

    def flush(self) -> str:
        return ""


def routes(router: APIRouter) -> None:
    @router.get("/hello")
    def hello() -> dict[str, str]:
        return {"hello": "world"}


extension = Extension(
    settings=ExampleSettings,
    stages=[Stage(name="avoid_letter", build=AvoidLetter, is_on=lambda settings: bool(settings.avoid_letter))],
    change_input=lambda text, settings: text.upper() if settings.shout else text,
    change_output=lambda settings: Capitals() if settings.shout else None,
    routes=routes,
)
