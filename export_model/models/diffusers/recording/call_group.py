"""Turning the recorded calls that one graph can run into its `Signature` and `CaptureSpec`."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from export_model.data.dataset import Dataset
from export_model.exporters.nesting import replace_leaves
from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.inference.diffusers import results, signatures
from export_model.inference.diffusers.binding import VAE_INPUTS
from export_model.inference.diffusers.signatures import Signature, SignatureInput, by_path
from export_model.inference.pytree import KeyPath, leaves
from export_model.inference.tensors import as_real
from export_model.models.checkpoint import config_text
from export_model.models.diffusers.recording import call_axes, runs
from export_model.models.diffusers.recording.runs import CALIBRATION, MAIN, Call, EntryPoint
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays, Sample

_KIND = "diffusers-component"
_WHY_FIXED = "The model's code allows a graph no other size."
_OUTPUT_NAMES = {"latent_dist.parameters": "latent_parameters"}


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


@dataclass
class CallGroup:
    """The calls to an entry point that one graph can run: only sizes and input values differ."""

    entry: EntryPoint
    calls: list[Call]
    by_item: list[str]
    ones_like: dict[str, str]
    batch_like: dict[str, str]
    """See `Signature.by_item`, and `SignatureInput` for the two mappings by argument path."""
    fixed_axes: dict[str, int] = field(default_factory=dict)

    @functools.cached_property
    def _values(self) -> dict[str, tuple[Any, ...]]:
        """Each argument's value in every call, by path."""
        calls = [call.by_path for call in self.calls]
        return {path: tuple(arguments[path] for arguments in calls) for path in calls[0]}

    def _is_size(self, path: str) -> bool:
        """Return whether the argument is an integer that follows the image's size."""
        values, run_names = self._values[path], [call.run for call in self.calls]
        is_count = all(type(value) is int and value > 0 for value in values)
        return is_count and "time" not in path and bool(call_axes.depends_on(values, run_names))

    @functools.cached_property
    def _sizes(self) -> dict[call_axes.ArgumentAxis, call_axes.AxisSizes]:
        integers = {(path, 0): self._values[path] for path in filter(self._is_size, self._values)}
        return call_axes.axis_sizes(self.calls) | integers

    @functools.cached_property
    def _labels(self) -> dict[call_axes.ArgumentAxis, str]:
        run_names = [call.run for call in self.calls]
        if self.by_item:  # the batch's run then differs only in its prompts
            run_names = ["sequence" if run == "batch" else run for run in run_names]
        return call_axes.label_axes(self._sizes, run_names)

    def with_fixed_axis(self, label: str) -> CallGroup:
        """Return the group of those calls in which that axis has the main run's size."""
        sizes = next(self._sizes[axis] for axis, name in self._labels.items() if name == label)
        pairs = list(zip(self.calls, sizes, strict=True))
        fixed = next((size for call, size in pairs if call.run == MAIN), sizes[0])
        calls = [call for call, size in pairs if size == fixed]
        return replace(self, calls=calls, fixed_axes=self.fixed_axes | {label: fixed})

    def specify(self) -> tuple[Signature, CaptureSpec]:
        entry, signature = self.entry, self._input_signature()
        example = self.calls[max(range(len(self.calls)), key=self._generality)]
        as_float = self._timesteps_that_may_be_floats(example, signature)
        outputs, ports = self._describe_outputs(example, signature), signature.inputs
        example_leaves = dict(leaves(example.arguments))
        key_paths = {".".join(map(str, keys)): keys for keys in example_leaves}

        def call(model: torch.nn.Module, inputs: Tensors) -> Tensors:
            values: dict[KeyPath, object] = {}
            for path, port in ports.items():
                keys, tensor = key_paths[path], inputs[port.name]
                if not port.is_size and torch.as_tensor(example_leaves[keys]).is_complex():
                    tensor = torch.view_as_complex(tensor)
                values[keys] = tensor.shape[0] if port.is_size else tensor
            arguments = replace_leaves(example.arguments, values)
            result = entry.invoke(model, arguments)
            mutated = [(name, arguments[name]) for name in signature.changes]
            tensors = results.tensors_by_path(dict([(None, result), *mutated]))
            return {name: as_real(tensors[keys]) for keys, name in outputs.items()}

        def arrays(call: Call) -> Arrays:
            tensors = signature.graph_inputs(call.by_path)
            tensors |= {name: tensors[name].float() for name in as_float & tensors.keys()}
            return {name: np.array(tensor.numpy()) for name, tensor in tensors.items()}

        dynamic: dict[str, dict[int, str]] = {port.name: {} for port in ports.values()}
        for (path, axis), label in self._labels.items():
            dynamic[ports[path].name][axis] = label
        config = config_text(entry.module.get())
        entry.checkpoint.add_load_notes()
        for label, size in self.fixed_axes.items():
            add_note(f"Its {label} is fixed at {size}. {_WHY_FIXED}")
        return signature, CaptureSpec(
            name=entry.checkpoint.repository.name,
            kind=_KIND,
            module=entry.module,
            call=call,
            example=arrays(example),
            dynamic=dynamic,
            dataset=_dataset(self.calls, arrays),
            files={"config.json": config},
            provenance=entry.checkpoint.source(),
            architecture=json.dumps([config, repr(signature), *entry.checkpoint.missing]),
        )

    def _input_signature(self) -> Signature:
        signature = Signature(self.entry.name, {}, {}, by_item=self.by_item)
        for path, values in self._values.items():
            value = values[0]
            if not (torch.is_tensor(value) or (is_number(value) and len(set(values)) > 1)):
                signature.constants[path] = signatures.as_constant(value)
                continue
            is_size = self._is_size(path)
            shape = [value] if is_size else getattr(value, "shape", ())
            signature.inputs[path] = SignatureInput(
                path if signature.inputs else VAE_INPUTS.get(self.entry.name, path),
                [None if (path, axis) in self._labels else size for axis, size in enumerate(shape)],
                is_size,
                self.ones_like.get(path),
                self.batch_like.get(path),
            )
        return signature

    def _generality(self, index: int) -> tuple[int, int, int]:
        """Score a call for tracing. Sizes that are 1, equal or round may get specialized."""
        sizes = {label: self._sizes[axis][index] for axis, label in self._labels.items()}.values()
        powers_of_two = sum(size & -size for size in sizes)
        return -sum(size < 2 for size in sizes), len(set(sizes)), -powers_of_two

    def _timesteps_that_may_be_floats(self, example: Call, signature: Signature) -> set[str]:
        """Return the integer timesteps that work as floats too, which other schedulers pass."""
        floats = {
            name: torch.as_tensor(value).float()
            for name, value in example.arguments.items()
            if name in signature.inputs
            and name.startswith("timestep")
            and not torch.as_tensor(value).is_floating_point()
        }
        works = floats and self.entry.results_match(example.arguments, example.arguments | floats)
        return set(floats) if works else set()

    def _describe_outputs(self, example: Call, signature: Signature) -> dict[KeyPath, str]:
        """Add the outputs to `signature`, and return their names by path.

        A path starts with None for the result, and with its name for an argument that is mutated.
        """
        entry, arguments = self.entry, runs.clone_arguments(example.arguments)
        before, inputs = by_path(arguments), [port.name for port in signature.inputs.values()]
        with torch.no_grad():
            result = entry.invoke(entry.module.get(), arguments)
        names: dict[KeyPath, str] = {}

        def name_of(path: KeyPath) -> str | None:
            if path[0] is None and path[1:] not in entry.used_outputs:
                return None
            name = ".".join(str(key) for key in path if key is not None)
            if not name[:1].isalpha():
                name = f"output.{name}".rstrip(".")
            name = _OUTPUT_NAMES.get(name, name)
            if name.partition(".")[0] == "sample" and entry.name == entry.owner:
                name = f"out_{inputs[0].partition('.')[0]}{name.removeprefix('sample')}"
            return names.setdefault(path, f"out_{name}" if name in inputs else name)

        signature.result = results.describe(result, name_of, (None,))
        for key, value in arguments.items():
            after = by_path({key: value}) if isinstance(value, list | dict) else {}
            if any(after[path] is not before.get(path) for path in after):
                signature.changes[key] = results.describe(value, name_of, (key,))
        return names


def _dataset(calls: list[Call], inputs_of: Callable[[Call], Arrays]) -> Dataset:
    """Test on each call of the main run, and on the last call of each probe run."""
    by_run = {group[0].run: group for group in runs.group_by(calls, lambda call: call.run)}
    calibration_calls = by_run.pop(CALIBRATION, [])
    calibration = [Sample(CALIBRATION, inputs_of(call), False) for call in calibration_calls]
    test = [
        Sample(f"call {number} of the {run} run", inputs_of(call), bool(calibration))
        for run in sorted(by_run, key=lambda run: run != MAIN)
        for number, call in enumerate(by_run[run] if run == MAIN else by_run[run][-1:], 1)
    ]
    shapes = {name: array.shape for name, array in (test or calibration)[0].inputs.items()}
    return Dataset(test or calibration, calibration or test, shapes, knows_inputs=True)
