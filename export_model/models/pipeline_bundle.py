"""A diffusers pipeline as a bundle. Its end-to-end check is a picture from the same seed."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from export_model.errors import InputError, first_line
from export_model.exporters.original import TorchOriginal
from export_model.kinds import Request
from export_model.models.lookup import specify
from export_model.models.pipeline import PipelineSource
from export_model.models.probing import Prober
from export_model.models.recorded import CALIBRATION, MAIN
from export_model.models.recorded_graphs import RecordedGraphs
from export_model.models.recording import Call, Recorder
from export_model.pipelines import drawing, onnx_backend
from export_model.progress import Progress
from export_model.report import Source
from export_model.report.page import PICTURES
from export_model.runtime.model import Model
from export_model.samples.arrays import Arrays


class PipelineBundle:
    activity = "Drawing"
    run_label: str
    natural_shapes: dict[str, list[int]]
    _notes: list[str]
    _folder: Path
    _seeds: list[int]
    _recorder: Recorder
    _arguments: dict[str, Any]
    _calls: list[Call]
    _recorded: RecordedGraphs

    def __init__(self, request: Request) -> None:
        self._request, self._source = request, PipelineSource(request)
        self._batch, self._runs = request.shape.get("batch", 1), itertools.count()
        self.name, self.kind = self._source.name, request.kind
        self.components: list[str] = []
        self.source: Source | None = self._source.source

    def write_shared_files(self, folder: Path) -> None:
        source = self._source
        source.write_small_files(folder)
        # The original reads them too, so the comparison covers the files that are shipped.
        others = [name for name in source.models if not source.has_any_family(name)]
        self._folder = folder
        self._recorder = Recorder(folder, source.configs, source.models, others)

    def weight_bytes(self) -> int:
        parts = map(self._recorder.pipeline.components.get, self._source.models)
        return sum(4 * tensor.numel() for part in parts for tensor in part.parameters())

    def run_original(self, calibrating: bool, progress: Progress) -> Arrays:
        progress("Running the PyTorch pipeline")
        source, recorder, first = self._source, self._recorder, next(self._runs) * self._batch
        self._notes, self._seeds = list(source.notes), list(range(first, first + self._batch))
        prober, probed = Prober(recorder.pipeline, source.material, self._request.shape), None
        if not any(map(source.has_family, drawing.DENOISERS)):
            probed = self._probe(prober, progress)
            if not self._request.static:
                prober.use_modest_size()
        self._arguments = prober.arguments(held_out=True)
        pictures, self._calls = self._record(MAIN, self._seeds, self._arguments)
        if calibrating:
            others = [seed + 1000 for seed in self._seeds]
            self._calls += self._record(CALIBRATION, others, prober.arguments(held_out=False))[1]
        by_family = source.entries_with_a_family(self._calls)
        if probed is None and any(call.entry not in by_family for call in self._calls):
            probed = self._probe(prober, progress)
        self._recorded = RecordedGraphs(self._request, source, recorder, by_family, progress)
        self._recorded.plan(self._calls + (probed or []))
        self._recorded.write(self._folder, self._arguments)
        self.components = self._recorded.components
        steps = self._arguments.get("num_inference_steps")
        self.run_label = f"seed {first}" + (f", {steps} steps" if steps else "")
        self.natural_shapes = {"images": list(pictures.shape)}
        return {"picture": pictures}

    @property
    def main_component(self) -> str:
        return next(
            (x for x in self.components if x.startswith(drawing.DENOISERS)), self.components[0]
        )

    @property
    def notes(self) -> list[str]:
        return self._notes + self._recorded.notes

    def take_apart(self, component: str) -> bool:
        if was_done := self._recorded.take_apart(component):
            self._recorded.write(self._folder, self._arguments)
        return was_done

    def _record(
        self, run: str, seeds: list[int], arguments: dict[str, Any]
    ) -> tuple[np.ndarray, list[Call]]:
        """With a call that encodes the picture, so that image-to-image works too."""
        pictures, calls = self._recorder.record(run, seeds, arguments)
        decoded, self._recorder.decoded = self._recorder.decoded, None
        is_still = pictures.ndim == 4 and not any(call.entry == "vae_encoder" for call in calls)
        if decoded is not None and is_still and hasattr(self._recorder.pipeline.vae, "encode"):
            calls += self._recorder.encode(run, decoded.clamp(-1, 1))
        return pictures, calls

    def _probe(self, prober: Prober, progress: Progress) -> list[Call]:
        """The calls of small runs at several sizes. A static export needs only the first."""
        failure: Exception | None = None
        for _ in prober.guesses():
            calls = []
            try:
                for run, count, arguments in prober.probes():
                    progress(f"Finding the axes: {run}")
                    calls += self._record(run, list(range(500, 500 + count)), arguments)[1]
                    if self._request.static:
                        return []
                return calls
            except Exception as error:
                if run == "batch":
                    self._notes.append(f"It takes one prompt at a time: {first_line(error)}")
                    return calls
                failure = error
        assert failure is not None
        raise InputError(
            f"{type(prober.pipeline).__name__} does not run in PyTorch on a prompt, a label or a "
            f"picture: {first_line(failure)}",
            "If it needs other arguments, export each component as FILE.py:FACTORY.",
        ) from failure

    def open(self, component: str) -> TorchOriginal:
        if component in self._recorded.originals:
            return self._recorded.originals.pop(component)

        def samples(run: str) -> list[Arrays]:
            own = (x for x in self._calls if (x.entry, x.run) == (component, run))
            inputs = (onnx_backend.graph_inputs(component, call.arguments) for call in own)
            return [{name: np.asarray(x) for name, x in each.items()} for each in inputs]

        request = self._source.request_for(
            component, samples(CALIBRATION) or samples(MAIN), samples(MAIN)
        )
        return TorchOriginal(specify(request), self._request.cache)

    def run_export(self, open_model: Callable[[Path], Model]) -> Arrays:
        backend = onnx_backend.OnnxBackend(self._folder, open_model, keep_all=False)
        pipeline = onnx_backend.assemble(self._folder, self.components, backend)
        pipeline.set_progress_bar_config(disable=True)
        return {"picture": drawing.draw(pipeline, self._seeds, self._arguments)}

    def illustrate(self, outputs: Arrays, exported: bool) -> None:
        """A video is shown by its last frame, and a sound not at all."""
        if (first := outputs["picture"][0]).ndim > 2 and first.shape[-1] <= 4:
            path = self._folder / PICTURES["onnxruntime" if exported else "PyTorch"]
            path.parent.mkdir(exist_ok=True)
            drawing.to_image(first if first.ndim == 3 else first[-1]).save(path)
