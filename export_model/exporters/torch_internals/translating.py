"""Decomposing a traced program, promoting its types, and translating it to ONNX.

`torch.onnx.export` traces the model three times: to capture it, to decompose it, and to promote
types. Most graphs need neither of the last two, and only private modules let us leave them out.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import proxy_tensor
from torch.onnx._internal.exporter import _core, _decomp, _fx_passes, _registration
from torch.onnx._internal.fx.passes import type_promotion
from torch.utils import _pytree

from export_model.exporters.torch_internals import size_one_stays_dynamic
from export_model.exporters.translations import tables
from export_model.exporters.translations.tables import Function, Table
from export_model.exporters.translations.tensor import size_arithmetic
from export_model.graph.ops import OPSET
from export_model.patching import wrapped_in_this_thread

logger = logging.getLogger(__name__)


def _is_complex(*values: Any) -> bool:
    return any(
        isinstance(x, complex) or getattr(getattr(x, "dtype", x), "is_complex", False) is True
        for x in _pytree.tree_leaves(values)
    )


@contextlib.contextmanager
def decomposing_while_tracing(custom: Table) -> Iterator[None]:
    """Decompose each op as it is traced, before torch's shape inference can fix a size."""
    table = {
        op: function
        for op, function in tables.DECOMPOSITIONS.items()
        if not op.is_view and op not in custom
    }
    with proxy_tensor.decompose({op: _by_dtype(op, table, {}) for op in table}):
        yield


def _by_dtype(
    op: object, real: Table, complex_: Table, default: Function | None = None
) -> Function:
    """Return a decomposition that picks the real or complex one, or else `default`."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        is_complex = op in tables.COMPLEX_DECOMPOSITIONS and (
            op in tables.MAKING_COMPLEX or _is_complex(args, kwargs)
        )
        for function in ((complex_ if is_complex else real).get(op), default):
            if function and (result := function(*args, **kwargs)) is not NotImplemented:
                return result
        return NotImplemented

    return decompose


def _registry(*custom: tuple[Any, Function]) -> _registration.ONNXRegistry:
    return _cached_registry(custom, has_torchvision="torchvision" in sys.modules)


@functools.lru_cache(maxsize=2)
def _cached_registry(
    custom: Sequence[tuple[Any, Function]], has_torchvision: bool
) -> _registration.ONNXRegistry:
    """torchvision's ops get their translations only if it has been imported."""
    registry = _registration.ONNXRegistry.from_torchlib(opset_version=OPSET)
    for target, translation in tables.TRANSLATIONS.items():
        registry.register_op(target, _without_annotations(translation))
    for target, translation in custom:
        registry.register_op(target, translation)
    for target, translation in tables.COMPLEX_TRANSLATIONS.items():
        registry.register_op(target, _without_annotations(translation), is_complex=True)
    return registry


def _without_annotations(translation: Function) -> Function:
    """Hide the signature from torch, which does not need it, and warns about `ir.Value`."""
    return lambda *args, **kwargs: translation(*args, **kwargs)


def needs_decomposing(program: ExportedProgram, custom: Table) -> bool:
    """Tell whether some op has no translation, mutates a tensor, is complex or has a subgraph."""
    registry = _registry(*custom.items())
    for node in program.graph.nodes:
        if node.op == "get_attr" or _is_complex(node.meta.get("val")):
            return True
        if node.op == "call_function":
            schema = getattr(node.target, "_schema", None)
            if not registry.is_registered(node.target) or (schema and schema.is_mutable):
                return True
            if node.target in tables.DECOMPOSITIONS and node.target.is_view:
                return True
    return False


def _decompositions(custom: Table) -> Table:
    """Return our decompositions, and torch's for the ops that have no translation."""
    translated = set(_decomp.get_onnx_implemented_overloads(_registry(*custom.items())))
    table: Table = _decomp.create_onnx_friendly_decomposition_table(translated)
    table |= torch.onnx.ops.aten_decompositions()
    real, complex_ = tables.DECOMPOSITIONS, tables.COMPLEX_DECOMPOSITIONS
    ours = {op: _by_dtype(op, real, complex_, table.get(op)) for op in real | complex_}
    return {op: function for op, function in (table | ours).items() if op not in custom}


def prepare(program: ExportedProgram, custom: Table) -> ExportedProgram:
    """Leave only ops that have a translation, on operands of matching types.

    `custom` holds the user's own translations, which take precedence over ours.
    """
    with size_one_stays_dynamic():
        _fx_passes.remove_assertion_nodes(program.graph_module)
        size_arithmetic.round_in_float64(program.graph)
        if needs_decomposing(program, custom):
            logger.debug("Tracing again, to decompose the ops that have no translation")
            program = program.run_decompositions(_decompositions(custom))
            _fx_passes.remove_assertion_nodes(program.graph_module)
            size_arithmetic.round_in_float64(program.graph)
        size_arithmetic.rewrite_floor_division(program.graph)
        size_arithmetic.split_by_slicing(program.graph)
        for module in program.graph_module.modules():
            promotion = type_promotion.InsertTypePromotion(module)
            promotion.interpreter = _MixedTypesOnly(module, type_promotion.TypePromotionTable())
            promotion.run()
    return program


class _MixedTypesOnly(type_promotion._TypePromotionInterpreter):
    """Runs only the nodes whose operands may need a cast. The rest keep their traced result."""

    def run_node(self, n: torch.fx.Node) -> Any:
        if n.op != "call_function" or "val" not in n.meta:
            return super().run_node(n)
        values = [x.meta.get("val") if isinstance(x, torch.fx.Node) else x for x in (n, *n.args)]
        types = {getattr(value, "dtype", None) for value in values}
        if (len(types) > 1 or n.kwargs) and type_promotion.get_type_promotion_rule(
            n, self.type_promotion_table
        ):
            return super().run_node(n)
        return n.meta["val"]


def translate(program: ExportedProgram, custom: Table) -> ir.Model:
    """Translate a prepared program to ONNX. Each value is named after its node in the program."""
    signatures: dict[tuple[str, str, int], object] = {}

    def parse_once(unpatched: Function, schema: Any) -> object:  # torch would, for each node
        key = (schema.domain, schema.name, schema.since_version)
        if key not in signatures:
            signatures[key] = unpatched(schema)
        return signatures[key]

    registry = _registry(*custom.items())
    with wrapped_in_this_thread(ir.schemas.OpSignature, "from_op_schema", parse_once):
        return _core._exported_program_to_onnx_program(program, registry=registry).model
