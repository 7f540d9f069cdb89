"""A diffusers pipeline as a bundle. Its end-to-end check is an image from the same seed."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from export_model import progress
from export_model.errors import ExportError, InputError, first_line, missing_package
from export_model.exporters.torch_source import TorchSource
from export_model.inference.diffusers import generation, loading
from export_model.inference.diffusers.generation import PICTURE
from export_model.inference.exceptions import is_ours
from export_model.kinds import Request
from export_model.models.bundle import ReferenceRun
from export_model.models.diffusers.pipeline import PipelineSource
from export_model.models.diffusers.recording.call_axes import BASE
from export_model.models.diffusers.recording.graphs import RecordedGraphs
from export_model.models.diffusers.recording.probe_runs import Prober
from export_model.models.diffusers.recording.recorder import Call, Recorder
from export_model.models.diffusers.recording.variant import CALIBRATION, MAIN
from export_model.models.lookup import specify
from export_model.report import Report, Source
from export_model.report.notes import add_note
from export_model.report.page import PICTURES
from export_model.runtime.model import Model
from export_model.shapes.arrays import Arrays


@dataclass
class _Probed:
    prober: Prober
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of each run's result."""
    calls: list[Call] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _is_our_fault(error: Exception) -> bool:
    return not isinstance(error, generation.RefusedError) and is_ours(error)


