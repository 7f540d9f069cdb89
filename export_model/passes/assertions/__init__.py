"""Make the graph itself fail outside its domain, for callers that never see `load`.

    Shape(x) -> LessOrEqual(32) -> Where -> Reshape([0.0], ·)    named "Requires: n <= 32"

ONNX has no assertion. A Reshape of one value to the shape [0] fails on every provider, and the
error gives the node's name. Nothing reads its result, so the model's own nodes fuse as before.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import onnx_ir as ir

from export_model.errors import InputError
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit
from export_model.passes.assertions.sizes import SizeEmitter
from export_model.passes.assertions.values import value_tests
from export_model.report import ValueRange
from export_model.shapes.expressions import Expression
from export_model.shapes.input_checks import AxisRules

PREFIX = "Requires: "
"""How the name of each assertion node starts."""
_METADATA = "export_model.domain"


@dataclass
class StoredDomain:
    """The domain as the file's metadata has it, so that `optimize` keeps it without a report."""

    axis_rules: AxisRules = field(default_factory=dict)
    conditions: list[str] = field(default_factory=list)
    values: dict[str, ValueRange] = field(default_factory=dict)


def store_domain(model: ir.Model, domain: StoredDomain) -> None:
    if domain != StoredDomain():
        model.metadata_props[_METADATA] = json.dumps(msgspec.to_builtins(domain))


def take_domain(model: ir.Model) -> StoredDomain | None:
    """Remove the stored domain and its assertions from one of our graphs. None for any other."""
    text = model.metadata_props.pop(_METADATA, None)
    if text is None:
        return None
    end_edit(model)
    try:
        domain = msgspec.json.decode(text, type=StoredDomain)
        domain.conditions = [Expression(each).text for each in domain.conditions]
    except ValueError as error:
        raise InputError(f"The model's '{_METADATA}' is damaged.", "Export again.") from error
    return domain


def add_assertions(
    model: ir.Model, conditions: Sequence[str], values: Mapping[str, ValueRange], tied_axes: bool
) -> None:
    """Assert the guards and value ranges. Call it last, since every pass drops unread nodes.

    With `tied_axes`, axes that share a name must be equal, and one such as "2 * n" must fit.
    """
    begin_edit(model)
    b = Builder.at_start(model.graph, "domain")
    sizes = SizeEmitter(b, model)
    tests = [(text, sizes.compute(text)) for text in conditions if sizes.can_compute(text)]
    if tied_axes:
        tests += sizes.ties()
    if sizes.zero_divisors:
        any_is_zero = functools.reduce(b.Or, sizes.zero_divisors)
        tests.append(("no size is divided by 0", b.Not(any_is_zero)))
    for value in model.graph.inputs:
        if value.name in values:
            tests += value_tests(b, value, values[q.name_of(value)], model.opset_imports[""])
    for text, holds in dict(tests).items():
        add_assertion(b, holds, text)


def add_assertion(b: Builder, holds: ir.Value, text: str) -> None:
    """Make a run fail, with `text` in its error, unless the one boolean in `holds` is true."""
    # WebGPU would run a Cast on the GPU, and wait for its result.
    shape = b.Where(holds, b.const([1]), b.const([0]))
    node = b.node("Reshape", b.const([0], q.FLOAT), shape, allowzero=1)
    node.name, node.outputs[0].shape = PREFIX + text, ir.Shape([None])


def only_assertions(model: ir.Model) -> ir.Model:
    """Return a copy with only its assertions, which is quick to open and to run."""
    copy = model.clone()
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(x.outputs[0] for x in copy.graph if q.name_of(x).startswith(PREFIX))
    end_edit(copy)
    return copy
