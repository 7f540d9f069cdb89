"""The bf16 scheme, alone and with int8. The oracles are PyTorch's rounding, and its fp32 results."""

import shutil
import warnings
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import Function, assert_refused, cli, export_json, feeds, parse, run, snr
from torch import nn

import export_model
from export_model.graph.analysis.bf16 import computes_in_bf16
from export_model.graph.builder import make_names_unique
from export_model.graph.files import serialize
from export_model.logs import ExportWarning
from export_model.options import Options
from export_model.passes.base import run_passes
from export_model.precision.calibration import Ranges
from export_model.precision.lookup import scheme_named
from export_model.providers.lookup import provider_named
from export_model.providers.openvino.provider import OpenVinoProvider
from export_model.providers.sessions import open_session
from export_model.targets.lookup import target_named
from export_model.workflow.recipe import Recipe

pytestmark = pytest.mark.openvino
TARGET = ("--optimize-for", "openvino")
BATCH = ({0: torch.export.Dim("batch")},)
KERNELS, NONE = "bf16 kernels", "no bf16 kernels here"


def converted(model, pins=()):
    copy, scheme, target = model.clone(), scheme_named("bf16"), target_named("openvino")
    make_names_unique(copy)
    plan = scheme.plan(copy, target, Ranges(), pins, ())
    run_passes(copy, [scheme.conversion(plan, False), *target.passes({})])
    return copy


def in_bf16(model):
    return [node.op_type for node in model.graph if computes_in_bf16(node)]


def rounded(array):
    return torch.tensor(np.asarray(array)).float().bfloat16().double()


def labels(report):
    return [check.label for check in report.validation.checks if check.status == "passed"]


def test_onnxruntime_rounds_as_pytorch_does_with_or_without_its_optimizer():
    rng = np.random.default_rng(0)
    w, bias = rng.standard_normal((64, 96), "f"), rng.standard_normal(96, "f")
    text = "(float[n,64] x) => (float[n,96] y) { a = MatMul(x, w) b = Add(a, bias) y = Relu(b) }"
    model = parse(text, w=w, bias=bias)
    copy, inputs = converted(model), feeds(model, n=20)
    expected = rounded(rounded(rounded(inputs["x"]) @ rounded(w)) + rounded(bias)).relu().numpy()
    assert in_bf16(copy) == ["MatMul", "Add", "Relu"]
    assert {x.dtype for x in copy.graph.initializers.values()} == {ir.DataType.BFLOAT16}
    for (actual,) in (run(copy, inputs), open_session(copy).run(None, inputs)):
        assert (actual == expected).mean() > 0.99  # a sum's last bit may tip its rounding


@pytest.mark.parametrize(
    ("body", "constant", "expected"),
    [
        ("y = Sin(a)", 0, []),
        ("y = Add(a, c)", np.finfo("f").min, ["MatMul"]),
        ("y = Mul(a, c)", 0.3, ["MatMul"]),
        ("y = Add(a, x)", 0, ["MatMul"]),
        ("y = Sigmoid(a)", 0, ["MatMul"]),
        ("s = Sigmoid(a) y = Mul(a, s)", 0, ["MatMul", "Sigmoid", "Mul"]),
        ("t = Transpose(a) y = MatMul(a, t)", 0, ["MatMul"]),
        ("y = Gemm<alpha=0.3>(a, w)", 0, ["MatMul"]),
    ],
    ids=["angle", "mask", "factor", "residual", "probability", "silu", "no weights", "scaled"],
)
def test_what_stays_in_fp32(body, constant, expected):
    text = f"(float[32,32] x) => (float[32,32] y) {{ a = MatMul(x, w) {body} }}"
    model = parse(text, w=(32, 32), c=np.full(32, constant, "f"))
    copy, inputs = converted(model), feeds(model)
    assert in_bf16(copy) == expected
    assert snr(*run(copy, inputs), *run(model, inputs)) > (40 if expected else 140)


