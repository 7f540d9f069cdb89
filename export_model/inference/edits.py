"""What was changed in a hollow component after it was built, such as an attention processor.

A graph cannot follow such a change, so it counts as one more argument of each call. Recording
applies it to the real model, and a graph refuses a call whose edits are not its own.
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
_AS_BUILT = "_as_built"
_CONFIG = "_internal_dict"
_INNER_CODE = ("_modules", "_forward_hooks", "_forward_pre_hooks")
_DATA = (int, float, str, tuple, list, torch.Tensor, type(None))
_IGNORED = re.compile(r"\b_|til(e|ing)|slic|chunk|framewise|fused_|checkpoint|training|sample_size")
"""Private bookkeeping, and settings that only save memory or time or that no layer reads."""
_SAVING_HOOKS = re.compile(r"cache|broadcast|offload|casting")
_COLLECTING_HOOKS = "transformers.utils.output_capturing"
"""The module of those that transformers adds by itself, to gather hidden states."""
_PROCESSOR_FORMS = re.compile(r"Sliced|Fused|XFormers|2_0")
"""Words in the names of attention processors that compute the same."""


class _AsBuilt:
    """One module's attributes, which it holds as one more."""

    def __init__(self, layer: torch.nn.Module) -> None:
        held = vars(layer)
        held[_AS_BUILT] = self
        self.attributes, self.inner = dict(held), [dict(held[name]) for name in _INNER_CODE]
        self._layer = layer
        self._seen: list[Any] = []
        self._edits: dict[str, Any] = {}

    @functools.cached_property
    def _watched(self) -> list[dict[Any, Any]]:
        helds = [vars(layer) for layer in self._layer.modules()]
        return helds + [held[name] for held in helds for name in _INNER_CODE]

    def edits(self) -> dict[str, Any]:
        """It is asked at every step, so it compares only once something has been assigned."""
        now = list(itertools.chain.from_iterable(map(dict.values, self._watched)))
        if len(now) != len(self._seen) or any(map(operator.is_not, now, self._seen)):
            self._edits, self._seen = _compared(self._layer), now
        return dict(self._edits)


def remember(model: torch.nn.Module) -> None:
    for layer in model.modules():
        _AsBuilt(layer)


def made_to(module: torch.nn.Module) -> dict[str, Any]:
    """Each new value, by its path from the module."""
    built: _AsBuilt = vars(module)[_AS_BUILT]
    return built.edits()


def _compared(module: torch.nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, layer in module.named_modules():
        if (built := vars(layer).get(_AS_BUILT)) is not None:
            _refuse_other_code(path, layer, *built.inner)
            changed = _changed_settings(path, layer, built.attributes)
            found |= {f"{path}.{name}".lstrip("."): value for name, value in changed.items()}
    return found


def _changed_settings(path: str, layer: Any, before: Mapping[str, Any]) -> dict[str, Any]:
    new = {name: x for name, x in vars(layer).items() if x is not before.get(name)}
    if path and "forward" in new and not _has_only_saving_hooks(layer):
        raise _fixed(f"The forward of '{path}' was replaced")
    if _CONFIG in new:
        new |= {f"config.{k}": x for k, x in layer.config.items() if x != before[_CONFIG].get(k)}

    def matters(name: str, value: Any) -> bool:
        if name == "processor":
            return _computation_of(value) != _computation_of(before[name])
        if isinstance(value, int | float | str) and value == before.get(name):
            return False
        return isinstance(value, _DATA) and not _IGNORED.search(name)

    return {name: value for name, value in new.items() if matters(name, value)}


def _computation_of(processor: Any) -> str:
    return _PROCESSOR_FORMS.sub("", type(processor).__name__)


def _has_only_saving_hooks(layer: Any) -> bool:
    hooks = HookRegistry.check_if_exists_or_initialize(layer).hooks.values()
    if not hooks:  # taking the last one off leaves the class's own method in its place
        return getattr(layer.forward, "__func__", None) is type(layer).forward
    return all(_SAVING_HOOKS.search(type(hook).__module__) for hook in hooks)


def _refuse_other_code(path: str, layer: Any, children: Mapping[str, Any], *hooks: Any) -> None:
    now, *hooks_now = (vars(layer)[name] for name in _INNER_CODE)
    for name in {*children, "processor"}:
        if now.get(name) is not children.get(name):
            raise _fixed(f"The layer '{f'{path}.{name}'.lstrip('.')}' was replaced")
    if not path:
        return
    for new, old in zip(hooks_now, hooks, strict=True):
        added = (hook for key, hook in new.items() if key not in old)
        if any(getattr(hook, "__module__", None) != _COLLECTING_HOOKS for hook in added):
            raise _fixed(f"A hook was put on '{path}'")
        if old.keys() - new.keys():
            raise _fixed(f"A hook was taken off '{path}'")


def _fixed(what: str) -> InputError:
    return InputError(
        f"{what}, inside a component whose layers an export has fixed.",
        "Leave out the option that does this.",
    )


@contextlib.contextmanager
def applied(module: Any, edits: Mapping[str, Any]) -> Iterator[None]:
    """To the real model, for the length of one call."""
    with contextlib.ExitStack() as undo:
        for key, value in edits.items():
            path, _, name = key.rpartition(".")
            owner, is_config = path.removesuffix("config").rstrip("."), path.endswith("config")
            held = vars(layer := module.get_submodule(owner if is_config else path))
            undo.callback(held.update, dict(held))
            if is_config:
                layer.register_to_config(**{name: value})
            else:
                if name not in held:
                    undo.callback(held.pop, name)
                held[name] = value
        yield
