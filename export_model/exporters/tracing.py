"""torch.export capture."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

from export_model.errors import InputError
from export_model.exporters import stand_ins, torch_internals
from export_model.exporters.linspace import KeepLinspaceSymbolic
from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.samples.arrays import Arrays

aten = torch.ops.aten
PREFIX = "module."
"""What `_Positional` puts in front of every module path."""


def as_tensors(arrays: Arrays) -> Tensors:
    """Copies, since a model may write to its inputs."""
    return {name: torch.from_numpy(np.array(array, order="C")) for name, array in arrays.items()}


class _Positional(torch.nn.Module):
    def __init__(self, spec: CaptureSpec) -> None:
        super().__init__()
        self.module = spec.module.get()
        self._call, self._names, self._dynamic = spec.call, list(spec.example), spec.dynamic

    def forward(self, inputs: tuple[torch.Tensor, ...]) -> Tensors:
        named = dict(zip(self._names, inputs, strict=True))
        sizes: dict[str, int] = {}
        for name, tensor in named.items():
            for axis, label in self._dynamic.get(name, {}).items():
                if isinstance(label, str):
                    torch_internals.assume(
                        tensor.shape[axis] == sizes.setdefault(label, tensor.shape[axis])
                    )
        with KeepLinspaceSymbolic():
            return self._call(self.module, named)


def trace(spec: CaptureSpec) -> torch.export.ExportedProgram:
    """Capture the model, ready for translation."""
    is_users_code = spec.architecture is None
    program = _export_in_any_range(spec) if is_users_code else _export_with_stand_ins(spec)
    _normalize(program)
    return torch_internals.prepare(program)


def _export_with_stand_ins(spec: CaptureSpec) -> torch.export.ExportedProgram:
    with stand_ins.traceable_layers(spec.module.get()):
        try:
            with stand_ins.int_keeps_sizes(spec.module.get()):
                return _export_in_any_range(spec)
        except TypeError:  # the model may use `int` as a tensor's type, which the stand-in is not
            return _export_in_any_range(spec)


def _export_in_any_range(spec: CaptureSpec) -> torch.export.ExportedProgram:
    try:
        return _export(spec, declared=True)
    except Exception as error:
        if not torch_internals.is_range_violation(error):
            raise
        return _export(spec, declared=False)


def _export(spec: CaptureSpec, declared: bool) -> torch.export.ExportedProgram:
    def hint(dim: Any) -> Any:
        keep = dim == torch.export.Dim.AUTO or (declared and not isinstance(dim, str))
        return dim if keep else torch.export.Dim.DYNAMIC if declared else torch.export.Dim.AUTO

    shapes = tuple(
        {axis: hint(dim) for axis, dim in spec.dynamic.get(name, {}).items()} or None
        for name in spec.example
    )
    inputs = tuple(as_tensors(spec.example).values())
    with torch.no_grad(), torch_internals.size_one_stays_dynamic():
        program = torch.export.export(
            _Positional(spec), (inputs,), dynamic_shapes=(shapes,), strict=False
        )
    _refuse_frozen_axes(spec, program)
    return program


def input_values(program: torch.export.ExportedProgram) -> list[Any]:
    """The fake tensors that stand for the user's inputs."""
    names = set(program.graph_signature.user_inputs)
    return [n.meta["val"] for n in program.graph.find_nodes(op="placeholder") if n.name in names]


def _refuse_frozen_axes(spec: CaptureSpec, program: torch.export.ExportedProgram) -> None:
    for name, value in zip(spec.example, input_values(program), strict=True):
        for axis, dim in spec.dynamic.get(name, {}).items():
            size = str(value.shape[axis])
            if size.isdecimal() and dim != torch.export.Dim.AUTO:
                label = dim if isinstance(dim, str) else getattr(dim, "__name__", str(axis))
                raise InputError(
                    f"Axis '{label}' of input '{name}' cannot be dynamic: the model's code fixes "
                    f"it at {size}.",
                    f"Make it static (--shape {label}={size}, or leave it out of dynamic_shapes), "
                    "or remove what fixes it: int(size), a loop over it, or a constant in a view.",
                )


def _normalize(program: torch.export.ExportedProgram) -> None:
    """Respell the ops that would otherwise need a second trace, or depend on strides."""
    graph = program.graph
    for node in list(graph.nodes):
        if node.target in (aten.view.default, aten._unsafe_view.default):
            # Whether a view after attention is legal depends on the kernel that ran it.
            node.target = aten.reshape.default
        elif node.target == aten.__and__.Tensor:
            node.target = aten.bitwise_and.Tensor
        elif node.target == aten.rsub.Scalar:
            _promote_before_subtracting(node)
    if any(_mutates(node) for node in graph.nodes):
        return  # `to` may return an alias, which only decomposition can follow
    for node in list(graph.nodes):
        if getattr(node.target, "overloadpacket", None) is aten.to:
            node.target, node.args = aten._to_copy.default, node.args[:1]
            node.kwargs = {"dtype": node.meta["val"].dtype}
        elif node.target is operator.getitem and not node.users:
            graph.erase_node(node)


def _promote_before_subtracting(node: Any) -> None:
    """torch's own promotion fails on `1.0 - integers`."""
    source, result = node.args[0], node.meta["val"]
    if source.meta["val"].dtype != result.dtype:
        with node.graph.inserting_before(node):
            cast = node.graph.call_function(
                aten._to_copy.default, (source,), {"dtype": result.dtype}
            )
        cast.meta = dict(node.meta)
        node.update_arg(0, cast)


def _mutates(node: torch.fx.Node) -> bool:
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    return name.endswith("_") and not name.endswith("__")
