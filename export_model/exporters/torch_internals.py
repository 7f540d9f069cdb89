"""Every use of torch's private modules.

`torch.onnx.export` traces the model three times: to capture it, to decompose it, and to promote
types. Most graphs need neither of the last two, and only these modules let us leave them out.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import logging
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch._dynamo.exc import UserError, UserErrorType
from torch._export.non_strict_utils import _tensor_min_max
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram, _trace
from torch.fx import _symbolic_trace
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    ConstraintViolationError,
    DimConstraints,
    has_free_unbacked_symbols,
)
from torch.jit._recursive import wrap_cpp_module
from torch.onnx._internal.exporter import _core, _decomp, _fx_passes, _registration
from torch.onnx._internal.fx.passes import type_promotion
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.functions import FloorDiv

from export_model.exporters.capture import periodic_sizes
from export_model.exporters.translations import tables
from export_model.exporters.translations.tables import Function, Table
from export_model.exporters.translations.tensor import size_arithmetic
from export_model.graph.ops import OPSET
from export_model.logs import is_verbose
from export_model.patching import wrapped_in_this_thread

logger = logging.getLogger(__name__)


def size_one_stays_dynamic() -> contextlib.AbstractContextManager[None]:
    """Turn off 0/1 specialization, by which torch.export fixes an axis whose example size is 1."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def assume(condition: bool) -> None:
    """Let the tracer assume a condition on sizes, such as that two axes of one name are equal."""
    torch._check(condition)


def without_distribution_checks() -> contextlib.AbstractContextManager[None]:
    """Skip what torch.distributions checks of its arguments' values, which a trace cannot read."""
    return wrapped_in_this_thread(torch, "_is_all_true", lambda unpatched, valid: True)


def share_symbols(inputs: Sequence[torch.Tensor]) -> None:
    """Write the inputs' sizes that were assumed equal with one symbol, in place of an alias each.

    Fake tensors cache each op's result under the symbols as first written. Each layer of a decoder
    has its own state inputs, and so would never find the results of the layer before.
    """
    for tensor in inputs:
        for size in (*tensor.shape, *tensor.stride(), tensor.untyped_storage().nbytes()):
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                size.node._expr = size.node.expr


def recorded_guards(inputs: Sequence[torch.Tensor]) -> list[str]:
    """Return each guard, assertion and narrowed range of the trace that made these fake tensors."""
    sizes = (size for tensor in inputs for size in tensor.shape)
    symbolic: Any = next((size for size in sizes if isinstance(size, torch.SymInt)), None)
    if symbolic is None:
        return []
    shape_env = symbolic.node.shape_env
    asserted = (check for group in shape_env.deferred_runtime_asserts.values() for check in group)
    guards = [str(shape_env.replace(guard.expr)) for guard in (*shape_env.guards, *asserted)]
    for symbol, bounds in shape_env.var_to_range.items():
        if bounds.lower > 0:
            guards.append(f"{shape_env.replace(symbol)} >= {bounds.lower}")
        if str(bounds.upper).isdecimal():
            guards.append(f"{shape_env.replace(symbol)} <= {bounds.upper}")
    return guards


