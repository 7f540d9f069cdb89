"""A PyTorch model as the workflow sees it: a graph to capture, and a reference to compare with."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any

import onnx
import onnx_ir as ir
import torch

from export_model.analysis.probes import excerpt
from export_model.errors import InputError, OriginalError, first_line
from export_model.exporters import (
    attempts,
    cache,
    call_log,
    encoders,
    failures,
    guards,
    stand_ins,
    state,
    tracing,
)
from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.exporters.tensors import as_real, as_tensors
from export_model.exporters.to_onnx import attach_weights
from export_model.exporters.translations import packed
from export_model.graph.files import serialize
from export_model.progress import Progress
from export_model.report import ValueRange
from export_model.samples.arrays import Arrays, Sample
from export_model.samples.axes import Shapes
from export_model.samples.expressions import Sizes
from export_model.samples.material import Purpose

_GUARDS = "export_model.guards"
"""Metadata of a cached graph. It is taken off before the graph is used."""


class TorchOriginal:
    def __init__(self, spec: CaptureSpec, use_cache: bool = True) -> None:
        self._spec, self._use_cache = spec, use_cache
        self.name, self.kind, self.source = spec.name, spec.kind, spec.source
        self.samples, self.calibration = spec.samples, spec.calibration
        self.natural_shapes, self.axis_rules = spec.natural_shapes, spec.axis_rules
        self.notes = spec.notes
        self.traced_shapes: Shapes = _shapes(spec.example)
        self._traced: CaptureSpec | None = spec
        self._graph: bytes | None = None
        self.is_users_code = spec.architecture is None
        self.knows_its_inputs = not self.is_users_code
        self.conditions: list[str] = []
        self.branches: list[str] = []
        self._calls: list[Any] = []
        self.inherited_ranges: dict[str, ValueRange] = {}
        self.inherited_conditions = spec.conditions

    def weight_bytes(self) -> int:
        return self._spec.module.weight_bytes()

    def trace(self, progress: Progress) -> ir.Model:
        """The graph without its weights. It also sets `conditions` and `branches`."""
        self._graph = self._graph or self._cached_or_traced(progress)
        model = ir.from_proto(onnx.load_model_from_string(self._graph))
        self.conditions, self.branches, self._calls = json.loads(model.metadata_props.pop(_GUARDS))
        return model

    def _cached_or_traced(self, progress: Progress) -> bytes:
        key = cache.key(self._spec) if self._use_cache else None
        graph = None if key is None else cache.read(key)
        progress("Capturing the graph" if graph is None else "Reading the graph from the cache")
        if graph is None:
            graph = serialize(self._translate())
            if key is not None:
                self._store(key, graph)
        return graph

    def capture(self, progress: Progress) -> ir.Model:
        model = self.trace(progress)
        attach_weights(model, self._spec)
        return model

    def _store(self, key: str, graph: bytes) -> None:
        try:
            cache.write(key, graph)
        except OSError as error:
            self.notes.append(f"The graph could not be cached: {error.strerror}.")

    def _translate(self) -> ir.Model:
        if self.is_users_code:
            self.notes += stand_ins.notes_on(self._spec.module.get())
        captured = attempts.capture(self._spec)
        self._traced = captured.traced
        self.traced_shapes = _shapes((captured.traced or self._spec).example)
        self.notes += [captured.note] if captured.note else []
        captured.model.metadata_props[_GUARDS] = json.dumps(captured.guards)
        return captured.model

    def conditions_near(self, sample: Sample) -> list[str] | None:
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

    def draw(self, sizes: Sizes, shapes: Shapes, seed: int) -> Sample | None:
        return None if self._spec.draw is None else self._spec.draw(sizes, seed)

    def draw_for(
        self, purpose: Purpose, sizes: Sizes, shapes: Shapes, seed: int, noise: float
    ) -> Arrays | None:
        draw = self._spec.draw_for
        return None if draw is None else draw(purpose, sizes, seed, noise)

    def files_for(self, final: ir.Model) -> dict[str, str | bytes]:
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
            state.weights_preserved(module) if self.is_users_code else contextlib.nullcontext()
        )
        with state.preserved(module), weights:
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

    def excerpts(self, sample: Sample, names: Collection[str]) -> Arrays:
        """Excerpts of the named tensors, as PyTorch computes them in the captured program."""
        if self._traced is None:
            return {}
        program = attempts.traced(self._traced)
        found: Arrays = {}

        class Recorder(torch.fx.Interpreter):
            def run_node(self, n: torch.fx.Node) -> Any:
                result = super().run_node(n)
                if n.name in names and isinstance(result, torch.Tensor):
                    found[n.name] = excerpt(_array(result))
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
