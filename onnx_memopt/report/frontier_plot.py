"""The frontier as an SVG picture: time across, and the peak up a logarithmic scale."""

from __future__ import annotations

import math

from onnx_memopt.report.summary import Report
from onnx_memopt.units import format_bytes

_WIDTH, _HEIGHT, _MARGIN, _LABEL_WIDTH = 720, 240, 30, 190


def frontier_plot(report: Report) -> str:
    rows = report.frontier
    xs = _spread([row.time_ratio for row in rows], 2 * _MARGIN, _WIDTH - _LABEL_WIDTH)
    ys = _spread([math.log(row.peak_bytes or 1) for row in rows], _HEIGHT - 1.5 * _MARGIN, _MARGIN)
    line = " ".join(f"{x:.0f},{y:.0f}" for x, y in zip(xs, ys, strict=True))
    marks = (
        f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5" class="{"chosen" * is_chosen}"/>'
        f'<text x="{x + 10:.0f}" y="{y + 4:.0f}">{format_bytes(row.peak_bytes)}, '
        f"{row.time_ratio:.2f}x{', written' * is_chosen}</text>"
        for index, (row, x, y) in enumerate(zip(rows, xs, ys, strict=True))
        for is_chosen in [index == report.chosen_row]
    )
    floor = _HEIGHT - _MARGIN + 5
    return (
        f'<svg id="frontier" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        'aria-label="Peak memory against time">'
        f'<polyline class="axes" points="{_MARGIN},10 {_MARGIN},{floor} {_WIDTH},{floor}"/>'
        f'<text x="{_WIDTH / 2:.0f}" y="{_HEIGHT - 6}">time</text>'
        f'<text transform="translate(20,{_HEIGHT * 0.7:.0f}) rotate(-90)">peak (logarithmic)</text>'
        f'<polyline points="{line}"/>{"".join(marks)}</svg>'
    )


def _spread(numbers: list[float], first: float, last: float) -> list[float]:
    low, extent = min(numbers), max(numbers) - min(numbers)
    return [first + (last - first) * (number - low) / (extent or 1) for number in numbers]
