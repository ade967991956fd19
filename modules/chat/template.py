"""Runs a chat template in Jinja's sandbox, because templates come with models and are not trusted."""

import json
import re
import sys
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment


class TemplateFailed(Exception):
    pass


class _GenerationTag(Extension):
    """Ignores `{% generation %}`, with which some templates mark the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, whose HTML escapes the models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _strftime_now(pattern: str) -> str:
    """Templates are written for Linux, where `%-d` is the day without a leading zero. Windows spells that `%#d`."""
    if sys.platform == "win32":
        pattern = re.sub("%[-%]", lambda found: found[0].replace("-", "#"), pattern)
    return datetime.now().strftime(pattern)


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list | tuple) else value


class Template:
    def __init__(self, source: str, bos_text: str = "", eos_text: str = "") -> None:
        self.source = source
        environment = SandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters.update(tojson=_to_json, from_json=json.loads)
        environment.globals.update(
            raise_exception=_refuse,
            strftime_now=_strftime_now,
            bos_token=bos_text,
            eos_token=eos_text,
        )
        try:
            self._compiled = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateFailed(f"line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):
            raise TemplateFailed("it is nested too deeply") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        """Renders the template on copies of the variables, because a template may change lists and objects."""
        try:
            return self._compiled.render(_copied(variables))
        except Exception as error:
            raise TemplateFailed(str(error)) from error
