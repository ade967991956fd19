"""The names that an extension's setting cannot have, since settings also become request fields and flags."""

from modules.cli.generate_flags import own_flag_names


def reserved_names() -> dict[str, str]:
    """Maps each reserved name to what Tiller uses it for."""
    # These are imported here, so that a command with no extension does not wait for the web framework.
    from api import schemas
    from api.messages.request import Body as MessagesBody
    from api.responses.request import Body as ResponsesBody

    bodies = (schemas.Completion, schemas.ChatCompletion, schemas.Position, schemas.Logits, MessagesBody, ResponsesBody)
    fields = ["continue_", *(name for body in bodies for name in body.model_fields)]
    flags = {name: f"the flag --{name.replace('_', '-')}" for name in own_flag_names()}
    return flags | dict.fromkeys(fields, "a field of the API's requests")
