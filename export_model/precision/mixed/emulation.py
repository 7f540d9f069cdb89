"""Turn an fp16 graph into an fp32 one that rounds wherever the fp16 one would.

    MatMul(fp16)   =>   MatMul(fp32) -> Cast(fp16) -> Cast(fp32)

On x86 the CPU provider runs chains of fp16 ops in fp32 and so hides overflow. It keeps these pairs.
Where a provider's kernel also rounds on the inside, its `Kernels` give the steps for that.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, redirect, retype
from export_model.passes.base import Pass
from export_model.passes.opsets.functions import InlineFunctions
from export_model.precision.mixed.conversion import swap_output
from export_model.providers.kernels import Kernels, rounded


def computes_in_fp16(model: ir.Model) -> bool:
    """Tell whether anything but a stored weight is fp16."""
    return any(v.dtype == q.FLOAT16 and q.stored(v) is None for v in q.all_values(model))


class EmulateFp16(Pass):
    name = "emulate-fp16"
    required = True

    def __init__(self, kernels: Kernels | None = None, rounding: bool = True) -> None:
        """Without `rounding`, the result shows what the same weights give in fp32."""
        super().__init__()
        self._kernels, self._rounding = kernels or Kernels(), rounding
        self.unrounded: dict[str, str] = {}
        """The name of each tensor before its rounding, and its name in the fp16 graph."""
        self.from_kernel: list[str] = []
        """Those of them that come from the steps of a kernel."""

    def run(self, model: ir.Model) -> bool:
        # The standard op lets a runtime hold its scores in fp16.
        for step in (InlineFunctions({"Attention"}), *self._kernels.decompositions()):
            step(model)
        inexact = self._kernels.inexact_nodes(model) if self._rounding else []
        in_fp16 = [value for value in q.all_values(model) if value.dtype == q.FLOAT16]
        inputs = set(model.graph.inputs)
        external = [x for x in in_fp16 if x.is_initializer() or x in inputs]
        nested_or_made = (x for x in in_fp16 if x.producer() or x.graph is not model.graph)
        computed = [x for x in nested_or_made if not x.is_initializer()]
        for value in computed:
            if isinstance(value.type, ir.TensorType):
                retype(value, q.FLOAT)
            else:
                value.type = ir.SequenceType(ir.TensorType(q.FLOAT))
        for value in external:
            _widen(value, model.graph)
        for value in computed:
            node = value.producer()
            is_new = node is not None and _retype_attributes(node)
            if is_new and self._rounding and q.is_tensor(value, q.FLOAT):
                self._round(value)
        for node in inexact:
            self._emulate_kernel(node)
        return bool(in_fp16)

    def _emulate_kernel(self, node: ir.Node) -> None:
        exact, b = node.outputs[0], Builder(node, after=True)
        uses = list(exact.uses())
        if (result := self._kernels.emulate(b, node)) is not None:
            redirect(exact, result, uses)
            exact.name, result.name = b.name(), exact.name
            result.type, result.shape = exact.type, exact.shape
            if exact.is_graph_output():
                swap_output(exact, result)
            if result.name in self.unrounded:
                self.from_kernel.append(q.name_of(result))

    def _round(self, value: ir.Value) -> None:
        b, uses, name = Builder.following(value), list(value.uses()), q.name_of(value)
        result = rounded(b, value)
        redirect(value, result, uses)
        if value.is_graph_output():
            value.name, result.name = b.name(), name
            swap_output(value, result)
        self.unrounded[q.name_of(value)] = name


class ComputeInFp32(Pass):
    """Make an fp16 graph compute in fp32. Its inputs and outputs keep their types."""

    name = "compute-in-fp32"
    required = True

    def run(self, model: ir.Model) -> bool:
        if not computes_in_fp16(model):
            return False
        outputs = model.graph.outputs
        in_fp16 = [index for index, value in enumerate(outputs) if q.is_tensor(value, q.FLOAT16)]
        EmulateFp16(rounding=False).run(model)
        for index in in_fp16:
            if (value := outputs[index]).dtype == q.FLOAT:
                b = Builder.following(value)
                outputs[index] = result = b.cast(value, q.FLOAT16)
                value.name, result.name = b.name(), value.name
                result.type, result.shape = ir.TensorType(q.FLOAT16), value.shape
        return True


def _widen(value: ir.Value, main: ir.Graph) -> None:
    """Cast next to each reader, so that the weights are never all in fp32 at once."""
    for node, index in list(value.uses()):
        node.replace_input_with(index, Builder(node).cast(value, q.FLOAT))
    if value.is_graph_output() and value.graph is not main:
        swap_output(value, Builder.following(value).cast(value, q.FLOAT))


def _retype_attributes(node: ir.Node) -> bool:
    """Make attributes that ask for fp16 ask for fp32. Tell whether the node makes new values."""
    for name in ("to", "dtype"):
        if q.attr(node, name) == q.FLOAT16:
            node.attributes[name] = ir.AttrInt64(name, q.FLOAT)
    if q.kind(node) in ("Constant", "ConstantOfShape"):
        widened = ir.tensor(q.attr(node, "value").numpy().astype("float32"))
        node.attributes["value"] = ir.AttrTensor("value", widened)
    return q.kind(node) not in ops.MOVEMENT and not any(q.subgraphs(node))
