"""Draw docs/speed.svg, speed against accuracy, from speed.py's last results on this processor."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path

from workloads import WORK

from export_model.execution.layer_timing import processor_name

Results = dict[str, dict[str, float]]  # each contender's "seconds" and "snr" on one workload

TITLES = {
    "ddpm": "DDPM UNet, batch 4",
    "bert": "BERT base",
    "vit": "ViT-B/16",
    "resnet": "ResNet-50",
    "sd15": "Stable Diffusion 1.5 UNet, seeded weights",
    "vae": "Its VAE decoder, seeded weights",
}
MARKERS = {
    "ours, int8": ("export-model --int8", "#d9730d", "●"),
    "ours, openvino int8": ("export-model --int8, OpenVINO", "#d9730d", "▲"),
    "ours, tune": ("export-model --tune", "#d9730d", "■"),
    "onnxruntime's quantizer": ("onnxruntime's quantizer", "#5d6778", "●"),
    "stock": ("torch.onnx.export", "#5d6778", "■"),
    "OpenVINO, NNCF int8": ("OpenVINO, NNCF int8", "#2b6cb0", "●"),
    "OpenVINO, fp32": ("OpenVINO, fp32", "#2b6cb0", "■"),
    "OpenVINO, bf16": ("OpenVINO, bf16", "#2b6cb0", "▲"),
}
WIDTH, HEIGHT, COLUMNS, TOP = 280, 220, 3, 92
MAX_DB, THRESHOLD_DB = 60, 30
SNR_TICKS = {0: "0", THRESHOLD_DB: f"{THRESHOLD_DB} dB", MAX_DB: f"{MAX_DB} or more"}


def speedups(results: Results) -> dict[str, float]:
    return {name: results["stock"]["seconds"] / run["seconds"] for name, run in results.items()}


def panel(title: str, results: Results, max_speedup: int) -> Iterator[str]:
    """Yield the SVG elements of one workload's plot."""

    def x(snr: float) -> int:
        return round(34 + (WIDTH - 80) * min(max(snr, 0), MAX_DB) / MAX_DB)

    def y(speedup: float) -> int:
        return round(HEIGHT - 36 - (HEIGHT - 62) * speedup / max_speedup)

    yield f'<text x="{x(0)}" y="14" font-weight="bold" font-size="11">{title}</text>'
    yield (
        f'<rect x="{x(0)}" y="{y(max_speedup)}" width="{x(THRESHOLD_DB) - x(0)}" '
        f'height="{y(0) - y(max_speedup)}" fill="#fbeae8"/>'
    )
    for tick in range(max_speedup + 1):
        yield f'<path d="M{x(0)} {y(tick)}H{x(MAX_DB)}" stroke="#d9dee7"/>'
        yield f'<text x="{x(0) - 6}" y="{y(tick) + 4}" text-anchor="end">{tick}</text>'
    for snr, label in SNR_TICKS.items():
        yield f'<text x="{x(snr)}" y="{y(0) + 15}" text-anchor="middle">{label}</text>'
    speeds = speedups(results)
    shown = [name for name in reversed(MARKERS) if name in results]
    points = {name: (x(results[name]["snr"]), y(speeds[name])) for name in shown}
    labelled = {name: points[name] for name in shown if MARKERS[name][2] != "■" or "ours" in name}
    for name, (left, top) in points.items():
        _, colour, text = MARKERS[name]
        if name in labelled:
            near = [
                other
                for other, (other_left, other_top) in labelled.items()
                if abs(other_left - left) < 40 and abs(other_top - top) < 10
            ]
            shift = 0
            if len(near) > 1:  # move overlapping labels apart
                shift = -8 if name == max(near, key=speeds.__getitem__) else 10
            text += f'<tspan font-size="11" dy="{shift}"> {speeds[name]:.2f}</tspan>'
        yield f'<text x="{left - 5}" y="{top + 4}" fill="{colour}" font-size="14">{text}</text>'


def chart(workloads: dict[str, Results], processor: str) -> Iterator[str]:
    """Yield the lines of the SVG file."""
    shown = [name for name in TITLES if name in workloads]
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{COLUMNS * WIDTH}" '
        f'height="{TOP + HEIGHT * math.ceil(len(shown) / COLUMNS)}" '
        'font-family="sans-serif" font-size="12" fill="#1c2330">'
    )
    yield '<rect width="100%" height="100%" fill="#fff"/>'
    yield (
        '<text x="12" y="20" font-weight="bold">Speedup over torch.onnx.export (up), against SNR '
        "on the worst held-out input (right). Shaded: errors above 3%.</text>"
    )
    yield f'<text x="12" y="37">On {escape(processor)}</text>'
    contenders = set().union(*workloads.values())
    legend = [marker for name, marker in MARKERS.items() if name in contenders]
    for index, (label, colour, symbol) in enumerate(legend):
        position = f'x="{12 + 190 * (index // 2)}" y="{59 + 17 * (index % 2)}"'
        yield f'<text {position} fill="{colour}">{symbol} {escape(label)}</text>'
    fastest = max(max(speedups(results).values()) for results in workloads.values())
    for index, name in enumerate(shown):
        row, column = divmod(index, COLUMNS)
        plot = "\n".join(panel(TITLES[name], workloads[name], int(fastest) + 1))
        yield f'<g transform="translate({column * WIDTH} {TOP + row * HEIGHT})">{plot}</g>'
    yield "</svg>\n"


def main() -> None:
    processor = processor_name()
    workloads = json.loads((WORK / "speed.json").read_text())[processor]
    svg = "\n".join(chart(workloads, processor))
    (Path(__file__).parent.parent / "docs" / "speed.svg").write_text(svg, "utf-8")


if __name__ == "__main__":
    main()
