"""Which nodes a provider has a kernel for, by the `kernels.json` in its package.

That file names the release that it was read from. A script in tools/ rewrites it.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from importlib import resources
from typing import Any

import onnx
import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from export_model.graph import ops
from export_model.graph import query as q
from export_model.providers.fit import SHAPE_ARITHMETIC, running_nodes


@functools.cache
def _kernels(package: str) -> dict[str, Any]:
    table = resources.files(package).joinpath("kernels.json").read_text(encoding="utf-8")
    return dict(json.loads(table)["kernels"])


@functools.cache
def _cpu_ops() -> set[str]:
    """Return the ops that onnxruntime would rather run on the CPU than expand."""
    return {x.op_name for x in get_all_opkernel_def() if x.provider == "CPUExecutionProvider"}


def obstacles(model: ir.Model, package: str, title: str) -> Iterator[tuple[ir.Node, str]]:
    """Yield each node, with the reason that it stays on the CPU, if any."""
    nodes, is_constant = running_nodes(model)
    opset = model.opset_imports.get("", ops.OPSET)
    sizes: set[ir.Value] = set()
    for node in nodes:
        if q.kind(node) in ("Shape", "Size"):
            sizes.update(node.outputs)
        elif _is_shape_arithmetic(node, [x for x in q.operands(node) if not is_constant(x)], sizes):
            sizes.update(node.outputs)
            yield node, SHAPE_ARITHMETIC
        else:
            missing = _missing_kernel(node, opset, _kernels(package))
            yield node, "" if missing is None else f"no {title} kernel {missing}".rstrip()


def has_kernel(node: ir.Node, package: str) -> bool:
    return _missing_kernel(node, ops.OPSET, _kernels(package)) is None


def _is_shape_arithmetic(node: ir.Node, inputs: list[ir.Value], sizes: set[ir.Value]) -> bool:
    if q.kind(node) in ("ConstantOfShape", "Expand", "Range", "Tile") or any(q.subgraphs(node)):
        return False
    return bool(inputs) and sizes.issuperset(inputs)


def _missing_kernel(node: ir.Node, opset: int, kernels: dict[str, Any]) -> str | None:
    """Return None if there is a kernel, and otherwise the words that follow "no kernel"."""
    is_standard = not node.domain and onnx.defs.has(node.op_type, opset)
    schema: Any = onnx.defs.get_schema(node.op_type, opset) if is_standard else None
    version = schema.since_version if schema else 1
    for versions, variables in kernels.get(q.kind(node), {}).items():
        first, last = map(int, versions.split("-"))
        if first <= version <= last:
            return _missing_type(node, schema, variables)
    is_function = schema and (schema.has_function or schema.has_context_dependent_function)
    if is_function and node.op_type not in _cpu_ops():
        return None  # onnxruntime expands it into ops that do have kernels
    return f"at opset {opset}" if q.kind(node) in kernels else ""


def _missing_type(node: ir.Node, schema: Any, variables: dict[str, str]) -> str | None:
    typed = [("T", node.inputs[0])] if schema is None else q.type_variables(node, schema)
    for variable, value in typed:
        if value is not None and isinstance(value.type, ir.TensorType) and variable in variables:
            name = value.type.dtype.name.lower()
            if name not in variables[variable].split():
                return f"for {name}"
    return None
