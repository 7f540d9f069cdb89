"""From the recorded calls to one entry, such as a transformer's forward, to its graphs."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from export_model.errors import InputError
from export_model.exporters.nesting import leaves, rebuilt
from export_model.exporters.spec import CaptureSpec, OnDemand, Tensors
from export_model.models import call_axes
from export_model.models.checkpoint import Checkpoint, config_text
from export_model.models.recording import Call, call_entry, copied
from export_model.pipelines import results, signatures
from export_model.pipelines.signatures import Input, Signature, by_path
from export_model.samples.arrays import Arrays, Sample

MAIN, CALIBRATION = "main", "calibration"
"""The names of the run that is repeated on onnxruntime, and of the one that calibrates."""
_MOST_GRAPHS = 6
_FIRST_INPUTS = {"vae_decoder": "latent_sample", "vae_encoder": "sample"}
_OUTPUTS = {"latent_dist.parameters": "latent_parameters"}


@dataclass
class Entry:
    """A method of a component, or a module inside one, that the pipeline calls."""

    name: str
    checkpoint: Checkpoint
    module: OnDemand
    attribute: str
    calls: list[Call]
    read: Collection[results.Path]
    """The parts of its result that are used."""

    def run(self, arguments: dict[str, Any]) -> Any:
        with torch.no_grad():
            return call_entry(self.module.get(), self.attribute, copied(arguments))

    def gives_the_same(self, first: dict[str, Any], second: dict[str, Any]) -> bool:
        expected = results.tensors_in(self.run(first))
        try:
            actual = results.tensors_in(self.run(second))
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        except Exception:
            return False
        return True


def holders_of_items(calls: Sequence[Call], of_tensors: bool = False) -> list[str]:
    """The arguments whose length is the batch's, if a list is among them or `of_tensors` is set."""
    names = {name: None for call in calls for name in call.arguments}
    lengths = {
        name: {call: _length(call.arguments[name]) for call in calls if name in call.arguments}
        for name in names
    }
    for name, own in lengths.items():
        is_list = isinstance(next(iter(own)).arguments[name], list | tuple)
        moved = call_axes.causes(tuple(own.values()), [call.run for call in own])
        if (is_list or of_tensors) and moved == ["batch"]:
            return [x for x, other in lengths.items() if other.items() <= own.items()]
    return []


def _length(value: Any) -> int:
    has_one = isinstance(value, list | tuple) or (isinstance(value, torch.Tensor) and value.ndim)
    return len(value) if has_one else -1


def with_longer_videos(calls: list[Call]) -> list[Call]:
    """A longer video may be cut into other chunks, whose graphs need to learn their axes too."""
    name, first = next(iter(calls[0].arguments.items()))
    videos = {call.run: call.arguments[name] for call in calls}
    if getattr(first, "ndim", 0) != 5 or not {call_axes.BASE, "frames"} <= videos.keys():
        return calls
    usual, longer = videos[call_axes.BASE].shape[2], videos["frames"].shape[2]
    return calls + [
        replace(call, arguments=call.arguments | {name: video[:, :, frames % video.shape[2]]})
        for call in calls
        if call.run in ("frames", "height", "width", "batch") and longer > usual
        for video in [call.arguments[name]]
        for frames in (torch.arange(longer), torch.arange(2 * longer - usual))
    ]


def variants(entry: Entry, by_item: list[str]) -> list[Variant]:
    """One for each way in which the entry is called."""
    items = [
        replace(call, arguments=item)
        for call in entry.calls
        for item in signatures.items_of(call.arguments, by_item)
    ]
    items, masks = _with_masks(entry, items)
    groups = [part for group in _grouped(items, _form) for part in _split_by_chunk(group)]
    if len(groups) > _MOST_GRAPHS:
        raise InputError(
            f"The pipeline calls {entry.name} in {len(groups)} ways, each of which needs a graph, "
            f"and the limit is {_MOST_GRAPHS}.",
            "Fix the size, with --shape batch, height, width and frames.",
        )
    return [Variant(entry, group, by_item, masks) for group in groups]


def _grouped(calls: Sequence[Call], key: Any) -> list[list[Call]]:
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return list(groups.values())


