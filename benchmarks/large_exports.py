"""What validated exports of large models cost, beside the estimate that each of them printed.

Each runs in a fresh process and a folder of its own, below build/benchmarks/exports. Its caches
start empty, unless the row says otherwise. `log.txt` there has each stage's time and memory.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import decoders
import seeded
from metering import Usage, measure
from storage import WORK
from workloads import WORKLOADS, table_head, table_row

from export_model.folder import layout
from export_model.folder.reports import read_report
from export_model.options import Options
from export_model.report import validation_wording, wording
from export_model.workflow.estimate import Estimate
from export_model.workflow.recipe import Recipe

PARTS = [*decoders.TRAINED, "resume", "vit", *decoders.SEEDED, "sdxl", "estimate-8b"]
_COLUMNS = ["Export", "Time", "Relative", "Memory", "Disk", "Cache", "Size", "Verdict", "Estimate"]
_INT4 = "--int4", "--optimize-for", "cpu"
_RESUMED, _KILLED_AT = "smollm2-360m", 0.7
_SECOND_SNR = 25


class Export(NamedTuple):
    usage: Usage
    verdict: str
    size: int
    digests: dict[str, bytes]
    """Of the files, by name."""


class LargeExports:
    """Prints one table, a row at a time. With `keep`, the exported folders stay."""

    def __init__(self, keep: bool) -> None:
        self._keep = keep
        self._int4: dict[str, Export] = {}

    def run(self, parts: list[str]) -> None:
        others = {
            "resume": self.resume,
            "vit": self.vit,
            "sdxl": self.sdxl,
            "estimate-8b": self.estimate_8b,
        }
        table_head(_COLUMNS)
        for part in parts:
            if part in others:
                others[part]()
            else:
                self.decoder(part)
        kept = "The logs and the exports" if self._keep else "The logs"
        print(f"\n{kept} are in {WORK / 'exports'}.\n")

    def decoder(self, name: str) -> Export:
        if name not in self._int4:
            checkpoint = decoders.checkpoint(name)
            one_pass = decoders.time_pass(checkpoint)
            with self._empty_folder(name) as folder:
                done = self._int4[name] = _export(folder, "transformers", checkpoint, *_INT4)
            passes = done.usage.seconds / one_pass.seconds
            _show(f"{name}, int4", done, f"{passes:.0f} passes of {one_pass}")
        return self._int4[name]

    def resume(self) -> None:
        """Kill an export, run it again, and compare its files with the uninterrupted one's."""
        whole, label = self.decoder(_RESUMED), f"{_RESUMED}, int4, killed at {_KILLED_AT:.0%}"
        arguments = "transformers", decoders.checkpoint(_RESUMED), *_INT4
        with self._empty_folder("resume") as folder:
            first = measure(_command(folder, *arguments), folder, _KILLED_AT * whole.usage.seconds)
            if first.status != -signal.SIGKILL:
                table_row([label, f"It ended by itself, after {first.seconds:.0f} s"])
                return
            again = _export(folder, *arguments)
        differing = sorted({name for name, _ in whole.digests.items() ^ again.digests.items()})
        same = f"differs in {', '.join(differing)}" if differing else "the same bytes"
        share = again.usage.seconds / whole.usage.seconds
        relative = f"{share:.0%} of the whole, {same if again.digests else 'no files'}"
        _show(f"{label} and run again", again, relative)

    def vit(self) -> None:
        arguments = "transformers", decoders.download(WORKLOADS["vit"].checkpoint())
        with self._empty_folder("vit-fp32") as folder:
            fp32 = _export(folder, *arguments)
        _show("vit, fp32", fp32, "")
        with self._empty_folder("vit-int8") as folder:
            int8 = _export(folder, *arguments, "--int8")
            _show("vit, int8", int8, f"{int8.usage.seconds / fp32.usage.seconds:.2f} of fp32")
            # The first export moves aside, so that it is kept, and counts in no disk figure.
            with contextlib.suppress(FileNotFoundError):
                _output(folder).rename(folder / "first")
            second = _export(folder, *arguments, "--int8", f"--min-snr={_SECOND_SNR}")
        ratios = (second.usage.seconds / other.usage.seconds for other in (fp32, int8))
        relative = "{:.2f} of fp32, {:.2f} of int8".format(*ratios)
        _show(f"vit, int8, --min-snr {_SECOND_SNR} on the warm cache", second, relative)

    def sdxl(self) -> None:
        unet = WORKLOADS["sdxl"]
        checkpoint = seeded.diffusers_model("sdxl-seeded-fp16", unet.source)
        with self._empty_folder("sdxl") as folder:
            done = _export(folder, unet.kind, str(checkpoint), "--fp16")
        _show("sdxl, fp16, from an fp16 checkpoint", done, "")

    def estimate_8b(self) -> None:
        recipe = Recipe.from_options(Options.from_keywords(int4=True, optimize_for="cpu"))
        estimate = Estimate(decoders.size_of(decoders.LLAMA_8B), recipe)
        table_row(["llama-8b, int4", *[""] * 6, "Not run", estimate.describe()])

    @contextlib.contextmanager
    def _empty_folder(self, name: str) -> Iterator[Path]:
        """Afterwards only the log is left, and the exports if they are to be kept."""
        folder = WORK / "exports" / name
        shutil.rmtree(folder, ignore_errors=True)
        try:
            yield folder
        finally:
            for each in folder.glob("cache" if self._keep else "*/"):
                shutil.rmtree(each)


def _output(folder: Path) -> Path:
    return folder / "work" / "onnx"


def _command(folder: Path, kind: str, model: str, *options: str) -> list[str]:
    place = "--model", model, "-o", str(_output(folder))
    return [sys.executable, "-m", "export_model", kind, *place, *options]


def _export(folder: Path, kind: str, model: str, *options: str) -> Export:
    """Measure one export. One that fails gets its row too, so that the others still run."""
    usage = measure(_command(folder, kind, model, *options), folder)
    output = _output(folder).with_suffix(".failed" if usage.status else "")
    if not (output / layout.REPORT).exists():
        return Export(usage, f"Exit status {usage.status}: {' '.join(usage.lines[-2:])}", 0, {})
    digests = {}
    for name in layout.list_files(output):
        with (output / name).open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").digest()
    graph_files = [output / layout.MODEL, output / layout.WEIGHTS]
    size = sum(path.stat().st_size for path in graph_files if path.exists())
    return Export(usage, validation_wording.verdict(read_report(output)), size, digests)


def _show(label: str, done: Export, relative: str) -> None:
    usage = done.usage
    estimates = re.findall(r"Expect about (.*? of disk)", "\n".join(usage.lines))
    sizes = map(wording.size, (usage.anonymous, usage.disk, usage.cache, done.size))
    estimate = "; ".join(estimates) or "None printed"
    table_row([label, f"{usage.seconds:.0f} s", relative, *sizes, done.verdict, estimate])
