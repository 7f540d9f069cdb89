"""A PyTorch model as the workflow sees it: a graph to capture, and a reference to compare with."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch

from export_model import progress
from export_model.errors import InputError, OriginalError, first_line
from export_model.exporters import cache, failures
from export_model.exporters.capture import attempts, call_log, guards, tracing
from export_model.exporters.capture.to_onnx import attach_weights
from export_model.exporters.patches import encoders, layers
from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.exporters.state import preserving
from export_model.exporters.tensors import as_real, as_tensors
from export_model.exporters.translations.nn import packed
from export_model.graph.analysis.observers import tensor_sample
from export_model.graph.files import serialize
from export_model.report import ValueRange
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays, Sample
from export_model.shapes.axes import Shapes
from export_model.shapes.expressions import Sizes
from export_model.validation.source import CapturedGraph

_GUARDS = "export_model.guards"
"""Metadata of a cached graph. It is taken off before the graph is used."""


class TorchSource:
    def __init__(self, spec: CaptureSpec, use_cache: bool = True) -> None:
        self._spec, self._use_cache = spec, use_cache
        self.name, self.kind, self.provenance = spec.name, spec.kind, spec.provenance
        self.dataset, self.axis_rules = spec.dataset, spec.axis_rules
        self.is_users_code = spec.is_users_code
        self.inherited_guards: Sequence[str] = spec.conditions
        self.inherited_ranges: Mapping[str, ValueRange] = {}
        self._traced_shapes: Shapes = _shapes(spec.example)
        self._traced: CaptureSpec | None = spec
        self._graph: bytes | None = None
        self._calls: list[Any] = []

    def weight_bytes(self) -> int:
        return self._spec.module.weight_bytes()

    def trace(self) -> CapturedGraph:
        """Return the graph without its weights. The module is traced only once."""
        self._graph = self._graph or self._cached_or_traced()
        model = ir.from_proto(onnx.load_model_from_string(self._graph))
        conditions, branches, self._calls = json.loads(model.metadata_props.pop(_GUARDS))
        return CapturedGraph(model, self._traced_shapes, conditions, branches)

    def _cached_or_traced(self) -> bytes:
        key = cache.key(self._spec) if self._use_cache else None
        graph = None if key is None else cache.read(key)
        progress.stage(
            "Capturing the graph" if graph is None else "Reading the graph from the cache"
        )
        if graph is None:
            graph = serialize(self._translate())
            if key is not None:
                self._store(key, graph)
        return graph

    def capture(self) -> CapturedGraph:
        captured = self.trace()
        attach_weights(captured.model, self._spec)
        return captured

    def _store(self, key: str, graph: bytes) -> None:
        try:
            cache.write(key, graph)
        except OSError as error:
            add_note(f"The graph could not be cached: {error.strerror}.")

    def _translate(self) -> ir.Model:
        if self.is_users_code:
            add_note(*layers.notes_on(self._spec.module.get()))
        captured = attempts.capture(self._spec)
        self._traced = captured.traced
        self._traced_shapes = _shapes((captured.traced or self._spec).example)
        if captured.note:
            add_note(captured.note)
        captured.model.metadata_props[_GUARDS] = json.dumps(captured.guards)
        return captured.model

    def guards_at(self, sample: Sample) -> list[str] | None:
        """None if the model cannot be traced there, so that no condition can be cleared."""
        told = self._traced is not None and self._traced.export_branches
        spec = dataclasses.replace(self._spec, example=sample.inputs, export_branches=told)
        try:
            return list(guards.guards_of(spec, attempts.traced(spec)).conditions)
        except Exception:
            return None

    def runs_traced_ops(self, sample: Sample, sizes: Sizes) -> bool:
        with self._unchanged():
            calls = tracing.logged_calls(self._spec, as_tensors(sample.inputs))
        return call_log.are_same(self._calls, calls, sizes)

    def companion_files(self, final: ir.Model) -> dict[str, str | bytes]:
        return self._spec.files | self._spec.graph_files(final)

    def output_shapes(self, captured: ir.Model, cases: object) -> list[ir.Shape | None]:
        return [value.shape for value in captured.graph.outputs]

    def reference(self, sample: Sample) -> Arrays:
        """What the untouched model gives, in eager mode."""
        with self.references() as reference:
            return reference(sample)

    @contextlib.contextmanager
    def references(self) -> Iterator[Callable[[Sample], Arrays]]:
        with self._unchanged():
            yield lambda sample: {name: _array(x).copy() for name, x in self._call(sample).items()}

    @contextlib.contextmanager
    def _unchanged(self) -> Iterator[None]:
        """A library's models change too: after one short input, BigBird stays in full attention."""
        module = self._spec.module.get()
        weights = (
            preserving.weights_preserved(module) if self.is_users_code else contextlib.nullcontext()
        )
        with preserving.preserved(module), weights:
            yield

    def _call(self, sample: Sample) -> Tensors:
        try:
            with torch.no_grad(), encoders.with_fast_path(), packed.lengths_checked():
                return self._spec.call(self._spec.module.get(), as_tensors(sample.inputs))
        except InputError:
            raise
        except Exception as error:
            raise OriginalError(
                f"The PyTorch model itself fails on {sample.label}: "
                f"{first_line(error)}{failures.place(error)}",
                "Check the shapes and values of the inputs.",
            ) from error

    def tensor_samples(self, sample: Sample, names: Collection[str]) -> Arrays:
        """Excerpts of the named tensors, as PyTorch computes them in the captured program."""
        if self._traced is None:
            return {}
        program = attempts.traced(self._traced)
        found: Arrays = {}

        class Recorder(torch.fx.Interpreter):
            def run_node(self, n: torch.fx.Node) -> Any:
                result = super().run_node(n)
                if n.name in names and isinstance(result, torch.Tensor):
                    found[n.name] = tensor_sample(_array(result))
                return result

        inputs = iter(as_tensors(sample.inputs).values())
        held = {**program.state_dict, **program.constants}
        specs = program.graph_signature.input_specs
        # At a size that it was not made for, the program may fail midway, as its graph did.
        with torch.no_grad(), self._unchanged(), contextlib.suppress(RuntimeError):
            Recorder(program.graph_module).run(
                *(held[s.target] if s.target else next(inputs) for s in specs)
            )
        return found

    def release(self) -> None:
        self._spec.module.release()


def _shapes(arrays: Arrays) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


def _array(tensor: torch.Tensor) -> Any:
    tensor = as_real(tensor)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