class DispatchMode(TorchDispatchMode):
    """A mode that sees each op of an eager call, and lets torch.cond through."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # torch.cond compiles its branches, even in eager mode


class WriteObserver(DispatchMode):
    """Calls `before_write` with each tensor that an op is about to change in place."""

    def __init__(self, before_write: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_tensors(op, args, kwargs or {}):
            self._before_write(tensor)
        return op(*args, **kwargs or {})


def written_tensors(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    """Yield the arguments that an op changes in place."""
    if op is torch.ops.aten._fused_moving_avg_obs_fq_helper.default and not args[1].any():
        return  # with its observer off, it writes the values that are there
    arguments = op._schema.arguments if hasattr(op, "_schema") else []
    positional = dict(zip((argument.name for argument in arguments), args, strict=False))
    for argument in arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = (positional | kwargs).get(argument.name)
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if isinstance(tensor, torch.Tensor):
                    yield tensor


def fp32_without_memory(cls: Any, like: torch.Tensor) -> Any:
    """Make an instance of a tensor subclass, with the shape, strides and offset of `like`."""
    return torch.Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=torch.float32,
        device=torch.device("cpu"),
    )


def is_range_violation(error: BaseException) -> bool:
    """Tell whether the model's code holds for only a part of a declared axis's range."""
    return isinstance(error, UserError) and error.error_type == UserErrorType.CONSTRAINT_VIOLATION


def specializing_line(size: int | torch.SymInt) -> str:
    """Return the line at which tracing made this size a constant, for the end of a message."""
    if not isinstance(size, torch.SymInt):
        return ""
    location = size.node.shape_env.replacements_slocs.get(size.node._expr)
    return "" if location is None else f"\n  {location}"


def no_function_modes() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def constant_item(tensor: torch.Tensor) -> float:
    """Within a trace, return the number in a constant that is not a fake tensor."""
    with no_function_modes(), _disable_current_modes():
        return tensor.item()


def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Trace `tensor.data = value`, so that later ops on the tensor read the new value."""
    is_alike = tensor.dtype == value.dtype and tensor.shape == value.shape
    if not is_alike or not isinstance(tensor, FakeTensor):
        raise NotImplementedError(
            "`.data` is assigned a tensor of another shape or type, or belongs to a constant."
        )
    mode: Any = proxy_tensor.get_proxy_mode()
    slot = proxy_tensor.get_proxy_slot(value.detach(), mode.tracer)
    proxy_tensor.set_proxy_slot(tensor, mode.tracer, slot)


@contextlib.contextmanager
def _builtins_for_tensors() -> Iterator[None]:
    """Do what torch.export's `_override_builtin_ops` does, but in this thread alone."""

    def extreme(op: object, unpatched: object, *args: Any, **kwargs: Any) -> Any:
        return _tensor_min_max(*args, real_callable=unpatched, tensor_callable=op, **kwargs)

    highest, lowest = (functools.partial(extreme, op) for op in (torch.maximum, torch.minimum))
    in_dynamo = torch.compiler.is_dynamo_compiling
    with (
        wrapped_in_this_thread(builtins, "max", highest, in_dynamo),
        wrapped_in_this_thread(builtins, "min", lowest, in_dynamo),
        wrapped_in_this_thread(math, "pow", lambda unpatched, x, y: x**y, in_dynamo),
    ):
        yield


def _patch_for_this_thread(
    unpatched: Function, patcher: object, cls: type, name: str, new: Function, **options: object
) -> None:
    old, thread = getattr(cls, name), threading.get_ident()

    @functools.wraps(new)
    def method(*args: Any, **kwargs: Any) -> Any:
        return (new if threading.get_ident() == thread else old)(*args, **kwargs)

    unpatched(patcher, cls, name, method, **options)


def _without_memory_format(unpatched: Function, tensor: torch.Tensor) -> object:
    """Nothing reads a traced node's memory format, and finding it takes symbolic arithmetic."""
    return unpatched(tensor, include_contiguity=False)


@functools.lru_cache(maxsize=4096)
def _shortened(size: Any) -> Any:
    return periodic_sizes.shortened(size, FloorDiv)


def _with_short_size(unpatched: Function, node: Any, *args: Any, **kwargs: Any) -> None:
    unpatched(node, *args, **kwargs)
    if node.pytype is int and not isinstance(node._expr, int):
        short = _shortened(node._expr)
        if short != node._expr:
            node._expr, node._optimized_summation = short, False


