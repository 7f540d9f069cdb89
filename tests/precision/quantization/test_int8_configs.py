"""Each int8 config of each kind of layer, apart from the search that chooses among them."""

import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from helpers import assert_close, feeds, ops, parse, run, snr
from hypothesis import given, settings
from hypothesis import strategies as st
from small_layers import (
    LINEAR_LAYERS,
    accuracy,
    calibrated,
    candidates,
    conv,
    integer_configs,
    linear,
    quantized,
    stored_bytes,
)

from export_model.graph import query as q
from export_model.graph.analysis.flops import count_macs
from export_model.graph.builder import make_names_unique
from export_model.precision.quantization import config as configs
from export_model.precision.quantization.config import WEIGHT_ONLY_INT8, QuantizationConfig
from export_model.precision.quantization.layers import LayerKind, find_layers, ignored_nodes
from export_model.precision.quantization.rounding import hadamard_matrix
from export_model.targets.lookup import target_named

INTEGER = [
    configs.PLAIN,
    configs.SMOOTH,
    configs.PER_TOKEN,
    configs.HADAMARD,
    configs.HADAMARD_PER_TOKEN,
    configs.OUTLIERS,
    configs.OUTLIERS_PER_TOKEN,
]


@pytest.fixture
def convert(tmp_path):
    """A copy of a graph, with every layer in one config.

    For a config that its layers are not offered, the graph is taken to hold one item.
    """

    def convert(model, config, *samples):
        make_names_unique(model)
        layers = [
            dataclasses.replace(x, single_item=True, keeps_nan=False)
            if config.integer and config not in candidates(x)
            else x
            for x in find_layers(model)
        ]
        samples = samples or [feeds(model, n=64, h=12, s=12)]
        copy = quantized(model, calibrated(model, layers, samples, tmp_path), layers, config)
        onnx.checker.check_model(ir.to_proto(copy), full_check=True)
        assert {node.domain for node in copy.graph} == {""}
        return copy

    return convert


@pytest.mark.parametrize("config", INTEGER, ids=lambda config: config.name)
@pytest.mark.parametrize("name", LINEAR_LAYERS)
def test_a_linear_layer_runs_on_integers_and_keeps_its_values(convert, name, config):
    model = parse(LINEAR_LAYERS[name][0], **LINEAR_LAYERS[name][1])
    converted = convert(model, config)
    assert ops(converted).count("MatMulInteger") == 1
    assert ops(converted).count("MatMul") == config.hadamard + config.outliers
    assert accuracy(converted, model, feeds(model, n=5, h=7, s=9)) > 35
    empty = feeds(model, n=0)
    assert run(converted, empty)[0].shape == (0, *run(model, feeds(model))[0].shape[1:])
    zeros = {"x": 0 * feeds(model)["x"]}
    assert accuracy(converted, model, zeros) > 35


@pytest.mark.parametrize("config", [configs.PLAIN, configs.SMOOTH], ids=lambda config: config.name)
@pytest.mark.parametrize(
    "attributes",
    [
        *("pads=[1,1,1,1]", "strides=[2,2]", "dilations=[2,1], pads=[0,1,2,0]"),
        *('auto_pad="SAME_UPPER", strides=[2,2]', 'auto_pad="SAME_LOWER", strides=[3,4]'),
    ],
)
@pytest.mark.parametrize("before", ["a = Identity(x)", "a = Relu(x)"])
def test_a_convolution_runs_on_integers_and_keeps_its_values(convert, before, attributes, config):
    model = conv(before, attributes)
    converted = convert(model, config)
    assert ops(converted).count("MatMulInteger") == 1 and "Conv" not in ops(converted)
    assert ("ReduceMin" in ops(converted)) == ("Identity" in before)
    inputs = feeds(model, n=2, h=9, s=14)
    assert accuracy(converted, model, inputs) > 35
    assert run(converted, feeds(model, n=0, h=9, s=14))[0].shape[:2] == (0, 24)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("size", "kernel", "attributes"),
    [
        ((20,), (5,), "pads=[2,0], dilations=[3]"),
        ((6, 7), (1, 1), "strides=[2,2]"),
        ((6, 7), (1, 4), 'auto_pad="VALID"'),
        ((4, 5, 6), (2, 3, 1), "pads=[1,0,0,0,1,1], strides=[1,2,1]"),
    ],
)
def test_a_convolution_of_any_rank_and_a_fixed_size_is_right(
    convert, batch, size, kernel, attributes
):
    given, free = ",".join(map(str, size)), ",".join("uvt"[: len(size)])
    text = f"(float[{batch},16,{given}] x) => (float[n,24,{free}] y) {{ y = Conv<{attributes}>(x, w) }}"
    model = parse(text, w=(24, 16, *kernel))
    converted = convert(model, configs.SMOOTH)
    assert accuracy(converted, model, feeds(model)) > 35
    for step in target_named("cpu").passes({}):
        step(converted)
    assert accuracy(converted, model, feeds(model)) > 35