class DiffusersBundle:
    top_level: str | None = None
    generates_text = False
    _image_shape: list[int]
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
        self.provenance: Source | None = self._source.source

    def write_shared_files(self, folder: Path) -> None:
        source = self._source
        source.write_small_files(folder)
        # The original reads them too, so the comparison covers the files that are shipped.
        others = [name for name in source.models if not source.has_any_family(name)]
        self._folder = folder
        try:
            self._recorder = Recorder(folder, source.configs, source.models, others)
        except ExportError:
            raise
        except (ImportError, NameError) as error:
            raise missing_package(self.name, error) from error
        except Exception as error:  # the libraries raise any class, for a config that they refuse
            raise InputError(
                f"{self.name} cannot be built from its configs: {first_line(error)}",
                "Check that diffusers' own from_pretrained() loads it.",
            ) from error

    def weight_bytes(self) -> int:
        parts = map(self._recorder.pipeline.components.get, self._source.models)
        return sum(4 * tensor.numel() for part in parts for tensor in part.parameters())

    def run_reference(self, calibrating: bool, validating: bool) -> ReferenceRun:
        progress.stage("Running the PyTorch pipeline")
        source, recorder, first = self._source, self._recorder, next(self._runs) * self._batch
        self._seeds = list(range(first, first + self._batch))
        add_note(*source.notes)
        prober, probed = Prober(recorder.pipeline, source.corpus, self._request.shape), None
        if not any(map(source.has_family, generation.DENOISERS)):
            probed = self._probe(prober)
            prober = probed.prober
            if not self._request.static:
                prober.use_modest_size()
        self._arguments = prober.arguments(held_out=True)
        outputs, self._calls = self._record(MAIN, self._seeds, self._arguments)
        if calibrating:
            others = [seed + 1000 for seed in self._seeds]
            self._calls += self._record(CALIBRATION, others, prober.arguments(held_out=False))[1]
        by_family = source.entries_with_a_family(self._calls)
        if probed is None and any(call.entry not in by_family for call in self._calls):
            probed = self._probe(prober)
        self._recorded = RecordedGraphs(self._request, source, recorder, by_family)
        add_note(*probed.notes if probed else [])
        self._recorded.plan(self._calls + (probed.calls if probed else []))
        self._recorded.write(self._folder, self._arguments)
        self.components = self._recorded.components
        steps = self._arguments.get("num_inference_steps")
        self._image_shape = list(outputs[PICTURE].shape)
        self._save_image(outputs, "PyTorch")
        return ReferenceRun(f"seed {first}" + (f", {steps} steps" if steps else ""), outputs)

    @property
    def main_component(self) -> str:
        return next(
            (x for x in self.components if x.startswith(generation.DENOISERS)), self.components[0]
        )

    def fill_report(self, report: Report) -> None:
        report.natural_shapes = {"images": self._image_shape}
        add_note(*self._recorded.notes)

    def split_component(self, component: str) -> bool:
        if was_done := self._recorded.split_component(component):
            self._recorded.write(self._folder, self._arguments)
        return was_done

    def _record(
        self, run: str, seeds: list[int], arguments: dict[str, Any]
    ) -> tuple[Arrays, list[Call]]:
        """With a call that encodes the image, so that image-to-image works too."""
        outputs, calls = self._recorder.record(run, seeds, arguments)
        decoded, self._recorder.decoded = self._recorder.decoded, None
        is_still = outputs[PICTURE].ndim == 4 and all(x.entry != "vae_encoder" for x in calls)
        if decoded is not None and is_still and hasattr(self._recorder.pipeline.vae, "encode"):
            calls += self._recorder.encode(run, decoded.clamp(-1, 1))
        return outputs, calls

    def _probe(self, first: Prober) -> _Probed:
        """Small runs at several sizes, in the first way of calling the pipeline that works."""
        failures, rounding = [], None
        for prober in first.guesses():
            if rounding is not None and prober.unit != 2 * rounding.prober.unit:
                break
            try:
                probed = self._run_probes(prober)
            except Exception as error:
                if type(error) is InputError:  # no other guess would mend it
                    raise
                failures.append(error)
                continue
            # Two sizes that are rounded to one would hide an axis, so try larger ones once.
            if all(probed.shapes.get(side) != probed.shapes[BASE] for side in ("height", "width")):
                return probed
            rounding = rounding or probed
        if rounding is not None:
            return rounding
        for fault in filter(_is_our_fault, failures):
            raise fault
        raise InputError(
            f"{type(first.pipeline).__name__} does not run in PyTorch on a prompt, a label or a "
            f"image: {first_line(failures[-1])}",
            "If it needs other arguments, export each component as FILE.py:FACTORY.",
        ) from failures[-1]

    def _run_probes(self, prober: Prober) -> _Probed:
        """A static export needs only to know that the first one works."""
        probed = _Probed(prober)
        for run, count, arguments in prober.probes()[: 1 if self._request.static else None]:
            progress.stage(f"Finding the axes: {run}")
            try:
                outputs, seen = self._record(run, list(range(500, 500 + count)), arguments)
            except Exception as error:
                if run != "batch" or _is_our_fault(error):
                    raise
                probed.notes.append(f"It takes one prompt at a time: {first_line(error)}")
            else:
                probed.shapes[run] = outputs[PICTURE].shape
                probed.calls += [] if self._request.static else seen
        return probed

    def open(self, component: str) -> TorchSource:
        if component in self._recorded.traced:
            source, notes = self._recorded.traced.pop(component)
            add_note(*notes)
            return source

        def samples(run: str) -> list[Arrays]:
            own = (x for x in self._calls if (x.entry, x.run) == (component, run))
            inputs = (loading.graph_inputs(component, call.arguments) for call in own)
            return [{name: np.asarray(x) for name, x in each.items()} for each in inputs]

        request = self._source.request_for(
            component, samples(CALIBRATION) or samples(MAIN), samples(MAIN)
        )
        return TorchSource(specify(request), self._request.cache)

    def run_export(self, open_model: Callable[[Path], Model]) -> Arrays:
        backend = loading.OnnxBackend(self._folder, open_model, keep_all=False)
        # Blacked-out images would agree whatever the graphs gave, so neither side screens them.
        pipeline = loading.assemble(self._folder, self.components, backend, screens=False)
        pipeline.set_progress_bar_config(disable=True)
        return generation.results_of(pipeline, self._seeds, self._arguments)

    def save_example(self, outputs: Arrays) -> None:
        self._save_image(outputs, "onnxruntime")

    def _save_image(self, outputs: Arrays, side: str) -> None:
        """A video is shown by its last frame, and a sound not at all."""
        if (first := outputs[PICTURE][0]).ndim > 2 and first.shape[-1] <= 4:
            path = self._folder / PICTURES[side]
            path.parent.mkdir(exist_ok=True)
            generation.to_image(first if first.ndim == 3 else first[-1]).save(path)
