"""An SVG bar chart of ratios against their targets, in mid-tones that read on light and dark backgrounds."""

import math
from dataclasses import dataclass
from html import escape
from itertools import groupby

WIDTH, LEFT, RIGHT, TOP, ROW, GAP = 720, 96, 590, 58, 19, 8
INK, MET, MISSED = "#767f89", "#2f8fd8", "#dd6b20"


@dataclass(frozen=True)
class Bar:
    measure: str
    workload: str
    ratio: float
    target: float


def chart(title: str, bars: list[Bar]) -> str:
    step = max(0.25, math.ceil(max(bar.ratio for bar in bars) / 2) / 4)
    steps = math.ceil(max(max(bar.ratio, bar.target, 1) for bar in bars) / step)
    unit = (RIGHT - LEFT) / (steps * step)
    parts, y = [_text(8, 18, title, 'font-size="14" font-weight="bold"'), *_legend()], TOP
    for measure, group in groupby(bars, lambda bar: bar.measure):
        parts.append(_text(8, y + 13, measure, 'font-weight="bold"'))
        for bar in group:
            y += ROW
            parts += _bar(bar, y, unit)
        y += ROW + GAP
    for tick in (i * step for i in range(steps + 1)):
        parts += [_box(LEFT + tick * unit, y, 1, 5, INK), _text(LEFT + tick * unit, y + 18, f"{tick:g}", _MIDDLE)]
    parts.append(_box(LEFT, y, RIGHT - LEFT, 1, INK))
    size = f'width="{WIDTH}" height="{y + 26}" viewBox="0 0 {WIDTH} {y + 26}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img" font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f"<title>{escape(title)}</title>", *parts, "</svg>", ""])


_MIDDLE, _END = 'text-anchor="middle"', 'text-anchor="end"'


def _legend() -> list[str]:
    keys = [(8, 12, MET, "met"), (68, 12, MISSED, "missed"), (150, 3, INK, "target")]
    return [_box(x, 31, width, 12, colour) + _text(x + width + 5, 41, label) for x, width, colour, label in keys]


def _bar(bar: Bar, y: float, unit: float) -> list[str]:
    met = bar.ratio <= bar.target
    return [
        _text(LEFT - 8, y + 12, bar.workload, _END),
        f'<rect x="{LEFT}" y="{y + 2}" width="{RIGHT - LEFT}" height="12" fill="{INK}" fill-opacity="0.12"/>',
        _box(LEFT, y + 2, bar.ratio * unit, 12, MET if met else MISSED),
        _box(LEFT + bar.target * unit - 1.5, y - 1, 3, 18, INK),
        _text(RIGHT + 12, y + 12, f"{bar.ratio:.3f} {'≤' if met else '>'} {bar.target:g}"),
    ]


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" fill="{INK}" {attributes}>{escape(text)}</text>'
