"""Modules that were quantized in PyTorch keep their scales, and run in integer kernels."""

import contextlib
import copy

import numpy as np
import onnx_ir as ir
import pytest
import quantized_modules as modules
import torch
from helpers import Function, answer, op_counts, run, snr
from quantized_modules import AXES, Residual, converted, images, trained, two_convolutions
from torch import nn
from torch.ao import quantization as Q
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize as Learnable

import export_model
from export_model.exporters.translations.nn.quantization import Quantizer
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.passes.quantized.unsigned import UnsignedIntegers
from export_model.workflow import revalidation

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def export(module, x, tmp_path, axes=None, **options):
    report = export_model.export(module, (x,), tmp_path / "out", dynamic_shapes=axes, **options)
    return report, tmp_path / "out" / "model.onnx"


def weights_of(path):
    """Each quantized weight's integers, less the zero point, and its scale."""
    for node in ir.load(path).graph:
        if node.op_type == "DequantizeLinear" and node.inputs[0].const_value is not None:
            integers, scale, zero_point = (x.const_value.numpy() for x in node.inputs)
            yield integers.astype(int) - int(zero_point.flat[0]), scale


@pytest.mark.parametrize("version", [pytest.param(0, marks=slow), 1], ids=["plain", "fused"])
def test_a_trained_module_keeps_its_scales_and_integers(tmp_path, version):
    module = trained(two_convolutions(), Q.get_default_qat_qconfig("x86", version))
    report, path = export(module, images(), tmp_path, AXES)
    x = images(3, 3, 9, 20)
    assert snr(answer(path, x), module(x)) > 35
    assert report.validation.min_snr == 60
    for layer, (integers, scale) in zip(module[1:4:2], weights_of(path), strict=True):
        quantizer = layer.weight_fake_quant
        assert np.array_equal(scale, quantizer.scale)
        assert np.array_equal(
            np.float32(integers) * scale[:, None, None, None], quantizer(layer.weight)
        )
    kernels = modules.kernels(path)
    assert (kernels["QLinearConv"], kernels["QuantizeLinear"], kernels["Relu"]) == (2, 1, 0)
    assert export_model.validate(path.parent).passed
    assert export_model.validate(path.parent, samples=[(x,)], model=module).passed


@slow
def test_validate_does_not_blame_an_intact_file_for_a_tie(tmp_path, monkeypatch):
    module, read_cases = trained(two_convolutions()), revalidation.read_cases
    _, path = export(module, images(), tmp_path)

    def with_another_tie(*args):
        cases = read_cases(*args)
        cases[0].expected["output"].flat[0] += float(module[3].activation_post_process.scale)
        return cases

    monkeypatch.setattr(revalidation, "read_cases", with_another_tie)
    with pytest.raises(export_model.ValidationError, match=r"(?s)fault: references.*--inputs and"):
        export_model.validate(path.parent)


def test_observers_that_are_on_are_stopped_and_put_back(tmp_path):
    module = trained(Residual(), observing=True)
    before, x = copy.deepcopy(module.state_dict()), images(8, 3, 12, 12)
    report, path = export(module, 3 * images(8, 3, 12, 12), tmp_path)
    assert "observers were still on" in report.notes[0]
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert snr(answer(path, x), module.apply(Q.disable_observer)(x)) > 30
    kernels = modules.kernels(path)
    assert [kernels[x] for x in ("QLinearConv", "QLinearAdd", "BatchNormalization")] == [3, 1, 0]


def test_a_converted_module_runs_in_integer_kernels(tmp_path):
    module, x = converted(Residual(), modules.with_min_max()), images(8, 3, 12, 12)
    _, path = export(module, images(8, 3, 12, 12), tmp_path)
    assert snr(answer(path, x), module(x)) > 30
    assert np.array_equal(next(weights_of(path))[0], module.conv.weight().int_repr())
    kernels = modules.kernels(path)
    assert [kernels[x] for x in ("QLinearConv", "QLinearAdd", "QLinearConcat", "QGemm")] == [
        3,
        1,
        1,
        1,
    ]