@pytest.mark.parametrize("factor", [1e-4, 30, 1e6])
@pytest.mark.parametrize("make", [linear, conv])
def test_inputs_far_outside_calibration_are_neither_clipped_nor_lost(convert, make, factor):
    """The samples have a mean, whose correction must not swamp a small input."""
    model = make(b=np.zeros(24, "f"))
    converted = convert(model, configs.SMOOTH, {"x": feeds(model, n=8, h=12, s=12)["x"] + 1})
    assert accuracy(converted, model, {"x": feeds(model, h=9, s=9)["x"] * np.float32(factor)}) > 30


def test_upsampling_is_done_in_8_bits(convert):
    model = conv('a = Resize<mode="nearest">(x, "", scales)', scales=np.float32([1, 1, 2, 2]))
    converted = convert(model, configs.SMOOTH)
    resize = next(node for node in converted.graph if node.op_type == "Resize")
    assert resize.inputs[0].dtype == ir.DataType.UINT8
    assert accuracy(converted, model, feeds(model, h=5, s=6)) > 31


def test_each_richer_config_fixes_the_fault_that_it_is_for(convert):
    def gain(better, worse, spoil):
        model, rng = linear(b=np.zeros(24, "f")), np.random.default_rng(2)
        seen, new = ({"x": spoil(rng.standard_normal((8, 40, 64), "f"))} for _ in range(2))
        errors = [
            run(convert(model, f, seen), new)[0] - run(model, new)[0] for f in (better, worse)
        ]
        return 20 * np.log10(np.median(abs(errors[1])) / np.median(abs(errors[0])))

    def times(where, factor):
        def spoil(x):
            x[where] *= factor
            return x

        return spoil

    assert gain(configs.SMOOTH, configs.PLAIN, times(np.s_[..., 3], 60)) > 6
    assert gain(configs.PER_TOKEN, configs.SMOOTH, times(np.s_[:, 0], 60)) > 20
    assert gain(configs.OUTLIERS, configs.HADAMARD, times(np.s_[..., :8], 300)) > 20


@pytest.mark.parametrize("shared", [False, True])
def test_smoothing_is_folded_into_a_layer_norm_that_nothing_else_reads(convert, shared):
    model = parse(
        f"""(float[n,s,64] x) => (float[n,s,64] y) {{ a = LayerNormalization(x, g, c)
            p = MatMul(a, w)  y = Add(p, {"a" if shared else "x"}) }}""",
        g=(64,),
        c=(64,),
        w=(64, 64),
    )
    converted = convert(model, configs.SMOOTH)
    assert ops(converted)[1] == ("Mul" if shared else "DynamicQuantizeLinear")
    assert accuracy(converted, model, feeds(model, s=9)) > 35


