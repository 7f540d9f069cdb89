"""`load` and a call import little, so that a server starts quickly."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx_ir as ir
from helpers import parse

import export_model
from export_model.catalog import TARGETS
from export_model.providers.processors import sums_in_fp16

SCRIPT = """
import json, sys
import numpy as np
import export_model

for folder in sys.argv[1:]:
    model = export_model.load(folder)
    assert model(x=np.ones((2, 64), np.float32))["y"].shape == (2, 64)
print(json.dumps(list(sys.modules)))
"""
HEAVY = re.compile(
    r"(onnxscript|networkx|torch)$"
    r"|export_model\.(precision|validation|data|execution|workflow|report\.page)"
    r"|export_model\.(passes\.(?!base)|targets\.(?!lookup|target|portable))"
)


def test_loading_imports_no_passes_and_no_heavy_package(tmp_path):
    file = tmp_path / "net.onnx"
    weight = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    ir.save(parse("(float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", w=weight), file)
    jobs = [{"optimize_for": target} for target in TARGETS] + [{"int8": True}]
    if not sums_in_fp16():  # such a CPU has to check the graph for unsafe fp16 nodes
        jobs += [{"fp16": True, "optimize_for": target} for target in ("portable", "cpu")]
    folders = [
        export_model.optimize(file, tmp_path / str(index), validate=False, **options).folder
        for index, options in enumerate(jobs)
    ]
    done = subprocess.run([sys.executable, "-c", SCRIPT, *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    modules = json.loads(done.stdout)
    assert list(filter(HEAVY.match, modules)) == []
    ours = [name for name in modules if name.startswith("export_model")]
    only_for_openvino = re.compile(r"\.openvino\.|\.graph\.analysis").search
    assert sum(not only_for_openvino(name) for name in ours) <= 70
