import tempfile
from pathlib import Path

import onnx_ir as ir
import pytest
from helpers import feeds, parse

from export_model.catalog import SCHEMES
from export_model.graph.analysis import flops, observers, shapes, stats
from export_model.graph.builder import make_names_unique
from export_model.graph.ports import describe_ports
from export_model.precision.lookup import scheme_named
from export_model.precision.search import SearchContext
from export_model.providers.fit import predict
from export_model.shapes.arrays import Sample
from export_model.targets.lookup import all_targets

SIZES = {"x": (1, 128, 32, 32)}


def plan_and_predict(model):
    for target in all_targets():
        target.choose_algorithms(model, SIZES, {}, None)
        predict(model, target.predicted_providers)
        for name in SCHEMES:
            scheme, samples = scheme_named(name), [feeds(model)]
            tuning = [Sample("tuning", inputs) for inputs in samples]
            with tempfile.TemporaryDirectory() as scratch:
                criteria = scheme.criteria.for_model("onnx", None)
                facts = model, target, Path(scratch), SIZES, criteria, samples, tuning
                scheme.search(SearchContext(*facts, pins=["node_2"])).run()


@pytest.mark.parametrize(
    "look",
    [
        lambda model: shapes.input_shapes(describe_ports(model.graph.inputs), {}, SIZES),
        lambda model: shapes.concrete_shapes(shapes.at_sizes(model, SIZES)),
        lambda model: stats.describe_graph(model, flops.count_macs(model, SIZES)),
        lambda model: observers.with_statistics(model, lambda value: [observers.LARGEST]),
        lambda model: observers.with_tensor_samples(model, ["a", "y"]),
        plan_and_predict,
    ],
    ids=["inputs", "sizes", "counts", "statistics", "samples", "plans"],
)
def test_looking_at_a_graph_leaves_it_as_it_was(look):
    text = """(float[n,128,h,v] x) => (float[n,?] y) {
        a = Conv<pads=[1,1,1,1]>(x, w) b = Flatten(a)
        y = If(flag) <then_branch = t () => (float[n,?] p) { p = Relu(b) },
                      else_branch = e () => (float[n,?] r) { r = Neg(b) }> }"""
    model = parse(text, w=(128, 128, 3, 3), flag=True)
    make_names_unique(model)
    model.graph[1].outputs[0].shape = None
    before = ir.to_proto(model)
    look(model)
    assert ir.to_proto(model) == before
