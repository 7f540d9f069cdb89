"""Draw docs/speed.svg from the results that `make bench` saved: one bar for each contender."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import NamedTuple

from storage import Results, saved_results

TITLES = {
    "ddpm": "DDPM UNet, batch 4",
    "bert": "BERT, with its head",
    "bert-encoder": "BERT's encoder alone",
    "vit": "ViT-B/16",
    "resnet": "ResNet-50",
    "sd15": "SD 1.5 UNet, seeded",
    "vae": "SD VAE decoder, seeded",
}
RATES = {
    "prompt, 1": "Prompt, 1 thread",
    "prompt, 2": "Prompt, 2 threads",
    "generation, 1": "Generation, 1 thread",
    "generation, 2": "Generation, 2 threads",
}
LABELS = {
    "stock": "torch.onnx.export",
    "eager": "PyTorch eager",
    "ours, openvino-fp32": "ours, OpenVINO, fp32",
    "ours, openvino-bf16": "ours, OpenVINO, bf16",
    "ours, openvino-int8": "ours, OpenVINO, int8",
    "ours, tune": "ours, fp32, tuned",
}
"""For the contenders whose names in the tables are too short."""
MIN_SNR, EXACT_SNR, MIN_COSINE, MAX_KL = 30, 60, 0.998, 0.1
OURS_COLOR, PEERS_COLOR = "#d9730d", "#2b6cb0"
MARGIN, LABEL_WIDTH, COLUMN_WIDTH, BAR_WIDTH, LINE, COLUMNS = 12, 262, 162, 76, 16, 4


class Bar(NamedTuple):
    length: float
    text: str
    is_accurate: bool = True


class Band(NamedTuple):
    """Bar charts side by side, which share their rows."""

    heading: str
    columns: dict[str, dict[str, Bar]]
    """For each chart's title, each contender's bar."""
    shares_scale: bool = True


def _speedup_bars(results: Results) -> dict[str, Bar]:
    bars = {}
    for name, run in results.items():
        speedup, snr = results["stock"]["seconds"] / run["seconds"], run.get("snr", EXACT_SNR)
        accuracy = "" if snr >= EXACT_SNR else f", {snr:.1f} dB"
        bars[name] = Bar(speedup, f"{speedup:.2f}{accuracy}", snr >= MIN_SNR)
    return bars


def _embedder_band(results: Results) -> Band:
    bars = {}
    for name, run in results.items():
        speedup, cosine = results["stock"]["seconds"] / run["seconds"], run["cosine"]
        bars[name] = Bar(speedup, f"{speedup:.2f}, {cosine:.4f}", cosine >= MIN_COSINE)
    heading = f"Speedup, and the lowest cosine to PyTorch. Pale: under {MIN_COSINE}."
    return Band(heading, {"e5-small-v2, with dynamic axes": bars})


def _decoder_band(results: Results) -> Band:
    rows = {
        f"{name}: {run['megabytes']:.0f} MB, KL {run['kl']:.3f}": run
        for name, run in results.items()
    }
    columns = {
        title: {
            row: Bar(run[key], f"{run[key]:.0f}", run["kl"] <= MAX_KL) for row, run in rows.items()
        }
        for key, title in RATES.items()
    }
    heading = f"SmolLM2-135M, in tokens per second. Pale: a KL divergence over {MAX_KL}."
    return Band(heading, columns, shares_scale=False)


def bands(workloads: dict[str, Results]) -> Iterator[Band]:
    shown = [name for name in TITLES if name in workloads]
    heading = (
        "Speedup over torch.onnx.export on onnxruntime, and the SNR on the worst held-out input "
        f"if under {EXACT_SNR} dB. Pale: under {MIN_SNR} dB."
    )
    for start in range(0, len(shown), COLUMNS):
        names = shown[start : start + COLUMNS]
        yield Band(heading, {TITLES[name]: _speedup_bars(workloads[name]) for name in names})
    if "e5" in workloads:
        yield _embedder_band(workloads["e5"])
    if "smollm2" in workloads:
        yield _decoder_band(workloads["smollm2"])


def _rows(band: Band) -> list[str]:
    """List a band's contenders, in the order of the chart that has the most."""
    return list(dict.fromkeys(itertools.chain(*sorted(band.columns.values(), key=len)[::-1])))


def _text(x: float, y: float, text: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.0f}" y="{y:.0f}"{weight}>{escape(text, quote=False)}</text>'


def _draw(band: Band, top: int) -> Iterator[str]:
    """Yield the SVG elements of a band, which has two lines above its rows."""
    yield _text(MARGIN, top, band.heading)
    lefts = range(LABEL_WIDTH, LABEL_WIDTH + COLUMNS * COLUMN_WIDTH, COLUMN_WIDTH)
    columns = dict(zip(lefts, band.columns.items(), strict=False))
    for left, (title, _) in columns.items():
        yield _text(left, top + LINE, title, bold=True)
    longest = {left: max(x.length for x in bars.values()) for left, (_, bars) in columns.items()}
    if band.shares_scale:
        longest = dict.fromkeys(longest, max(longest.values()))
    for index, name in enumerate(_rows(band)):
        y, is_ours = top + (2 + index) * LINE, name.startswith("ours")
        label = LABELS.get(name, name).replace("ours", "export-model")
        yield _text(MARGIN, y, label.replace("builder", "genai's builder"), bold=is_ours)
        for left, (_, bars) in columns.items():
            if name not in bars:
                continue
            bar, width = bars[name], BAR_WIDTH * bars[name].length / longest[left]
            yield (
                f'<rect x="{left}" y="{y - 10}" width="{width:.1f}" height="12" '
                f'fill="{OURS_COLOR if is_ours else PEERS_COLOR}" '
                f'opacity="{1 if bar.is_accurate else 0.3}"/>'
            )
            yield _text(left + width + 4, y, bar.text)


def chart(workloads: dict[str, Results], processor: str) -> str:
    elements, top = [_text(MARGIN, 20, f"On {processor}", bold=True)], 20 + 2 * LINE
    for band in bands(workloads):
        elements += _draw(band, top)
        top += (3 + len(_rows(band))) * LINE
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABEL_WIDTH + COLUMNS * COLUMN_WIDTH}" '
        f'height="{top - LINE}" font-family="Helvetica, Arial, sans-serif" font-size="11" '
        'fill="#1c2330">'
    )
    return "\n".join(
        [start, '<rect width="100%" height="100%" fill="#fff"/>', *elements, "</svg>\n"]
    )


def main() -> None:
    saved = saved_results()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processor", choices=saved, help="if the results are from several")
    parser.add_argument("-o", type=Path, default=Path(__file__).parents[1] / "docs" / "speed.svg")
    arguments = parser.parse_args()
    if not saved:
        parser.error("there are no results. Run 'make bench' first, with the same BENCHMARK_DIR")
    if arguments.processor is None and len(saved) > 1:
        parser.error("the results are from several processors. Choose one with --processor")
    processor = arguments.processor or next(iter(saved))
    arguments.o.write_text(chart(saved[processor], processor), "utf-8")


if __name__ == "__main__":
    main()
