"""The chart of speed against accuracy in `report.html`: the plans that the search could take."""

from __future__ import annotations

import math
from collections.abc import Sequence

from export_model.report.schema import Tradeoff

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 970, 36, 300
_SHOWN_ABOVE_FLOOR = 40
"""In decibels. A plan that is more accurate still stands at the right edge."""


def plot_tradeoffs(plans: Sequence[Tradeoff], floor: float | None, timed: bool) -> str:
    ratios = [plan.snr for plan in plans] + ([] if floor is None else [floor])
    low = 5 * math.floor(max(min(ratios), -20) / 5)
    high = min(max(ratios), max(low, floor or 0) + _SHOWN_ABOVE_FLOOR)
    high = max(5 * math.ceil(high / 5), low + 5)
    fastest = math.floor(2 * max(1, *(plan.speed for plan in plans))) / 2 + 0.5

    def x(snr: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (min(max(snr, low), high) - low) / (high - low), 1)

    def y(speed: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (max(speed, 1) - 1) / (fastest - 1), 1)

    shapes = []
    for speed in (half / 2 for half in range(2, round(2 * fastest) + 1)):
        shapes.append(f'<path d="M{_LEFT} {y(speed)}H{_RIGHT}" stroke="var(--line)"/>')
        shapes.append(
            f'<text x="{_LEFT - 8}" y="{y(speed) + 4}" text-anchor="end">{speed:g}</text>'
        )
    for snr in range(low, high + 1, 5 * math.ceil((high - low) / 80)):
        shapes.append(f'<text x="{x(snr)}" y="318" text-anchor="middle">{snr} dB</text>')
    if floor is not None:
        shapes.append(
            f'<path d="M{x(floor)} {_TOP}V{_BOTTOM}" stroke="var(--bad)" stroke-dasharray="6 4"/>'
            f'<text x="{x(floor) + 6}" y="{_BOTTOM - 6}" style="fill:var(--bad)">threshold</text>'
        )
    for plan in sorted(plans, key=lambda each: (each.measured, each.chosen)):
        colour = "good" if plan.chosen else "full" if plan.measured else "half"
        shapes.append(
            f'<circle cx="{x(plan.snr)}" cy="{y(plan.speed)}" fill="var(--{colour})" '
            f'r="{2.5 + 2 * plan.measured + 2.5 * plan.chosen}"><title>{plan.speed:.2f} times as '
            f"fast, {plan.size:.0%} of the size, {plan.snr:.1f} dB</title></circle>"
        )
    shapes.append(
        f'<text x="{_LEFT}" y="16">{"Timed" if timed else "Predicted"} speed of the layers with '
        "weights, as times fp32, against the outputs' SNR: "
        '<tspan fill="var(--half)">● estimated</tspan> <tspan fill="var(--full)">● run, worst '
        'sample</tspan> <tspan fill="var(--good)">● chosen</tspan></text>'
    )
    label = "Speed against accuracy"
    return f'<svg viewBox="0 0 990 330" role="img" aria-label="{label}">{"".join(shapes)}</svg>'
