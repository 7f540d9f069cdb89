"""Quantized LSTM, GRU and RNN layers. The oracle is onnxruntime's fp32 op, or PyTorch."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import exported, parse, run, snr
from small_layers import accuracy, calibrated, candidates, quantized, stored_bytes
from torch import nn

from export_model.graph import query as q
from export_model.graph.analysis.flops import count_macs
from export_model.graph.builder import make_names_unique
from export_model.precision.quantization.backends.onnxruntime.recurrent import (
    DYNAMIC_QUANTIZE_LSTM,
    MATMUL_INTEGER_SCAN,
)
from export_model.precision.quantization.config import WEIGHT_ONLY_INT8, QuantizationConfig
from export_model.precision.quantization.layers import find_layers
from export_model.targets.lookup import target_named

WIDTH, HIDDEN = 21, 32
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
CASES = [
    ("LSTM", DYNAMIC_QUANTIZE_LSTM),
    ("LSTM", MATMUL_INTEGER_SCAN),
    ("GRU", MATMUL_INTEGER_SCAN),
    ("RNN", MATMUL_INTEGER_SCAN),
]
IDS = ["kernel", "lstm", "gru", "rnn"]


def layer(
    op,
    direction="forward",
    given="",
    batch="n",
    attributes="",
    outputs="y, h",
    before="Identity",
    **weights,
):
    """`given` names the optional inputs: "states", or "states and lengths"."""
    count, rng = 1 + (direction == "bidirectional"), np.random.default_rng(0)
    state, gates = f"float[{count},{batch},{HIDDEN}]", GATES[op] * HIDDEN
    states = ["h0", "c0"][: 1 + (op == "LSTM")] if given else []
    lengths = "lengths" if "lengths" in given else ""
    inputs = [f"float[t,{batch},{WIDTH}] x", *(f"{state} {name}" for name in states)]
    inputs += [f"int32[{batch}] lengths"] if lengths else []
    outputs += ", c" if op == "LSTM" else ""
    types = {"y": f"float[t,{count},{batch},{HIDDEN}]", "h": state, "c": state}
    results = [f"{types[name]} {name}" for name in outputs.split(", ") if name in types]
    attributes = attributes or (", linear_before_reset=1" if op == "GRU" else "")
    shapes = {"w": (count, gates, WIDTH), "r": (count, gates, HIDDEN), "b": (count, 2 * gates)}
    model = parse(
        f"""({", ".join(inputs)}) => ({", ".join(results)}) {{
            a = {before}(x)
            {outputs} = {op}<hidden_size={HIDDEN}, direction="{direction}"{attributes}>(
                {", ".join(["a", "w", "r", "b", f'"{lengths}"', *states])}) }}""",
        **{name: 0.1 * rng.standard_normal(shape, "f") for name, shape in shapes.items()} | weights,
    )
    make_names_unique(model)
    return model


def inputs_of(model, lengths=(7, 3, 5)):
    rng, sizes, arrays = np.random.default_rng(1), {"t": 7, "n": len(lengths)}, {}
    for value in model.graph.inputs:
        arrays[value.name] = rng.standard_normal([sizes.get(x, x) for x in q.dims(value)], "f")
    return arrays | ({"lengths": np.int32(lengths)} if "lengths" in arrays else {})


@pytest.fixture
def convert(tmp_path):
    def convert(model, config):
        layers = find_layers(model)
        assert config in (*candidates(*layers), DYNAMIC_QUANTIZE_LSTM)  # which depends on the input
        copy = quantized(model, calibrated(model, layers, [], tmp_path), layers, config)
        for step in target_named("cpu").passes({}):
            step(copy)
        onnx.checker.check_model(ir.to_proto(copy), full_check=True)
        return copy

    return convert


@pytest.mark.parametrize(("op", "config"), CASES, ids=IDS)
@pytest.mark.parametrize(
    ("direction", "given"),
    [("forward", ""), ("reverse", "states"), ("bidirectional", "states and lengths")],
)
def test_a_layer_runs_on_integers_and_keeps_its_values(convert, op, config, direction, given):
    model = layer(op, direction, given)
    converted, inputs = convert(model, config), inputs_of(model, (7, 3, 0, 5))
    assert accuracy(converted, model, inputs) > 33
    assert stored_bytes(converted) < 0.4 * stored_bytes(model)
    assert any(node.domain for node in converted.graph.all_nodes()) == (
        config == DYNAMIC_QUANTIZE_LSTM
    )
    shapes = {name: array.shape for name, array in inputs.items()}
    count = count_macs(converted, shapes)
    assert (count.total, count.share(q.INT8)) == (count_macs(model, shapes).total, 1)


@pytest.mark.parametrize(("op", "config"), CASES, ids=IDS)
def test_an_item_depends_on_neither_its_batch_nor_its_padding(convert, op, config):
    model = layer(op, "bidirectional", "states and lengths")
    converted, quiet, loud = convert(model, config), inputs_of(model), inputs_of(model)
    loud["x"][:, 0] *= 1000
    loud["x"][3:, 1] = 1000
    loud["x"][2, 2] = np.nan
    loud["h0"][:, 0] *= 50
    for first, second in zip(run(converted, quiet), run(converted, loud), strict=True):
        assert np.array_equal(first[..., 1, :], second[..., 1, :])


@pytest.mark.parametrize("config", [DYNAMIC_QUANTIZE_LSTM, MATMUL_INTEGER_SCAN], ids=IDS[:2])
def test_weights_of_one_sign_do_not_saturate(convert, config):
    """Without VNNI, two products of 255 and 127 would. Small inputs keep the gates linear."""
    weights = np.random.default_rng(0).uniform(0.9, 1, (1, 4 * HIDDEN, WIDTH)).astype("f")
    model = layer("LSTM", w=weights)
    assert accuracy(convert(model, config), model, {"x": np.full((3, 2, WIDTH), 0.03, "f")}) > 35


def test_a_batch_of_one_needs_no_scan(convert):
    model = layer("LSTM", given="states", batch=1)
    converted = convert(model, DYNAMIC_QUANTIZE_LSTM)
    assert [node.op_type for node in converted.graph] == ["DynamicQuantizeLSTM"]
    assert accuracy(converted, model, inputs_of(model)) > 33


@pytest.mark.parametrize(
    "config", [DYNAMIC_QUANTIZE_LSTM, MATMUL_INTEGER_SCAN, WEIGHT_ONLY_INT8], ids=lambda x: x.name
)
def test_a_layer_may_omit_its_first_output(convert, config):
    model = layer("LSTM", outputs='"", h')
    assert accuracy(convert(model, config), model, inputs_of(model)) > 33


def test_a_relu_rnn_keeps_its_activation(convert):
    model = layer("RNN", attributes=', activations=["Relu"]')
    assert accuracy(convert(model, MATMUL_INTEGER_SCAN), model, inputs_of(model)) > 33


@pytest.mark.parametrize(
    ("op", "attributes", "expected"),
    [
        ("GRU", ", linear_before_reset=0", []),
        ("LSTM", ", clip=0.5", [DYNAMIC_QUANTIZE_LSTM]),
        ("LSTM", ", input_forget=1", [DYNAMIC_QUANTIZE_LSTM]),
        ("LSTM", ', activations=["HardSigmoid", "Tanh", "Softsign"]', [DYNAMIC_QUANTIZE_LSTM]),
    ],
)
def test_an_unusual_cell_is_not_written_out(convert, op, attributes, expected):
    model = layer(op, attributes=attributes, before="Tanh")
    assert [x for x in candidates(*find_layers(model)) if x.integer] == expected
    for config in expected:
        assert accuracy(convert(model, config), model, inputs_of(model)) > 33


def test_one_loud_step_does_not_drown_the_others(convert):
    model = layer("LSTM")
    inputs = inputs_of(model)
    inputs["x"][0] *= 100
    (config,) = (x for x in candidates(*find_layers(model)) if x.integer)
    assert snr(run(convert(model, config), inputs)[1], run(model, inputs)[1]) > 30


def test_weight_only_configs_scale_each_gate_of_each_direction(convert):
    weights = 0.1 * np.random.default_rng(2).standard_normal((2, 3 * HIDDEN, WIDTH), "f")
    weights[0, 0] *= 300
    model = layer("GRU", "bidirectional", w=weights)
    inputs = inputs_of(model)
    for bits, least in ((8, 38), (16, 85)):
        converted = convert(model, QuantizationConfig(bits))
        assert stored_bytes(converted) < (bits / 32 + 0.07) * stored_bytes(model)
        assert snr(run(converted, inputs)[0][:, 1], run(model, inputs)[0][:, 1]) > least


@pytest.mark.parametrize(
    ("kind", "hidden", "target", "expected"),
    [
        (nn.LSTM, 256, "cpu", "DynamicQuantizeLSTM"),
        pytest.param(nn.LSTM, 64, "portable", "LSTM", marks=pytest.mark.slow),
        pytest.param(nn.GRU, 512, "portable", "MatMulInteger", marks=pytest.mark.slow),
    ],
)
def test_an_export_gets_the_kernel_that_pays(tmp_path, kind, hidden, target, expected):
    module = nn.Sequential(nn.Tanh(), kind(hidden, hidden, batch_first=True))
    x = torch.randn(2, 9, hidden)
    axes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("steps")},)
    options = {"int8": True, "processor": "avx2", "optimize_for": target, "dynamic_shapes": axes}
    call = exported(module, (x,), tmp_path / "out", **options)
    model, x = ir.load(tmp_path / "out" / "model.onnx"), torch.randn(3, 50, hidden)
    assert expected in {node.op_type for node in model.graph.all_nodes()}
    assert call.report.after.weight_bytes < 0.35 * call.report.before.weight_bytes
    assert call.report.precision.shortfall == ({"not faster": 1} if expected == "LSTM" else {})
    assert (
        snr(run(tmp_path / "out" / "model.onnx", {"input": x.numpy()})[0], module(x)[0].detach())
        > 30
    )