def test_whole_numbers_and_pinned_layers_keep_their_weights():
    text = "(float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }"
    indices = parse(text, w=np.arange(1024, dtype="f").reshape(32, 32))
    for model, pins in ((indices, ()), (parse(text, w=(32, 32)), ["."])):
        inputs = feeds(model, n=2)
        np.testing.assert_array_equal(run(converted(model, pins), inputs), run(model, inputs))


def test_no_transpose_comes_between_a_layer_and_its_rounding():
    model = parse(
        """(float[2,32,4] x) => (float[2,32,4] y) {
            t = Transpose<perm=[0,2,1]>(x) a = MatMul(t, w) b = Relu(a) y = Transpose<perm=[0,2,1]>(b)
        }""",
        w=(32, 32),
    )
    assert in_bf16(converted(model)) == ["MatMul", "Relu"]


def test_openvino_gets_bf16_types_for_those_nodes_alone(monkeypatch):
    from export_model.providers.openvino import bf16
    from export_model.providers.openvino.package import openvino

    model = parse(
        """(float[n,8,6,6] x) => (float[n,16] y, float[n,16] z) {
            c = Conv<group=2>(x, kernel, bias) r = Relu(c) f = Flatten(r) y = Gemm(f, w, bias)
            p = Flatten(x) angle = MatMul(p, frequencies) z = Sin(angle)
        }""",
        kernel=(16, 4, 3, 3),
        bias=(16,),
        w=(256, 16),
        frequencies=(288, 16),
    )
    copy = converted(model)
    monkeypatch.setattr(bf16, "has_bf16_instructions", lambda: True)
    read = openvino.Core().read_model(serialize(copy))
    bf16.compute_in_bf16(read, copy.graph)
    ops = [x for x in read.get_ordered_ops() if x.get_type_name() in ("GroupConvolution", "MatMul")]
    types = sorted((x.get_type_name(), x.get_element_type().get_type_name()) for x in ops)
    assert types == [("GroupConvolution", "bf16"), ("MatMul", "bf16"), ("MatMul", "f32")]
    inputs = feeds(model, n=3)
    y, z = open_session(copy, provider_named("openvino")).run(None, inputs)
    exact_y, exact_z = run(model, inputs)
    assert snr(y, exact_y) > 35 and snr(z, exact_z) > 90


def test_dequantized_weights_reach_openvino_as_one_bf16_constant(monkeypatch):
    from export_model.providers.openvino import bf16
    from export_model.providers.openvino.package import openvino

    stored, scales = (
        np.arange(-64, 64, dtype="i1").reshape(8, 16),
        np.linspace(0.1, 1, 16, dtype="f"),
    )
    model = parse(
        """(float[n,8] x) => (float[n,16] y) {
            wide = Cast<to=1>(stored) exact = Mul(wide, scales)
            narrow_w = Cast<to=16>(exact) w = Cast<to=1>(narrow_w)
            narrow_x = Cast<to=16>(x) rounded_x = Cast<to=1>(narrow_x)
            product = MatMul(rounded_x, w) narrow_y = Cast<to=16>(product) y = Cast<to=1>(narrow_y)
        }""",
        stored=stored,
        scales=scales,
    )
    monkeypatch.setattr(bf16, "has_bf16_instructions", lambda: True)
    read = openvino.Core().read_model(serialize(model))
    bf16.compute_in_bf16(read, model.graph)
    (matmul,) = (x for x in read.get_ordered_ops() if x.get_type_name() == "MatMul")
    weights = matmul.input_value(1).get_node()
    assert weights.get_element_type() == openvino.Type.bf16
    np.testing.assert_array_equal(weights.get_data(dtype=np.float32), rounded(stored * scales))


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    torch.manual_seed(0)
    layers = nn.Conv2d(8, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 36, 40)
    module, folder = nn.Sequential(*layers).eval(), tmp_path_factory.mktemp("bf16") / "out"
    options = {"dynamic_shapes": BATCH, "bf16": True, "optimize_for": "openvino"}
    report = export_model.export(module, (torch.randn(2, 8, 8, 8),), folder, **options)
    return module.requires_grad_(False), folder, report


