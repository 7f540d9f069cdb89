import numpy as np
import onnx
import onnx_ir as ir
import pytest
import tiny
import torch
from diffusers.models.embeddings import GaussianFourierProjection, get_timestep_embedding
from helpers import Function, assert_close, exported, parse, psnr, run
from onnx.reference import ReferenceEvaluator
from torch import nn

import export_model
from export_model.graph import query as q
from export_model.precision.mixed.conversion import ConvertFloats
from export_model.precision.mixed.float_type import FP16
from export_model.precision.plan import PrecisionPlan


class OnReferenceEvaluator:
    """An fp16 export, run by ONNX's reference evaluator, which computes in real fp16.

    It must need no repair, and have no Cast of a Cast.
    """

    def __init__(self, module, args, tmp_path, repairs=0, **options):
        self.report = exported(module, args, tmp_path / "out", fp16=True, **options).report
        self._module, self._args, self._path = module, args, tmp_path / "out" / "model.onnx"
        self.model = ir.load(self._path)
        self.kinds = {region.kind for region in self.report.precision.regions}
        assert len(self.report.precision.repairs) == repairs
        for cast in self.nodes("Cast"):
            assert cast.inputs[0].dtype != q.FLOAT16 or not q.made_by(cast.inputs[0], "Cast")

    def __call__(self, *tensors):
        inputs = {
            port.name: np.asarray(x) for port, x in zip(self.report.inputs, tensors, strict=True)
        }
        return ReferenceEvaluator(onnx.load(self._path)).run(None, inputs)[0]

    def psnr(self):
        """On the example, against PyTorch."""
        return psnr(self(*self._args), self._module(*self._args).detach())

    def nodes(self, *kinds):
        return [node for node in self.model.graph.all_nodes() if node.op_type in kinds]

    def types(self, *kinds):
        return [node.outputs[0].dtype for node in self.nodes(*kinds)]


class OnWebGpu(OnReferenceEvaluator):
    """The same, built for WebGPU and run on its kernels."""

    def __init__(self, *args, **options):
        super().__init__(*args, optimize_for="webgpu", providers=["cpu", "webgpu"], **options)

    def __call__(self, *tensors):
        inputs = {port.name: x for port, x in zip(self.report.inputs, tensors, strict=True)}
        return next(iter(export_model.load(self.report.folder, "webgpu")(inputs).values()))


@pytest.fixture(params=[OnReferenceEvaluator, pytest.param(OnWebGpu, marks=pytest.mark.webgpu)])
def in_fp16(request):
    return request.param


def test_the_timestep_embedding_is_fp32_and_cast_once(in_fp16, tmp_path):
    module = Function(
        lambda m, t: m.head(get_timestep_embedding(t, 320, flip_sin_to_cos=True)),
        head=nn.Linear(320, 320),
    )
    module.head.weight.data, module.head.bias.data = torch.eye(320), torch.zeros(320)
    steps = torch.arange(1000.0) + 0.3
    # By PSNR alone: the slowest cosines barely move, so as outputs they would stay in fp32.
    model = in_fp16(module, (torch.ones(1000),), tmp_path, min_psnr=35)
    assert np.abs(model(steps) - module(steps).detach().numpy()).max() < 1e-3
    assert model.types("Cast") == [q.FLOAT16, q.FLOAT]
    assert model.types("Gemm") == [q.FLOAT16]
    assert model.kinds == {"angle"}


@pytest.mark.parametrize(
    "embed",
    [
        lambda m, t: m.fourier(t),
        lambda m, t: torch.cos(t[:, None] @ m.frequencies),
        lambda m, t: torch.sin(m.first(t[:, None])),
    ],
    ids=["fourier", "rotary", "learned"],
)
def test_angles_are_found_by_data_flow(in_fp16, tmp_path, embed):
    members = {
        "fourier": GaussianFourierProjection(64, 1, log=False),
        "frequencies": torch.rand(1, 128),
        "first": nn.Linear(1, 128),
    }
    module = Function(lambda m, t: m.head(embed(m, t)), head=nn.Linear(128, 8), **members)
    early, late = torch.tensor([0.7, 3.1, 7.9]), torch.tensor([999.3, 500.1, 250.7])
    model = in_fp16(module, (early,), tmp_path)
    assert_close(model(late), module(late).detach(), 2e-3)
    assert model.types("Gemm")[-1] == q.FLOAT16


