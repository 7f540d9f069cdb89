"""The SVG charts in `report.html`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from export_model.report.precision import TensorRange, Tradeoff

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 970, 36, 300
_LIMIT_LINE = 'stroke="var(--bad)" stroke-dasharray="6 4"'
_FP16_LIMITS = {65504: "largest fp16: 65,504", 2**-14: "smallest normal fp16: 0.000061"}
_SHOWN_ABOVE_THRESHOLD_DB = 40
"""A plan that is still more accurate is drawn at the right edge."""


def _text(x: float, y: float, content: str, anchor: str = "start", colour: str = "soft") -> str:
    style = f"fill:var(--{colour})"
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" style="{style}">{content}</text>'


def _grid_line(y: float, label: str) -> str:
    line = f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="var(--line)"/>'
    return line + _text(_LEFT - 8, y + 4, label, "end")


def _dot(x: float, y: float, radius: float, colour: str, tooltip: str) -> str:
    title = f"<title>{escape(tooltip)}</title>"
    return f'<circle cx="{x:.1f}" cy="{y}" r="{radius}" fill="var(--{colour})">{title}</circle>'


def _chart(label: str, caption: str, legend: dict[str, str], shapes: list[str]) -> str:
    """Put the shapes under a caption. `legend` says what each colour means."""
    keys = (f'<tspan fill="var(--{colour})">● {name}</tspan>' for colour, name in legend.items())
    content = "".join(shapes) + _text(_LEFT, 16, f"{caption}: {' '.join(keys)}")
    return f'<svg viewBox="0 0 990 330" role="img" aria-label="{label}">{content}</svg>'


def plot_ranges(ranges: list[TensorRange]) -> str:
    """Plot each tensor's largest magnitude on a log scale, between the limits of fp16."""
    exponents = [math.log10(tensor.largest) for tensor in ranges if tensor.largest]
    low = max(math.floor(min([-5, *exponents])), -9)
    high = min(math.ceil(max([6, *exponents])), 12)
    step, height = (_RIGHT - _LEFT) / len(ranges), _BOTTOM - _TOP

    def y(value: float | None) -> float:
        exponent = high if value is None else min(max(math.log10(value or 1e-99), low), high)
        return round(_BOTTOM - height * (exponent - low) / (high - low), 1)

    bands = "".join(
        f'<rect x="{_LEFT + index * step:.2f}" y="{_TOP}" width="{step:.2f}" height="{height}"/>'
        for index, tensor in enumerate(ranges)
        if tensor.fp32
    )
    shapes = [f'<g fill="var(--full)" opacity=".16" shape-rendering="crispEdges">{bands}</g>']
    for exponent in range(low + low % 2, high + 1, 2):
        shapes.append(_grid_line(y(10.0**exponent), f"1e{exponent}"))
    for index, tensor in enumerate(ranges):
        largest = "infinite" if tensor.largest is None else f"{tensor.largest:g}"
        tooltip = f"{tensor.name} {tensor.module}: {largest}"
        colour = "full" if tensor.fp32 else "half"
        shapes.append(_dot(_LEFT + (index + 0.5) * step, y(tensor.largest), 2.2, colour, tooltip))
    for limit, label in _FP16_LIMITS.items():
        shapes.append(f'<path d="M{_LEFT} {y(limit)}H{_RIGHT}" {_LIMIT_LINE}/>')
        shapes.append(_text(_LEFT + 6, y(limit) - 5, label, colour="bad"))
    shapes += [_text(_LEFT, 320, "inputs"), _text(_RIGHT, 320, "outputs", "end")]
    caption = "Largest magnitude of each tensor in calibration"
    return _chart("Value ranges", caption, {"half": "fp16", "full": "fp32 (shaded)"}, shapes)


def plot_tradeoffs(plans: Sequence[Tradeoff], threshold: float | None, timed: bool) -> str:
    """Plot the speedup of each quantization plan against its SNR."""
    snrs = [plan.snr for plan in plans] + ([] if threshold is None else [threshold])
    low = 5 * math.floor(max(min(snrs), -20) / 5)
    high = min(max(snrs), max(low, threshold or 0) + _SHOWN_ABOVE_THRESHOLD_DB)
    high = max(5 * math.ceil(high / 5), low + 5)
    fastest = math.floor(2 * max(1, *(plan.speed for plan in plans))) / 2 + 0.5

    def x(snr: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (min(max(snr, low), high) - low) / (high - low), 1)

    def y(speed: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (max(speed, 1) - 1) / (fastest - 1), 1)

    shapes = [_grid_line(y(half / 2), f"{half / 2:g}") for half in range(2, round(2 * fastest) + 1)]
    for snr in range(low, high + 1, 5 * math.ceil((high - low) / 80)):
        shapes.append(_text(x(snr), 318, f"{snr} dB", "middle"))
    if threshold is not None:
        shapes.append(f'<path d="M{x(threshold)} {_TOP}V{_BOTTOM}" {_LIMIT_LINE}/>')
        shapes.append(_text(x(threshold) + 6, _BOTTOM - 6, "threshold", colour="bad"))
    for plan in sorted(plans, key=lambda plan: (plan.measured, plan.chosen)):
        colour = "good" if plan.chosen else "full" if plan.measured else "half"
        radius = 2.5 + 2 * plan.measured + 2.5 * plan.chosen
        tooltip = f"{plan.speed:.2f} times as fast, {plan.size:.0%} of the size, {plan.snr:.1f} dB"
        shapes.append(_dot(x(plan.snr), y(plan.speed), radius, colour, tooltip))
    caption = f"{'Timed' if timed else 'Predicted'} speedup of the layers over fp32, against SNR"
    legend = {"half": "estimated", "full": "measured, worst sample", "good": "chosen"}
    return _chart("Speed against accuracy", caption, legend, shapes)