@slow
@pytest.mark.openvino
def test_openvino_skips_no_rounding_and_averages_in_floats(tmp_path):
    def function(m, x):
        def rounded(x, scale, zero_point=60):
            return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, 0, 127)

        x = m.quant(x)
        pooled, rows = nn.functional.avg_pool2d(x, 3, 2, 1), rounded(x.flatten(2), 0.021)
        residual = m.second(rounded(m.first(x), 0.0151, zero_point=0))
        total = nn.functional.max_pool2d(m.sum.add(m.third(x), residual), 2)
        return total, rounded(pooled, 0.0173), rounded(rows.mean(1), 0.0131)

    layers = {
        "first": nn.Conv2d(3, 8, 1),
        "second": nn.Conv2d(8, 8, 1),
        "third": nn.Conv2d(3, 8, 1),
    }
    module = trained(Function(function, quant=Q.QuantStub(), sum=FloatFunctional(), **layers))
    axes, x = ({0: torch.export.Dim("batch")},), images(5, 3, 12, 12)
    _, path = export(module, images(), tmp_path, axes, optimize_for="openvino")
    outputs = export_model.load(path.parent)(input_0=x.numpy()).values()
    for actual, expected in zip(outputs, module(x), strict=True):
        assert np.isclose(actual, expected, atol=1e-5).mean() > 0.98


@pytest.mark.parametrize("inplace", [True, pytest.param(False, marks=slow)])
def test_qnnpacks_misplaced_values_are_not_the_reference(tmp_path, inplace):
    layers = Q.QuantStub(), nn.Conv2d(3, 4, 1), nn.Hardtanh(inplace=inplace), Q.DeQuantStub()
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, torch.backends.quantized, "engine", torch.backends.quantized.engine)
        torch.backends.quantized.engine = "qnnpack"
        module, x = converted(nn.Sequential(*layers), Q.default_qconfig), images()
        report, path = export(module, images(), tmp_path)
        assert snr(answer(path, x), module[:2](x).dequantize().clamp(-1, 1)) > 35
    assert any("wrong places" in note for note in report.notes)


def learned():
    qconfig = Q.QConfig(
        Learnable.with_args(observer=Q.MovingAverageMinMaxObserver, use_grad_scaling=True),
        Learnable.with_args(
            observer=Q.MovingAverageMinMaxObserver,
            quant_min=-128,
            quant_max=127,
            dtype=torch.qint8,
            qscheme=torch.per_tensor_symmetric,
        ),
    )
    module = trained(two_convolutions(), qconfig, observing=True)
    for layer in module.modules():
        if isinstance(layer, Learnable):
            layer.enable_param_learning()
    return module


def plain():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3))


def through_fx(convert):
    return modules.through_fx(plain(), images(16, 3, 12, 12), convert, modules.with_min_max())


KINDS = {
    "learned": (learned, 2),
    "all 8 bits": (lambda: trained(two_convolutions(), modules.with_bits(8)), 2),
    "4 bits": (lambda: trained(two_convolutions(), modules.with_bits(4)), 0),
    "12 bits": (lambda: trained(two_convolutions(), modules.with_bits(12)), 0),
    "fx": (lambda: through_fx(quantize_fx.convert_fx), 2),
    "reference": (lambda: through_fx(quantize_fx.convert_to_reference_fx), 2),
    "decomposed": (lambda: through_fx(quantize_fx._convert_to_reference_decomposed_fx), 2),
    "script": (lambda: torch.jit.script(converted(two_convolutions(), modules.with_min_max())), 2),
}


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds(tmp_path, kind):
    (make, integer_kernels), x = KINDS[kind], images()
    module = make()
    _, path = export(module, images(), tmp_path)
    assert snr(answer(path, x), module(x)) > 30
    assert modules.kernels(path)["QLinearConv"] == integer_kernels
    large = (x.const_value for x in ir.load(path).graph.initializers.values())
    assert all(x.dtype.is_integer() for x in large if x.size > 100)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = Q.QuantStub(), Q.DeQuantStub()

        def functional(function):
            return Function(lambda m, x: function(m.ops, x), ops=FloatFunctional())

        transposed = nn.ConvTranspose2d(3, 4, 3, 2, 1, 1)
        transposed.qconfig = Q.default_qconfig
        self.layers = nn.ModuleList(
            [
                *(nn.Hardswish(), nn.ELU(), nn.LeakyReLU(), nn.Sigmoid(), nn.Tanh(), nn.ReLU6()),
                *(nn.Hardsigmoid(), nn.BatchNorm2d(3), nn.LayerNorm(12), nn.GroupNorm(1, 3)),
                *(nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear"), nn.Linear(12, 5)),
                nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 4, 3, 2, 1)),
                transposed,
                functional(lambda ops, x: ops.add_scalar(x, 3.0)),
                functional(lambda ops, x: ops.mul_scalar(x, -0.3)),
                functional(lambda ops, x: ops.mul(x, x)),
            ]
        )

    def forward(self, x):
        x = self.quant(x)
        return [self.dequant(layer(x)) for layer in self.layers]


