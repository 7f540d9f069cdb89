"""The named runs of a PyTorch pipeline, the calls that they make, and how to repeat one."""

from __future__ import annotations

import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from export_model.errors import is_internal_error
from export_model.exporters.nesting import replace_leaves
from export_model.exporters.spec import LazyModule
from export_model.inference.diffusers import edits, results, signatures
from export_model.inference.pytree import KeyPath, leaves
from export_model.inference.tensors import as_real
from export_model.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)
MAIN, CALIBRATION = "main", "calibration"
"""The names of the run that the parity check repeats, and of the one that calibrates."""
BASE = "base"
"""The first probe run. Each of the others differs from it in one size, and is named after that."""


@dataclass(eq=False)
class Call:
    """One recorded call to an entry point, with copies of its arguments from before the call."""

    entry: str
    arguments: dict[str, Any]
    run: str
    is_chunk: bool = False
    """Whether a VAE's own code calls this entry point repeatedly, on parts of its input."""
    scalars: frozenset[float] = frozenset()
    """The Python numbers in its result. A graph can give only those that it was traced with."""

    @property
    def by_path(self) -> dict[str, Any]:
        return signatures.by_path(self.arguments)

    @property
    def shapes(self) -> Hashable:
        values = self.by_path.items()
        return self.entry, *((path, getattr(value, "shape", type(value))) for path, value in values)


@dataclass
class EntryPoint:
    """A method of a source model, or of one of its submodules, that the pipeline calls."""

    name: str
    owner: str
    submodule: str
    method: str
    checkpoint: Checkpoint
    module: LazyModule
    used_outputs: Collection[KeyPath]
    """The tensors in its result that the pipeline reads."""

    def invoke(self, model: torch.nn.Module, arguments: dict[str, Any]) -> object:
        """Call it on `model`, with the edits applied, and with `return_dict=True`."""
        module, keywords = model.get_submodule(self.submodule), dict(arguments)
        method = getattr(module, self.method)
        if "return_dict" in inspect.signature(method).parameters:
            keywords["return_dict"] = True
        with edits.applied(module, keywords.pop(edits.ARGUMENT, {})):
            return (module if self.method == "forward" else method)(**keywords)

    def run(self, arguments: dict[str, Any]) -> object:
        with torch.no_grad():
            return self.invoke(self.module.get(), clone_arguments(arguments))

    def results_match(self, first: dict[str, Any], second: dict[str, Any]) -> bool:
        return self._agrees(first, lambda: self.run(second))

    def matches_item_by_item(self, arguments: dict[str, Any], batched: list[str]) -> bool:
        def run_by_item() -> object:
            items = [self.run(item) for item in signatures.split_batch(arguments, batched)]
            tensors = map(results.tensors_by_path, items)
            runs = [{str(path): as_real(run[path]) for path in run} for run in tensors]
            return results.rebuild(results.describe(items[0], str), runs)

        return self._agrees(arguments, run_by_item)

    def is_stateful(self, arguments: dict[str, Any]) -> bool:
        """Return whether the call fails or gives another result when it is repeated."""
        try:
            return not self.results_match(arguments, arguments)
        except RuntimeError as error:
            if is_internal_error(error):
                raise
            logger.debug("%s fails when a call is repeated: %s", self.name, error)
            return True

    def _agrees(self, arguments: dict[str, Any], alternative: Callable[[], object]) -> bool:
        expected = results.tensors_by_path(self.run(arguments))
        try:
            actual = results.tensors_by_path(alternative())
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
        except Exception as error:  # the model may refuse that call, with an error of any class
            if is_internal_error(error):
                raise
            logger.debug("Another way to call %s gives another result: %s", self.name, error)
            return False
        return True


def clone_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    tensors = ((path, leaf) for path, leaf in leaves(arguments) if torch.is_tensor(leaf))
    return dict(
        replace_leaves(arguments, {path: tensor.detach().clone() for path, tensor in tensors})
    )


def group_by(calls: Iterable[Call], key: Callable[[Call], Hashable]) -> list[list[Call]]:
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return list(groups.values())
