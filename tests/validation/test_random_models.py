"""Random models: both sides get the same noise, and the file that ships draws its own."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from helpers import Function, op_counts, parse, run, snr
from scipy import stats
from torch import nn
from torch.nn import functional

import export_model
from export_model.graph import query as q
from export_model.graph.analysis.randomness import number_random_nodes, random_nodes
from export_model.graph.builder import Builder
from export_model.passes import order
from export_model.passes.base import NodePass
from export_model.passes.fixed_noise import fixed_noise, with_fixed_noise
from export_model.shapes.arrays import NOISE_SEED

X = np.random.default_rng(0).uniform(0.1, 0.9, (3, 8)).astype(np.float32)
EVERY_OP = """(float[n,8] x) => (float[n,8] y, int32[n,2] classes, float[4,n,8] steps, float[n,8] rows)
<float half = {0.5}, bool yes = {1}, int64 four = {4}> {
    a = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
    b = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
    c = RandomUniform<shape = [8], low = -2.0>()
    d = RandomNormal<shape = [1]>()
    e = Bernoulli(x)
    f = Dropout(w, half, yes)
    up = Greater(d, half)
    g = If(up) <then_branch = t () => (float[n,8] u) { u = RandomUniformLike(x) },
                else_branch = e () => (float[n,8] v) { v = Neg(x) }>
    difference = Sub(a, b)
    y = Sum(difference, c, e, f, g)
    classes = Multinomial<sample_size = 2>(x)
    steps = Loop(four, yes) <body = l (int64 i, bool go) => (bool on, float[n,8] step) {
        on = Identity(go) step = RandomNormalLike(x) }>
    rows = Scan(x) <num_scan_inputs = 1, body = s (float[8] row) => (float[8] noise) {
        noise = RandomUniformLike(row) }>
}"""
TWO_DRAWS = """(float[n,8] x) => (float[n,8] y) {
    a = RandomNormalLike(x) b = RandomNormalLike(x) c = Mul(a, x) d = Mul(a, b) y = Add(c, d) }"""


def optimized(model, folder, *samples, **options):
    ir.save(model, folder / "theirs.onnx")
    samples = samples or [{"x": X}, {"x": X[::-1] / 2}, {"x": X[:2] ** 2}]
    return export_model.optimize(folder / "theirs.onnx", folder / "out", samples=samples, **options)


def with_seeds(model):
    """onnxruntime's own way to the same noise, which owes nothing to ours."""
    for seed, node in enumerate(random_nodes(model)):
        node.attributes["seed"] = ir.AttrFloat32("seed", seed + 1)
    return model


@pytest.mark.parametrize("options", [{}, {"fp16": True}])
def test_a_file_with_every_random_op_passes_and_stays_random(tmp_path, options):
    model = parse(EVERY_OP, w=(8,))
    report = optimized(model, tmp_path, **options)
    assert report.passed and any("same noise" in note for note in report.notes)
    assert any("training mode" in note for note in report.notes)
    saved = ir.load(report.folder / "model.onnx")
    assert [x.name for x in saved.graph.inputs] == ["x"]
    before, after = (
        [(node.op_type, node.outputs[0].dtype) for node in random_nodes(each)]
        for each in (model, saved)
    )
    assert sorted(before) == sorted(after) and len(after) == 10
    loaded = export_model.load(report.folder)
    assert not np.array_equal(loaded(x=X)["y"], loaded(x=X)["y"])
    assert export_model.validate(report.folder).passed
    again = {"samples": [{"x": X / 3}], "model": tmp_path / "theirs.onnx"}
    assert export_model.validate(report.folder, **again).passed


def test_fixed_noise_differs_between_seeds_and_iterations_and_not_between_releases():
    model = parse(EVERY_OP, w=(8,))
    number_random_nodes(model)
    fixed = with_fixed_noise(model)
    first, same, other = (run(fixed, {"x": X, NOISE_SEED: np.array(n)}) for n in (0, 0, 1))
    assert all(map(np.array_equal, first, same)) and not any(map(np.array_equal, first, other))
    assert [len(np.unique(each, axis=0)) for each in first[2:]] == [4, 3]
    assert stats.kstest(fixed_noise(0, 0, 9999, is_normal=True), "norm").pvalue > 1e-3
    assert stats.kstest(fixed_noise(0, 0, 9999, is_normal=False), "uniform").pvalue > 1e-3
    saved_exports_depend_on = [fixed_noise(1, 0, 1, is_normal)[0] for is_normal in (True, False)]
    assert saved_exports_depend_on == pytest.approx([-1.2871288, 0.31641826])


