"""The tuning split, on which a plan is run whole and compared with the fp32 graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.execution.blocks import BlockRunner
from export_model.execution.reference_cpu import in_standard_ops, optimized_runner
from export_model.folder.caches import Cache
from export_model.graph import query as q
from export_model.graph.builder import end_edit
from export_model.precision.quantization.backends.base import QuantizationBackend
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.conversion import QuantizeLayers
from export_model.precision.quantization.layers import Layer
from export_model.precision.search import SearchContext
from export_model.shapes.array_store import ArrayStore
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria


class Trial(NamedTuple):
    """How a plan did."""

    error_ratios: list[float]
    """For each sample, the error's power as a multiple of the limit. Up to 1 passes."""
    lowest_snr: float | None


class Tuner:
    """Runs plans. The fp32 outputs and each plan's result are cached."""

    def __init__(self, context: SearchContext, backend: QuantizationBackend, cache: Cache) -> None:
        self._context, self._backend, self._cache = context, backend, cache
        self.samples: list[Arrays] = []
        self._keys: list[str] = []
        self._expected: list[Arrays] = []
        self._store, self._trials = ArrayStore(context.scratch), 0

    def add(self, inputs: Arrays) -> None:
        self.samples.append(inputs)
        self._keys.append(self._cache.key("fp32", inputs, self._output_names))

    def try_plan(
        self, configs: Mapping[Layer, QuantizationConfig], criteria: Sequence[Criteria]
    ) -> Trial:
        """Run a plan on every sample, each of which has its own criteria."""

        def run() -> Arrays:
            self._run_in_fp32()
            progress.stage(f"Trying plan {self._trials}", len(self.samples))
            model = self._model()
            QuantizeLayers(self._backend, configs)(model)
            ratios, snrs = [], []
            with self._runner(model, self.samples) as runner:
                cases = zip(runner.outputs(), self._expected, self.samples, criteria, strict=True)
                for actual, expected, inputs, limits in cases:
                    results = limits.compare_all(actual, expected, inputs=inputs)
                    ratios.append(limits.error_ratio(results))
                    snrs += [db for x in results for db in (x.snr, x.channel_snr) if db is not None]
            return {"ratios": np.array(ratios), "snr": np.array(min(snrs, default=math.nan))}

        self._trials += 1
        plan = [(layer.names, config) for layer, config in configs.items()]
        entry = self._cache.get(self._cache.key("plan", plan, self._keys, criteria), run)
        return Trial(
            entry["ratios"].tolist(), None if np.isnan(entry["snr"]) else entry["snr"].item()
        )

    @functools.cached_property
    def _output_names(self) -> list[str]:
        """The outputs that a plan is tuned to. A decoder's cache counts through its logits."""
        context = self._context
        state = () if context.decoder is None else context.decoder.state.values()
        skipped = set(state if context.criteria.tokens else ())
        return [name for name in map(q.name_of, context.model.graph.outputs) if name not in skipped]

    def _model(self) -> ir.Model:
        model = self._context.model.clone()
        outputs = [value for value in model.graph.outputs if value.name in self._output_names]
        model.graph.outputs.clear()
        model.graph.outputs.extend(outputs)
        end_edit(model)
        return model

    def _runner(self, model: ir.Model, samples: Sequence[Arrays]) -> BlockRunner:
        return optimized_runner(in_standard_ops(model), samples, self._context.scratch)

    def _run_in_fp32(self) -> None:
        """Get the expected outputs of the samples that have none yet."""
        missing = []
        for index in range(len(self._expected), len(self.samples)):
            self._expected.append(self._cache.read(self._keys[index]) or {})
            self._store.move(self._expected[index])
            if not self._expected[index]:
                missing.append(index)
        if missing:
            progress.stage("Running the tuning samples in fp32", len(missing))
            with self._runner(self._model(), [self.samples[i] for i in missing]) as runner:
                for index, outputs in zip(missing, runner.outputs(), strict=True):
                    self._cache.write(self._keys[index], outputs)
                    self._store.move(outputs)
                    self._expected[index] = outputs
