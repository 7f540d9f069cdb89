"""From recorded calls of one form, such as a transformer's forward, to a graph's capture."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from export_model.data.dataset import Dataset
from export_model.exporters.nesting import leaves, rebuilt
from export_model.exporters.spec import CaptureSpec, LazyModule, Tensors
from export_model.exporters.tensors import as_real
from export_model.inference.diffusers import results, signatures
from export_model.inference.diffusers.calls import VAE_INPUTS
from export_model.inference.diffusers.signatures import Input, Signature, by_path
from export_model.inference.exceptions import is_ours
from export_model.models.checkpoint import Checkpoint, config_text
from export_model.models.diffusers.recording import call_axes
from export_model.models.diffusers.recording.recorder import Call, call_entry, copied, grouped
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays, Sample

MAIN, CALIBRATION = "main", "calibration"
"""The names of the run that is repeated on onnxruntime, and of the one that calibrates."""
_OUTPUTS = {"latent_dist.parameters": "latent_parameters"}


@dataclass
class Entry:
    """A method of a component, or a module inside one, that the pipeline calls."""

    name: str
    checkpoint: Checkpoint
    module: LazyModule
    attribute: str
    calls: list[Call]
    read: Collection[results.Path]
    """The parts of its result that are used."""

    def run(self, arguments: dict[str, Any]) -> Any:
        with torch.no_grad():
            return call_entry(self.module.get(), self.attribute, copied(arguments))

    def gives_the_same(self, first: dict[str, Any], second: dict[str, Any]) -> bool:
        return self._agrees(first, lambda: self.run(second))

    def remembers_its_calls(self) -> bool:
        """Whether a call fails or gives another result when it is repeated."""
        arguments = self.calls[0].arguments
        try:
            return not self.gives_the_same(arguments, arguments)
        except RuntimeError as error:
            if is_ours(error):
                raise
            return True

    def gives_the_same_by_item(self, arguments: dict[str, Any], holders: list[str]) -> bool:
        def joined() -> Any:
            parts = [self.run(item) for item in signatures.items_of(arguments, holders)]
            runs = [{str(k): as_real(x) for k, x in results.tensors_in(y).items()} for y in parts]
            return results.rebuild(results.describe(parts[0], lambda k, _: str(k), ()), list(runs))

        return self._agrees(arguments, joined)

    def _agrees(self, arguments: dict[str, Any], other_way: Callable[[], Any]) -> bool:
        expected = results.tensors_in(self.run(arguments))
        try:
            actual = results.tensors_in(other_way())
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        except Exception as error:  # the model may refuse that call, with an error of any class
            if is_ours(error):
                raise
            return False
        return True


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def axis_sizes(calls: Sequence[Call]) -> dict[call_axes.Place, call_axes.Sizes]:
    given = [by_path(call.arguments) for call in calls]
    return {
        (path, axis): tuple(each[path].shape[axis] for each in given)
        for path, value in given[0].items()
        for axis in range(value.ndim if isinstance(value, torch.Tensor) else 0)
    }


def _as_argument(tensor: torch.Tensor, port: Input, example: Any) -> Any:
    if port.is_size:
        return tensor.shape[0]
    return torch.view_as_complex(tensor) if torch.as_tensor(example).is_complex() else tensor


class Variant:
    """The calls that one graph answers."""

    def __init__(
        self,
        entry: Entry,
        calls: list[Call],
        by_item: list[str],
        masks: dict[str, str],
        shared: dict[str, str],
    ) -> None:
        """`masks` and `shared` give, by path, an input's `ones_like` and its `batch_like`."""
        self.entry, self.calls, self._by_item = entry, calls, by_item
        self._masks, self._shared = masks, shared
        self.notes: list[str] = []
        self._infer()

    def _infer(self) -> None:
        given = [by_path(call.arguments) for call in self.calls]
        runs, sizes = [call.run for call in self.calls], axis_sizes(self.calls)
        self._is_size = set()
        inputs, constants = [], {}
        for path, value in given[0].items():
            values = tuple(each[path] for each in given)
            if isinstance(value, torch.Tensor) or (is_number(value) and len(set(values)) > 1):
                inputs.append(path)
            else:
                constants[path] = signatures.as_constant(value)
            is_whole = path in inputs and all(type(x) is int and x > 0 for x in values)
            if is_whole and "time" not in path and call_axes.causes(values, runs):
                self._is_size.add(path)
                sizes[path, 0] = values
        if self._by_item:  # the batch's run then differs only in its prompts
            runs = ["sequence" if run == "batch" else run for run in runs]
        self.labels = call_axes.label_axes(sizes, runs)
        ports = {path: self._port(path, given[0][path], path == inputs[0]) for path in inputs}
        self.signature = Signature(self.entry.name, ports, constants, by_item=self._by_item)

    def _port(self, path: str, value: Any, is_first: bool) -> Input:
        shape = [value] if path in self._is_size else getattr(value, "shape", ())
        return Input(
            VAE_INPUTS.get(self.entry.name, path) if is_first else path,
            [None if (path, axis) in self.labels else size for axis, size in enumerate(shape)],
            path in self._is_size,
            self._masks.get(path),
            self._shared.get(path),
        )

    def fix(self, label: str, reason: str) -> None:
        """Keep only the calls at which that axis has the main run's size."""
        path, axis = next(place for place, name in self.labels.items() if name == label)

        def size(call: Call) -> int:
            value = by_path(call.arguments)[path]
            return int(value if path in self._is_size else value.shape[axis])

        kept = size(next((call for call in self.calls if call.run == MAIN), self.calls[0]))
        self.calls = [call for call in self.calls if size(call) == kept]
        self.notes.append(f"Its {label} is fixed at {kept}. {reason}")
        self._infer()

    def specify(self, kind: str) -> CaptureSpec:
        """It also completes `signature`, with what the call gives."""
        entry, example = self.entry, max(self.calls, key=self._generality)
        as_float = self._timesteps_that_may_be_floats(example)
        outputs, ports = self._name_outputs(example), self.signature.inputs
        given = by_path(example.arguments)
        places = {".".join(map(str, path)): path for path, _ in leaves(example.arguments)}

        def call(model: Any, inputs: Tensors) -> Tensors:
            values = {
                places[path]: _as_argument(inputs[port.name], port, given[path])
                for path, port in ports.items()
            }
            arguments = rebuilt(example.arguments, values)
            found = results.tensors_in(call_entry(model, entry.attribute, arguments), (None,))
            found |= results.tensors_in({x: arguments[x] for x in self.signature.changes})
            return {name: as_real(found[path]) for path, name in outputs.items()}

        def arrays(call: Call) -> Arrays:
            tensors = signatures.graph_inputs(by_path(call.arguments), ports)
            return {
                k: np.array((x.float() if k in as_float else x).numpy()) for k, x in tensors.items()
            }

        runs = {group[0].run: group for group in grouped(self.calls, lambda x: x.run)}
        calibrating = runs.pop(CALIBRATION, [])
        samples = [
            Sample(f"call {number} of the {run} run", arrays(each), bool(calibrating))
            for run, group in sorted(runs.items(), key=lambda item: item[0] != MAIN)
            for number, each in enumerate(group if run == MAIN else group[-1:], 1)
        ]
        calibration = [Sample(CALIBRATION, arrays(each), False) for each in calibrating]
        dynamic: dict[str, dict[int, Any]] = {port.name: {} for port in ports.values()}
        for (path, axis), label in self.labels.items():
            dynamic[ports[path].name][axis] = label
        config = config_text(entry.module.get())
        add_note(*entry.checkpoint.notes, *self.notes)
        return CaptureSpec(
            name=entry.checkpoint.repository.name,
            kind=kind,
            module=entry.module,
            call=call,
            example=arrays(example),
            dynamic=dynamic,
            dataset=Dataset(
                test=samples or calibration,
                calibration=calibration or samples,
                natural_shapes={k: x.shape for k, x in (samples or calibration)[0].inputs.items()},
                knows_inputs=True,
            ),
            files={"config.json": config},
            provenance=entry.checkpoint.source(),
            architecture=json.dumps([config, repr(self.signature), *entry.checkpoint.missing]),
        )

    def _generality(self, call: Call) -> tuple[int, int, int]:
        """Code has special paths for a size of 1, for equal sizes and for round ones."""
        given = by_path(call.arguments)
        sizes = {
            label: int(given[path] if path in self._is_size else given[path].shape[axis])
            for (path, axis), label in self.labels.items()
        }.values()
        return -sum(size < 2 for size in sizes), len(set(sizes)), -sum(x & -x for x in sizes)

    def _timesteps_that_may_be_floats(self, example: Call) -> set[str]:
        """One scheduler counts in integers and another does not, and the graph should take both."""
        whole = {
            name: torch.as_tensor(value).float()
            for name, value in example.arguments.items()
            if name in self.signature.inputs
            and name.startswith("timestep")
            and not torch.as_tensor(value).is_floating_point()
        }
        works = whole and self.entry.gives_the_same(example.arguments, example.arguments | whole)
        return set(whole) if works else set()

    def _name_outputs(self, example: Call) -> dict[results.Path, str]:
        """By path. Those in the result start with None, and the others with their argument."""
        entry, arguments, names = self.entry, copied(example.arguments), dict[results.Path, str]()
        before = by_path(arguments)
        with torch.no_grad():
            result = call_entry(entry.module.get(), entry.attribute, arguments)
        inputs = [port.name for port in self.signature.inputs.values()]

        def name_of(path: results.Path, tensor: torch.Tensor) -> str | None:
            if path[0] is None and path[1:] not in entry.read:
                return None
            name = ".".join(str(key) for key in path if key is not None)
            name = _OUTPUTS.get(name, name if name[:1].isalpha() else f"output.{name}".rstrip("."))
            if name.partition(".")[0] == "sample" and entry.attribute == "forward":
                name = f"out_{inputs[0].partition('.')[0]}{name.removeprefix('sample')}"
            return names.setdefault(path, f"out_{name}" if name in inputs else name)

        self.signature.result = results.describe(result, name_of, (None,))
        self.signature.changes = {
            name: results.describe(value, name_of, (name,))
            for name, value in arguments.items()
            if isinstance(value, list | dict)
            and any(x is not before.get(path) for path, x in by_path({name: value}).items())
        }
        return names
