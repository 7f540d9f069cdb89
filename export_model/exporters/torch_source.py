"""A PyTorch module as a source model: a graph to capture, and a reference to compare with."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from export_model import progress
from export_model.errors import InputError
from export_model.exporters import cache, failures
from export_model.exporters.capture import call_log, guards, strategies, tracing
from export_model.exporters.capture.to_onnx import attach_weights
from export_model.exporters.expert_cases import expert_cases
from export_model.exporters.fixed_noise import FixedNoise
from export_model.exporters.near_ties import FollowTies
from export_model.exporters.outputs import keep_outputs, only
from export_model.exporters.patches import detectors, encoders, layers, mixers
from export_model.exporters.quantized import observers
from export_model.exporters.quantized.ties import SameRounding
from export_model.exporters.spec import CaptureSpec
from export_model.exporters.state.draws import refuse_draws
from export_model.exporters.state.preserving import preserved
from export_model.exporters.translations.nn import packed
from export_model.graph.analysis.observers import tensor_sample
from export_model.graph.analysis.randomness import random_nodes
from export_model.graph.files import serialize
from export_model.inference.tensors import as_real, as_tensors
from export_model.logs import quiet_libraries
from export_model.passes.quantized.queries import has_integer_layers
from export_model.report import ValueRange
from export_model.report.notes import add_note
from export_model.shapes.arrays import NOISE_SEED, Arrays, Sample
from export_model.shapes.expressions import Sizes
from export_model.validation.source import CapturedGraph, ExpertCase

logger = logging.getLogger(__name__)
_GUARDS = "export_model.guards"
"""Metadata of a serialized graph. It is taken off before the graph is used."""


class TorchSource:
    """Implements `SourceModel` for a PyTorch module."""

    def __init__(
        self, spec: CaptureSpec, use_cache: bool = True, outputs: Sequence[str] = ()
    ) -> None:
        """Wrap the module. With `outputs`, the graph and the reference have only those."""
        self._spec, self._use_cache, self._outputs = spec, use_cache, outputs
        self.name, self.kind, self.provenance = spec.name, spec.kind, spec.provenance
        self.dataset, self.axis_rules = spec.dataset, spec.axis_rules
        self.is_users_code, self.sha256 = spec.is_users_code, spec.sha256
        self.inherited_guards: Sequence[str] = spec.conditions
        self.inherited_ranges: Mapping[str, ValueRange] = {}
        self._traced_spec: CaptureSpec | None = spec
        self._graph: bytes | None = None
        self._traced_calls: list[Any] = []
        self.is_random = False
        """Whether the reference is given fixed noise. Tracing finds out."""

    def weight_bytes(self) -> int:
        return self._spec.module.weight_bytes()

    def stored_weight_bytes(self) -> int:
        return self._spec.module.stored_weight_bytes()

    def capture(self) -> CapturedGraph:
        captured = self.trace()
        attach_weights(captured.model, self._spec)
        module, model = self._spec.module.get(), captured.model
        is_recurrent = observers.has_quantized_recurrence(module)
        has_pairs = any(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes())
        has_fake_quantizers = any(map(observers.is_fake_quantizer, module.modules()))
        return captured._replace(
            quantized_matrices=self._spec.quantized_matrices,
            is_quantized=is_recurrent or has_pairs or has_fake_quantizers,
            has_integer_layers=is_recurrent or has_integer_layers(model),
        )

    def trace(self) -> CapturedGraph:
        """Return the graph without its weights. The module is traced only once."""
        self._graph = self._graph or self._read_or_capture()
        model = ir.from_proto(onnx.load_model_from_string(self._graph))
        conditions, branches, self._traced_calls = json.loads(model.metadata_props.pop(_GUARDS))
        example = (self._traced_spec or self._spec).example
        shapes = {name: array.shape for name, array in example.items()}
        source_outputs = keep_outputs(model, self._outputs)
        self.is_random = bool(random_nodes(model))
        return CapturedGraph(model, shapes, conditions, branches, source_outputs)

    def _read_or_capture(self) -> bytes:
        key = cache.key(self._spec) if self._use_cache else None
        graph = None if key is None else cache.read(key)
        if graph is not None:
            progress.stage("Reading the graph from the cache")
            return graph
        progress.stage("Capturing the graph")
        if self.is_users_code:
            add_note(*layers.patch_notes(self._spec.module.get()))
        model, trace_guards, self._traced_spec = strategies.capture(self._spec)
        logger.debug("Tracing assumed: %s", "; ".join(trace_guards.conditions) or "nothing")
        model.metadata_props[_GUARDS] = json.dumps(trace_guards)
        graph = serialize(model)
        if key is not None:
            cache.write(key, graph)
        return graph

    def guards_at(self, sample: Sample) -> list[str] | None:
        branches = self._traced_spec is not None and self._traced_spec.export_branches
        spec = dataclasses.replace(self._spec, example=sample.inputs, export_branches=branches)
        try:
            return list(guards.guards_of(spec, strategies.export_program(spec)).conditions)
        except Exception:
            logger.debug("The model cannot be traced on %s", sample.label, exc_info=True)
            return None

    def runs_traced_ops(self, sample: Sample, sizes: Sizes) -> bool:
        with self._preserved():
            calls = tracing.log_eager_calls(self._spec, as_tensors(sample.inputs))
        return call_log.are_same(self._traced_calls, calls, sizes) and not self._draws_at(sample)

    def _draws_at(self, sample: Sample) -> bool:
        """Tell whether the user's code may take another path here, at random."""
        module = self._spec.module.get()
        try:
            if self.is_users_code:
                refuse_draws(module, functools.partial(self._spec.call, module), sample.inputs)
        except InputError as error:
            logger.debug("On %s: %s", sample.label, error.cause)
            return True
        return False

    def companion_files(self, final: ir.Model) -> dict[str, str | bytes]:
        return self._spec.files | self._spec.graph_files(final)

    def output_shapes(self, captured: ir.Model, cases: object) -> list[ir.Shape | None]:
        return [value.shape for value in captured.graph.outputs]

    def reference(self, sample: Sample) -> Arrays:
        with self._preserved():
            return self._run(sample)

    @contextlib.contextmanager
    def references(self) -> Iterator[Callable[[Sample], Arrays]]:
        with self._preserved():
            yield self._run

    def reference_with_ties(
        self, sample: Sample, choices: Sequence[np.ndarray]
    ) -> tuple[Arrays, int]:
        ties = FollowTies([torch.tensor(indices) for indices in choices])
        with self._preserved(), ties:
            return self._run(sample), ties.changed

    def reference_with_rounding(
        self, sample: Sample, quantized: Sequence[np.ndarray], choices: Sequence[np.ndarray]
    ) -> Arrays:
        with SameRounding([torch.from_numpy(x) for x in quantized]):
            return self.reference_with_ties(sample, choices)[0]

    def expert_cases(self, sample: Sample) -> dict[str, ExpertCase]:
        with self._preserved():
            return expert_cases(self._spec.module.get(), lambda: self._run(sample))

    def _preserved(self) -> contextlib.AbstractContextManager[object]:
        # A library's models change too: after one short input, BigBird stays in full attention.
        return preserved(self._spec.module.get(), weights=self.is_users_code)

    def _noise(self, sample: Sample) -> contextlib.AbstractContextManager[object]:
        seed = int(sample.inputs.get(NOISE_SEED, 0))
        return FixedNoise(seed) if self.is_random else contextlib.nullcontext()

    def _run(self, sample: Sample) -> Arrays:
        inputs = as_tensors({name: x for name, x in sample.inputs.items() if name != NOISE_SEED})
        module = self._spec.module.get()  # loading draws random numbers too
        try:
            with (
                torch.no_grad(),
                quiet_libraries(printing=False),  # torch.fx prints an error before it raises it
                encoders.with_fast_path(),
                packed.lengths_checked(),
                detectors.coordinates_checked() if self.is_users_code else contextlib.nullcontext(),
                mixers.continuing_from_state(module),
                self._noise(sample),
            ):
                outputs = self._spec.call(module, inputs)
        except InputError:
            raise
        except Exception as error:
            raise failures.eager_error(error, sample.label) from error
        return {
            name: _as_array(tensor).copy() for name, tensor in only(outputs, self._outputs).items()
        }

    def tensor_samples(self, sample: Sample, names: Collection[str]) -> Arrays:
        if self._traced_spec is None:
            return {}
        program = strategies.export_program(self._traced_spec)
        samples: Arrays = {}

        class Recorder(torch.fx.Interpreter):
            def run_node(self, n: torch.fx.Node) -> object:
                result = super().run_node(n)
                is_uninitialized = "empty" in str(n.target) and n.op == "call_function"
                if n.name in names and isinstance(result, torch.Tensor) and not is_uninitialized:
                    samples[n.name] = tensor_sample(_as_array(result))
                return result

        inputs = iter(as_tensors(sample.inputs).values())
        weights = {**program.state_dict, **program.constants}
        specs = program.graph_signature.input_specs
        arguments = [weights[spec.target] if spec.target else next(inputs) for spec in specs]
        try:
            with torch.no_grad(), self._preserved(), self._noise(sample):
                Recorder(program.graph_module).run(*arguments)
        except RuntimeError as error:  # as its graph may, at a size that it was not traced for
            logger.debug("The captured program stops midway on %s: %s", sample.label, error)
        return samples

    def release(self) -> None:
        self._spec.module.release()


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = as_real(tensor)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
