"""The ratios to Kafka as an SVG chart. It brings its own background, and follows a dark theme."""

import math
from html import escape

from .targets import Row

WIDTH, LEFT, RIGHT, TOP, ROW = 860, 300, 830, 84, 24
MET, MISSED = "#2f81d6", "#d9782d"
DARK = (
    "@media (prefers-color-scheme: dark) { .page { fill: #161b22 } text { fill: #e6edf3 } "
    ".grid { stroke: #3d444d } .mark { stroke: #e6edf3 } }"
)


def text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}"{style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="14" fill="{colour}"/>'


def line(x: float, top: float, bottom: float, is_mark: bool) -> str:
    style = 'class="mark" stroke="#1f2328" stroke-width="2"'
    style = style if is_mark else 'class="grid" stroke="#d1d9e0"'
    return f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{top}" y2="{bottom}" {style}/>'


def advantage(row: Row, ratio: float) -> float:
    return ratio if row.more_is_better else 1 / ratio


def draw(rows: list[Row]) -> str:
    rows = [row for row in rows if row.other and row.against == "Kafka"]
    rows = [row for row in rows if row.subject != "every workload"]
    values = [advantage(row, ratio) for row in rows for ratio in (row.judged, row.bound)]
    low, high = min([1, *values]) / 1.1, max([2, *values]) * 1.05
    bottom = TOP + ROW * len(rows)

    def at(value: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(value / low) / math.log(high / low)

    title = "How many times better than Apache Kafka, on one core"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 40}" '
        f'viewBox="0 0 {WIDTH} {bottom + 40}" font-family="sans-serif" font-size="13" '
        'fill="#1f2328" role="img">',
        f"<title>{title}</title><style>{DARK}</style>",
        f'<rect class="page" width="{WIDTH}" height="{bottom + 40}" rx="6" fill="#ffffff"/>',
        text(20, 30, title, style=' font-size="16" font-weight="bold"'),
        text(20, 58, "Medians, on a logarithmic scale"),
        *[box(LEFT, 47, 14, MET), text(LEFT + 20, 58, "target met")],
        *[box(LEFT + 120, 47, 14, MISSED), text(LEFT + 140, 58, "target missed")],
        *[line(LEFT + 265, 44, 64, is_mark=True), text(LEFT + 274, 58, "target")],
    ]
    for tick in (step * 10.0**power for power in range(-3, 5) for step in (1, 2, 5)):
        if low <= tick <= high:
            parts.append(line(at(tick), TOP - 6, bottom, is_mark=False))
            parts.append(text(at(tick), bottom + 20, f"{tick:g}×", "middle"))
    for index, row in enumerate(rows):
        top, value = TOP + ROW * index, advantage(row, row.judged)
        start, end = sorted([at(1), at(value)])
        times = f"{value:,.{(value < 10) + (value < 100)}f}×"
        parts += [
            text(LEFT - 72, top + 12, f"{row.subject}: {row.measure.split(',')[0]}", "end"),
            box(start, top, max(end - start, 1), MET if row.is_met else MISSED),
            line(at(advantage(row, row.bound)), top - 3, top + 17, is_mark=True),
            text(LEFT - 8, top + 12, times, "end", ' font-weight="bold"'),
        ]
    return "\n".join([*parts, "</svg>\n"])
