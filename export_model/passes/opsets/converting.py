"""Take a graph to another opset, or say which op stands in the way.

Passes work at opset 20, and what they write means the same up to 23. So a later opset is set first,
and an earlier one last.
"""

from __future__ import annotations

import logging

import onnx
import onnx_ir as ir
from onnx.defs import get_schema

from export_model.errors import InputError, first_line
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit, make_names_unique
from export_model.graph.ops import OPSET
from export_model.passes.base import Pass
from export_model.passes.cleanup.fold_constants import FoldConstants
from export_model.passes.opsets import newer, older
from export_model.passes.opsets.functions import default_attributes, inline_function

logger = logging.getLogger(__name__)
_OLDEST_IN_ONNXRUNTIME = 7
_NEW_VALUES: dict[int, dict[str, tuple[str, ...]]] = {
    18: {"reduction": ("max", "min")},
    19: {"mode": ("wrap",), "coordinate_transformation_mode": ("half_pixel_symmetric",)},
}
"""By opset, the values that attributes gained, which no schema lists."""


def to_working_opset(model: ir.Model) -> None:
    """Upgrade a graph to the opset that passes work at, unless it has a later one."""
    start = model.opset_imports.setdefault("", OPSET)
    if start >= OPSET:
        return
    if start < _OLDEST_IN_ONNXRUNTIME and any(map(_has_old_broadcasting, q.all_nodes(model.graph))):
        _convert_with_onnx(model, start := _OLDEST_IN_ONNXRUNTIME)
    model.opset_imports[""], model.ir_version = OPSET, max(model.ir_version, _ir_version(OPSET))
    steps = [rules for version, rules in newer.RULES.items() if version > start]
    begin_edit(model)
    for node in list(q.all_nodes(model.graph)):
        node.version = None
        for rules in steps:
            if node.graph is not None and q.kind(node) in rules:
                rules[q.kind(node)](Builder(node), node)
    end_edit(model)


def _has_old_broadcasting(node: ir.Node) -> bool:
    """Tell whether it has an attribute that opset 7 dropped, and that onnxruntime never knew."""
    return not node.domain and not {"broadcast", "is_test"}.isdisjoint(node.attributes)


def _convert_with_onnx(model: ir.Model, version: int) -> None:
    """Convert to a later opset, and keep the nodes' metadata."""
    from onnxscript import version_converter  # not in the runtime-only install

    start = model.opset_imports[""]
    metadata = {node.outputs[0].name: dict(node.metadata_props) for node in model.graph.all_nodes()}
    model.ir_version = max(model.ir_version, _ir_version(version))
    try:
        version_converter.convert_version(model, version, fallback=True)
        problem = "onnx has no converter for one of its ops"
    except Exception as error:
        logger.debug("The version converter failed", exc_info=True)
        problem = first_line(error)
    if model.opset_imports[""] != version:
        raise InputError(
            f"The graph cannot be upgraded from opset {start}: {problem}.",
            f"Export it again at opset {max(version, OPSET)}.",
        )
    for node in model.graph.all_nodes():
        node.metadata_props.update(metadata.get(node.outputs[0].name, {}))
    make_names_unique(model)


def _ir_version(opset: int) -> int:
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


class ConvertOpset(Pass):
    name = "convert-opset"
    required = True

    def __init__(self, version: int) -> None:
        super().__init__()
        self._version = version

    def run(self, model: ir.Model) -> bool:
        start = model.opset_imports.setdefault("", OPSET)
        if start < self._version:
            to_working_opset(model)
        if max(start, OPSET) < self._version:
            _convert_with_onnx(model, self._version)
        for version in range(start, self._version, -1):
            _step_down(model, version)
        if start > self._version and all(_is_whole_bytes(x) for x in q.all_values(model)):
            model.ir_version = _ir_version(self._version)  # an old runtime refuses a later one
        return start != self._version


def _is_whole_bytes(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype == ir.DataType.STRING or value.dtype.bitwidth >= 8


def _step_down(model: ir.Model, version: int) -> None:
    def changed() -> list[ir.Node]:
        known = (x for x in model.graph.all_nodes() if not x.domain and onnx.defs.has(x.op_type))
        return [x for x in known if get_schema(x.op_type, version).since_version == version]

    rules = older.RULES.get(version, {})
    for node in changed():
        if not onnx.defs.has(node.op_type, version - 1):
            inline_function(node, version)
    for node in changed():
        if node.op_type in rules:
            rules[node.op_type](Builder(node), node)
    for node in changed():
        if (feature := _missing_feature(node, version)) is not None:
            place = f", in {module}," if (module := q.module_of(node)) else ""
            raise InputError(
                f"{node.op_type}{feature}{place} needs opset {version}.",
                f"Give --opset {version} or more.",
            )
    model.opset_imports[""] = version - 1
    for node in model.graph.all_nodes():
        node.version = None
    FoldConstants()(model)


def _missing_feature(node: ir.Node, version: int) -> str | None:
    """Describe what the node needs that the opset before lacks, or return None if nothing.

    It gives "" if the op itself is new. A new attribute that has its default value is removed.
    """
    if not onnx.defs.has(node.op_type, version - 1):
        return ""
    old = get_schema(node.op_type, version - 1)
    usual = default_attributes(get_schema(node.op_type, version))
    for name, value in q.attrs(node).items():
        if name not in old.attributes and name in usual and usual[name] == value:
            del node.attributes[name]
        elif name not in old.attributes or value in _NEW_VALUES.get(version, {}).get(name, ()):
            return f" with {name}={value}"
    if len(node.inputs) > old.max_input:
        return " with axes or sizes that are computed"
    if version == 20 and node.op_type == "GridSample" and q.rank(node.outputs[0]) != 4:
        return " on a volume"
    allowed = {each.type_param_str: each.allowed_type_strs for each in old.type_constraints}
    for variable, value in q.type_variables(node, old):
        if value is not None and isinstance(value.type, ir.TensorType):
            name = value.type.dtype.name.lower()
            if f"tensor({name})" not in allowed.get(variable, [variable]):
                return f" on {name}"
    return None
