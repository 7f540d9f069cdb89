"""What running an exported pipeline imports, reports and reads."""

import json
import subprocess
import sys

import diffusers
import pytest
import tiny

from export_model import progress
from export_model.inference.diffusers import generation
from export_model.inference.diffusers.signatures import Recording


@pytest.mark.slow
def test_load_pipeline_imports_no_exporter(pipeline_export):
    script = """
import sys, export_model
export_model.load_pipeline(sys.argv[1])("a fox", num_inference_steps=1)
print(*sys.modules)
"""
    command = [sys.executable, "-c", script, pipeline_export("sd")]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    unwanted = ("export_model.exporters", "torch.onnx._internal.exporter._core", "onnxscript")
    assert [name for name in modules if name.startswith((*unwanted, "networkx"))] == []


class Steps:
    def __init__(self):
        self.stages = []

    def start(self, name, total):
        self.stages.append([name, total, 0])

    def advance(self):
        self.stages[-1][2] += 1


def ddpm():
    return diffusers.DDPMPipeline(tiny.plain_unet(), diffusers.DDPMScheduler())


@pytest.mark.parametrize(
    ("make", "arguments"),
    [(ddpm, {}), (lambda: tiny.pipeline("sd"), {"prompt": "a fox"})],
    ids=["iterates over the bar", "updates the bar"],
)
def test_denoising_steps_are_counted(make, arguments):
    pipeline, listener = make(), Steps()
    with progress.reporting_to(listener), generation.reporting_steps(pipeline, "Denoising"):
        generation.run_pipeline(pipeline, [0], arguments | {"num_inference_steps": 3})
    assert listener.stages == [["Denoising", 3, 3]]
    assert "progress_bar" not in vars(pipeline)


def test_calls_json_keeps_the_keys_of_earlier_releases(tmp_path):
    port = {"name": "x", "shape": [None], "is_size": False, "ones_like": None, "batch_like": None}
    graph = {"entry": "vae.decoder", "inputs": {"x": port}, "constants": {"scale": 2}}
    graph |= {"result": ["tensor", "output"], "changes": {}, "by_item": []}
    saved = {"graphs": {"vae.decoder": graph}, "opened": ["vae_decoder"], "configs": {}, "size": {}}
    (tmp_path / "calls.json").write_text(json.dumps(saved))
    recording = Recording.read(tmp_path)
    assert recording.split_entries == ["vae_decoder"]
    recording.write(tmp_path)
    assert (tmp_path / "calls.json").read_text() == json.dumps(saved, indent=1)