def test_a_sine_deep_in_a_network_keeps_only_its_own_layer(in_fp16, tmp_path):
    layers = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
    model = in_fp16(
        Function(lambda m, x: m.layers(x).sin(), layers=layers), (torch.randn(4, 16),), tmp_path
    )
    assert model.types("Gemm") == [q.FLOAT16, q.FLOAT16, q.FLOAT]


def test_a_vae_that_overflows_before_a_norm_keeps_that_region(in_fp16, tmp_path):
    decoder, x = tiny.vae().decoder, torch.randn(1, 4, 8, 8)
    conv, seen = decoder.up_blocks[0].resnets[0].conv1, []
    with (
        torch.no_grad(),
        conv.register_forward_hook(lambda *call: seen.append(call[2].abs().max())),
    ):
        decoder(x)
        for parameter in conv.parameters():
            parameter *= 200_000 / seen[0]
    model = in_fp16(decoder, (x,), tmp_path)
    (region,) = model.report.precision.regions
    assert (region.kind, region.module) == ("overflow", "up_blocks.0.resnets.0")
    assert "200,000" in region.reason
    assert model.types("Conv").count(q.FLOAT) == 1
    assert model.psnr() > 50


def test_there_is_headroom_for_inputs_not_seen(in_fp16, tmp_path):
    model = in_fp16(lambda x: (x * x) / x, (torch.full((4,), 200.0),), tmp_path)
    assert_close(model(torch.full((4,), 1000.0)), [1000] * 4, 1e-3)


def test_the_weights_of_an_fp32_layer_are_still_stored_in_fp16(in_fp16, tmp_path):
    model = in_fp16(nn.Linear(128, 128), (1e5 * torch.randn(2, 128),), tmp_path)
    assert model.types("Gemm") == [q.FLOAT]
    assert model.report.after.weight_bytes == 2 * (128 * 128 + 128)


def test_attention_whose_scores_overflow_stays_fp32(in_fp16, tmp_path):
    model = in_fp16(
        lambda x: nn.functional.scaled_dot_product_attention(x, x, x),
        (300 * torch.randn(1, 2, 4, 8),),
        tmp_path,
    )
    assert model.types("MatMul") == [q.FLOAT] * 2


def test_rounding_inside_attention_is_repaired(in_fp16, tmp_path):
    """The inputs are exact in fp16, and the scores fit it, but only to the nearest 2 or 4."""
    query, key = torch.randint(2, 6, (1, 2, 8, 8)) / 4, 512 + torch.randint(4, (1, 2, 8, 8)) / 2
    module = Function(lambda *x: nn.functional.scaled_dot_product_attention(*x, scale=1.0))
    args = query, key, torch.randn(1, 2, 8, 8)
    model = in_fp16(module, args, tmp_path, repairs=1)
    assert [region.kind for region in model.report.precision.regions] == ["repair"]
    assert model.psnr() > 60


def test_tiny_values_stay_fp32(in_fp16, tmp_path):
    model = in_fp16(lambda x: (x * 1e-3 * 1e-3).tanh() * 1e3 * 1e3, (torch.randn(8),), tmp_path)
    assert model.kinds == {"underflow"}
    assert model.psnr() > 60


