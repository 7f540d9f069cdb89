"""Running a pipeline on its PyTorch models, and noting each call to one of them."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from export_model.exporters.nesting import leaves, rebuilt
from export_model.exporters.spec import LazyModule
from export_model.inference import edits
from export_model.inference.diffusers import calls, generation, proxy_pipeline, results, signatures
from export_model.shapes.arrays import Arrays

_ABOUT_A_TENSOR = ("__get__", "dim", "is_floating_point", "numel", "size")


@dataclass(eq=False)
class Call:
    entry: str
    arguments: dict[str, Any]
    """Copies, as they were before the call."""
    run: str
    """The name of the run that made it."""
    is_chunk: bool = False
    """Whether a component's own code calls this entry over and over."""
    numbers: frozenset[float] = frozenset()
    """The Python numbers in its result. A graph can give only those that it was traced with."""

    @property
    def shapes(self) -> tuple[Any, ...]:
        given = signatures.by_path(self.arguments).items()
        return self.entry, *((path, getattr(x, "shape", type(x))) for path, x in given)


@dataclass
class Usage:
    """What the pipeline's own code did with its components."""

    read: dict[str, set[results.Path]] = field(default_factory=lambda: defaultdict(set))
    """For each entry, the parts of its result that were read."""
    kept: dict[str, torch.Tensor] = field(default_factory=dict)
    """Weights and buffers that were read, by component and path."""


def copied(arguments: dict[str, Any]) -> dict[str, Any]:
    tensors = {p: x.detach().clone() for p, x in leaves(arguments) if isinstance(x, torch.Tensor)}
    return dict(rebuilt(arguments, tensors))


def call_entry(model: Any, attribute: str, arguments: dict[str, Any]) -> Any:
    """The result comes in its class, whatever `return_dict` the pipeline asked for."""
    method = operator.attrgetter(attribute)(model)
    as_class = (
        {"return_dict": True} if "return_dict" in inspect.signature(method).parameters else {}
    )
    if attribute.endswith("forward"):
        method = operator.attrgetter(attribute.removesuffix("forward") + "__call__")(model)
    given = {name: value for name, value in arguments.items() if name != edits.ARGUMENT}
    module = model.get_submodule(attribute.rpartition(".")[0])
    with edits.applied(module, arguments.get(edits.ARGUMENT, {})):
        return method(**given, **as_class)