def _form(call: Call) -> tuple[Any, ...]:
    """All about a call that one graph cannot vary."""
    return tuple(
        (
            path,
            x.ndim
            if isinstance(x, torch.Tensor)
            else _is_number(x) or repr(signatures.as_constant(x)),
        )
        for path, x in sorted(by_path(call.arguments).items())
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _split_by_chunk(calls: list[Call]) -> list[list[Call]]:
    """A video VAE takes its frames in chunks, and has other code for each length of chunk."""
    if not any(call.is_chunk for call in calls):
        return [calls]
    runs = [call.run for call in calls]
    chunked = [
        place
        for place, sizes in _sizes(calls).items()
        if not {"batch", "height", "width"} & set(call_axes.causes(sizes, runs))
    ]
    return _grouped(calls, lambda x: tuple(by_path(x.arguments)[p].shape[i] for p, i in chunked))


def _sizes(calls: Sequence[Call]) -> dict[call_axes.Place, call_axes.Sizes]:
    given = [by_path(call.arguments) for call in calls]
    return {
        (path, axis): tuple(each[path].shape[axis] for each in given)
        for path, value in given[0].items()
        for axis in range(value.ndim if isinstance(value, torch.Tensor) else 0)
    }


def _with_masks(entry: Entry, calls: list[Call]) -> tuple[list[Call], dict[str, str]]:
    """Some pipelines leave out a mask that masks nothing. With ones for it, one graph serves."""
    masks = {}
    for name in {x: None for call in calls for x in call.arguments if "mask" in x}:
        lacking = [call for call in calls if call.arguments.get(name) is None]
        having = [call.arguments for call in calls if call not in lacking]
        if not (lacking and having) or not isinstance(mask := having[0][name], torch.Tensor):
            continue
        alike = (
            other
            for other in lacking[0].arguments
            if other != name
            and all(
                getattr(x.get(other), "shape", ())[: mask.ndim] == x[name].shape for x in having
            )
        )
        if (like := next(alike, None)) is None:
            continue
        filled = {
            call: call.arguments | {name: mask.new_ones(call.arguments[like].shape[: mask.ndim])}
            for call in lacking
        }
        if entry.gives_the_same(lacking[0].arguments, filled[lacking[0]]):
            calls = [replace(x, arguments=filled[x]) if x in filled else x for x in calls]
            masks[name] = like
    return calls, masks


def _as_argument(tensor: torch.Tensor, port: Input, example: Any) -> Any:
    if port.is_size:
        return tensor.shape[0]
    return torch.view_as_complex(tensor) if torch.as_tensor(example).is_complex() else tensor


class Variant:
    """The calls that one graph answers."""

    def __init__(
        self, entry: Entry, calls: list[Call], by_item: list[str], masks: dict[str, str]
    ) -> None:
        self.entry, self.calls, self._by_item, self._masks = entry, calls, by_item, masks
        self.notes: list[str] = []
        self._infer()

    def _infer(self) -> None:
        given = [by_path(call.arguments) for call in self.calls]
        runs, sizes = [call.run for call in self.calls], _sizes(self.calls)
        self._is_size = set()
        inputs, constants = [], {}
        for path, value in given[0].items():
            values = tuple(each[path] for each in given)
            if isinstance(value, torch.Tensor) or (_is_number(value) and len(set(values)) > 1):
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
            _FIRST_INPUTS.get(self.entry.name, path) if is_first else path,
            [None if (path, axis) in self.labels else size for axis, size in enumerate(shape)],
            path in self._is_size,
            self._masks.get(path),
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
            return {name: signatures.as_real(found[path]) for path, name in outputs.items()}

        def arrays(call: Call) -> Arrays:
            tensors = signatures.graph_inputs(by_path(call.arguments), ports)
            return {
                k: np.array((x.float() if k in as_float else x).numpy()) for k, x in tensors.items()
            }

        runs = {group[0].run: group for group in _grouped(self.calls, lambda x: x.run)}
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
        return CaptureSpec(
            name=entry.checkpoint.repository.name,
            kind=kind,
            module=entry.module,
            call=call,
            example=arrays(example),
            dynamic=dynamic,
            natural_shapes={k: x.shape for k, x in (samples or calibration)[0].inputs.items()},
            samples=samples or calibration,
            calibration=calibration or samples,
            files={"config.json": config},
            notes=entry.checkpoint.notes + self.notes,
            source=entry.checkpoint.source(),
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
