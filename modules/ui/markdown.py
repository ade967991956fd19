"""Renders model output as HTML. The model's own HTML is escaped, and nothing is loaded from other sites."""

import html
import re
from dataclasses import dataclass
from typing import Any

import regex
from markdown_it import MarkdownIt
from markdown_it.rules_inline.state_inline import Delimiter

from modules.chat.folding import parts
from modules.chat.reader import ReplyReader
from modules.text.matcher import common_length
from modules.ui.maths import is_in_formula, maths_plugin
from modules.ui.table_maths import table_maths_plugin

_BREAK = re.compile(r"<br\s*/?>", re.IGNORECASE)
_STARS = re.compile(r"\*+")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\u3000-\u303f\uff00-\uffefー]")


def _stars_in_unspaced_text(state: Any, silent: bool) -> bool:
    """Allows emphasis in CJK text. CommonMark requires a space outside `**「`, but these scripts use no spaces."""
    if silent or not (stars := _STARS.match(state.src, state.pos, state.posMax)):
        return False
    before, after = state.src[: state.pos][-1:], state.src[stars.end() : stars.end() + 1]
    if not _UNSPACED.search(before + after):
        return False
    opens, closes = bool(after.strip()), bool(before.strip())
    for _ in stars[0]:
        state.push("text", "", 0).content = "*"
        state.delimiters.append(Delimiter(ord("*"), len(stars[0]), len(state.tokens) - 1, -1, opens, closes))
    state.pos = stars.end()
    return True


def _render_text(_: Any, tokens: Any, index: int, options: Any, env: Any) -> str:
    """Escapes text but keeps `<br>` in tables, where Markdown has no other way to break a line."""
    lines = _BREAK.split(tokens[index].content) if env.get("in_table") else [tokens[index].content]
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def _render_table(_: Any, tokens: Any, index: int, options: Any, env: Any) -> str:
    env["in_table"] = tokens[index].nesting > 0
    return '<div class="wide" tabindex="0"><table>' if env["in_table"] else "</table></div>"


def _render_code(_: Any, tokens: Any, index: int, *__: Any) -> str:
    button = '<button type="button" class="copy">Copy</button>'
    return f'<div class="code">{button}<pre tabindex="0"><code>{html.escape(tokens[index].content)}</code></pre></div>'


def _render_link(renderer: Any, tokens: Any, index: int, options: Any, env: Any) -> str:
    tokens[index].attrs.update(target="_blank", rel="noopener noreferrer")
    return renderer.renderToken(tokens, index, options, env)


class Markdown:
    def __init__(self) -> None:
        parser = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
        parser.disable(["image", "reference"])
        parser.use(maths_plugin).use(table_maths_plugin)
        parser.inline.ruler.before("emphasis", "unspaced_stars", _stars_in_unspaced_text)
        parser.add_render_rule("text", _render_text)
        for rule in ("table_open", "table_close"):
            parser.add_render_rule(rule, _render_table)
        for rule in ("fence", "code_block"):
            parser.add_render_rule(rule, _render_code)
        parser.add_render_rule("link_open", _render_link)
        self._parser = parser

    def render(self, text: str) -> str:
        """Returns ASCII-only HTML, so that Python and JavaScript agree on its length."""
        return self._parser.render(text).encode("ascii", "xmlcharrefreplace").decode()

    def split_last_block(self, text: str) -> tuple[str, str]:
        if "\n" not in text.strip() or is_in_formula(text):
            return "", text
        starts = [token.map[0] for token in self._parser.parse(text) if token.level == 0 and token.map]
        lines = text.split("\n")
        # Only a complete line can start a block, because "1" may still become an item of the list before it.
        start = max((line for line in starts if line < len(lines) - 1), default=0)
        return "\n".join(lines[:start]), "\n".join(lines[start:])


@dataclass(frozen=True)
class Patch:
    thinking: str  # The client appends this to the reasoning text.
    finished: str  # The client inserts this HTML before the last block.
    keep: int  # The client keeps this many characters of the last block's HTML, then appends `rest`.
    rest: str


class GrowingMarkdown:
    """Renders only the block that is being written, and sends only the end that changed."""

    def __init__(self, markdown: Markdown) -> None:
        self._markdown, self._reader = markdown, ReplyReader()
        self._text = self._html = self._thinking = self._finished = ""

    def whole(self) -> Patch:
        """Returns all the patches so far, merged into one."""
        return Patch(self._thinking, self._finished, 0, self._html)

    def add(self, text: str) -> Patch:
        thinking, content = parts(self._reader.feed(text))
        finished, self._text = self._markdown.split_last_block(self._text + content.replace("\r", ""))
        before, self._html = self._html, self._markdown.render(self._text)
        keep, finished = common_length(before, self._html), finished and self._markdown.render(finished)
        self._thinking, self._finished = self._thinking + thinking, self._finished + finished
        return Patch(thinking, finished, keep, self._html[keep:])