class Recorder(torch.overrides.TorchFunctionMode):
    """The pipeline on its untouched PyTorch models, each loaded only while it is being called.

    As a mode, it sees which tensors the pipeline's own code reads between those calls.
    """

    def __init__(
        self,
        folder: Path,
        configs: dict[str, dict[str, Any]],
        models: dict[str, LazyModule],
        may_be_opened: Collection[str],
    ) -> None:
        super().__init__()
        self.models, self.usage = models, Usage()
        self.pipeline = proxy_pipeline.assemble(folder, configs, self._call, may_be_opened)
        self.pipeline.set_progress_bar_config(disable=True)
        self._hollow = {
            id(tensor): (owner, path)
            for owner in models
            for path, tensor in self.pipeline.components[owner].state_dict(keep_vars=True).items()
        }
        self._results: dict[int, tuple[torch.Tensor, str, list[results.Path]]] = {}
        """One tensor may stand at several places, as an encoder's last hidden state does."""
        self._calls: list[Call] = []
        self._run, self._is_inside, self._is_opening = "", False, False
        self.decoded: torch.Tensor | None = None
        """What the VAE's decoder last gave."""

    def record(
        self, run: str, seeds: list[int], arguments: dict[str, Any]
    ) -> tuple[Arrays, list[Call]]:
        with self._recording(run) as seen:
            outputs = generation.results_of(self.pipeline, seeds, arguments)
        if not all(np.isfinite(each).all() for each in outputs.values()):
            raise generation.RefusedError(
                "The PyTorch pipeline itself gives NaN.", "Check its weights."
            )
        return outputs, seen

    def inner_calls(self, outer: Call) -> list[Call]:
        """Those that the entry's own Python code makes to its modules."""
        owner, attribute = self.place_of(outer.entry)
        shell = self.pipeline.components[owner]
        self.models[owner].release()  # an earlier call may have left hooks or state in its layers
        arguments = copied(outer.arguments)
        module = shell.get_submodule(attribute.rpartition(".")[0])
        with (
            self._recording(outer.run, is_opening=True) as seen,
            edits.applied(module, arguments.pop(edits.ARGUMENT, {})),
            torch.no_grad(),
        ):
            result = proxy_pipeline.original_method(shell, attribute)(**arguments)
            self._note_reads(list(results.tensors_in(result).values()))
        for call in seen:
            is_repeated = sum(each.entry == call.entry for each in self._calls) > 1
            call.is_chunk = is_repeated and attribute in proxy_pipeline.CODING
        return seen

    def encode(self, run: str, pictures: torch.Tensor) -> list[Call]:
        with self._recording(run) as seen, torch.no_grad():
            self._note_reads(list(results.tensors_in(self.pipeline.vae.encode(pictures)).values()))
        return seen

    def place_of(self, entry: str) -> tuple[str, str]:
        return proxy_pipeline.place_of(entry, self.models)

    @contextlib.contextmanager
    def _recording(self, run: str, is_opening: bool = False) -> Iterator[list[Call]]:
        self._is_opening = is_opening
        self._calls, self._run, seen = [], run, list[Call]()
        try:
            with self:
                yield seen
        finally:
            self._results.clear()
            for model in self.models.values():
                model.release()
        seen += _thinned(self._calls)

    def _call(self, entry: str, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        owner, attribute = self.place_of(entry)
        arguments = self._note_reads(signatures.named_arguments(method, args, kwargs))
        self._is_inside = True
        try:
            if not any(call.entry == entry for call in self._calls):
                for other, model in self.models.items():
                    if other != owner and not calls.take_turns(entry, [other]):
                        model.release()
            self._calls.append(call := Call(entry, copied(arguments), self._run))
            with torch.random.fork_rng(devices=[]):  # loading draws numbers, and a graph does not
                result = call_entry(self.models[owner].get(), attribute, arguments)
            tensors = results.tensors_in(result)
            call.numbers = frozenset(x for _, x in leaves(result) if isinstance(x, int | float))
        finally:
            self._is_inside = False
        for tensor in tensors.values():
            places = [path for path, other in tensors.items() if other is tensor]
            self._results[id(tensor)] = tensor, entry, places
        # A distribution is read through tensors that it has derived.
        self.usage.read[entry] |= {path for path in tensors if path[-1:] == ("parameters",)}
        if entry == "vae_decoder":
            self.decoded = next(iter(tensors.values()))
        return results.as_asked(result, kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self._is_inside:
            needs_values = getattr(func, "__name__", "") not in _ABOUT_A_TENSOR
            # A component's own code puts its tensors where its weights are.
            needs_values |= self._is_opening and func == torch.Tensor.device.__get__
            args, kwargs = self._note_reads((args, kwargs), needs_values)
        return func(*args, **kwargs or {})

    def _note_reads(self, values: Any, needs_values: bool = True) -> Any:
        """`values`, with the real tensor in the place of any that a hollow component holds."""
        real = {}
        for path, value in leaves(values):
            if id(value) in self._results:
                _, entry, places = self._results[id(value)]
                self.usage.read[entry].update(places)
            elif id(value) in self._hollow and needs_values:
                real[path] = self._kept(*self._hollow[id(value)])
        return rebuilt(values, real) if real else values

    def _kept(self, owner: str, path: str) -> torch.Tensor:
        if (key := f"{owner}.{path}") not in self.usage.kept:
            self.usage.kept[key] = operator.attrgetter(path)(self.models[owner].get()).data.clone()
        return self.usage.kept[key]


def grouped(seen: Iterable[Call], key: Callable[[Call], Hashable]) -> list[list[Call]]:
    groups = defaultdict(list)
    for call in seen:
        groups[key(call)].append(call)
    return list(groups.values())


def _thinned(seen: Collection[Call]) -> list[Call]:
    """The first, middle and last of the calls that are alike in their shapes."""
    alike = grouped(seen, lambda call: call.shapes)
    kept = {group[i] for group in alike for i in (0, len(group) // 2, -1)}
    return [call for call in seen if call in kept]
