"""Deciding which graphs a pipeline needs, for the entry points that have no family.

Each is traced here, since only tracing shows whether one graph works at every size. If not, the
graph takes one item of the batch at a time. Or the entry point is split into submodules: its Python
code runs, and the submodules get the graphs. An axis is fixed only where neither helps.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Hashable, Iterable

from safetensors.torch import save_file

from export_model import progress
from export_model.errors import ExportError, InputError
from export_model.exporters.capture.specialization import SpecializedAxisError
from export_model.exporters.patches.layers import patch_notes
from export_model.exporters.torch_source import TorchSource
from export_model.folder.layout import portable_json
from export_model.inference.diffusers import generation, proxy_pipeline, signatures
from export_model.models.diffusers.pipeline import in_export_order
from export_model.models.diffusers.recording import grouping
from export_model.models.diffusers.recording.recorder import CallRecorder
from export_model.models.diffusers.recording.run_arguments import fixed_size
from export_model.models.diffusers.recording.runs import CALIBRATION, MAIN, Call, EntryPoint
from export_model.report.notes import add_component_notes, add_note, collecting_notes
from export_model.shapes.expressions import Expression
from export_model.validation.source import CapturedGraph

logger = logging.getLogger(__name__)


class RecordedGraphs:
    """The graphs of one export, and the calls.json that says how to call them."""

    def __init__(
        self, recorder: CallRecorder, family_entries: set[str], main_arguments: dict[str, object]
    ) -> None:
        self._recorder, self._checkpoint = recorder, recorder.checkpoint
        self._family_entries, self._main_arguments = family_entries, main_arguments
        self.folder = recorder.folder
        self.recording = signatures.Recording()
        self.components: list[str] = []
        """The subfolder of every graph, with a family or without. Splitting edits it in place."""
        self._sources: dict[str, tuple[TorchSource, list[str]]] = {}
        """Each traced graph, with the notes that wait for its own report."""
        self._calls: dict[str, list[Call]] = {}

    def plan(self, calls: list[Call]) -> None:
        """Add the graphs that these calls need."""
        for name in in_export_order([call.entry for call in calls]):
            if name in self._family_entries:
                self.components.append(name)
            else:
                self._calls[name] = [call for call in calls if call.entry == name]
                self._plan_entry(self._recorder.entry_point(name), self._calls[name])

    def take_source(self, component: str) -> TorchSource:
        """Return a traced graph's source model, once, and add its notes to the current report."""
        source, notes = self._sources.pop(component)
        add_note(*notes)
        return source

    def split_failed(self, component: str) -> bool:
        """Split the entry point of a graph that is wrong at some size. Return whether it can be."""
        graphs = self.recording.graphs
        if component not in graphs or "." in component:  # each level costs a failed validation
            return False
        entry = self._recorder.entry_point(graphs[component].entry)
        if not self._can_split(entry):
            return False
        for name in [name for name in graphs if graphs[name].entry == entry.name]:
            del graphs[name]
            self.components.remove(name)
        self._split(entry, "One graph was wrong at some sizes.")
        self.write()
        return True

    def _plan_entry(self, entry: EntryPoint, calls: list[Call]) -> None:
        if entry.submodule and entry.is_stateful(calls[0].arguments):
            raise InputError(
                f"{entry.name} gives another result each time that it is called, which a graph "
                "cannot.",
                f"Fix the size, as with --shape frames=N, so that the {entry.owner} is one graph.",
            )
        if len({call.scalars for call in calls}) > 1 and self._can_split(entry):
            return self._split(entry, "It returns Python numbers that vary.")
        batched = grouping.batched_arguments(entry, calls)
        pending = grouping.group_calls(entry, calls, batched)
        traced: list[tuple[signatures.Signature, TorchSource, list[str]]] = []
        while pending:
            with collecting_notes() as notes:
                signature, spec = pending[0].specify()
            source = TorchSource(spec, self._checkpoint.request.cache)
            try:
                with progress.component(entry.name), collecting_notes() as tracing_notes:
                    graph = source.trace()
            except ExportError as error:
                logger.debug("%s cannot be traced as it is: %s", entry.name, error.cause)
                specialized = error if isinstance(error, SpecializedAxisError) else None
                may_unbatch = specialized and specialized.label == "batch" and not batched
                if may_unbatch and (batched := grouping.batched_arguments(entry, calls, True)):
                    pending, traced = grouping.group_calls(entry, calls, batched), []
                elif self._can_split(entry) and not (specialized and specialized.is_inherent):
                    return self._split(entry, error.cause.splitlines()[0])
                elif specialized:
                    pending[0] = pending[0].with_fixed_axis(specialized.label)
                else:
                    raise
                continue
            if entry.method in proxy_pipeline.AUTOENCODER_METHODS and _limits_frames(graph):
                return self._split(entry, "It takes another path for a longer video.")
            traced.append((signature, source, notes + tracing_notes))
            del pending[0]
        for number, (signature, source, notes) in enumerate(traced, 1):
            name = entry.name if number == 1 else f"{entry.name}-{number}"
            self.recording.graphs[name], self._sources[name] = signature, (source, notes)
            self.components.append(name)
        entry.module.release()

    def _can_split(self, entry: EntryPoint) -> bool:
        """Return whether it has submodules with weights, which graphs could compute."""
        proxy = self._recorder.pipeline.components[entry.owner].get_submodule(entry.submodule)
        has_inner_weights = any("." in path for path, _ in proxy.named_parameters())
        return has_inner_weights and not self._checkpoint.has_any_family(entry.owner)

    def _split(self, entry: EntryPoint, reason: str) -> None:
        logger.debug("Splitting %s into submodules. %s", entry.name, reason)
        if not entry.submodule:
            add_note(
                f"{entry.name} is not one graph: its Python code runs, and calls graphs for its "
                f"modules. {reason}"
            )
        self.recording.split_entries.append(entry.name)
        kept: dict[Hashable, Call] = {}  # activations are large: a probe keeps one of each shape
        for outer in grouping.with_longer_videos(self._calls[entry.name]):
            for call in self._recorder.submodule_calls(entry, outer):
                is_probe = call.run not in (MAIN, CALIBRATION)
                kept.setdefault((call.run, call.shapes) if is_probe else call, call)
        self.plan(list(kept.values()))

    def write(self) -> None:
        """Write calls.json and the kept tensors, if needed, and note what the graphs leave out."""
        models, kept = self._checkpoint.checkpoints, self._recorder.kept_tensors
        owners = self._owners(name.partition("-")[0] for name in self.components)
        for name in models:
            if name not in owners:
                add_note(f"The pipeline did not call its {name}, so that is not exported.")
        for name in sorted(owners):
            add_component_notes(name, patch_notes(self._recorder.pipeline.components[name]))
        self.recording.configs = {
            name: json.loads(portable_json(models[name].config))
            for name in sorted(models.keys() - self._owners(self._family_entries))
        }
        if not (self.recording.graphs or self.recording.configs or kept):
            return
        self.recording.size = fixed_size(self._checkpoint.request.shape)
        keywords = generation.SIZE_KEYWORDS.values()
        size = {key: self._main_arguments[key] for key in keywords if key in self._main_arguments}
        if size != self.recording.size:
            described = ", ".join(f"{key}={value}" for key, value in size.items())
            add_note(
                f"The whole pipeline was checked at {described}, which may be less than its "
                "default. --shape fixes another size, and checks at it."
            )
        self.recording.write(self.folder)
        if kept:
            tensors = {key: tensor.contiguous() for key, tensor in kept.items()}
            save_file(tensors, self.folder / signatures.KEPT_TENSORS)

    def _owners(self, entries: Iterable[str]) -> set[str]:
        return {self._recorder.entry_point(entry).owner for entry in entries}


def _limits_frames(graph: CapturedGraph) -> bool:
    """Return whether a video VAE takes another path for a longer video, as to cut it in chunks."""
    guards = [guard for guard in map(Expression, graph.guards) if guard.axes == {"frames"}]
    return any(not guard.at({"frames": count}) for guard in guards for count in range(2, 256))
