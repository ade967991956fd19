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
# A dollar sign begins a price in "HK$20", and in "$20, or NZ$ 30", where the next one follows a country's code.
_PRICE = r"(?<=[A-Za-z])\$\d|\$\d[^$\n]*[ (](?:US|HK|NZ|AU|CA|SG|NT|MX)\$"
# To skip other prices and $HOME/$USER, no space may lie just inside the dollars, and only "th" or "s" may follow.
_DOLLARS = r"\$(?P<dollar>(?![\s$])(?:\\.|[^$\\\n])+?)(?<!\s)\$(?!(?!(?:th|s)\b)[A-Za-z0-9_{])"
_INLINE = rf"\\\((?P<round>.+?)\\\)|(?!{_PRICE}){_DOLLARS}"
_BLOCK = re.compile(rf"(?:{_DISPLAY})[ \t]*$", re.DOTALL | re.MULTILINE)
FORMULA = re.compile(f"{_DISPLAY}|{_INLINE}", re.DOTALL)
_MAX_SHORT_LEN = 14  # A formula that draws at most this many characters fits a line of a phone.
_MAX_LEN = 4000  # A formula has at most this many characters, which bounds the cost of an unclosed delimiter.


def _push(state: Any, found: re.Match[str]) -> Any:
    token = state.push("maths", "math", 0)
    token.info, token.content = next((k, text) for k, text in found.groupdict().items() if text and k != "name")
    return token


def _inline(state: Any, silent: bool) -> bool:
    end = min(state.posMax, state.pos + _MAX_LEN)
    found = state.src[state.pos] in "$\\" and FORMULA.match(state.src, state.pos, end)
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
    found = FORMULA.match(lines)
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
        tree = convert_to_element(re.sub(r"\\(begin|end)\{equation\*?\}", "", source), display=display)
        drawn = _mathml(tree)
    except Exception:  # An unfinished formula can raise any exception.
        return f"<code>{html.escape(token.content)}</code>"
    if display == "block":
        return f'<span class="wide" tabindex="0">{drawn}</span>'
    # Chromium breaks no formula across lines, so a long one scrolls. A short one is spared the stop of the Tab key.
    is_short = len(html.unescape("".join(tree.itertext()))) <= _MAX_SHORT_LEN
    return drawn if is_short else f'<span class="wide in-line" tabindex="0">{drawn}</span>'


def is_in_formula(text: str) -> bool:
    """Returns whether streamed text may end inside a formula, whose lines must not count as finished blocks."""
    return bool(re.search(r"\$\$|\\\[|\\begin\{", FORMULA.sub("", text)[-_MAX_LEN:]))


def maths_plugin(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "maths", _inline)
    parser.block.ruler.before("fence", "maths", _block, {"alt": ["paragraph", "blockquote", "list"]})
    parser.add_render_rule("maths", _render)
