"""The tuning split, on which a plan is run whole and compared with the fp32 graph."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.execution.blocks import BlockRunner
from export_model.execution.reference_cpu import in_standard_ops, optimized_runner
from export_model.folder.caches import Cache
from export_model.graph import query as q
from export_model.graph.analysis import decisions
from export_model.graph.analysis.detectors import detector_keys
from export_model.graph.builder import end_edit
from export_model.precision.quantization.backends.base import QuantizationBackend
from export_model.precision.quantization.config import QuantizationConfig
from export_model.precision.quantization.conversion import QuantizeLayers
from export_model.precision.quantization.layers import Layer
from export_model.precision.search import SearchContext
from export_model.report import Comparison
from export_model.shapes.array_store import ArrayStore
from export_model.shapes.arrays import Arrays
from export_model.validation.criteria import Criteria
from export_model.validation.forced_decisions import may_be_ties, with_forced_run


class Trial(NamedTuple):
    """How a plan did."""

    error_ratios: dict[int, float]
    """By the sample's index, the error's power as a multiple of the limit. Up to 1 passes."""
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
        self, configs: Mapping[Layer, QuantizationConfig], criteria: Mapping[int, Criteria]
    ) -> Trial:
        """Run a plan on some samples. `criteria` has each one's, by its index."""

        def run() -> Arrays:
            self._run_in_fp32()
            progress.stage(f"Trying plan {self._trials}", len(criteria))
            model = self._model()
            QuantizeLayers(self._backend, configs)(model)
            ratios, snrs = [], []
            for index, results in self._compare(model, criteria).items():
                ratios.append(criteria[index].error_ratio(results))
                judged = [result for result in results if not result.allowance_db]
                snrs += [db for x in judged for db in (x.snr, x.channel_snr) if db is not None]
            return {"ratios": np.array(ratios), "snrs": np.array(snrs)}

        self._trials += 1
        plan = [(layer.names, config) for layer, config in configs.items()]
        entry = self._cache.get(self._cache.key("plan", plan, self._keys, criteria), run)
        ratios = dict(zip(criteria, entry["ratios"].tolist(), strict=True))
        return Trial(ratios, min(entry["snrs"].tolist(), default=None))

    def _compare(
        self, model: ir.Model, criteria: Mapping[int, Criteria]
    ) -> dict[int, list[Comparison]]:
        """Compare as validation does, which forces a detector's decisions if its boxes differ."""
        results, keys = {}, self._operand_keys
        with _runner(model, [self.samples[i] for i in criteria]) as runner:
            for (i, limits), actual in zip(criteria.items(), runner.outputs(), strict=True):
                expected = {name: x for name, x in self._expected[i].items() if name not in keys}
                results[i] = limits.compare_all(actual, expected, inputs=self.samples[i])
        tied = [i for i in results if keys and may_be_ties(results[i])]
        if not tied:
            return results
        operands = {i: {key: self._expected[i][key] for key in keys} for i in tied}
        samples = [decisions.forced_inputs(self.samples[i], operands[i]) for i in tied]
        with _runner(decisions.forced(model, keys), samples, counted=False) as runner:
            for i, actual in zip(tied, runner.outputs(), strict=True):
                forced = criteria[i].compare_all(actual, self._expected[i], inputs=self.samples[i])
                results[i] = with_forced_run(results[i], forced, criteria[i])
        return results

    @functools.cached_property
    def _operand_keys(self) -> list[str]:
        return detector_keys(self._context.model.graph)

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
            model = decisions.observing(self._model(), self._operand_keys)
            with _runner(model, [self.samples[index] for index in missing]) as runner:
                for index, outputs in zip(missing, runner.outputs(), strict=True):
                    self._cache.write(self._keys[index], outputs)
                    self._store.move(outputs)
                    self._expected[index] = outputs


def _runner(model: ir.Model, samples: Sequence[Arrays], counted: bool = True) -> BlockRunner:
    return optimized_runner(in_standard_ops(model), samples, counted)
