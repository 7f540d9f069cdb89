"""In int8 an item's result is its own, nothing clips, and odd samples do no harm."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from helpers import feeds, ops, parse, run, snr
from small_layers import (
    LINEAR_LAYERS,
    accuracy,
    calibrated,
    candidates,
    conv,
    integer_configs,
    linear,
    quantized,
)

from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph.builder import make_names_unique
from export_model.graph.inference import with_known_types
from export_model.passes.lowering.last_logits import KeepLastLogits
from export_model.precision.quantization import config as configs
from export_model.precision.quantization.layers import find_layers
from export_model.targets.lookup import target_named

NO_BIAS = np.zeros(24, "f")
LAYERS = {
    **{name: lambda x=x: parse(x[0], **x[1]) for name, x in LINEAR_LAYERS.items()},
    "3x3": conv,
    "3x3 after ReLU": lambda: conv("a = Relu(x)"),
    "after a norm": lambda: parse(
        "(float[n,s,64] x) => (float[n,s,24] y) { a = LayerNormalization(x, g)  y = MatMul(a, w) }",
        g=np.ones(64, "f"),
        w=(64, 24),
    ),
}


@pytest.fixture
def every_config(tmp_path):
    """A graph in each config that its layers are offered, by config."""

    def every_config(model, sample=None, per_group=False):
        make_names_unique(model)
        layers = find_layers(model)
        backend = calibrated(model, layers, [sample or feeds(model, n=16, h=12, s=12)], tmp_path)
        offered = [x for x in candidates(layers[0]) if x.integer or (x.per_group and per_group)]
        return {config: quantized(model, backend, layers, config) for config in offered}

    return every_config


def optimized(model):
    """A function from `x` to the result, with onnxruntime's own fusions."""
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString())
    return lambda x: session.run(None, {"x": x})[0]


@pytest.mark.parametrize("name", LAYERS)
def test_an_item_gives_the_same_result_beside_any_neighbours(every_config, name):
    model = LAYERS[name]()
    x = feeds(model, n=6, h=5, s=7)["x"]
    x[1] *= 1e4
    x[2] *= 1e-4
    x[3] = 0
    x[4].flat[37], x[5].flat[37] = np.nan, np.inf
    (expected,) = run(model, {"x": x})
    for config, converted in every_config(model, per_group=True).items():
        call = optimized(converted)
        together = call(x)
        for item in range(4):
            alone = call(x[item : item + 1])[0]
            np.testing.assert_allclose(
                together[item], alone, 0, 1e-6 * abs(alone).max(), config.name
            )
        assert min(map(snr, together[:3], expected[:3])) > (17 if config.bits == 4 else 34), (
            config.name
        )
        assert np.isnan(together[np.isnan(expected)]).all(), config.name
        assert not np.isfinite(together[np.isinf(expected)]).any(), config.name


def test_a_token_depends_on_no_other_wherever_the_batch_is(every_config):
    model = linear()
    x = feeds(model, n=4, s=5)["x"]
    others = 100 * x
    others[2, 3] = x[2, 3]
    for converted in every_config(model).values():
        call = optimized(converted)
        assert np.array_equal(call(x)[2, 3], call(others)[2, 3])


@pytest.mark.parametrize(
    ("shape", "heads", "one_scale"),
    [
        ("1,8,64", [1, 8, 2, 32], True),
        ("1,8,64", [8, 1, 2, 32], False),  # one step of 8 sequences
        ("1,8,64", None, False),
        ("2,4,64", [2, 4, 2, 32], False),
        ("1,s,64", [1, -1, 2, 32], False),  # it may be padded to any length
    ],
)
def test_a_linear_layer_has_one_scale_only_where_it_has_one_item(shape, heads, one_scale):
    attention = "a = Reshape(x, heads)  z = export_model.WholeAttention<scale=1.0>(a, a, a)"
    model = parse(
        f"""(float[{shape}] x) => (float[i,j,24] y, float[k,l,m,n] z) {{
            y = MatMul(x, w)  {attention if heads else "z = Unsqueeze(x, heads)"} }}""",
        w=(64, 24),
        heads=heads or [0],
    )
    model = with_known_types(model)
    make_names_unique(model)
    (layer,) = find_layers(model)
    assert any(not config.per_token for config in integer_configs(layer)) == one_scale


