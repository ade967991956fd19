"""Trying out and choosing the loaded model's chat template."""

from modules.chat.built_in import built_in_templates
from modules.chat.chat import Chat
from modules.chat.format import ChatFormat
from modules.errors import BadRequest, TillerError
from modules.services import Services
from modules.template_choices import OWN
from modules.workspace.events import Events, Json

_OWN_NAME = "The model's own"
_SAMPLE = (
    ("system", "You are a ferryman."),
    ("user", "When do we cross?"),
    ("assistant", "At dusk."),
    ("user", "Why so late?"),
)


class TemplateCommands:
    def __init__(self, services: Services, events: Events) -> None:
        self._services, self._events = services, events

    def view(self) -> Json:
        model = self._services.router.require_model()
        source = model.prompts.chat_format.source
        known = {_OWN_NAME: ChatFormat(model.vocabulary).source, **built_in_templates()}
        name = next((name for name, text in known.items() if text == source), "Your template")
        return {"model": model.info.name, "in_use": f"{name}, for {model.info.name}", "source": source, "known": known}

    def preview(self, source: str) -> str:
        try:
            chat_format = ChatFormat(self._services.router.require_model().vocabulary, source or None)
            prompt = chat_format.render(Chat([{"role": role, "content": text} for role, text in _SAMPLE])).text
        except TillerError as error:
            return str(error)
        if source and chat_format.failure:
            return f"This template does not work: {chat_format.failure}"
        return "".join(f"This template {problem}\n\n" for problem in chat_format.problems) + prompt

    def use(self, source: str) -> None:
        model = self._services.router.require_model()
        source = OWN if not source.strip() or source == ChatFormat(model.vocabulary).source else source
        prompts = model.prompts_with(source or None)
        if source and prompts.chat_format.failure:
            raise BadRequest("Template", f"it does not work: {prompts.chat_format.failure}")
        self._services.templates.remember(model.info.name, source)
        model.prompts = prompts
        self._events.publish("model")
