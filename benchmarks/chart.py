"""Draw docs/speed.svg from the last whole run of speed.py."""

from __future__ import annotations

import json
from pathlib import Path

from workloads import WORK

NAMES = {
    "vae": "Stable Diffusion VAE decoder",
    "sd15": "Stable Diffusion 1.5 UNet",
    "ddpm": "DDPM UNet, batch 4",
    "vit": "ViT-B/16",
    "bert": "BERT base",
    "resnet": "ResNet-50",
}
BARS = {
    "eager": ("PyTorch eager", "#c5cad3"),
    "stock": ("torch.onnx.export", "#8d96a7"),
    "onnxslim": ("then onnxslim", "#5d6778"),
    "ours": ("export-model --optimize-for cpu", "#d9730d"),
}
LEFT, UNIT, BAR = 210, 190, 13


def main() -> None:
    results = json.loads((WORK / "speed.json").read_text())
    shapes, y = (
        [
            '<text x="12" y="22" font-weight="bold">Speed on the CPU, relative to '
            "torch.onnx.export (longer is faster)</text>"
        ],
        64,
    )
    for x, (label, colour) in zip((12, 140, 290, 420), BARS.values(), strict=True):
        shapes.append(
            f'<rect x="{x}" y="35" width="11" height="11" fill="{colour}"/><text x="{x + 16}" '
            f'y="45">{label}</text>'
        )
    for name in filter(results.__contains__, NAMES):
        shapes.append(
            f'<text x="{LEFT - 10}" y="{y + 2 * BAR + 4}" text-anchor="end">{NAMES[name]}</text>'
        )
        for key, (_, colour) in BARS.items():
            speed = results[name]["stock"] / results[name][key]
            shapes.append(
                f'<rect x="{LEFT}" y="{y}" width="{UNIT * speed:.0f}" height="{BAR - 2}" '
                f'fill="{colour}"/>'
            )
            shapes.append(
                f'<text x="{LEFT + UNIT * speed + 5:.0f}" y="{y + 10}" font-size="11">'
                f"{speed:.2f}</text>"
            )
            y += BAR
        y += 12
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="780" height="{y}" '
        'font-family="sans-serif" font-size="12" fill="#1c2330">'
    )
    page = [head, '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"]
    (Path(__file__).parent.parent / "docs" / "speed.svg").write_text("\n".join(page))


if __name__ == "__main__":
    main()
