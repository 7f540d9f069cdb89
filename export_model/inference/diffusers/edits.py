"""Detecting edits to a proxy module after it was built, such as another attention processor.

A graph cannot follow an edit, so the edits count as one more argument of each call. Recording
applies them to the source model, and a graph refuses a call with other edits than it was made with.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from diffusers.hooks import HookRegistry

from export_model.errors import InputError

ARGUMENT = "(edits)"
_SNAPSHOT = "_as_built"
_CONFIG = "_internal_dict"
_REGISTRIES = ("_modules", "_forward_hooks", "_forward_pre_hooks")
_SETTING_TYPES = (int, float, str, tuple, list, torch.Tensor, type(None))
_IGNORED = re.compile(r"\b_|til(e|ing)|slic|chunk|framewise|fused_|checkpoint|training|sample_size")
"""Private attributes, and settings that only save memory or time or that no layer reads."""
_OPTIMIZATION_HOOKS = re.compile(r"cache|broadcast|offload|casting")
_OUTPUT_HOOKS = "transformers.utils.output_capturing"
"""The module of the hooks that transformers adds by itself, to gather hidden states."""
_EQUIVALENT_PROCESSORS = re.compile(r"Sliced|Fused|XFormers|2_0")
"""Attention processors whose names differ only in these words compute the same."""


class _ModuleSnapshot:
    """One module's attributes, children and hooks, as they were when it was built."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.attributes = dict(vars(module))
        self.registries = [dict(vars(module)[name]) for name in _REGISTRIES]
        self._module = module
        self._last_values: list[object] = []
        self._edits: dict[str, object] = {}

    @functools.cached_property
    def _watched(self) -> list[dict[str, Any]]:
        attributes = [vars(layer) for layer in self._module.modules()]
        return attributes + [each[name] for each in attributes for name in _REGISTRIES]

    def edits(self) -> dict[str, object]:
        # This runs at every step, so the full comparison waits until something has been assigned.
        values = list(itertools.chain.from_iterable(map(dict.values, self._watched)))
        last = self._last_values
        if len(values) != len(last) or any(map(operator.is_not, values, last)):
            self._edits, self._last_values = _find_edits(self._module), values
        return dict(self._edits)


def take_snapshot(model: torch.nn.Module) -> None:
    """Store the present state in each layer, for `since_snapshot` to compare with."""
    for layer in model.modules():
        vars(layer)[_SNAPSHOT] = _ModuleSnapshot(layer)


def since_snapshot(module: torch.nn.Module) -> dict[str, object]:
    """Return each changed setting by its path. A changed layer or hook is an error."""
    return vars(module)[_SNAPSHOT].edits()


def _find_edits(module: torch.nn.Module) -> dict[str, object]:
    edits = {}
    for path, layer in module.named_modules():
        if (snapshot := vars(layer).get(_SNAPSHOT)) is not None:
            _refuse_changed_code(path, layer, *snapshot.registries)
            for name, value in _changed_settings(path, layer, snapshot.attributes).items():
                edits[f"{path}.{name}".lstrip(".")] = value
    return edits


def _changed_settings(path: str, layer: Any, before: Mapping[str, Any]) -> dict[str, object]:
    changed = {name: value for name, value in vars(layer).items() if value is not before.get(name)}
    if path and "forward" in changed and not _has_only_optimization_hooks(layer):
        raise _edit_error(f"The forward of '{path}' was replaced")
    if _CONFIG in changed:
        old, new = before[_CONFIG], layer.config
        changed |= {f"config.{key}": new[key] for key in new if new[key] != old.get(key)}

    def matters(name: str, value: object) -> bool:
        if name == "processor":
            classes = type(value).__name__, type(before[name]).__name__
            return len({_EQUIVALENT_PROCESSORS.sub("", cls) for cls in classes}) > 1
        if isinstance(value, int | float | str) and value == before.get(name):
            return False
        return isinstance(value, _SETTING_TYPES) and not _IGNORED.search(name)

    return {name: value for name, value in changed.items() if matters(name, value)}


def _has_only_optimization_hooks(layer: torch.nn.Module) -> bool:
    hooks = HookRegistry.check_if_exists_or_initialize(layer).hooks.values()
    if not hooks:  # removing the last one leaves the class's own method in its place
        return getattr(layer.forward, "__func__", None) is type(layer).forward
    return all(_OPTIMIZATION_HOOKS.search(type(hook).__module__) for hook in hooks)


def _refuse_changed_code(
    path: str, layer: torch.nn.Module, old_children: dict[str, object], *old_hooks: dict[int, Any]
) -> None:
    children, *hooks = (vars(layer)[name] for name in _REGISTRIES)
    for name in {*old_children, "processor"}:
        if children.get(name) is not old_children.get(name):
            raise _edit_error(f"The layer '{f'{path}.{name}'.lstrip('.')}' was replaced")
    if not path:
        return
    for new, old in zip(hooks, old_hooks, strict=True):
        added = (hook for key, hook in new.items() if key not in old)
        if any(getattr(hook, "__module__", None) != _OUTPUT_HOOKS for hook in added):
            raise _edit_error(f"A hook was put on '{path}'")
        if old.keys() - new.keys():
            raise _edit_error(f"A hook was taken off '{path}'")


def _edit_error(edit: str) -> InputError:
    cause = f"{edit}, inside a component whose layers an export has fixed."
    return InputError(cause, "Leave out the option that does this.")


@contextlib.contextmanager
def applied(module: torch.nn.Module, edits: Mapping[str, object]) -> Iterator[None]:
    """Apply the edits to `module`, and undo them afterwards."""
    with contextlib.ExitStack() as undo:
        for key, value in edits.items():
            path, _, name = key.rpartition(".")
            layer: Any = module.get_submodule(path.removesuffix("config").rstrip("."))
            attributes = vars(layer)
            undo.callback(attributes.update, dict(attributes))
            if path.endswith("config"):
                layer.register_to_config(**{name: value})
            else:
                if name not in attributes:
                    undo.callback(attributes.pop, name)
                attributes[name] = value
        yield
