"""Deciding which graphs a pipeline needs, for the components that have no family.

Each is traced here, since only tracing shows whether one graph will do at every size. If not, the
graph takes one item of the batch at a time. Or the entry is opened: its Python code runs, and its
modules get the graphs. An axis is fixed only where neither helps.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from export_model import progress
from export_model.errors import ExportError, InputError
from export_model.exporters.capture.frozen_axes import FrozenAxisError
from export_model.exporters.patches.layers import notes_on
from export_model.exporters.torch_source import TorchSource
from export_model.inference.diffusers import generation, proxy_pipeline, signatures
from export_model.kinds import Request
from export_model.models.diffusers.pipeline import PipelineSource
from export_model.models.diffusers.recording import grouping, variant
from export_model.models.diffusers.recording.recorder import Call, Recorder
from export_model.report.notes import collecting_notes
from export_model.shapes.expressions import Expression
from export_model.validation.source import CapturedGraph

KIND = "diffusers-component"


def _limits_frames(graph: CapturedGraph) -> bool:
    """Whether a video VAE's code takes another path for a longer video, as to cut it in chunks."""
    on_frames = [x for x in map(Expression, graph.guards) if x.axes == {"frames"}]
    return any(not each.at({"frames": count}) for each in on_frames for count in range(2, 256))


class RecordedGraphs:
    def __init__(
        self,
        request: Request,
        source: PipelineSource,
        recorder: Recorder,
        by_family: Collection[str],
    ) -> None:
        self._request, self._source, self._recorder = request, source, recorder
        self._by_family = by_family
        self._recording = signatures.Recording()
        self.components: list[str] = []
        """The folder of every graph, with a family or without."""
        self.traced: dict[str, tuple[TorchSource, list[str]]] = {}
        """Each graph's source model and notes, by folder."""
        self._calls: dict[str, list[Call]] = {}
        self._on_opening: list[str] = []
        self._on_the_whole: list[str] = []

    @property
    def notes(self) -> list[str]:
        return self._on_opening + self._on_the_whole

    def split_component(self, folder: str) -> bool:
        """For a graph that was traced, and turned out wrong at a size that the pipeline needs."""
        graphs = self._recording.graphs
        if folder not in graphs or "." in folder:  # each level costs a failed validation
            return False
        if not self._can_open(name := graphs[folder].entry):
            return False
        for each in [key for key, signature in graphs.items() if signature.entry == name]:
            del graphs[each]
            self.components.remove(each)
        self._open(name, self._calls[name], "One graph was wrong at some sizes.")
        return True

    def plan(self, calls: list[Call]) -> None:
        for name in self._source.in_order({call.entry: None for call in calls}):
            if name in self._by_family:
                self.components.append(name)
            else:
                self._plan_entry(name, [call for call in calls if call.entry == name])

    def _plan_entry(self, name: str, calls: list[Call]) -> None:
        owner, attribute = self._recorder.place_of(name)
        self._calls[name] = calls
        module, read = self._source.models[owner], self._recorder.usage.read[name]
        entry = variant.Entry(name, self._source.checkpoints[owner], module, attribute, calls, read)
        if "." in name and entry.remembers_its_calls():
            raise InputError(
                f"{name} gives another result each time that it is called, which a graph cannot.",
                f"Fix the size, as with --shape frames=N, so that the {owner} is one graph.",
            )
        if len({call.numbers for call in calls}) > 1 and self._can_open(name):
            return self._open(name, calls, "It returns Python numbers that vary.")
        by_item = grouping.holders_of_items(entry)
        pending = grouping.variants(entry, by_item)
        traced: list[tuple[signatures.Signature, tuple[TorchSource, list[str]]]] = []
        while pending:
            with collecting_notes() as notes:
                original = TorchSource(pending[0].specify(KIND), self._request.cache)
            try:
                with progress.component(name):
                    graph = original.trace()
            except ExportError as error:
                frozen = error if isinstance(error, FrozenAxisError) else None
                may_split = frozen and frozen.label == "batch" and not by_item
                if may_split and (by_item := grouping.holders_of_items(entry, of_tensors=True)):
                    pending, traced = grouping.variants(entry, by_item), []
                elif self._can_open(name) and not (frozen and frozen.is_inherent):
                    return self._open(name, calls, error.cause.splitlines()[0])
                elif frozen:
                    pending[0].fix(frozen.label, "The model's code allows a graph no other size.")
                else:
                    raise
            else:
                if attribute in proxy_pipeline.CODING and _limits_frames(graph):
                    return self._open(name, calls, "It takes another path for a longer video.")
                traced.append((pending.pop(0).signature, (original, notes)))
        for number, (signature, source) in enumerate(traced, 1):
            folder = name if number == 1 else f"{name}-{number}"
            self._recording.graphs[folder], self.traced[folder] = signature, source
            self.components.append(folder)
        module.release()

    def _can_open(self, name: str) -> bool:
        """Whether it has modules with weights, which graphs could compute."""
        owner, attribute = self._recorder.place_of(name)
        module = self._recorder.pipeline.components[owner].get_submodule(
            attribute.rpartition(".")[0]
        )
        has_inner_weights = any("." in path for path, _ in module.named_parameters())
        return has_inner_weights and not self._source.has_any_family(owner)

    def _open(self, name: str, calls: list[Call], why: str) -> None:
        if "." not in name:
            self._on_opening.append(
                f"{name} is not one graph: its Python code runs, and calls graphs for its "
                f"modules. {why}"
            )
        self._recording.opened.append(name)
        kept: dict[Any, Call] = {}  # activations are large, and a probe needs one of each shape
        for outer in grouping.with_longer_videos(calls):
            for call in self._recorder.inner_calls(outer):
                is_probe = call.run not in (variant.MAIN, variant.CALIBRATION)
                kept.setdefault((call.run, call.shapes) if is_probe else call, call)
        self.plan(list(kept.values()))

    def write(self, folder: Path, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of the main run."""
        source, kept = self._source, self._recorder.usage.kept
        owners = {self._recorder.place_of(name.partition("-")[0])[0] for name in self.components}
        self._on_the_whole = [
            f"The pipeline did not call its {name}, so that is not exported."
            for name in source.models
            if name not in owners
        ]
        self._on_the_whole += [
            f"{name}: {note}"
            for name in sorted(owners)
            for note in notes_on(self._recorder.pipeline.components[name])
        ]
        with_family = {self._recorder.place_of(name)[0] for name in self._by_family}
        configs = {
            name: source.portable_config(name) for name in source.models.keys() - with_family
        }
        if not (self._recording.graphs or configs or kept):
            return
        size = {x: arguments[x] for x in generation.SIZE_KEYWORDS.values() if x in arguments}
        fixed = {
            k: x
            for name, k in generation.SIZE_KEYWORDS.items()
            if (x := self._request.shape.get(name))
        }
        if size != fixed:
            described = ", ".join(f"{name}={value}" for name, value in size.items())
            self._on_the_whole.append(
                f"The whole pipeline was checked at {described}, which may be less than its "
                "default. --shape fixes another size, and checks at it."
            )
        dataclasses.replace(
            self._recording, configs=dict(sorted(configs.items())), size=fixed
        ).write(folder)
        if kept:
            save_file({k: x.contiguous() for k, x in kept.items()}, folder / signatures.KEPT)