@pytest.mark.parametrize(
    "config", [configs.PER_TOKEN, configs.OUTLIERS_PER_TOKEN], ids=["plain", "outliers"]
)
@pytest.mark.parametrize("after", ["Identity(p)", "Add(p, c)"])
def test_the_fused_kernel_takes_the_rows_scales_unless_it_would_scale_a_bias(
    convert, config, after
):
    text = f"(float[n,s,64] x) => (float[n,s,24] y) {{ p = MatMul(x, w)  y = {after} }}"
    model = parse(text, w=(64, 24), c=(1, 1, 24))
    converted, inputs = convert(model, config), feeds(model, n=3, s=9)
    assert ("DynamicQuantizeLinear" in ops(converted)) == ("Add" in after)
    inputs["x"][1, 2] = 0
    session = onnxruntime.InferenceSession(ir.to_proto(converted).SerializeToString())
    for (actual,) in (run(converted, inputs), session.run(None, inputs)):
        assert snr(actual, run(model, inputs)[0]) > 35
        assert abs(actual - run(model, inputs)[0])[1, 2].max() < 1e-6


@pytest.mark.parametrize("config", [configs.SMOOTH, WEIGHT_ONLY_INT8], ids=lambda x: x.name)
def test_a_convolutions_weights_are_rounded_for_its_correlated_channels(convert, config):
    """The 16 channels are mixtures of 3. Rounding to nearest would give 44 dB in the mean."""
    model, rng = conv(attributes="pads=[0,0,0,0]", b=np.zeros(24, "f")), np.random.default_rng(0)
    mixing = rng.standard_normal((16, 3), "f")

    def images():
        sources = rng.standard_normal((16, 3, 1, 1), "f") + rng.standard_normal(
            (16, 3, 24, 24), "f"
        )
        return {"x": np.einsum("cs,nshw->nchw", mixing, sources)}

    converted, inputs = convert(model, config, images()), images()
    assert snr(*(run(x, inputs)[0].mean((2, 3)) for x in (converted, model))) > 50
    assert accuracy(converted, model, feeds(model, h=9, s=9)) > 33


@settings(max_examples=8)
@given(seed=st.integers(0, 999), mean=st.sampled_from([0, 5, -5]))
def test_gptq_keeps_each_pair_of_a_convolutions_weights_within_16_bits(convert, seed, mean):
    rng = np.random.default_rng(seed)
    model = conv(w=rng.standard_normal((24, 16, 3, 3), "f") + mean)
    sample = {"x": feeds(model, n=2, h=8, s=8)["x"] + 3 * rng.standard_normal((2, 1, 8, 8), "f")}
    values = _integer_weights(convert(model, configs.SMOOTH, sample))
    assert abs(values.reshape(-1, 2, 24).sum(1)).max() <= 128 and 60 < abs(values).max() < 128


def test_the_rotation_is_orthogonal_and_spreads_one_value_evenly():
    for size in (8, 16, 32):
        assert_close(hadamard_matrix(size) @ hadamard_matrix(size).T, np.eye(size))
        assert_close(abs(hadamard_matrix(size)), np.full((size, size), size**-0.5))


@pytest.mark.parametrize(
    ("config", "least"), [(WEIGHT_ONLY_INT8, 38), (QuantizationConfig(16), 85)]
)
@pytest.mark.parametrize("attributes", ["pads=[1,1,1,1]", "group=2"])
def test_a_weight_only_config_shrinks_the_weights_and_computes_in_fp32(
    convert, attributes, config, least
):
    model = conv(attributes=attributes, w=(24, 8 if "group" in attributes else 16, 3, 3))
    converted = convert(model, config)
    assert ops(converted).count("Conv") == 1
    assert stored_bytes(converted) < (config.bits / 32 + 0.04) * stored_bytes(model)
    assert accuracy(converted, model, feeds(model, h=8, s=8)) > least


