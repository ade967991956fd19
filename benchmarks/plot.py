"""Draws docs/benchmarks.svg from the rows of docs/benchmarks.md that have a ratio and a target."""

import html
import math
import re

from benchmarks.harness import ROOT

_ROW = re.compile(r"^\| ([^|]+) \|.*\| \**([\d.]+)x\** \(([\d.]+) to ([\d.]+)\) \| ([\d.]+)x \|$", re.MULTILINE)
_LEFT, _DOUBLING, _LINE = 450, 95, 22


def _x(share: float) -> float:
    return round(_LEFT + _DOUBLING * math.log2(share), 1)


def main() -> None:
    rows = _ROW.findall((ROOT / "docs/benchmarks.md").read_text(encoding="utf-8"))
    bottom = 40 + _LINE * len(rows)
    parts = ['<text x="12" y="22" font-weight="bold">Each ratio over its target: median and range of the rounds</text>']
    for share in (1, 2, 4, 8):
        parts.append(f'<path d="M{_x(share)} 34V{bottom}" stroke="{"#1f2937" if share == 1 else "#e5e7eb"}"/>')
        label = "target" if share == 1 else f"{share}x"
        parts.append(f'<text x="{_x(share)}" y="{bottom + 16}" text-anchor="middle">{label}</text>')
    for place, (work, *figures) in enumerate(rows):
        median, low, high = (float(figure) / float(figures[-1]) for figure in figures[:3])
        y, colour = 48 + _LINE * place, "#0f766e" if median >= 1 else "#d97706"
        parts.append(f'<text x="12" y="{y + 4}">{html.escape(work.replace("`", ""))}</text>')
        parts.append(f'<path d="M{_x(low)} {y}H{_x(high)}" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<circle cx="{_x(median)}" cy="{y}" r="4" fill="{colour}"/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{bottom + 28}" font-family="sans-serif"'
    lines = [f'{head} font-size="12">', '<rect width="100%" height="100%" fill="#fff"/>', *parts, "</svg>\n"]
    (ROOT / "docs/benchmarks.svg").write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
