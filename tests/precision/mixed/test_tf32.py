"""On CUDA, a layer that repair promotes still rounds its operands while TF32 is on."""

import numpy as np
import onnx_ir as ir
import pytest
from foreign_graphs import graph, noise, optimized

import export_model
from export_model.providers.lookup import provider_named

TEXT = """(float[b,2,8,8] x) => (float[b,16,8,8] y) {
    d = Conv(x, difference) r = Tanh(d) c = Conv<pads=[1,1,1,1]>(r, w) s = Relu(c)
    y = Conv<pads=[1,1,1,1]>(s, v) }"""


@pytest.mark.parametrize(("common", "use_tf32"), [(0, None), (300, "0")])
def test_tf32_is_turned_off_only_if_it_alone_misses_the_threshold(tmp_path, common, use_tf32):
    difference = np.float32([1, -1]).reshape(1, 2, 1, 1)
    model = graph(TEXT, difference=difference, w=(16, 1, 3, 3), v=(16, 16, 3, 3))
    feeds = [
        {"x": noise(2, 2, 8, 8, seed=n) + common * noise(2, 1, 8, 8, seed=n)} for n in range(4)
    ]
    report = optimized(model, tmp_path, *feeds, samples=3, db=30, fp16=True)
    assert report.precision.fp16_share > 0.9
    settings = provider_named("cuda").settings(ir.load(report.folder / "model.onnx"))
    assert settings.get("use_tf32") == use_tf32
    assert any("use_tf32=0" in note for note in report.notes) == bool(use_tf32)
    assert export_model.validate(report.folder).passed