def test_the_report_says_whether_bf16_kernels_ran_and_load_uses_them(network):
    module, folder, report = network
    with warnings.catch_warnings(action="error", category=ExportWarning):
        model, x = export_model.load(folder), torch.randn(5, 8, 8, 8)
    assert 35 < snr(*model(input=x.numpy()).values(), module(x)) < 70
    kernels = (x.get_rt_info() for x in model.session.compiled.get_runtime_model().get_ops())
    layers = [x for x in kernels if x["layerType"].astype(str) in ("Convolution", "FullyConnected")]
    has_bf16 = provider_named("openvino").has_bf16_instructions()
    assert [x["runtimePrecision"].astype(str) == "bf16" for x in layers] == [has_bf16] * 2
    expected = {"cpu (bf16 emulated)", f"openvino ({KERNELS if has_bf16 else NONE})"}
    assert expected <= set(labels(report))
    for notes in (report.notes, export_json("validate", folder)["notes"]):
        assert any("only emulated" in note for note in notes) != has_bf16
    assert report.validation.checks[0].margin_db == 2
    assert report.scheme == "bf16" and report.precision.bf16_share == 1
    assert report.after.weight_bytes < 0.51 * report.before.weight_bytes


def test_the_label_comes_from_the_kernels_and_not_from_the_processor(network, monkeypatch):
    from export_model.providers.openvino import bf16

    monkeypatch.setattr(bf16, "has_bf16_instructions", lambda: True)
    monkeypatch.setattr(bf16, "compute_in_bf16", lambda model, graph: None)
    assert open_session(network[1] / "model.onnx", provider_named("openvino")).bf16 == NONE


@pytest.mark.parametrize(("kind", "expected"), [("Convolution", KERNELS), ("Reorder", NONE)])
def test_only_a_layers_kernel_counts_as_bf16(kind, expected):
    """The runtime model is written by hand, since a processor without bf16 gives none such."""
    from export_model.providers.openvino import bf16
    from export_model.providers.openvino.package import op, openvino

    x = op.parameter([1])
    runtime_model = openvino.Model([kernel := op.relu(x)], [x])
    for node in runtime_model.get_ops():
        node.get_rt_info()["layerType"] = kind if node is kernel else "Input"
        node.get_rt_info()["runtimePrecision"] = "bf16"
    graph = converted(parse("(float[2,32] x) => (float[2,32] y) { y = MatMul(x, w) }", w=(32, 32)))
    compiled = SimpleNamespace(get_runtime_model=lambda: runtime_model)
    assert bf16.how_it_runs(compiled, graph.graph) == expected


def test_load_warns_on_the_other_kind_of_processor_and_its_remedy_works(network, tmp_path):
    module, folder, _ = network
    saved = shutil.copytree(folder, tmp_path / "out") / "report.json"
    text = saved.read_text()
    here, other = (NONE, KERNELS) if f'"{NONE}"' in text else (KERNELS, NONE)
    saved.write_text(text.replace(f'"{here}"', f'"{other}"'))
    with pytest.warns(ExportWarning, match="Export it again .* --provider openvino") as caught:
        export_model.load(saved.parent)
    assert caught[0].filename == __file__
    options = {"bf16": True, "optimize_for": "openvino", "providers": "openvino"}
    export_model.export(module, (torch.randn(2, 8, 8, 8),), tmp_path / "again", **options)
    with warnings.catch_warnings(action="error", category=ExportWarning):
        export_model.load(tmp_path / "again")


