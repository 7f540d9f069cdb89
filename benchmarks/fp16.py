"""Our fp16 beside onnxruntime's float16 converter: PSNR under real rounding, and size.

The converter gets the stock fp32 graph and its own defaults, but keeps fp32 inputs and outputs.
Both graphs are then checked in the same way, on the same held-out sample, against fp32 PyTorch.
"""

from __future__ import annotations

import sys
from pathlib import Path

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
from storage import WORK, megabytes
from workloads import WORKLOADS, Workload, machine, table

from export_model import read_report
from export_model.data.cases import Case, read_cases
from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.graph.files import load_graph
from export_model.logs import quiet_libraries
from export_model.precision.mixed.emulation import EmulateFp16
from export_model.validation.criteria import Criteria


def converted(workload: Workload) -> Path:
    path = WORK / f"{workload.name}-converter" / "model.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        model = convert_float_to_float16(str(workload.fp32_graph()), keep_io_types=True)
        onnx.save(model, path, save_as_external_data=True, location="model.onnx.data")
    return path


def judge(path: Path, cases: list[Case]) -> list[str]:
    model = load_graph(path)
    model.graph.sort()  # the converter appends its casts at the end
    results = evaluate(
        in_standard_ops(model, EmulateFp16()), [case.sample.inputs for case in cases]
    )
    found = [
        Criteria().compare(actual, expected)
        for outputs, case in zip(results, cases, strict=True)
        for actual, expected in zip(outputs.values(), case.expected.values(), strict=True)
    ]
    verdict = (
        next((each.problem for each in found if each.problem), None)
        or f"{min(each.psnr for each in found):.1f} dB"
    )
    return [verdict, f"{megabytes(path):,.1f} MB"]


def main() -> None:
    print(machine(), "\n")
    rows = []
    for name in sys.argv[1:] or ["ddpm", "flan-t5", "sd15"]:
        with quiet_libraries(printing=False):
            ours, report = WORKLOADS[name].ours("fp16", "--fp16")
            # Only the typical size, since the stock sd15 fails at odd ones.
            cases = read_cases(ours.parent, read_report(ours.parent))[:1]
            emulated = next(check for check in report["validation"]["checks"] if check["emulated"])
            psnr = emulated["comparisons"][0]["psnr"]
            share = f"{report['precision']['fp16_share']:.1%}"
            rows.append(
                [
                    name,
                    f"{psnr:.1f} dB",
                    f"{megabytes(ours):,.1f} MB",
                    share,
                    *judge(converted(WORKLOADS[name]), cases),
                ]
            )
    table(["Model", "Ours", "Size", "Arithmetic in fp16", "Converter", "Size"], rows)


if __name__ == "__main__":
    main()