def merge(b, first, second):
    second.outputs[0].replace_all_uses_with(first.outputs[0])


def copy(b, first, second):
    first.outputs[0].consumers()[-1].replace_input_with(0, b.RandomNormalLike(first.inputs[0]))


def rescale(b, first, second):
    first.attributes["scale"] = ir.AttrFloat32("scale", 1.01)


def seed(b, first, second):
    first.attributes["seed"] = ir.AttrFloat32("seed", 1)


@pytest.mark.parametrize("fault", [merge, copy, rescale, seed])
def test_a_pass_that_changes_the_noise_is_caught(tmp_path, monkeypatch, fault):
    class Faulty(NodePass):
        name, required = "faulty", True  # or the file would be built again without it

        def rewrite(self, node):
            draws = [x for x in node.graph if x.op_type == "RandomNormalLike"]
            if node is draws[0]:
                fault(Builder(node), *draws[:2])
            return node is draws[0]

    monkeypatch.setattr(order, "simplifying", lambda *_: [Faulty()])
    with pytest.raises(export_model.ValidationError, match="pass faulty"):
        optimized(parse(TWO_DRAWS), tmp_path)


def test_an_old_file_whose_function_draws_twice(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 9, "local": 1]>
    g (float[n,8] x) => (float[n,8] y) { a = local.Noisy(x) b = local.Noisy(x) y = Sub(a, b) }
    <domain: "local", opset_import: ["": 9]>
    Noisy (x) => (y) { noise = RandomNormalLike(x) y = Mul(x, noise) }"""
    report = optimized(ir.from_proto(onnx.parser.parse_model(text)), tmp_path)
    assert report.passed and op_counts(report.folder)["RandomNormalLike"] == 2


def test_fp16_leaves_gumbel_noise_finite(tmp_path):
    text = """(float[n,8] x) => (float[n,8] y) {
        h = MatMul(x, w) u = RandomUniformLike(h) a = Log(u) b = Neg(a) c = Log(b) d = Sub(h, c)
        y = MatMul(d, w) }"""
    saved = ir.load(optimized(parse(text, w=(8, 8)), tmp_path, fp16=True).folder / "model.onnx")
    types = {(node.op_type, node.outputs[0].dtype) for node in saved.graph}
    assert ("MatMul", q.FLOAT16) in types
    assert {dtype for op, dtype in types if op in ("RandomUniformLike", "Log", "Neg")} == {q.FLOAT}


SPEECH = """(float[n,64] x) => (float[?,256] y) <int64 zero = {0}, int64 one = {1}> {
    first = MatMul(x, w1) a = Tanh(first) second = MatMul(a, w2) h = Tanh(second)
    mean = MatMul(h, w3) jitter = RandomNormalLike<scale = 0.1>(mean) log = Add(mean, jitter)
    exact = Exp(log) durations = Ceil(exact) ends = CumSum(durations, zero)
    total = ReduceSum<keepdims = 0>(durations) count = Cast<to = 7>(total)
    frames = Range(zero, count, one) times = Cast<to = 1>(frames) ended = LessOrEqual(ends, times)
    starts = Sub(ends, durations) begun = LessOrEqual(starts, times) since = Cast<to = 1>(begun)
    past = Cast<to = 1>(ended) during = Sub(since, past) path = Transpose(during)
    aligned = MatMul(path, h) noise = RandomNormalLike<scale = 0.5>(aligned)
    z = Add(aligned, noise) wide = MatMul(z, w4) hidden = Relu(wide) y = MatMul(hidden, w5) }"""


@pytest.mark.parametrize("scheme", ["fp16", "int8"])
def test_durations_stay_exact_and_what_follows_them_shrinks(tmp_path, scheme):
    rng = np.random.default_rng(0)
    shapes = {"w1": (64, 64), "w2": (64, 64), "w3": (64, 1), "w4": (64, 256), "w5": (256, 256)}
    weights = {name: rng.standard_normal(x, "f") / 4 for name, x in shapes.items()}
    model = parse(SPEECH, **weights)
    samples = [{"x": rng.standard_normal((5, 64), "f")} for _ in range(6)]
    report = optimized(model, tmp_path, *samples, **{scheme: True})
    assert (report.folder / "model.onnx.data").stat().st_size < 0.6 * 4 * 90_000
    assert scheme == "int8" or report.precision.fp16_share > 0.8
    assert not report.after.uncounted and report.before.macs["total"] > 5 * 256 * 256
    saved = ir.load(report.folder / "model.onnx")
    ir.external_data.load_to_model(saved)
    long = {"x": rng.standard_normal((600, 64), "f")}  # any rounding would change a duration
    (actual,), (expected,) = (run(with_seeds(each), long) for each in (saved, model))
    assert snr(actual, expected) > 30


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 16), nn.Linear(8, 8)

    def forward(self, x):
        torch.rand([])  # a draw that no output needs, as in LayerDrop
        mean, log_variance = self.encoder(x).chunk(2, -1)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        return self.decoder(z), torch.randn(x.shape[0], 2)


@pytest.mark.slow
def test_a_module_that_samples(tmp_path):
    torch.manual_seed(0)
    module, x, folder = Vae(), torch.tensor(X), tmp_path / "out"
    report = export_model.export(module, (x,), folder, dynamic_shapes=({0: "batch"},), fp16=True)
    assert report.passed and [port.name for port in report.inputs] == ["x"]
    many = x[:1].expand(4000, 8)
    actual, expected = run(folder / "model.onnx", {"x": many.numpy()})[0], module(many)[0].detach()
    assert stats.ks_2samp(actual[:, 0], expected[:, 0]).statistic < 0.06
    assert export_model.validate(folder, samples=[{"x": X / 2}], model=module).passed


def draws(p):
    weights = p[:, None] * torch.tensor([1.0, 0.0, 3.0, 6.0])
    pair = torch.multinomial(weights, 2)
    return {
        "rand_like": torch.rand_like(p),
        "float64": torch.randn_like(p, dtype=torch.float64),
        "normal": torch.normal(p, 2 * p),
        "normal_of_std": torch.normal(1.0, p),
        "normal_of_mean": torch.normal(p, 3.0),
        "normal_of_size": torch.normal(1.0, 3.0, p.shape),
        "normal_": torch.empty_like(p).normal_(2, 3),
        "uniform_": torch.empty_like(p).uniform_(-1, 3),
        "log_normal_": torch.empty_like(p).log_normal_(0, 0.5),
        "exponential_": torch.empty_like(p).exponential_(2),
        "geometric_": torch.empty_like(p).geometric_(0.3),
        "cauchy_": torch.empty_like(p).cauchy_(1, 2).clamp(-9, 9),
        "bernoulli": torch.bernoulli(p),
        "bernoulli_": torch.empty_like(p).bernoulli_(0.7),
        "randint": torch.randint(-2, 5, p.shape),
        "randint_like": torch.randint_like(p, 3),
        "random_": torch.empty_like(p).random_(2, 5) + torch.empty_like(p).random_(3),
        "Normal": torch.distributions.Normal(p, 2 * p).rsample(),
        "Categorical": torch.distributions.Categorical(weights).sample(),
        "randperm": torch.randperm(len(p)) - torch.arange(len(p)),
        "multinomial": torch.multinomial(weights, 2, replacement=True).sum(1),
        "without_replacement": 4 * pair[:, 0] + pair[:, 1],
        "gumbel_softmax": functional.gumbel_softmax(weights)[:, 3],
        "dropout": functional.dropout(p, 0.3).round(decimals=3),
        "dropout2d": functional.dropout2d(p[None, :, None, None], 0.75).flatten(),
    }


@pytest.mark.slow
def test_each_random_op_keeps_pytorchs_distribution_under_the_optimizer(tmp_path):
    p = torch.full((8000,), 0.25)
    report = export_model.export(Function(draws), (p,), tmp_path / "out")
    assert any("Dropout is active" in note for note in report.notes)
    session = ort.InferenceSession(tmp_path / "out" / "model.onnx")
    outputs = session.run(None, {report.inputs[0].name: p.numpy()})
    for (name, expected), actual in zip(draws(p).items(), outputs, strict=True):
        assert actual.dtype == expected.numpy().dtype, name
        assert stats.ks_2samp(actual, expected, method="asymp").statistic < 0.05, name  # p < 1e-8


def seeded(x):
    torch.manual_seed(0)
    return x + torch.randn_like(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (seeded, "seeds PyTorch's generator"),
        (
            lambda x: torch.cond(x.sum() > 0, lambda x: torch.rand_like(x), lambda x: -x, (x,)),
            "inside a branch",
        ),
    ],
)
def test_noise_that_cannot_be_shared_is_refused(tmp_path, function, message):
    with pytest.raises(export_model.InputError, match=message):
        export_model.export(Function(function), (torch.ones(4),), tmp_path / "out")


def noisy(x):
    return x * torch.randn_like(x) + torch.rand_like(x)


@pytest.mark.slow
def test_a_script_that_samples(tmp_path):
    assert export_model.export(torch.jit.script(noisy), (torch.ones(4),), tmp_path / "out").passed
