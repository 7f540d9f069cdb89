"""The lines in docs/how-to/other-hardware.md, run in headless Chromium."""

import json
import re
from pathlib import Path

import onnx_ir as ir
import pytest
import tiny
import torch
from chromium import CHROMIUM, answer_of
from decoder_graphs import cached
from helpers import export_json, feeds, psnr, run

from export_model.execution.reference_cpu import in_standard_ops
from export_model.passes.base import run_passes
from export_model.targets.lookup import target_named

ROOT = Path(__file__).parents[2]
LIBRARY = ROOT / "build" / "onnxruntime-web" / "dist"
PAGE = """<!doctype html>
<script type="importmap">{"imports": {"onnxruntime-web/webgpu": "/dist/ort.webgpu.min.mjs"}}</script>
<script>
const answer = (found) => fetch("/", {method: "POST", body: JSON.stringify(found)});
onerror = (message) => answer({error: message});
const pixels = new Float32Array(%s);
let dispatches = 0;
const dispatch = GPUComputePassEncoder.prototype.dispatchWorkgroups;
GPUComputePassEncoder.prototype.dispatchWorkgroups = function (...sizes) {
  dispatches++;
  return dispatch.apply(this, sizes);
};
</script>
<script type="module">%s
answer({noise: [...noise], dispatches});
</script>"""

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on the PATH"),
    pytest.mark.skipif(not LIBRARY.is_dir(), reason="needs onnxruntime-web: run 'make browser'"),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "backend", "threshold"),
    [((), "webgpu", 90), (("--fp16",), "wasm", 50)],
    ids=["fp32 on WebGPU", "fp16 on WebAssembly"],  # Chromium's software adapter has no fp16
)
def test_the_docs_lines_give_pytorchs_result(tmp_path, options, backend, threshold):
    unet, site = tiny.plain_unet(sample_size=32), tmp_path / "site"
    source, target = tiny.saved(unet, tmp_path / "unet"), ("--optimize-for", "webgpu")
    export_json(
        "diffusers-unet", "--model", source, *target, *options, "--no-validate", "-o", site / "unet"
    )
    (site / "dist").symlink_to(LIBRARY)
    (lines,) = re.findall(
        r"```js\n(.*?)```", (ROOT / "docs" / "how-to" / "other-hardware.md").read_text(), re.DOTALL
    )
    pixels = torch.randn(1, 3, 32, 32)
    script = lines.replace('["webgpu"]', f'["{backend}"]')
    (site / "index.html").write_text(PAGE % (pixels.flatten().tolist(), script))
    found = answer_of(site, tmp_path / "profile")
    assert "error" not in found, found
    assert (found["dispatches"] > 50) == (backend == "webgpu")
    assert psnr(found["noise"], unet(pixels, 500).sample.detach().flatten()) > threshold


CACHE_PAGE = """<!doctype html>
<script type="module">
const found = {};
for (const build of ["ort.webgpu.min.mjs", "ort.min.mjs"]) {
  const ort = await import(`/dist/${build}`);
  const arrays = {float32: Float32Array, bool: Uint8Array};
  const inputs = Object.fromEntries(%s.map(
    ([name, type, data, shape]) => [name, new ort.Tensor(type, arrays[type].from(data), shape)]
  ));
  found[build] = await ort.InferenceSession.create("model.onnx", {executionProviders: ["webgpu"]})
    .then((session) => session.run(inputs)).then((outputs) => [...outputs.y.data], String);
}
fetch("/", {method: "POST", body: JSON.stringify(found)});
</script>"""


@pytest.mark.slow
def test_a_fused_cache_is_right_under_its_mask_or_else_refused(tmp_path):
    model = cached(16)
    inputs = feeds(model, b=2, s=1, p=70, t=71)
    expected = run(in_standard_ops(model), inputs)[0]
    run_passes(model, target_named("webgpu").passes({}))
    ir.save(model, tmp_path / "model.onnx")
    (tmp_path / "dist").symlink_to(LIBRARY)
    tensors = [[name, str(x.dtype), x.ravel().tolist(), x.shape] for name, x in inputs.items()]
    (tmp_path / "index.html").write_text(CACHE_PAGE % json.dumps(tensors))
    found = answer_of(tmp_path, tmp_path / "profile")
    assert psnr(found["ort.webgpu.min.mjs"], expected.ravel()) > 100
    assert "Rotary interleaved is not supported" in found["ort.min.mjs"]