@slow
def test_each_kernel_is_within_one_step_of_pytorchs(tmp_path):
    module, x = converted(Branches(), modules.with_min_max()), images()
    _, path = export(module, images(), tmp_path)
    for layer, actual in zip(module.layers, run(path, {"x": x.numpy()}), strict=True):
        expected = layer(module.quant(x))
        assert np.abs(actual - expected.dequantize().numpy()).max() < 1.01 * expected.q_scale(), (
            layer
        )


@pytest.mark.parametrize("shape", [(4, 16), pytest.param((4, 5, 16), marks=slow)])
def test_dynamic_quantization_rounds_as_pytorch_does(tmp_path, shape):
    module = Q.quantize_dynamic(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 12)))
    _, path = export(module, torch.randn(shape), tmp_path)
    x, kernels = torch.randn(shape), modules.kernels(path)
    assert snr(answer(path, x), module(x)) > 55  # 8-bit inputs in place of 7-bit ones give 38
    assert kernels["QGemm"] + kernels["MatMulIntegerToFloat"] == 2


@slow
def test_an_embedding_and_an_lstm_keep_their_integers(tmp_path):
    module = Function(
        lambda m, ids: m.lstm(m.table(ids))[0],
        table=nn.Embedding(50, 16),
        lstm=nn.LSTM(16, 24, batch_first=True, bidirectional=True),
    )
    kinds = {nn.LSTM: Q.default_dynamic_qconfig, nn.Embedding: Q.float_qparams_weight_only_qconfig}
    module, ids = Q.quantize_dynamic(module, kinds), torch.randint(50, (2, 11))
    report, path = export(module, ids[:, :5], tmp_path, ({1: torch.export.Dim("n")},))
    assert snr(answer(path, ids), module(ids)) > 30
    assert any("recurrent layers keep" in note for note in report.notes)
    large = (x.const_value for x in ir.load(path).graph.initializers.values())
    assert all(x.dtype.is_integer() for x in large if x.size > 500)


@slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_takes_a_packed_sequence(tmp_path, kind):
    def encode(m, x, lengths):
        x = x if x.shape[1] > 1 else x * 1
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(m.rnn(packed)[0], True)[0]

    layer = kind(8, 16, batch_first=True, bidirectional=True)
    module = Q.quantize_dynamic(Function(encode, rnn=layer))
    batch, steps = torch.export.Dim("batch"), torch.export.Dim("steps")
    example, shapes = (
        (torch.randn(2, 5, 8), torch.tensor([5, 3])),
        ({0: batch, 1: steps}, {0: batch}),
    )
    assert export_model.export(module, example, tmp_path, dynamic_shapes=shapes).passed
    x, lengths = torch.randn(3, 7, 8), torch.tensor([2, 7, 4])
    assert snr(answer(tmp_path / "model.onnx", x, lengths), module(x, lengths)) > 30


@slow
def test_an_instance_norm_has_a_dynamic_size(tmp_path):
    module = nn.Sequential(Q.QuantStub(), nn.InstanceNorm2d(4, affine=True), Q.DeQuantStub()).eval()
    module.qconfig = Q.get_default_qconfig()
    module, x = Q.prepare(module), torch.randn(1, 4, 9, 7)
    module(torch.randn(4, 4, 8, 8))
    module, sizes = Q.convert(module), ({2: torch.export.Dim("h"), 3: torch.export.Dim("w")},)
    assert (
        snr(answer(export(module, torch.randn(1, 4, 8, 8), tmp_path, sizes)[1], x), module(x)) > 30
    )


@slow
def test_a_4_bit_embedding_bag(tmp_path):
    module = Function(
        lambda m, ids: m.bag(ids, torch.tensor([0, 5])), bag=nn.EmbeddingBag(50, 16, mode="sum")
    )
    module = Q.quantize_dynamic(module, {nn.EmbeddingBag: Q.float_qparams_weight_only_qconfig_4bit})
    ids = torch.randint(50, (9,))
    assert snr(answer(export(module, ids, tmp_path)[1], ids), module(ids)) > 100