@pytest.mark.parametrize("form", ["multiplied", "filled"])
def test_a_mask_survives_padding_that_calibration_never_saw(in_fp16, tmp_path, form):
    lowest = torch.finfo(torch.float32).min

    def attend(m, x, mask):
        scores = m.query(x) @ x.transpose(1, 2)
        masked = (
            scores + (1 - mask[:, None]) * lowest
            if form == "multiplied"
            else scores.masked_fill(mask[:, None] == 0, lowest)
        )
        return m.query(masked.softmax(-1) @ x)

    module, x = Function(attend, query=nn.Linear(8, 8)), torch.randn(3, 5, 8)
    model = in_fp16(module, (x, torch.ones(3, 5)), tmp_path)
    padded = torch.tensor([[1.0, 1, 1, 0, 0], [1, 0, 0, 0, 0], [0, 0, 0, 0, 0]])
    assert_close(model(x, padded), module(x, padded).detach(), 5e-3)
    assert q.FLOAT16 in model.types("MatMul")


@pytest.mark.parametrize("constant", [30_000.0, 1e6, 1e-12])
def test_constants_keep_their_values(in_fp16, tmp_path, constant):
    model = in_fp16(lambda x: x * constant, (torch.rand(4) / 4,), tmp_path)
    assert [q.scalar(value) for value in model.model.graph.initializers.values()] == [
        np.float32(constant)
    ]
    assert_close(model(torch.full((4,), 0.25)), [constant / 4] * 4)


def test_an_epsilon_still_guards_a_row_of_zeros(in_fp16, tmp_path):
    module = Function(
        lambda m, x: m.head(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-12)),
        head=nn.Linear(8, 8),
    )
    model, x = (
        in_fp16(module, (torch.randn(3, 8),), tmp_path),
        torch.randn(3, 8) * torch.tensor([[0], [1e-3], [1e3]]),
    )
    assert_close(model(x), module(x).detach(), 5e-3)
    assert model.kinds == {"epsilon"}


def test_ops_with_fixed_types_give_a_valid_graph(in_fp16, tmp_path):
    def function(m, x):
        ramp = torch.arange(0.0, x.shape[-1], 0.5) + torch.full((2 * x.shape[-1],), 2.0)
        y = nn.functional.interpolate(m.conv(x) * 2.0, scale_factor=2.0, mode="bilinear")
        return m.conv(y.float() + (ramp * 2.0).sin() + (x > 0).float().mean()) * 2.0

    model = in_fp16(
        Function(function, conv=nn.Conv2d(3, 3, 1)),
        (torch.randn(1, 3, 4, 6),),
        tmp_path,
        dynamic_shapes=({3: torch.export.Dim("w")},),
    )
    assert model.types("Conv") == [q.FLOAT16] * 2
    assert model.psnr() > 55


def test_subgraphs_are_measured_and_converted(in_fp16, tmp_path):
    def function(m, x):
        return torch.cond(
            x.sum() > 0, lambda x: m.head(x), lambda x: (m.head(x) * 1e3 * 1e3).tanh(), (x,)
        )

    x = torch.rand(2, 16)
    model = in_fp16(
        Function(function, head=nn.Linear(16, 16)), (x,), tmp_path, samples=[(x,), (-x,)]
    )
    assert q.FLOAT16 in model.types("Gemm")
    assert model.types("Tanh") == [q.FLOAT]
    assert "overflow" in model.kinds
    unseen = in_fp16(Function(function, head=nn.Linear(16, 16)), (x,), tmp_path)
    assert "unseen" in unseen.kinds


def test_pins_keep_a_module_and_its_weights(in_fp16, tmp_path):
    layers, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), torch.randn(2, 16)
    model = in_fp16(layers, (x,), tmp_path, keep_fp32=["^1$"])
    assert [node.inputs[1].const_value.dtype for node in model.nodes("Gemm")] == [
        q.FLOAT16,
        q.FLOAT,
        q.FLOAT16,
    ]
    with pytest.raises(export_model.InputError, match="matches no module"):
        in_fp16(layers, (x,), tmp_path, keep_fp32=["decoder"])


