"""The files that are delivered are those that were checked, and they load as users load them."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import tiny
import torch
from helpers import Function, assert_close, assert_refused, cli, feeds, parse, run
from torch import nn

import export_model
from export_model.execution import isolation
from export_model.passes.workarounds import AvoidRuntimeFaults


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    """Its samples read few of the embedding's rows."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("good") / "out"
    net = nn.Sequential(nn.Embedding(500, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    export_model.export(net, (torch.arange(64).view(2, 32),), folder, fp16=True)
    return folder


def edit_graph(folder, edit):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    edit(model.graph)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def zero(folder, start, count):
    with (folder / "model.onnx.data").open("r+b") as file:
        file.seek(start, os.SEEK_SET if start >= 0 else os.SEEK_END)
        file.write(bytes(count))


def drop_a_node(graph):
    next(node for node in graph.node if node.op_type == "Tanh").op_type = "Identity"


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: edit_graph(folder, drop_a_node),
        lambda folder: zero(folder, 5 * 64, 64),
        lambda folder: zero(folder, -2048, 64),
    ],
    ids=["a dropped node", "one token's row", "one row of a weight"],
)
def test_damage_fails_on_the_samples_alone(good, tmp_path, damage):
    folder = shutil.copytree(good, tmp_path / "out")
    damage(folder)
    assert_refused(cli("validate", folder), "Validation failed on cpu", "the threshold", status=1)


def test_damage_that_no_sample_reaches_fails_on_its_checksum(good, tmp_path):
    folder = shutil.copytree(good, tmp_path / "out")
    zero(folder, 200 * 64, 4096)
    assert_refused(cli("validate", folder), "their checksums: model.onnx.data.", status=1)


def test_a_config_may_change_its_line_ends_and_nothing_else(unet_export, tmp_path):
    folder = shutil.copytree(unet_export("--fp16")[0], tmp_path / "out")
    config = folder / "config.json"
    config.write_bytes(config.read_bytes().replace(b"\n", b"\r\n"))
    assert export_model.validate(folder).passed
    config.write_text("{}")
    assert_refused(cli("validate", folder), "checksums: config.json", status=1)


def transposed_matmul():
    layer = nn.Linear(8, 8, bias=False)
    return Function(lambda m, x: m.layer(x.transpose(0, 1)), layer=layer)


@pytest.mark.parametrize(
    "make",
    [
        transposed_matmul,
        lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(),
        lambda: Function(lambda m, x: m.w @ x.permute(1, 2, 0), w=nn.Parameter(torch.randn(3, 8))),
    ],
    ids=["linear", "encoder layer", "weight first"],
)
def test_a_graph_that_would_crash_onnxruntime_is_rewritten(tmp_path, make):
    module, x = make(), torch.randn(2, 5, 8)
    export_model.export(module, (x,), tmp_path / "out", fp16=True)
    script = "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path / "out" / "model.onnx"], check=True)
    model = export_model.load(tmp_path / "out", "cpu")
    assert_close(model({model.inputs[0].name: x})["output"], module(x).detach(), 5e-3)


def test_a_crash_is_a_failed_validation_with_its_stage(tmp_path, monkeypatch):
    monkeypatch.setattr(AvoidRuntimeFaults, "rewrite", lambda self, node: False)
    with pytest.raises(export_model.ValidationError, match=r"crashed \(Segmentation") as caught:
        export_model.export(
            transposed_matmul(), (torch.randn(2, 5, 8),), tmp_path / "out", fp16=True
        )
    assert caught.value.report.validation.diagnosis.stage == "provider"
    assert_refused(cli("validate", tmp_path / "out.failed"), "onnxruntime crashed", status=1)


def test_a_session_opens_again_after_its_process_has_died():
    model = parse("(float[2] x) => (float[2] y) { y = Neg(x) }")
    with isolation.IsolatedSession(model) as session:
        worker = isolation.running_worker().process
        worker.send_signal(signal.SIGKILL)
        worker.wait()
        assert list(session.run({"x": np.float32([1, 2])})["y"]) == [-1, -2]


