"""The chart of ranges in `report.html`: each tensor's largest magnitude, and fp16's limits."""

from __future__ import annotations

import math
from html import escape

from export_model.report.schema import TensorRange


def plot_ranges(ranges: list[TensorRange]) -> str:
    left, right, top, bottom = 56, 980, 30, 300
    seen = [math.log10(each.largest) for each in ranges if each.largest]
    low, high = max(math.floor(min([-5, *seen])), -9), min(math.ceil(max([6, *seen])), 12)
    step = (right - left) / len(ranges)

    def y(value: float | None) -> float:
        exponent = high if value is None else min(max(math.log10(value or 1e-99), low), high)
        return round(bottom - (bottom - top) * (exponent - low) / (high - low), 1)

    shapes = [
        f'<rect x="{left + index * step:.2f}" y="{top}" width="{step:.2f}" '
        f'height="{bottom - top}"/>'
        for index, each in enumerate(ranges)
        if each.fp32
    ]
    shapes = [
        f'<g fill="var(--full)" opacity=".16" shape-rendering="crispEdges">{"".join(shapes)}</g>'
    ]
    for exponent in range(low + low % 2, high + 1, 2):
        at = y(10.0**exponent)
        shapes.append(f'<path d="M{left} {at}H{right}" stroke="var(--line)"/>')
        shapes.append(f'<text x="{left - 8}" y="{at + 4}" text-anchor="end">1e{exponent}</text>')
    for index, each in enumerate(ranges):
        label = (
            f"{each.name} {each.module}: "
            f"{'infinite' if each.largest is None else format(each.largest, 'g')}"
        )
        shapes.append(
            f'<circle cx="{left + (index + 0.5) * step:.1f}" cy="{y(each.largest)}" r="2.2" '
            f'fill="var(--{"full" if each.fp32 else "half"})"><title>{escape(label)}</title>'
            "</circle>"
        )
    for limit, label in (
        (65504, "largest fp16: 65,504"),
        (2**-14, "smallest normal fp16: 0.000061"),
    ):
        shapes.append(
            f'<path d="M{left} {y(limit)}H{right}" stroke="var(--bad)" stroke-dasharray="6 4"/>'
        )
        shapes.append(
            f'<text x="{left + 6}" y="{y(limit) - 5}" style="fill:var(--bad)">{label}</text>'
        )
    shapes.append(
        f'<text x="{left}" y="16">Largest magnitude of each tensor in calibration: '
        '<tspan fill="var(--half)">● fp16</tspan> <tspan fill="var(--full)">● fp32 '
        "(shaded)</tspan></text>"
        f'<text x="{left}" y="320">inputs</text><text x="{right}" y="320" text-anchor="end">'
        "outputs</text>"
    )
    return (
        f'<svg viewBox="0 0 990 330" role="img" aria-label="Value ranges">{"".join(shapes)}</svg>'
    )
