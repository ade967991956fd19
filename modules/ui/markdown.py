"""Model output as HTML that holds no markup of the model's own and loads nothing."""

import html
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.texmath import texmath_plugin

from modules.chat.folding import parts
from modules.chat.reader import ReplyReader
from modules.text.matcher import common_length

_MATH_ATTRIBUTES = (
    "display",
    "mathvariant",
    "stretchy",
    "fence",
    "form",
    "accent",
    "width",
    "linethickness",
    "columnalign",
)


def _mathml(node: Element) -> str:
    """latex2mathml's own output leaves the text of a formula unescaped, and can hold links."""
    attributes = "".join(f' {name}="{html.escape(value)}"' for name, value in node.items() if name in _MATH_ATTRIBUTES)
    inside = html.escape(html.unescape(node.text or "")) + "".join(map(_mathml, node))
    tag = node.tag if node.tag.startswith("m") and node.tag.isalpha() else "mrow"
    return f"<{tag}{attributes}>{inside}</{tag}>"


def _render_math(_: Any, tokens: Any, index: int, *__: Any) -> str:
    source = tokens[index].content
    try:
        return _mathml(convert_to_element(source, display="inline" if tokens[index].type == "math_inline" else "block"))
    except Exception:  # an unfinished formula can raise anything
        return f"<code>{html.escape(source)}</code>"


def _render_code(_: Any, tokens: Any, index: int, *__: Any) -> str:
    button = '<button type="button" data-do="page.copyCode">Copy</button>'
    return f'<div class="code">{button}<pre><code>{html.escape(tokens[index].content)}</code></pre></div>'


def _render_link(renderer: Any, tokens: Any, index: int, options: Any, env: Any) -> str:
    tokens[index].attrs.update(target="_blank", rel="noopener noreferrer")
    return renderer.renderToken(tokens, index, options, env)


class Markdown:
    def __init__(self) -> None:
        parser = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
        parser.disable(["image", "reference"])
        parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, allow_labels=False, double_inline=True)
        parser.use(texmath_plugin, delimiters="brackets")
        for rule in ("math_inline", "math_inline_double", "math_block", "math_block_eqno"):
            parser.add_render_rule(rule, _render_math)
        for rule in ("fence", "code_block"):
            parser.add_render_rule(rule, _render_code)
        parser.add_render_rule("link_open", _render_link)
        self._parser = parser

    def render(self, text: str) -> str:
        """In ASCII, so that Python and JavaScript count its length alike."""
        return self._parser.render(text).encode("ascii", "xmlcharrefreplace").decode()

    def split_last_block(self, text: str) -> tuple[str, str]:
        if "\n" not in text.strip():
            return "", text
        starts = [token.map[0] for token in self._parser.parse(text) if token.level == 0 and token.map]
        lines = text.split("\n")
        # A block's first line must be whole: "1" may yet become an item of the list before it.
        start = max((line for line in starts if line < len(lines) - 1), default=0)
        return "\n".join(lines[:start]), "\n".join(lines[start:])


@dataclass(frozen=True)
class Patch:
    thinking: str  # to append
    finished: str  # HTML to append before the last block
    keep: int  # how much of the last block's HTML stays
    rest: str


class GrowingMarkdown:
    """Renders only the block that is being written, and sends only the end that changed."""

    def __init__(self, markdown: Markdown) -> None:
        self._markdown, self._reader = markdown, ReplyReader()
        self._text = self._html = ""

    def add(self, text: str) -> Patch:
        thinking, content = parts(self._reader.feed(text))
        finished, self._text = self._markdown.split_last_block(self._text + content.replace("\r", ""))
        before, self._html = self._html, self._markdown.render(self._text)
        keep = common_length(before, self._html)
        return Patch(thinking, self._markdown.render(finished) if finished else "", keep, self._html[keep:])
