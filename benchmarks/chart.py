"""Draw docs/speed.svg, speed against accuracy, from speed.py's last results on this processor."""

from __future__ import annotations

import json
from collections.abc import Iterator
from html import escape
from pathlib import Path

from workloads import WORK

from export_model.execution.layer_timing import processor_name

NAMES = {
    "ddpm": "DDPM UNet, batch 4",
    "bert": "BERT base",
    "vit": "ViT-B/16",
    "resnet": "ResNet-50",
    "sd15": "Stable Diffusion 1.5 UNet, seeded weights",
    "vae": "Its VAE decoder, seeded weights",
}
MARKS = {
    "ours, int8": ("export-model --int8", "#d9730d", "●"),
    "ours, tune": ("export-model --tune", "#d9730d", "■"),
    "onnxruntime's quantizer": ("onnxruntime's quantizer", "#5d6778", "●"),
    "stock": ("torch.onnx.export", "#5d6778", "■"),
    "OpenVINO, NNCF int8": ("OpenVINO, NNCF int8", "#2b6cb0", "●"),
    "OpenVINO, fp32": ("OpenVINO, fp32", "#2b6cb0", "■"),
    "OpenVINO, bf16": ("OpenVINO, bf16", "#2b6cb0", "▲"),
}
WIDTH, HEIGHT, COLUMNS, TOP = 280, 220, 3, 92
MOST_DB, FLOOR_DB = 60, 30


def panel(title: str, results: dict[str, dict[str, float]], fastest: int) -> Iterator[str]:
    def x(snr: float) -> int:
        return round(34 + (WIDTH - 80) * min(max(snr, 0), MOST_DB) / MOST_DB)

    def y(speed: float) -> int:
        return round(HEIGHT - 36 - (HEIGHT - 62) * speed / fastest)

    yield f'<text x="{x(0)}" y="14" font-weight="bold" font-size="11">{title}</text>'
    yield (
        f'<rect x="{x(0)}" y="{y(fastest)}" width="{x(FLOOR_DB) - x(0)}" '
        f'height="{y(0) - y(fastest)}" fill="#fbeae8"/>'
    )
    for speed in range(fastest + 1):
        yield f'<path d="M{x(0)} {y(speed)}H{x(MOST_DB)}" stroke="#d9dee7"/>'
        yield f'<text x="{x(0) - 6}" y="{y(speed) + 4}" text-anchor="end">{speed}</text>'
    for snr, label in ((0, "0"), (FLOOR_DB, f"{FLOOR_DB} dB"), (MOST_DB, f"{MOST_DB} or more")):
        yield f'<text x="{x(snr)}" y="{y(0) + 15}" text-anchor="middle">{label}</text>'
    shown = list(filter(results.__contains__, reversed(MARKS)))
    speeds = {name: results["stock"]["seconds"] / results[name]["seconds"] for name in shown}
    places = {name: (x(results[name]["snr"]), y(speeds[name])) for name in shown}
    labelled = [name for name in shown if MARKS[name][2] != "■" or "ours" in name]
    for name, (left, top) in places.items():
        _, colour, mark = MARKS[name]
        near = [o for o in labelled if abs(places[o][0] - left) < 40 > 4 * abs(places[o][1] - top)]
        shift = 0 if len(near) < 2 else -8 if name == max(near, key=speeds.__getitem__) else 10
        figure = f'<tspan font-size="11" dy="{shift}"> {speeds[name]:.2f}</tspan>'
        yield (
            f'<text x="{left - 5}" y="{top + 4}" fill="{colour}" font-size="14">'
            f"{mark}{figure * (name in labelled)}</text>"
        )


def main() -> None:
    results = json.loads((WORK / "speed.json").read_text())[processor_name()]
    shown = [name for name in NAMES if name in results]
    speeds = [x["stock"]["seconds"] / y["seconds"] for x in results.values() for y in x.values()]
    shapes = [
        '<text x="12" y="20" font-weight="bold">Speed as times torch.onnx.export (up), against SNR '
        "on the worst held-out input (right). Shaded: errors above 3%.</text>",
        f'<text x="12" y="37">On {escape(processor_name())}</text>',
    ]
    used = [mark for name, mark in MARKS.items() if any(name in x for x in results.values())]
    for index, (label, colour, mark) in enumerate(used):
        place = f'x="{12 + 190 * (index // 2)}" y="{59 + 17 * (index % 2)}"'
        shapes.append(f'<text {place} fill="{colour}">{mark} {escape(label)}</text>')
    for index, name in enumerate(shown):
        row, column = divmod(index, COLUMNS)
        inner = "\n".join(panel(NAMES[name], results[name], int(max(speeds)) + 1))
        shapes.append(
            f'<g transform="translate({column * WIDTH} {TOP + row * HEIGHT})">{inner}</g>'
        )
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{COLUMNS * WIDTH}" '
        f'height="{TOP + HEIGHT * -(-len(shown) // COLUMNS)}" '
        'font-family="sans-serif" font-size="12" fill="#1c2330">'
    )
    page = [head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"]
    (Path(__file__).parent.parent / "docs" / "speed.svg").write_text("\n".join(page), "utf-8")


if __name__ == "__main__":
    main()
