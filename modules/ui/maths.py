"""A Markdown plugin that renders TeX as MathML, with only known attributes and all text escaped."""

import html
import re
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt

_ATTRIBUTES = (
    *("display", "displaystyle", "mathvariant", "stretchy", "fence", "form", "accent", "width", "linethickness"),
    *("columnalign", "minsize", "maxsize", "movablelimits"),
)
_ENVIRONMENTS = {"aligned": "align*", "align": "align*", "split": "align*", "gathered": "matrix", "gather*": "matrix"}
_DISPLAY = (
    r"\$\$(?P<dollars>.+?)\$\$|\\\[(?P<brackets>.+?)\\\]|(?P<bare>\\begin\{(?P<name>[a-z]+\*?)\}.+?\\end\{(?P=name)\})"
)
# To skip prices and $HOME/$USER, no space may lie just inside the dollars, and only "th" or "s" may follow them.
_INLINE = r"\\\((?P<round>.+?)\\\)|\$(?P<dollar>(?![\s$])(?:\\.|[^$\\\n])+?)(?<!\s)\$(?!(?!(?:th|s)\b)[A-Za-z0-9_{])"
_BLOCK, _ANY = (
    re.compile(rf"(?:{_DISPLAY})[ \t]*$", re.DOTALL | re.MULTILINE),
    re.compile(f"{_DISPLAY}|{_INLINE}", re.DOTALL),
)
_MAX_LEN = 4000  # A formula has at most this many characters, which bounds the cost of an unclosed delimiter.


def _push(state: Any, found: re.Match[str]) -> Any:
    token = state.push("maths", "math", 0)
    token.info, token.content = next((k, text) for k, text in found.groupdict().items() if text and k != "name")
    return token


def _inline(state: Any, silent: bool) -> bool:
    found = state.src[state.pos] in "$\\" and _ANY.match(state.src, state.pos, min(state.posMax, state.pos + _MAX_LEN))
    if found:
        if not silent:
            _push(state, found)
        state.pos = found.end()
    return bool(found)


def _block(state: Any, first: int, end: int, silent: bool) -> bool:
    """Parses a formula on lines of its own, so that a line such as `= 4` or `- x` is not read as Markdown."""
    start = state.bMarks[first] + state.tShift[first]
    if not state.src.startswith(("$$", "\\[", "\\begin"), start) or state.is_code_block(first):
        return False
    lines = state.getLines(first, min(end, first + 60), state.blkIndent, False).lstrip()[:_MAX_LEN]
    found = _ANY.match(lines)
    if not found or not _BLOCK.fullmatch(lines[: found.end()] + lines[found.end() :].partition("\n")[0]):
        return False
    if not silent:
        state.line = first + found[0].count("\n") + 1
        _push(state, found).map = [first, state.line]
    return True


def _mathml(node: Element) -> str:
    """Serialises MathML safely. latex2mathml's own output leaves text unescaped and can contain links."""
    attributes = "".join(f' {name}="{html.escape(value)}"' for name, value in node.items() if name in _ATTRIBUTES)
    inside = html.escape(html.unescape(node.text or "")) + "".join(map(_mathml, node))
    if node.tag == "menclose":  # Chromium does not draw <menclose>.
        return f'<mrow class="{"boxed" if node.get("notation") == "box" else "struck"}">{inside}</mrow>'
    tag = node.tag if node.tag.startswith("m") and node.tag.isalpha() else "mrow"
    return f"<{tag}{attributes}>{inside}</{tag}>"


def _render(_: Any, tokens: Any, index: int, *__: Any) -> str:
    token = tokens[index]
    display = "inline" if token.info in ("round", "dollar") else "block"
    source = re.sub(r"\\(begin|end)\{(.+?)\}", lambda m: rf"\{m[1]}{{{_ENVIRONMENTS.get(m[2], m[2])}}}", token.content)
    try:
        drawn = _mathml(convert_to_element(re.sub(r"\\(begin|end)\{equation\*?\}", "", source), display=display))
    except Exception:  # An unfinished formula can raise any exception.
        return f"<code>{html.escape(token.content)}</code>"
    return drawn if display == "inline" else f'<span class="wide" tabindex="0">{drawn}</span>'


def is_in_formula(text: str) -> bool:
    """Returns whether streamed text may end inside a formula, whose lines must not count as finished blocks."""
    return bool(re.search(r"\$\$|\\\[|\\begin\{", _ANY.sub("", text)[-_MAX_LEN:]))


def maths_plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "maths", _inline)
    parser.block.ruler.before("fence", "maths", _block, {"alt": ["paragraph", "blockquote", "list"]})
    parser.add_render_rule("maths", _render)