@pytest.mark.filterwarnings("ignore:On the CPU")
def test_a_cuda_graph_is_checked_in_the_session_that_load_opens(tmp_path, monkeypatch):
    text = "(float[1,8,8,8] x) => (float[1,8,?,?] y) { a = Conv(x, w) b = Pad(a, p, , axes) y = Conv(b, w) }"
    model = parse(text, w=(8, 8, 3, 3), p=[1, 2, 1, 0], axes=[2, 3])
    ir.save(model, tmp_path / "in.onnx")
    export_model.optimize(tmp_path / "in.onnx", tmp_path / "out", optimize_for="cuda")
    actual = export_model.load(tmp_path / "out", "cpu")(feeds(model))["y"]
    assert_close(actual, run(model, feeds(model))[0], 1e-5)
    monkeypatch.setattr(AvoidRuntimeFaults, "rewrite", lambda self, node: False)
    with pytest.raises(export_model.ValidationError, match="Stage at fault: provider"):
        export_model.optimize(tmp_path / "in.onnx", tmp_path / "out", optimize_for="cuda")


class Counter(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.calls, self.seen = how, 0, []
        self.register_buffer("total", torch.zeros(1))
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x):
        before = self.total.clone()
        match self.how:
            case "in place":
                self.total += 1
            case "rebound":
                self.total = self.total + 1
            case "last input":
                self.total.copy_(x[:1])
            case "weight":
                self.weight.data.mul_(2)
            case "number":
                self.calls += 1
            case "list":
                self.seen.append(x)
        return x * self.weight + before + self.calls + len(self.seen)


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("how", ["in place", "rebound", "last input", "weight", "number", "list"])
def test_state_is_refused_and_the_module_is_unchanged(tmp_path, how, validate):
    module = Counter(how)
    total = module.total
    with pytest.raises(export_model.InputError, match="keeps state between calls"):
        export_model.export(module, (torch.ones(2),), tmp_path / "out", validate=validate)
    assert module.total is total
    assert (total.item(), module.weight.item(), module.calls, module.seen) == (0, 1, 0, [])


def test_a_cache_is_no_state_and_is_not_left_behind(tmp_path):
    def forward(m, x):
        if m.table is None or len(m.table) < x.shape[0]:
            m.table = torch.arange(x.shape[0]).sin()
        return x + m.table[: x.shape[0]]

    module = Function(forward, table=None)
    export_model.export(module, (torch.randn(4),), tmp_path / "out", dynamic_shapes=({0: "n"},))
    assert module.table is None
    actual = export_model.load(tmp_path / "out")(input_0=np.zeros(90))["output"]
    assert_close(actual, torch.arange(90).sin(), 1e-5)


def test_names_that_would_collide_stay_apart(tmp_path):
    class Net(nn.Module):
        def forward(self, x, x_0):
            return {"y": [x[0] - x_0], "y_0": x_0 * 2, "x_0": x[0] * 3, "out_x_0": x_0 * 4}

    report = export_model.export(Net(), ([torch.randn(1)], torch.randn(1)), tmp_path / "out")
    assert [port.name for port in report.inputs] == ["x_0_2", "x_0"]
    outputs = export_model.load(tmp_path / "out")(x_0_2=[10], x_0=[1])
    assert {name: x.item() for name, x in outputs.items()} == {
        "y_0_2": 9,
        "y_0": 2,
        "out_x_0_2": 30,
        "out_x_0": 4,
    }


def test_a_transformer_encoder_with_padding_passes(tmp_path):
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    x, mask = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    export_model.export(encoder, (x,), tmp_path / "out", kwargs={"src_key_padding_mask": mask})
    actual = export_model.load(tmp_path / "out")(src=x, src_key_padding_mask=mask)["output"]
    with torch.no_grad():
        assert_close(actual, encoder(x, src_key_padding_mask=mask), 1e-5)
    assert not actual[1, 3:].any()
    assert torch.backends.mha.get_fastpath_enabled()


def test_hooks_that_a_library_installs_on_first_use_are_neither_left_nor_doubled(tmp_path):
    def forward(m, ids):
        return m.encoder(ids, output_hidden_states=True).hidden_states

    module = Function(forward, encoder=tiny.clip())
    report = export_model.export(module, (torch.randint(64, (2, 5)),), tmp_path / "out")
    assert len(report.outputs) == len(module(torch.ones(1, 3, dtype=torch.long))) == 3