@pytest.mark.parametrize(
    ("kept", "in_fp32"),
    [
        ("logits", "logits"),
        ("present.1.key", "key"),
        ("past_key_values.2.conv_state", "conv_state"),
    ],
)
def test_fp16_io_gives_each_kind_of_a_decoders_state_one_type(kept, in_fp32):
    states = ["0.key", "1.key", "2.conv_state"]
    inputs, outputs = (
        ", ".join(f'float[1, 2] "{prefix}.{x}"' for x in states)
        for prefix in ("past_key_values", "present")
    )
    updates = " ".join(f'"present.{x}" = Neg("past_key_values.{x}")' for x in states)
    model = parse(
        f"(float[1, 2] x, {inputs}) => (float[1, 2] logits, {outputs})"
        f"{{ logits = Neg(x) {updates} }}"
    )
    ConvertFloats(FP16, PrecisionPlan(fp32_tensors={kept}), convert_io=True)(model)
    for port in (*model.graph.inputs, *model.graph.outputs):
        assert port.dtype == (q.FLOAT if port.name.endswith(in_fp32) else q.FLOAT16)


def test_fp16_inputs_leave_out_an_angle(in_fp16, tmp_path):
    module = Function(lambda m, x, t: m.head(x + t.sin()), head=nn.Linear(8, 8))
    report = in_fp16(
        module, (torch.randn(2, 8), torch.tensor([999.3])), tmp_path, fp16_io=True
    ).report
    assert [port.dtype for port in report.inputs + report.outputs] == [
        "float16",
        "float32",
        "float16",
    ]
    assert "input_1" in report.notes[0]


def test_repair_promotes_a_cancellation_and_nothing_else(in_fp16, tmp_path):
    def function(m, x):
        return m.last((m.first(x) + 3000) - 3000)

    module = Function(function, first=nn.Linear(32, 32), last=nn.Linear(32, 32))
    model = in_fp16(module, (torch.randn(8, 32),), tmp_path, repairs=1)
    assert model.kinds == {"repair"}
    assert model.types("Gemm") == [q.FLOAT16] * 2
    assert model.psnr() > 55


def test_repair_reaches_any_threshold_that_fp32_reaches_and_says_what_is_left(tmp_path):
    layers, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(40))), torch.randn(2, 16)
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    model = exported(layers, (x,), tmp_path / "out", fp16=True, min_psnr=100)
    assert psnr(model(x), layers(x).detach()) > 100
    assert "After repair, only 0% of the arithmetic is fp16." in model.report.notes


def test_a_repair_that_fails_keeps_its_best_plan(tmp_path, monkeypatch):
    """Here each round makes the graph worse, by damaging a weight more."""
    convert, rounds = ConvertFloats.run, []

    def damaging(self, model):
        changed = convert(self, model)
        weight = next(node for node in model.graph if node.op_type == "Gemm").inputs[1]
        factor = 1.5 if self._plan.fp32_tensors else 1.1
        weight.const_value = ir.tensor(
            (factor * q.read(weight.const_value)).astype(weight.dtype.numpy())
        )
        rounds.append(factor)
        return changed

    monkeypatch.setattr(ConvertFloats, "run", damaging)
    layer, x = nn.Linear(16, 16, bias=True), torch.randn(2, 16)
    with pytest.raises(
        export_model.ValidationError,
        match=r"Stage at fault: precision.*did not reach the threshold",
    ) as caught:
        export_model.export(layer, (x,), tmp_path / "out", fp16=True)
    assert 1.5 in rounds
    assert caught.value.report.precision.repairs == []
    (kept,) = run(tmp_path / "out.failed" / "model.onnx", {"input": x.numpy()})
    assert_close(kept, (1.1 * x @ layer.weight.T + layer.bias).detach(), 5e-3)


def test_the_cpu_target_stores_fp16_and_computes_in_fp32(tmp_path):
    model = OnReferenceEvaluator(
        nn.Conv2d(128, 128, 3, padding=1),
        (torch.randn(1, 128, 32, 32),),
        tmp_path,
        optimize_for="cpu",
    )
    assert set(model.types("MatMul")) == {q.FLOAT}
    assert model.report.after.weight_bytes < 0.55 * model.report.before.weight_bytes
    assert model.kinds == {"cpu"}
