"""What a target chooses for each layer is JSON, so that a plan can be saved and compared."""

import msgspec
import onnx_ir as ir
import pytest
from helpers import parse

from export_model.catalog import TARGETS
from export_model.graph.builder import make_names_unique
from export_model.passes.base import run_passes
from export_model.providers.processors import VNNI
from export_model.targets import lookup

SHAPES = {"x": (1, 128, 32, 32), "t": (1, 4096, 4, 8), "z": (1, 4, 16)}


def layers(dtype="float"):
    """One of each layer that some target chooses for."""
    text = f"""(float[n,128,h,v] x, {dtype}[n,s,4,8] t, float[n,4,16] z)
        => (float[n,128,h,v] y, {dtype}[n,s,4,8] u, float[n,4,16] f) {{
        [conv] a = Conv<pads=[1,1,1,1]>(x, w)
        [norm] b = export_model.GroupNorm<groups=2, epsilon=1e-5>(a, g, g)
        [dilated] c = Conv<pads=[2,2,2,2], dilations=[2,2]>(b, w)
        [tanh] y = Tanh(c)
        [attention] u = export_model.WholeAttention<scale=0.3, causal=0>(t, t, t)
        d = MatMul(z, m) e = Relu(d) [last] f = MatMul(e, m) }}"""
    model = parse(text, w=(128, 128, 3, 3), g=(128,), m=(16, 16))
    make_names_unique(model)
    return model


def timer(layer, graphs):
    return {name: 1 / (1 + len(name)) for name in graphs}


@pytest.mark.parametrize(
    ("name", "tune", "dtype", "chosen"),
    [
        ("cpu", False, "float", {"conv", "dilated", "norm"}),
        ("cpu", True, "float", {"conv", "dilated", "norm", "attention", "last"}),
        ("webgpu", False, "float16", {"attention", "tanh"}),
    ],
)
def test_choices_survive_json_and_give_the_same_graph(name, tune, dtype, chosen):
    target, model = lookup.target_named(name), layers(dtype)
    if tune:
        algorithms = target.tune_algorithms(model, SHAPES, None, timer)
    else:
        algorithms = target.choose_algorithms(model, SHAPES, {}, None)
    algorithms |= target.measure_algorithms(model, lambda observer: {"tanh": 0.01})
    restored = msgspec.json.decode(msgspec.json.encode(algorithms))
    assert restored.keys() == chosen and restored == algorithms

    def lowered(choices):
        copy = layers(dtype)
        return run_passes(copy, target.passes(choices)), ir.to_proto(copy)

    assert lowered(restored) == lowered(algorithms) != lowered({})
    has_time = {node for node in chosen if target.algorithm_seconds(restored, node, VNNI)}
    assert has_time == chosen & {"conv"}


@pytest.mark.parametrize("name", TARGETS)
def test_the_lookups_that_avoid_importing_a_target_agree_with_it(name):
    target = lookup.target_named(name)
    assert lookup.default_provider(name).name == target.provider
    assert lookup.runs_anywhere(name) == target.runs_anywhere