class Cancelling(nn.Module):
    """The output is the small difference of two large results of `sensitive`."""

    def __init__(self, width):
        super().__init__()
        self.plain, self.sensitive = nn.Linear(width, width), nn.Linear(width, 32)
        self.sensitive.bias.data += 100

    def forward(self, x):
        first, second = self.sensitive(self.plain(x).tanh()).chunk(2, -1)
        return first - second


@pytest.mark.parametrize("int8", [False, True])
def test_only_the_layer_that_loses_most_goes_back_to_fp32(tmp_path, int8):
    module, x = Cancelling(64).eval().requires_grad_(False), torch.randn(16, 64)
    options = {"int8": int8, "bf16": True, "optimize_for": "openvino"}
    report = export_model.export(module, (x,), tmp_path / "out", **options)
    assert report.precision.bf16_share == pytest.approx(2 / 3)
    assert [region.kind for region in report.precision.regions] == ["repair"]
    x = torch.randn(16, 64)
    assert snr(*export_model.load(tmp_path / "out")(x=x.numpy()).values(), module(x)) > 30


def test_with_int8_the_other_layers_are_bf16(tmp_path):
    module = nn.Sequential(
        *(nn.Conv2d(128, 128, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(128, 128, 3, groups=4), nn.ReLU()),  # which has no integer form
    ).eval()
    options = {"int8": True, "bf16": True, "optimize_for": "openvino"}
    report = export_model.export(module, (torch.randn(1, 128, 24, 24),), tmp_path / "o", **options)
    precision, x = report.precision, torch.randn(1, 128, 24, 24)
    assert [layer.form[:4] for layer in precision.layers] == ["int8", "bf16"]
    assert precision.int8_share > 0.8 and precision.int8_share + precision.bf16_share > 0.999
    (actual,) = export_model.load(tmp_path / "o")(input=x.numpy()).values()
    assert report.scheme == "int8" and snr(actual, module(x).detach()) > 30


@pytest.mark.parametrize(
    ("has_bf16", "options", "expected"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"processor": "vnni"}, False),
        (True, {"validate": False}, False),
        (True, {"providers": "cpu"}, False),
    ],
)
def test_plain_int8_gets_bf16_only_where_its_kernels_validate_it(
    monkeypatch, has_bf16, options, expected
):
    monkeypatch.setattr(OpenVinoProvider, "has_bf16_instructions", lambda self: has_bf16)
    options = Options.from_keywords(int8=True, optimize_for="openvino", **options)
    assert (Recipe.from_options(options).second_scheme is not None) == expected


def test_a_model_without_layers_says_so(tmp_path):
    options = {"bf16": True, "optimize_for": "openvino"}
    report = export_model.export(Function(torch.relu), (torch.randn(9),), tmp_path / "o", **options)
    assert "openvino" in labels(report) and any("Only 0%" in x for x in report.notes)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ((), "--optimize-for openvino"),
        (("--int8", "--optimize-for", "cpu"), "--optimize-for openvino"),
        (("--fp16", *TARGET), "cannot be combined"),
        (("--int8", "--processor", "avx2", *TARGET), "does not have"),
    ],
)
def test_what_it_does_not_go_with_is_refused(network, tmp_path, options, phrase):
    file = network[1] / "model.onnx"
    assert_refused(cli("optimize", file, "-o", tmp_path / "o", "--bf16", *options), phrase)


@pytest.mark.slow
def test_a_decoder_generates(tiny_export):
    _, folder, report = tiny_export("llama", "--bf16", *TARGET)
    assert report["precision"]["bf16_share"] > 0.5
    assert export_json("generate", folder, "--prompt", "Why?", "--max-tokens", 4)


@pytest.mark.slow
def test_a_unet_keeps_its_angles_in_fp32(unet_export):
    folder, report = unet_export("--bf16", *TARGET)
    assert "angle" in [region["kind"] for region in report["precision"]["regions"]]
    assert report["precision"]["bf16_share"] > 0.5
    assert export_json("bench", folder, "--runs", 2)["provider"] == "openvino"
