"""Runs commands on the package in the current folder, in one process, and prints their results."""

import json
import sys

from click.testing import CliRunner

import export_model
from export_model.cli.main import main

results = {}
for name, line in json.loads(sys.argv[1]).items():
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    results[name] = result.exit_code, result.stdout, result.stderr

skipped = export_model.optimize(
    "net.onnx", "a", fp16=True, optimize_for="toy", skip=["relu-as-max"]
)
pinned = export_model.optimize(
    "net.onnx", "b", coarse=True, optimize_for="cuda", keep_fp32=["^node_2$"]
)
results["fallbacks"] = [fallback.op for fallback in skipped.predicted_fit[0].fallbacks]
results["first region"] = pinned.precision.regions[0].kind
try:
    export_model.optimize("net.onnx", "c", coarse=True, fp16=True)
except export_model.InputError as error:
    results["refusal"] = str(error)
print(json.dumps(results))
