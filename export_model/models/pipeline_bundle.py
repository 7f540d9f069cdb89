"""A diffusers pipeline as a bundle. Its end-to-end check is a picture from the same seed."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from export_model.exporters.original import TorchOriginal
from export_model.kinds import Request
from export_model.models.lookup import specify
from export_model.models.pipeline import Calls, PipelineSource, TorchRun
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
    _folder: Path
    _seeds: list[int]
    _in_pytorch: TorchRun
    _arguments: dict[str, Any]
    _validation_calls: Calls
    _calibration_calls: Calls

    def __init__(self, request: Request) -> None:
        self._source, self._use_cache = PipelineSource(request), request.cache
        self._batch, self._runs = request.shape.get("batch", 1), itertools.count()
        self.name, self.kind, self.notes = self._source.name, request.kind, self._source.notes
        self.components = self._source.components
        self.source: Source | None = self._source.source
        self.main_component = "unet" if "unet" in self.components else "transformer"

    def write_shared_files(self, folder: Path) -> None:
        self._source.write_small_files(folder)
        # The original reads them too, so the comparison covers the files that are shipped.
        self._folder, self._in_pytorch = folder, self._source.open_in_pytorch(folder)

    def weight_bytes(self) -> int:
        return self._source.weight_bytes

    def run_original(self, calibrating: bool, progress: Progress) -> Arrays:
        progress("Running the PyTorch pipeline")
        run, first = self._in_pytorch, next(self._runs) * self._batch
        self._seeds = seeds = list(range(first, first + self._batch))
        self._arguments = self._source.arguments(run.pipeline, held_out=True)
        pictures, self._validation_calls = run.record(seeds, self._arguments)
        self._calibration_calls = self._validation_calls
        if calibrating:
            others = self._source.arguments(run.pipeline, held_out=False)
            _, self._calibration_calls = run.record([seed + 1000 for seed in seeds], others)
        self.run_label = f"seed {seeds[0]}, {self._arguments['num_inference_steps']} steps"
        self.natural_shapes = {"images": list(pictures.shape)}
        return {"picture": pictures}

    def open(self, component: str) -> TorchOriginal:
        request = self._source.request_for(
            component, self._calibration_calls, self._validation_calls
        )
        return TorchOriginal(specify(request), self._use_cache)

    def run_export(self, open_model: Callable[[Path], Model]) -> Arrays:
        backend = onnx_backend.OnnxBackend(self._folder, open_model, keep_all=False)
        pipeline = onnx_backend.assemble(self._folder, self.components, backend)
        pipeline.set_progress_bar_config(disable=True)
        return {"picture": drawing.draw(pipeline, self._seeds, self._arguments)}

    def illustrate(self, outputs: Arrays, exported: bool) -> None:
        path = self._folder / PICTURES["onnxruntime" if exported else "PyTorch"]
        path.parent.mkdir(exist_ok=True)
        drawing.to_image(outputs["picture"][0]).save(path)
