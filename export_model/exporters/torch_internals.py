"""Every use of torch's private modules.

`torch.onnx.export` traces the model three times: to capture it, to decompose it, and to promote
types. Most graphs need neither of the last two, and only these modules let us leave them out.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch._dynamo.exc import UserError, UserErrorType
from torch.fx.experimental import _config as shape_config
from torch.onnx._internal.exporter import _core, _fx_passes, _registration
from torch.onnx._internal.fx.passes import type_promotion
from torch.utils._python_dispatch import TorchDispatchMode

from export_model.exporters.translations import TRANSLATIONS
from export_model.graph.ops import OPSET


@contextlib.contextmanager
def size_one_stays_dynamic() -> Iterator[None]:
    """By default, torch.export freezes an axis whose example size is 1."""
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def assume(fact: bool) -> None:
    """Tell the tracer something about sizes, such as that two axes of one name are equal."""
    torch._check(fact)


def assumed_facts(inputs: Sequence[torch.Tensor]) -> list[str]:
    """Each guard, assertion and narrowed range from the tracing that made these fake tensors."""
    sizes = (size for tensor in inputs for size in tensor.shape)
    symbolic: Any = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    if symbolic is None:
        return []
    tracer = symbolic.node.shape_env
    asserted = (each for group in tracer.deferred_runtime_asserts.values() for each in group)
    facts = [str(tracer.replace(each.expr)) for each in (*tracer.guards, *asserted)]
    for symbol, bounds in tracer.var_to_range.items():
        size = tracer.replace(symbol)
        facts += [f"{size} >= {bounds.lower}"] if bounds.lower > 0 else []
        facts += [f"{size} <= {bounds.upper}"] if str(bounds.upper).isdecimal() else []
    return facts


class Writes(TorchDispatchMode):
    """Tells `before_write` of each tensor that an op is about to change in place."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # torch.cond compiles its branches, even in eager mode

    def __init__(self, before_write: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = op._schema.arguments if hasattr(op, "_schema") else []
        given = dict(zip((each.name for each in arguments), args, strict=False))
        for argument in arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = (given | (kwargs or {})).get(argument.name)
                for tensor in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(tensor, torch.Tensor):
                        self._before_write(tensor)
        return op(*args, **kwargs or {})


def is_range_violation(error: BaseException) -> bool:
    """Whether the model's code holds for only a part of a declared axis's range."""
    return isinstance(error, UserError) and error.error_type == UserErrorType.CONSTRAINT_VIOLATION


@functools.cache
def _registry() -> _registration.ONNXRegistry:
    registry = _registration.ONNXRegistry.from_torchlib(opset_version=OPSET)
    for target, translation in TRANSLATIONS.items():
        registry.register_op(target, translation)
    return registry


def needs_decomposing(program: torch.export.ExportedProgram) -> bool:
    """Whether some op has no translation, mutates a tensor, or holds a subgraph."""
    for node in program.graph.nodes:
        if node.op == "get_attr":
            return True
        if node.op == "call_function":
            schema = getattr(node.target, "_schema", None)
            if not _registry().is_registered(node.target) or (schema and schema.is_mutable):
                return True
    return False


def prepare(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Leave only ops that have a translation, on operands of matching types."""
    with size_one_stays_dynamic():
        _fx_passes.remove_assertion_nodes(program.graph_module)
        if needs_decomposing(program):
            program = _fx_passes.decompose_with_registry(program, _registry())
            _fx_passes.remove_assertion_nodes(program.graph_module)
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


def translate(program: torch.export.ExportedProgram) -> ir.Model:
    """Each value of the result is named after its node in the prepared program."""
    return _core._exported_program_to_onnx_program(program, registry=_registry()).model