@pytest.mark.parametrize("config", [QuantizationConfig(10), QuantizationConfig(12)])
@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("(float[n,256] x) => (float[n,192] y) { y = MatMul(x, w) }", (256, 192)),
        ("(float[1,64,5,5] x) => (float[1,96,3,3] y) { y = Conv(x, w) }", (96, 64, 3, 3)),
        ("(int64[2,n] x) => (float[2,n,128] y) { y = Gather(w, x) }", (400, 128)),
    ],
)
def test_each_packed_bit_takes_its_share_of_the_file_and_gives_6_db(convert, config, text, shape):
    model = parse(text, w=shape)
    converted, plain = convert(model, config), convert(model, WEIGHT_ONLY_INT8)
    inputs = feeds(model, n=40)
    gain = accuracy(converted, model, inputs) - accuracy(plain, model, inputs)
    assert gain == pytest.approx(6 * (config.bits - 8), abs=1)
    for step in target_named("cpu").passes({}):
        step(converted)
    assert stored_bytes(converted) < (config.bits / 32 + 0.02) * stored_bytes(model)
    products = [node for node in converted.graph if node.op_type in ("Conv", "MatMul")]
    assert all(q.is_weight(node.inputs[1]) for node in products)


def test_a_width_that_cannot_be_packed_has_no_such_config():
    model = parse("(float[n,64] x) => (float[n,30] y) { y = MatMul(x, w) }", w=(64, 30))
    (layer,) = find_layers(model)
    assert [config.bits for config in candidates(layer) if not config.replaces_op] == [8, 12, 16]


def test_a_table_widens_only_the_rows_that_are_looked_up(convert):
    table = np.random.default_rng(0).standard_normal((500, 32), "f")
    table[7] *= 1000
    table[9] = 0
    model = parse("(int64[n] x) => (float[n,32] y) { y = Gather(w, x) }", w=table)
    converted = convert(model, WEIGHT_ONLY_INT8)
    assert ops(converted)[:2] == ["Gather", "Cast"]
    (rows,) = run(converted, {"x": np.array([7, 8, -1, 9])})
    assert min(map(snr, rows[:3], table[[7, 8, -1]])) > 25 and not rows[3].any()


def test_linear_layers_of_one_input_quantize_it_once_and_shared_weights_are_stored_once(convert):
    model = parse(
        """(float[n,64] x) => (float[n,64] y, float[n,64] z) {
            a = MatMul(x, w)  y = MatMul(a, w)  z = MatMul(x, v) }""",
        w=(64, 64),
        v=(64, 64),
    )
    converted = convert(model, configs.PLAIN)
    assert ops(converted).count("MatMulInteger") == 3
    assert ops(converted).count("DynamicQuantizeLinear") == 2
    assert sum(v.dtype == q.INT8 for v in converted.graph.initializers.values()) == 2
    assert accuracy(converted, model, feeds(model, n=40)) > 30


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Conv<group=2>(x, w)", (24, 8, 3, 3)),
        ("y = Conv(x, w)", (24, 16, 9, 9)),
        ("y = ConvTranspose(x, w)", (16, 24, 3, 3)),
        ("a = Slice(x, zero, odd, one)  y = Conv(a, w)", (24, 15, 3, 3)),
    ],
)
def test_a_layer_that_the_kernels_do_not_suit_has_no_integer_config(body, weights):
    text = f"(float[n,16,h,s] x) => (float[n,24,u,v] y) {{ {body} }}"
    model = parse(text, w=weights, zero=[0], odd=[15], one=[1])
    make_names_unique(model)
    assert [(x.kind, integer_configs(x)) for x in find_layers(model)] == [(LayerKind.OTHER, [])]


