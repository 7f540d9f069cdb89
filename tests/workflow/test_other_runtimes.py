"""--opset and --single-file. onnx's own evaluator stands for another runtime."""

import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers
from helpers import Function, assert_close, assert_refused, cli, op_counts, snr
from onnx.reference import ReferenceEvaluator

import export_model
from export_model.graph import files


def block():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)

    def forward(self, x):
        left, right = self.layer(self.norm(x)).chunk(2, -1)
        return left * right.mean(1, keepdim=True)

    return Function(forward, layer=layer, norm=torch.nn.RMSNorm(32, eps=1e-5)).eval()


def export(module, folder, **options):
    axes = ({0: "batch", 1: "length"},)
    return export_model.export(
        module, torch.randn(2, 9, 32), folder, dynamic_shapes=axes, **options
    )


@pytest.mark.parametrize(
    ("opset", "fp16"),
    [
        (17, False),
        (23, True),
        pytest.param(17, True, marks=pytest.mark.slow),
        pytest.param(21, False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_one_file_at_the_asked_opset_runs_alone_in_another_runtime(tmp_path, opset, fp16):
    module, x = block(), torch.randn(3, 5, 32)
    report = export(module, tmp_path / "out", opset=opset, single_file=True, fp16=fp16)
    assert report.passed and report.opset == opset
    assert [name for name in report.files if "onnx" in name] == ["model.onnx"]
    assert export_model.validate(tmp_path / "out").passed
    model = onnx.load(shutil.copy(tmp_path / "out" / "model.onnx", tmp_path))
    onnx.checker.check_model(model, full_check=True)
    assert [(each.domain, each.version) for each in model.opset_import] == [("", opset)]
    used = {"Attention", "RMSNormalization"} & op_counts(tmp_path / "out").keys()
    assert len(used) == 2 * (opset == 23)
    (actual,) = ReferenceEvaluator(model).run(None, {"input_0": x.numpy()})
    assert snr(actual, module(x).detach()) > (45 if fp16 else 110)


def test_scores_that_would_overflow_in_the_standard_op_stay_in_fp32(tmp_path):
    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x * 300, x * 300, x)

    x = torch.randn(1, 2, 6, 8)
    export_model.export(Function(attend), x, tmp_path / "out", opset=23, fp16=True)
    model = onnx.load(tmp_path / "out" / "model.onnx")
    assert snr(ReferenceEvaluator(model).run(None, {"input_0": x.numpy()})[0], attend(x)) > 45


def test_a_decoder_at_opset_23_has_all_three_ops_and_the_same_tokens(tiny_export):
    source, folder, report = tiny_export("llama", "--opset", "23", "--single-file")
    counts = report["after"]["ops"]
    assert [counts[x] for x in ("Attention", "RotaryEmbedding", "RMSNormalization")] == [2, 4, 5]
    given = {"input_ids": torch.tensor([[5, 9, 77]]), "max_new_tokens": 9, "do_sample": False}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source).generate(**given)
    assert export_model.load_pipeline(folder).model.generate(**given).tolist() == theirs.tolist()


def test_optimize_keeps_a_later_opset_unless_told(tmp_path):
    module, x = block(), torch.randn(2, 9, 32)
    torch.onnx.export(module, (x,), tmp_path / "stock.onnx", opset_version=23, verbose=False)
    for asked, opset in ((None, 23), (17, 17)):
        report = export_model.optimize(tmp_path / "stock.onnx", tmp_path / "out", opset=asked)
        assert report.opset == opset
        (actual,) = export_model.load(tmp_path / "out")({report.inputs[0].name: x}).values()
        assert_close(actual, module(x).detach(), 1e-5)


def test_weights_past_the_limit_of_one_file_are_refused_and_nothing_is_lost(tmp_path, monkeypatch):
    module, folder = torch.nn.Linear(32, 1024), tmp_path / "out"
    export(module, folder)
    monkeypatch.setattr(files, "LARGEST_FILE", 100_000)
    with pytest.raises(export_model.InputError, match="Drop --single-file"):
        export(module, folder, single_file=True)
    assert export_model.load(folder)(input=np.ones((1, 2, 32), "f"))
    assert "model.onnx.data" not in export(module, folder, single_file=True, fp16=True).files
    assert not (folder / "model.onnx.data").exists()


@pytest.mark.parametrize("opset", [16, 24])
def test_an_opset_out_of_range_is_refused(opset):
    assert_refused(cli("diffusers-unet", "--opset", opset), "17 to 23")