def _with_known_shapes(
    unpatched: Function, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Give the result of an activation or a batch norm the symbolic shape of its input.

    torch would find that by running the op's decomposition, with symbolic arithmetic in each step.
    """
    x, name = args[0] if args else None, op.__name__.partition(".")[0]
    is_norm = op is torch.ops.aten._native_batch_norm_legit_no_training.default
    if (
        (is_norm or (name.removesuffix("_") in tables.ACTIVATIONS and op.namespace == "aten"))
        and isinstance(x, FakeTensor)
        and x.dtype == torch.float32
        and x._has_symbolic_sizes_strides
        and "out" not in (kwargs or {})
        and (not is_norm or (isinstance(x.shape[1], int) and x.shape[1] == args[3].shape[0]))
    ):
        if name.endswith("_"):
            return x
        with mode:
            result = torch.empty_like(x)
            return (result, x.new_empty(0), x.new_empty(0)) if is_norm else result
    return unpatched(mode, op, types, args, kwargs or {})


def _without_trial_output(
    unpatched: Function, mode: Any, state: Any, key: Any, op: Any, args: Any, kwargs: Any, out: Any
) -> Any:
    """Cache a fake result without making it again from the cache, which torch does as a test.

    That test can fail only for a size that depends on values, or for another kind of tensor.
    """
    x = next((arg for arg in args if isinstance(arg, FakeTensor)), None)
    is_plain = (
        isinstance(out, FakeTensor)
        and x is not None
        and torch._C._dispatch_keys(out) == torch._C._dispatch_keys(x)
        and not (out.layout != torch.strided or out._is_zerotensor())
        and not has_free_unbacked_symbols(out)
    )
    if is_plain:
        mode._output_from_cache_entry = lambda *_: out
    try:
        return unpatched(mode, state, key, op, args, kwargs, out)
    finally:
        vars(mode).pop("_output_from_cache_entry", None)


def _current_expression(node: Any, unpatched: Any = SymNode.expr) -> Any:
    """Do what `SymNode.expr` does, without first walking the whole expression."""
    version = getattr(node.shape_env, "_replacements_version_counter", None)
    if version == 0:
        return node._expr
    return node._expr_cache if version == node._expr_ver else unpatched.fget(node)


def _allowing_narrower_ranges(unpatched: Function, fake_mode: Any, **kwargs: Any) -> None:
    """Keep a trace whose guards do not hold over an axis's whole range. We check them ourselves."""
    try:
        unpatched(fake_mode=fake_mode, **kwargs)
    except ConstraintViolationError as error:
        if any(size.is_number for size in fake_mode.shape_env.replacements.values()):
            raise  # a declared range may be what fixed that size
        logger.debug("The trace holds for a part of the declared ranges: %s", error)


def _advice_if_any(unpatched: Function, *args: Any) -> Any:
    """torch's advice on violated ranges fails where it would suggest a Dim of only one size."""
    try:
        return unpatched(*args)
    except AssertionError:
        logger.debug("torch could not suggest other ranges", exc_info=True)
        return ""


@contextlib.contextmanager
def thread_local_tracing() -> Iterator[None]:
    """Limit torch.export's patches of `max`, `Module.__call__` and oneDNN to this thread.

    It also spares the trace most of its symbolic arithmetic.
    """
    no_backends = _trace._ignore_backend_decomps

    def select_backend(unpatched: Function, *args: Any, **kwargs: Any) -> Any:
        with no_backends():  # the one step of a trace that reads these flags
            return unpatched(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in (
            (_trace, "_override_builtin_ops", lambda unpatched: _builtins_for_tensors()),
            (_trace, "_ignore_backend_decomps", lambda unpatched: contextlib.nullcontext()),
            (torch._C, "_select_conv_backend", select_backend),
            (_symbolic_trace._Patcher, "patch_method", _patch_for_this_thread),
            (proxy_tensor, "_extract_tensor_metadata", _without_memory_format),
            (_trace, "produce_guards_and_solve_constraints", _allowing_narrower_ranges),
            (DimConstraints, "prettify_results", _advice_if_any),
            (SymNode, "__init__", _with_short_size),
            (FakeTensorMode, "dispatch", _with_known_shapes),
            (FakeTensorMode, "_get_output_info_for_cache_entry", _without_trial_output),
        ):
            stack.enter_context(wrapped_in_this_thread(owner, name, wrapper))
        stack.enter_context(mock.patch.object(SymNode, "expr", property(_current_expression)))
        yield


def script_class_name(value: Any) -> str:
    return str(value._type().name())


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def no_torchscript_dump() -> contextlib.AbstractContextManager[object]:
    """Keep TorchScript's exporter from printing the graph on standard output when it fails."""
    return mock.patch.object(torch._C, "_jit_onnx_log", print if is_verbose() else lambda *_: None)


def as_submodule(script: Any) -> Any:
    """Wrap a frozen script module, which lacks what the compiler needs to use it in another."""
    is_frozen = isinstance(script, torch.jit.ScriptModule) and not hasattr(script, "_concrete_type")
    return wrap_cpp_module(script._c) if is_frozen else script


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
