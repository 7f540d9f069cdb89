"""A diffusers pipeline as a bundle. Its parity check generates an image from the same seed."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from export_model import progress
from export_model.exporters.near_ties import FollowTies
from export_model.exporters.torch_source import TorchSource
from export_model.inference.diffusers import generation, loading
from export_model.inference.diffusers.binding import graph_inputs
from export_model.inference.diffusers.generation import DENOISERS, IMAGES
from export_model.models.bundle import ReferenceRun
from export_model.models.diffusers.pipeline import PipelineCheckpoint
from export_model.models.diffusers.recording.graphs import RecordedGraphs
from export_model.models.diffusers.recording.probe_runs import probe
from export_model.models.diffusers.recording.recorder import CallRecorder, make_recorder
from export_model.models.diffusers.recording.run_arguments import RunArguments
from export_model.models.diffusers.recording.runs import CALIBRATION, MAIN, Call
from export_model.models.lookup import specify
from export_model.report import Report, Source
from export_model.report.notes import add_note
from export_model.report.page import IMAGE_FILES
from export_model.runtime.model import Model
from export_model.shapes.arrays import Arrays


class _RecordedRuns(NamedTuple):
    """What running the PyTorch pipeline gave. The first three fields are of the main run."""

    seeds: range
    arguments: dict[str, Any]
    outputs: Arrays
    calls: list[Call]
    """Those of the main run, and of the calibration run."""
    graphs: RecordedGraphs


class DiffusersBundle:
    """Implements `Bundle`. The calls that the PyTorch pipeline makes decide which graphs it has."""

    top_level: str | None = None
    generates_text = False

    def __init__(self, checkpoint: PipelineCheckpoint) -> None:
        self._checkpoint, self._request = checkpoint, checkpoint.request
        self.name, self.kind = checkpoint.repository.name, checkpoint.request.kind
        self.provenance: Source | None = checkpoint.provenance
        self.components: list[str] = []
        self._attempts = itertools.count()
        self._recorder: CallRecorder | None = None
        self._last_runs: _RecordedRuns | None = None

    @property
    def _runs(self) -> _RecordedRuns:
        assert self._last_runs is not None, "run_reference comes first"
        return self._last_runs

    @property
    def main_component(self) -> str:
        denoisers = [name for name in self.components if name.startswith(DENOISERS)]
        return (denoisers or self.components)[0]

    def write_shared_files(self, folder: Path) -> None:
        self._checkpoint.write_shared_files(folder)
        # The PyTorch pipeline reads them too, so the comparison covers the files that are shipped.
        self._recorder = make_recorder(self._checkpoint, folder)

    def weight_bytes(self) -> int:
        assert self._recorder is not None
        models = map(self._recorder.pipeline.components.get, self._checkpoint.models)
        return sum(4 * tensor.numel() for model in models for tensor in model.parameters())

    def stored_weight_bytes(self) -> int:
        """Assume 16 bits, as no weights are loaded yet. Each graph's own estimate knows better."""
        return self.weight_bytes() // 2

    def run_reference(self, calibrating: bool, validating: bool) -> ReferenceRun:
        assert self._recorder is not None
        add_note(*self._checkpoint.notes)
        batch = self._request.shape.get("batch", 1)
        first = next(self._attempts) * batch
        runs = _record_runs(self._recorder, range(first, first + batch), calibrating)
        self._last_runs, self.components = runs, runs.graphs.components
        self.save_example(runs.outputs, "PyTorch")
        steps = runs.arguments.get("num_inference_steps")
        label = f"seed {first}" + (f", {steps} steps" if steps else "")
        return ReferenceRun(label, runs.outputs, following_ties=self._following_ties)

    def _following_ties(self, choices: Sequence[np.ndarray]) -> Arrays | None:
        assert self._recorder is not None
        ties = FollowTies(list(map(torch.tensor, choices)))
        with generation.reporting_steps(self._recorder.pipeline, "Denoising in PyTorch"), ties:
            outputs, _ = self._recorder.record(MAIN, self._runs.seeds, self._runs.arguments)
        return outputs if ties.changed else None

    def open(self, component: str) -> TorchSource:
        if component in self._runs.graphs.recording.graphs:
            return self._runs.graphs.take_source(component)

        def samples(run: str) -> list[Arrays]:
            calls = (call for call in self._runs.calls if call.entry == component)
            inputs = (graph_inputs(component, call.arguments) for call in calls if call.run == run)
            return [{name: np.asarray(sample[name]) for name in sample} for sample in inputs]

        calibration = samples(CALIBRATION) or samples(MAIN)
        request = self._checkpoint.request_for(component, calibration, samples(MAIN))
        return TorchSource(specify(request), self._request.cache)

    def split_component(self, component: str) -> bool:
        return self._runs.graphs.split_failed(component)

    def write_derived_files(self, report: Report) -> None:
        """There are none."""

    def fill_report(self, report: Report) -> None:
        report.natural_shapes = {"images": list(self._runs.outputs[IMAGES].shape)}

    def run_export(self, open_model: Callable[[Path], Model]) -> Arrays:
        backend = loading.OnnxBackend(self._runs.graphs.folder, open_model, keep_sessions=False)
        # Blacked-out images would agree whatever the graphs gave, so neither side filters them.
        pipeline = loading.assemble(backend, self.components, filters=False)
        with generation.reporting_steps(pipeline, "Denoising with the export"):
            return generation.run_pipeline(pipeline, self._runs.seeds, self._runs.arguments)

    def save_example(self, outputs: Arrays, runtime: str) -> None:
        """Save the first image, or a video's last frame. Audio is not shown."""
        first = outputs[IMAGES][0]
        if first.ndim > 2 and first.shape[-1] <= 4:
            path = self._runs.graphs.folder / IMAGE_FILES[runtime]
            path.parent.mkdir(exist_ok=True)
            generation.to_image(first if first.ndim == 3 else first[-1]).save(path)


def _record_runs(recorder: CallRecorder, seeds: range, calibrating: bool) -> _RecordedRuns:
    """Run the PyTorch pipeline, and plan a graph for each entry point that it calls."""
    progress.stage("Running the PyTorch pipeline")
    checkpoint, request, probes = recorder.checkpoint, recorder.checkpoint.request, None
    run_arguments = RunArguments(recorder.pipeline, checkpoint.corpus, request.shape)
    run_arguments.require_sizes_accepted()
    if not any(map(checkpoint.has_family, DENOISERS)):
        probes = probe(recorder, run_arguments, request.static)
        run_arguments = probes.run_arguments
    # A default such as 81 frames of 480x832 is more than a CPU can check.
    size = run_arguments.size(MAIN) if probes and not request.static else {}
    arguments = run_arguments.make(held_out=True, **size)
    with generation.reporting_steps(recorder.pipeline, "Denoising in PyTorch"):
        outputs, calls = recorder.record(MAIN, seeds, arguments)
    if calibrating:
        other_seeds = [seed + 1000 for seed in seeds]
        other_arguments = run_arguments.make(held_out=False, **size)
        with generation.reporting_steps(recorder.pipeline, "Denoising for calibration"):
            calls += recorder.record(CALIBRATION, other_seeds, other_arguments)[1]
    family_entries = checkpoint.family_entries(calls)
    if probes is None and any(call.entry not in family_entries for call in calls):
        probes = probe(recorder, run_arguments, request.static)
    graphs = RecordedGraphs(recorder, family_entries, arguments)
    graphs.plan(calls + probes.calls if probes else calls)
    graphs.write()
    return _RecordedRuns(seeds, arguments, outputs, calls, graphs)