@pytest.mark.parametrize("batch", ["1", "n"])
def test_a_convolution_neither_clips_nor_loses_what_calibration_did_not_see(every_config, batch):
    """A blur's result is twelve times as large on a constant as on noise."""
    model = parse(
        f"(float[{batch},16,12,12] x) => (float[{batch},24,10,10] y) {{ y = Conv(x, w) }}",
        w=np.random.default_rng(0).uniform(0.5, 1, (24, 16, 3, 3)).astype("f"),
    )
    noise = feeds(model, n=1)
    steady = {"x": np.full_like(noise["x"], -4)}
    for seen, new in [(noise, steady), (steady, noise)]:
        assert all(accuracy(x, model, new) > 33 for x in every_config(model, seen).values())


@pytest.mark.parametrize("make", [linear, conv])
@pytest.mark.parametrize("kind", ["zeros", "constants", "mostly inactive", "large mean"])
def test_samples_that_say_little_do_no_harm(every_config, make, kind):
    model = make(b=NO_BIAS)
    x = feeds(model, n=8, h=6, s=6)["x"]
    channels = np.arange(64) if make is linear else np.arange(16)[:, None, None]
    sample = {
        "zeros": 0 * x,
        "constants": 0 * x + 10.0 ** (channels % 5),
        "mostly inactive": x * np.where(channels % 4, 1e-8, 1),
        "large mean": x + 1000,
    }[kind]
    for config, converted in every_config(model, {"x": sample.astype("f")}).items():
        assert accuracy(converted, model, {"x": x}) > 30, config.name


def test_rounding_keeps_the_mean_of_each_output(every_config):
    """Pooling averages away every error but that one."""
    model, rng = conv("a = Relu(x)", "strides=[1,1]", b=NO_BIAS), np.random.default_rng(3)
    seen, new = ({"x": rng.standard_normal((4, 16, 40, 40), "f")} for _ in range(2))
    converted = every_config(model, seen)[configs.PLAIN]
    assert snr(*(run(x, new)[0].mean((0, 2, 3)) for x in (converted, model))) > 52


@pytest.mark.parametrize("batch", ["1", "n"])
def test_the_cpu_target_quantizes_in_bands_and_in_one_layout(every_config, batch):
    model = parse(
        f"""(float[{batch},h,s,16] x) => (float[{batch},h,s,16] y) {{
            t = Transpose<perm=[0,3,1,2]>(x)  c = Conv<pads=[1,1,1,1]>(t, v, b)
            m = export_model.GroupNorm<groups=2, epsilon=1e-5>(c, g, b)
            e = Sigmoid(m)  u = Mul(m, e)  d = Conv<pads=[1,1,1,1]>(u, w, b)
            y = Transpose<perm=[0,2,3,1]>(d) }}""",
        **dict.fromkeys("vw", (16, 16, 3, 3)) | dict.fromkeys("gb", (16,)),
    )
    model, target = with_known_types(model), target_named("cpu")
    converted = every_config(model)[configs.SMOOTH]
    for step in target.passes(target.choose_algorithms(model, {"x": (1, 1024, 1024, 16)}, {}, 1)):
        step(converted)
    assert "Transpose" not in ops(converted)
    in_bands = [
        x.graph is not converted.graph
        for x in converted.graph.all_nodes()
        if x.op_type == "QuantizeLinear"
    ]
    assert in_bands == [False, True]
    call, x = optimized(converted), feeds(model, h=16, s=6)["x"]
    assert snr(call(x), run(in_standard_ops(model), {"x": x})[0]) > 35
    if batch == "n":
        x[1:] *= 1000
        x[2, 9, 3, 5] = np.nan
        assert snr(call(x)[0], call(x[:1])[0]) > 80 and np.isnan(call(x)[2]).all()
        assert call(x[:0]).shape == (0, 16, 6, 16)


def test_a_head_that_is_quantized_per_token_still_scores_only_the_last_token(every_config):
    model = parse(
        """(float[n,s,64] x, int64[n,s] attention_mask, float[n,2] "past_key_values.0")
        => (float[n,s,24] logits, float[n,2] "present.0")
        { "present.0" = Neg("past_key_values.0")  h = CumSum(x, one)  logits = MatMul(h, w) }""",
        w=(64, 24),
        one=np.int64(1),
    )
    converted = every_config(model)[configs.PER_TOKEN]
    inputs = feeds(model, s=4) | {"attention_mask": np.ones((3, 4), np.int64)}
    every = run(converted, inputs)[0]
    assert KeepLastLogits()(converted).modified
    assert np.array_equal(run(converted, inputs)[0], every[:, -1:])
