"""--outputs: only the named outputs are kept and judged."""

import numpy as np
import onnx_ir as ir
import pytest
import tiny_transformers
import torch
import transformers as tf
from helpers import assert_close, assert_refused, cli, export_json, op_counts, parse, run

import export_model
from export_model.graph.files import serialize


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 4), torch.nn.Linear(8, 4096)

    def forward(self, x, y):
        noisy = self.second(y) + torch.rand_like(y).sum()
        return {"scores": self.first(x), "noisy": noisy, "copy": x.relu()}


def names(ports):
    return [port.name for port in ports]


def written(model, folder):
    (folder / "source.onnx").write_bytes(serialize(model))
    return folder / "source.onnx"


def test_a_module_loses_the_layers_of_the_other_outputs_and_keeps_its_inputs(tmp_path):
    torch.manual_seed(0)
    module, (x, y), folder = Heads(), torch.randn(2, 3, 8), tmp_path / "out"
    report = export_model.export(module, (x, y), folder, outputs=["copy", "scores"])
    assert names(report.outputs) == ["scores", "copy"]
    assert report.source_outputs == ["scores", "noisy", "copy"]
    assert report.after.weight_bytes < module.second.weight.nbytes / 10
    assert not any("Random" in op for op in op_counts(folder))
    assert "No output that is kept reads 'y'" in " ".join(report.notes)
    outputs = export_model.load(folder)({"x": x.numpy(), "y": np.zeros((3, 8), np.float32)})
    assert list(outputs) == ["scores", "copy"]
    assert_close(outputs["scores"], module.first(x).detach())
    checks = export_model.validate(folder).validation.checks
    assert {x.output for check in checks for x in check.comparisons} == {"scores", "copy"}


def test_an_onnx_file_keeps_only_the_output_that_is_named(tmp_path):
    model = parse(
        """(float[n,8] x) => (seq(float[n,4]) all, float[n,4] hidden, float[n,4] y) {
            hidden = MatMul(x, w)  all = SequenceConstruct(hidden, hidden)  y = Tanh(hidden)
        }""",
        w=(8, 4),
    )
    arguments = "optimize", written(model, tmp_path), "-o", tmp_path / "out"
    assert_refused(cli(*arguments, "--outputs", "hiden"), "mean 'hidden'", "all, hidden, y")
    report = export_json(*arguments, "--outputs", "hidden")
    assert [(x["name"], x["shape"]) for x in report["outputs"]] == [("hidden", ["n", 4])]
    assert "Tanh" not in op_counts(tmp_path / "out")
    inputs = {"x": np.random.default_rng(0).standard_normal((5, 8), np.float32)}
    assert_close(run(tmp_path / "out/model.onnx", inputs)[0], run(model, inputs)[1])


def test_an_output_that_is_left_out_does_not_hold_back_int8(tmp_path):
    w, change = np.random.default_rng(1).standard_normal((2, 512, 512), np.float32)
    model = parse(
        """(float[n,s,512] x) => (float[n,s,512] y, float[n,s,512] small) {
            y = MatMul(x, w)  negated = Neg(x)  z = MatMul(negated, near)  small = Add(y, z)
        }""",
        w=w,
        near=w + 0.02 * change,
    )
    samples = [{"x": x} for x in np.random.default_rng(0).standard_normal((6, 2, 32, 512), "f")]
    source, options = written(model, tmp_path), {"samples": samples, "int8": True}
    assert export_model.optimize(source, tmp_path / "a", **options).precision.int8_share == 0
    report = export_model.optimize(source, tmp_path / "b", outputs="y", **options)
    assert report.precision.int8_share > 0.5


def test_a_decoder_must_keep_its_cache(tmp_path):
    model = parse(
        """(float[n,4] x, float[n,4] past_key_values) => (float[n,4] logits, float[n,4] present) {
            present = Add(x, past_key_values)  logits = Tanh(present)
        }"""
    )
    flags = "--outputs", "logits", "-o", tmp_path / "out"
    assert_refused(cli("optimize", written(model, tmp_path), *flags), "'present'", "cache")
    llama = tiny_transformers.saved("llama", tmp_path / "llama")
    assert_refused(cli("transformers", "--model", llama, *flags), "generates text")


def test_a_pipeline_is_refused_before_it_is_loaded(tmp_path):
    result = cli("diffusers-pipeline", "--model", tmp_path, "--outputs", "sample")
    assert_refused(result, "several graphs")


def test_an_encoder_has_a_pipeline_only_with_the_output_that_it_reads(tmp_path):
    """The second export reads the graph that the first has cached."""
    torch.manual_seed(0)
    model, tokenizer = tiny_transformers.bert().eval(), tiny_transformers.tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    arguments = "transformers", "--model", tmp_path / "model", "-o", tmp_path / "out", "--outputs"
    assert_refused(cli(*arguments, "logits"), "last_hidden_state, pooler_output")

    export_json(*arguments, "last_hidden_state")
    weights = ir.load(tmp_path / "out/model.onnx").graph.initializers
    assert not any("pooler" in name for name in weights)
    expected = tf.pipeline("feature-extraction", model=model, tokenizer=tokenizer)("Hello")
    assert_close(export_model.load_pipeline(tmp_path / "out")("Hello"), expected, 1e-5)

    report = export_json(*arguments, "pooler_output")
    assert [port["name"] for port in report["outputs"]] == ["pooler_output"]
    assert "No input went through a whole pipeline" in " ".join(report["notes"])
    with pytest.raises(export_model.InputError, match="reads 'last_hidden_state'"):
        export_model.load_pipeline(tmp_path / "out")