def test_onnxruntime_adds_no_rounding_of_its_own(tmp_path):
    """Its optimizer would merge two quantizers, and quantize each of these layers' floats."""

    def function(m, x):
        def rounded(x, scale):
            return torch.fake_quantize_per_tensor_affine(x, scale, 0, -128, 127)

        return (
            rounded(rounded(x, 0.05), 0.03),
            x @ rounded(m.weight, 0.03),
            rounded(m.conv(rounded(x, 0.04)), 0.02),
        )

    module = Function(function, weight=torch.randn(128, 128), conv=nn.Conv1d(3, 4, 3))
    _, path = export(module, torch.randn(2, 3, 128), tmp_path)
    assert not modules.kernels(path).keys() & {"MatMulNBits", "QLinearConv"}


@slow
def test_equal_scores_may_be_ranked_either_way(tmp_path):
    layers = nn.Sequential(Q.QuantStub(), nn.Flatten(), nn.Linear(432, 200), Q.DeQuantStub())
    module = Function(lambda m, x: m.layers(x).topk(20), layers=trained(layers))
    x = images()
    assert module(x).values.diff().eq(0).any()
    _, path = export(module, x, tmp_path)
    assert snr(answer(path, x), module(x).values) > 40


def corrupt(monkeypatch, index, change):
    """Change one parameter of the pair after the first layer, in both of its nodes."""

    def run(self, model):
        quantize = next(x for x in model.graph if x.op_type == "Conv").outputs[0].consumers()[0]
        old = quantize.inputs[index]
        old.replace_all_uses_with(Builder(quantize).const(change(q.constant(old)), old.dtype))
        return True

    monkeypatch.setattr(UnsignedIntegers, "run", run)


@pytest.mark.parametrize(
    ("index", "change"),
    [(1, lambda scale: scale * 1.005), pytest.param(2, lambda zero: zero + 20, marks=slow)],
)
def test_a_wrong_scale_or_zero_point_fails(tmp_path, monkeypatch, index, change):
    """Such a scale moves the output no further than ties do."""
    corrupt(monkeypatch, index, change)
    with pytest.raises(export_model.ValidationError, match="pass unsigned-integers"):
        export(trained(two_convolutions()), images(), tmp_path)


@slow
def test_a_mistake_in_our_float_form_of_a_kernel_fails(tmp_path, monkeypatch):
    from export_model.exporters.quantized import kernels

    right = kernels.STATIC["conv2d"]
    monkeypatch.setitem(kernels.STATIC, "conv2d", lambda *args: right(*args) * 1.01)
    with pytest.raises(export_model.ValidationError):
        export(converted(two_convolutions(), modules.with_min_max()), images(), tmp_path)


@slow
def test_other_precisions(tmp_path):
    module = trained(two_convolutions())
    report, path = export(module, images(), tmp_path, int8=True)
    assert "--int8 had no effect" in report.notes[0]
    assert (report.scheme, op_counts(path.parent)["DequantizeLinear"]) == (None, 5)
    with pytest.raises(export_model.InputError, match="already quantized"):
        export(module, images(), tmp_path, fp16=True)


def unobserved():
    module = two_convolutions()
    module.qconfig = Q.get_default_qat_qconfig("x86")
    return Q.prepare_qat(module)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (unobserved, "has observed nothing"),
        (lambda: converted(two_convolutions(), modules.with_min_max())[:-1], "returns a quantized"),
        (
            lambda: trained(
                nn.Sequential(nn.Linear(12, 4)), Q.default_dynamic_qat_qconfig, observing=True
            ),
            "dynamic",
        ),
        (
            lambda: converted(
                nn.Sequential(Q.QuantStub(), nn.PReLU(), Q.DeQuantStub()), Q.default_qconfig
            ),
            "quantized::prelu has no translation",
        ),
    ],
)
def test_what_cannot_be_exported_gets_its_cause(tmp_path, make, cause):
    with pytest.raises(export_model.InputError, match=cause):
        export(make(), images(), tmp_path)


def test_weights_are_rounded_as_pytorch_rounds_them():
    """Each row's extreme is at 127.5 steps, where dividing by the scale often rounds otherwise."""
    weight = -torch.rand(256, 8)
    scale, zero_point = -weight.amin(1) / 127.5, torch.zeros(256, dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(weight, scale, zero_point, 0, -128, 127)
    assert torch.equal(Quantizer(scale, zero_point, 0, -128, 127).fake_quantize(weight), expected)