@pytest.mark.parametrize(
    ("body", "weight", "kind"),
    [
        ("p = MatMul(x, w)  y = Sin(p)", (64, 24), "angle"),
        ("y = MatMul(x, w)", np.tril(np.ones((64, 24), "f")), "index"),
        ("y = MatMul(x, w)", np.triu(np.full((64, 24), -1e9, "f")) + 0.5, "mask"),
    ],
)
def test_angles_masks_and_indices_stay_exact(body, weight, kind):
    model = parse(f"(float[n,64] x) => (float[n,24] y) {{ {body} }}", w=weight)
    make_names_unique(model)
    assert [reason.kind for reason in ignored_nodes(model, [], "int8").values()] == [kind]
    assert not find_layers(model, ignored_nodes(model, [], "int8"))


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_flops_count_integer_ops(convert, target):
    for model, shape, macs in [
        (linear(), (2, 5, 64), 2 * 5 * 64 * 24),
        (conv(), (2, 16, 6, 7), 2 * 6 * 7 * 24 * 16 * 9),
    ]:
        make_names_unique(model)
        converted = convert(model, integer_configs(find_layers(model)[0])[0])
        for step in target_named(target).passes({}):
            step(converted)
        count = count_macs(converted, {"x": shape})
        assert (count.total, count.share(q.INT8)) == (macs, 1)


def _integer_weights(model):
    return next(
        value.const_value.numpy().astype(int)
        for value in model.graph.initializers.values()
        if value.dtype == q.INT8 and value.const_value.size > 100
    )


@settings(max_examples=8)
@given(seed=st.integers(0, 999), mean=st.sampled_from([0, 5, -5]), config=st.sampled_from(INTEGER))
def test_no_pair_of_weights_can_overflow_16_bits(convert, seed, mean, config):
    weight = np.random.default_rng(seed).standard_normal((64, 24), "f") + mean
    values = _integer_weights(convert(linear(w=weight), config))
    for sign in (1, -1):
        worst = 255 * (sign * values).clip(0).reshape(32, 2, 24).sum(1)
        assert worst.max() < 2**15
    assert abs(values).max() > 60


_ON_OLD_KERNELS = """
import sys, numpy, onnxruntime
for stem in sys.argv[1:]:
    session = onnxruntime.InferenceSession(stem + ".onnx")
    numpy.save(stem + "-result", session.run(None, {"x": numpy.load(stem + ".npy")})[0])
"""


def test_the_kernels_without_a_dot_product_give_the_same_answer(convert, tmp_path):
    """valgrind hides VNNI. A processor that lacks it needs no help."""
    from export_model.providers.processors import kernels_saturate

    if not kernels_saturate() and not shutil.which("valgrind"):
        pytest.skip("This processor's kernels never saturate, and valgrind is not installed.")
    rng, wanted = np.random.default_rng(0), {}

    def save(name, model, x, expected):
        ir.save(model, tmp_path / f"{name}.onnx")
        np.save(tmp_path / name, x)
        wanted[name] = expected

    # Weights of one sign and inputs at the top of their range are the worst case.
    for name, make, shape, weight in [
        ("product", linear, (2, 9, 64), (64, 24)),
        ("convolution", conv, (2, 16, 9, 9), (24, 16, 3, 3)),
    ]:
        signs = rng.choice([1, 1, 1, -1], weight)
        model = make(w=(rng.uniform(0.9, 1, weight) * signs).astype("f"))
        x = rng.choice([1, 1, 1, 0], shape).astype("f")
        converted = convert(model, configs.PLAIN, {"x": x})
        save(name, converted, x, run(model, {"x": x})[0])
        for step in target_named("cpu").passes({}):
            step(converted)
        save(f"{name}-cpu", converted, x, wanted[name])
    full = np.full((64, 24), 127, np.int8)
    control = parse("(uint8[2,64] x) => (int32[2,24] y) { y = MatMulInteger(x, w) }", w=full)
    save("control", control, np.full((2, 64), 255, np.uint8), np.full((2, 24), 64 * 255 * 127))
    prefix = [] if kernels_saturate() else ["valgrind", "-q", "--tool=none"]
    subprocess.run(
        [*prefix, sys.executable, "-c", _ON_OLD_KERNELS, *wanted], cwd=tmp_path, check=True
    )
    found = {name: snr(np.load(tmp_path / f"{name}-result.npy"), x) for name, x in wanted.items()}
    assert found.pop("control") < 10
    assert min(found.values()) > 35
