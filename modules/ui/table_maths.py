"""A Markdown plugin that keeps a formula such as `$P(A|B)$` in one cell of a table.

Markdown splits a row at every bar before it looks for formulas, so the formulas' bars are hidden until it has done so.
"""

import re
from typing import Any

from markdown_it import MarkdownIt

from modules.ui.maths import FORMULA

_HIDDEN_BAR = "\0"  # The parser has replaced every such character in the text by then.
_BAR = re.compile(r"(?<!\\)\|")
_DELIMITER_ROW = re.compile(r"[|:-][|: \t-]*")


def _without_margin(line: str) -> str:
    return line.lstrip("> \t").rstrip()


def _count_cells(row: str) -> int:
    return len(_BAR.findall(_without_margin(row).removeprefix("|").removesuffix("|"))) + 1


def _hide_in_row(row: str, columns: int) -> str:
    """Hides no more bars than the row has too many, because `| Price ($) | Tax ($) |` looks like a formula too."""
    surplus = _count_cells(row) - columns

    def hide(formula: re.Match[str]) -> str:
        nonlocal surplus
        hidden, count = _BAR.subn(_HIDDEN_BAR, formula[0])
        if count > surplus:
            return formula[0]
        surplus -= count
        return hidden

    return FORMULA.sub(hide, row) if surplus > 0 else row


def _hide_bars(state: Any) -> None:
    lines, columns = state.src.split("\n"), 0
    for number, line in enumerate(lines):
        if not (row := _without_margin(line)):
            columns = 0
        elif number and "|" in row and "-" in row and _DELIMITER_ROW.fullmatch(row) and not columns:
            columns = _count_cells(row)
            lines[number - 1] = _hide_in_row(lines[number - 1], columns)
        elif columns:
            lines[number] = _hide_in_row(line, columns)
    state.src = "\n".join(lines)


def _restore_bars(state: Any) -> None:
    for token in state.tokens:
        token.content = token.content.replace(_HIDDEN_BAR, "|")


def table_maths_plugin(parser: MarkdownIt) -> None:
    parser.core.ruler.before("block", "hide_bars", _hide_bars)
    parser.core.ruler.after("block", "restore_bars", _restore_bars)
