"""A PyTorch model as the workflow sees it: a graph to capture, and a reference to compare with."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import onnx
import onnx_ir as ir
import torch

from export_model.analysis.probes import excerpt
from export_model.errors import InputError, first_line
from export_model.exporters import cache, failures, tracing
from export_model.exporters.spec import CaptureSpec
from export_model.exporters.to_onnx import attach_weights, to_onnx
from export_model.graph.files import serialize
from export_model.progress import Progress
from export_model.samples.arrays import Arrays, Sample


class TorchOriginal:
    def __init__(self, spec: CaptureSpec, use_cache: bool = True) -> None:
        self._spec, self._use_cache = spec, use_cache
        self.name, self.kind = spec.name, spec.kind
        self.samples, self.calibration = spec.samples, spec.calibration
        self.natural_shapes, self.axis_rules = spec.natural_shapes, spec.axis_rules
        self.files, self.notes = spec.files, spec.notes

    def weight_bytes(self) -> int:
        return self._spec.module.weight_bytes()

    def capture(self, progress: Progress) -> ir.Model:
        key = cache.key(self._spec) if self._use_cache else None
        graph = None if key is None else cache.read(key)
        progress("Capturing the graph" if graph is None else "Reading the graph from the cache")
        if graph is None:
            notes = list(self.notes)
            graph = serialize(self._translate())
            if key is not None and self.notes == notes:  # an entry would lose what tracing noted
                self._store(key, graph)
        model = ir.from_proto(onnx.load_model_from_string(graph))
        attach_weights(model, self._spec)
        return model

    def _store(self, key: str, graph: bytes) -> None:
        try:
            cache.write(key, graph)
        except OSError as error:
            self.notes.append(f"The graph could not be cached: {error.strerror}.")

    def _translate(self) -> ir.Model:
        program = None
        try:
            program = tracing.trace(self._spec)
            return to_onnx(self._spec, program)
        except Exception as error:
            raise failures.explain(error, program) from error

    def reference(self, sample: Sample) -> Arrays:
        """What the untouched model gives, in eager mode."""
        module = self._spec.module.get()
        try:
            with torch.no_grad():
                outputs = self._spec.call(module, tracing.as_tensors(sample.inputs))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The PyTorch model itself fails on {sample.label}: "
                f"{first_line(error)}{failures.place(error)}",
                "Check the shapes and values of the inputs.",
            ) from error
        return {name: _array(tensor).copy() for name, tensor in outputs.items()}

    def excerpts(self, sample: Sample, names: Collection[str]) -> Arrays:
        """Excerpts of the named tensors, as PyTorch computes them in the captured program."""
        program = tracing.trace(self._spec)
        found: Arrays = {}

        class Recorder(torch.fx.Interpreter):
            def run_node(self, n: torch.fx.Node) -> Any:
                result = super().run_node(n)
                if n.name in names and isinstance(result, torch.Tensor):
                    found[n.name] = excerpt(_array(result))
                return result

        inputs = iter(tracing.as_tensors(sample.inputs).values())
        state = {**program.state_dict, **program.constants}
        specs = program.graph_signature.input_specs
        with torch.no_grad():
            Recorder(program.graph_module).run(
                *(state[s.target] if s.target else next(inputs) for s in specs)
            )
        return found

    def release(self) -> None:
        self._spec.module.release()


def _array(tensor: torch.Tensor) -> Any:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
