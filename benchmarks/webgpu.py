"""Is the emulation of WebGPU's kernels right? Each figure beside that of a real run.

It needs a WebGPU adapter, and a software one will do. Each argument is a workload's name, or
"pipeline" for a small seeded Stable Diffusion.
"""

from __future__ import annotations

import json
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

from workloads import WORKLOADS, Workload, machine, table

from export_model.providers.availability import require
from export_model.providers.lookup import provider_named

_TINY = runpy.run_path(str(Path(__file__).parent.parent / "tests" / "tiny.py"))
_PIPELINE = Workload("pipeline", "diffusers-pipeline", lambda: _TINY["pipeline"]("sd"), {})
_HEAVY = ("Conv", "Einsum", "Gemm", "MatMul", "Norm", "Softmax")


def figure(check: dict[str, Any]) -> str:
    found = [each["snr"] for each in check["comparisons"] if each["snr"] is not None]
    return f"{min(found):.1f} dB{'' if check['status'] == 'passed' else ', fails'}"


def portable(workload: Workload) -> list[str]:
    path, report = workload.ours("fp16", "--fp16", "--provider", "cpu")
    predicted = next(each for each in report["forecasts"] if each["provider"] == "webgpu")
    command = [sys.executable, "-m", "export_model", "validate", path.parent, "--json"]
    done = subprocess.run([*command, "--provider", "webgpu"], capture_output=True, text=True)
    (real,) = json.loads(done.stdout)["validation"]["checks"]
    verdict = "" if predicted["holds"] else ", may not hold"
    return [f"{predicted['snr']:.1f} dB{verdict}", figure(real)]


def built_for_it(workload: Workload) -> list[Any]:
    """It is planned with the emulation alone, and the real run changes nothing."""
    options = ("--fp16", "--optimize-for", "webgpu")
    alone = workload.ours("webgpu", *options, "--provider", "cpu")[1]
    report = workload.ours("webgpu", *options)[1]
    assert alone["checksums"].get("model.onnx") == report["checksums"].get("model.onnx")
    checks = report["validation"]["checks"]
    emulated = next(check for check in checks if check["emulated"])
    real = next(check for check in checks if check["provider"] == "webgpu")
    parts = report["components"].values() or [report]
    share = min(part["precision"]["fp16_share"] for part in parts)
    left = (name.rpartition("(")[2] for name in real["left_on_cpu"])
    heavy = sum(any(word in op for word in _HEAVY) for op in left)
    return [figure(emulated), figure(real), f"{share:.0%}", heavy]


def main() -> None:
    provider = provider_named("webgpu")
    require(provider)
    print(f"{provider.adapter()}, {machine()}\n")
    names = sys.argv[1:] or ["ddpm", "flan-t5", "minilm", "sst2", "pipeline"]
    chosen = [(WORKLOADS | {"pipeline": _PIPELINE})[name] for name in names]
    table(
        ["Built for WebGPU", "Emulated", "Real", "In fp16", "Heavy ops on the CPU"],
        [[each.name, *built_for_it(each)] for each in chosen],
    )
    table(["Portable", "Predicted", "Real"], [[each.name, *portable(each)] for each in chosen])


if __name__ == "__main__":
    main()
