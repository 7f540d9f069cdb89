"""A record of everything that a Python object can reach, to find what changes and to undo it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from export_model.exporters.state.holders import ABSENT, Holder, reachable


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Tell whether two tensors are exactly equal, with NaN equal to NaN."""
    if (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if first.is_meta or first.device != second.device:
        return first.device == second.device
    if first.layout != torch.strided:
        return True
    if torch.equal(first, second):
        return True
    return bool(((first == second) | ((first != first) & (second != second))).all())


@dataclass
class Change:
    """One attribute or item that was set, added or removed."""

    holder: Holder
    key: object
    before: object
    after: object

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)


class Snapshot:
    """The attributes, items and values that `root` leads to, at any depth.

    Parameters are large, so their values are not copied. With `follow_code`, it includes what
    functions refer to, and the attributes of the user's classes.
    """

    def __init__(self, root: object, follow_code: bool = True) -> None:
        self.holders: list[Holder] = []
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self._data: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = []
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        for name, value in reachable(root, follow_code):
            if isinstance(value, Holder):
                self.holders.append(value)
            elif isinstance(value, torch.Tensor):
                values = None if isinstance(value, torch.nn.Parameter) else value.detach().clone()
                self.tensors.append((name, value))
                self._data.append((value, value.data, values))
            elif value.flags.writeable and not isinstance(value, np.memmap):
                self._arrays.append((value, value.copy()))

    def changes(self) -> list[Change]:
        """Return the attributes and items that now are other objects."""
        changes = []
        for holder in self.holders:
            saved, now = holder.items, holder.read()
            if not saved and not now:
                continue
            for key in saved | now:
                before, after = saved.get(key, ABSENT), now.get(key, ABSENT)
                if before is not after:
                    changes.append(Change(holder, key, before, after))
        return changes

    def changed_tensors(self) -> list[torch.Tensor]:
        """Return the tensors with other values. A parameter counts only if its `data` was set."""
        return [
            tensor
            for tensor, data, values in self._data
            if not (values is None and _is_same_memory(tensor, data))
            and not same_values(tensor.detach(), data if values is None else values)
        ]

    def changed_arrays(self) -> list[np.ndarray]:
        return [array for array, saved in self._arrays if array.tobytes() != saved.tobytes()]

    def has_changed(self) -> bool:
        return bool(self.changes() or self.changed_tensors() or self.changed_arrays())

    def forget_unchanged(self) -> None:
        """Make `restore` undo only what has changed up to now."""
        holders = {id(change.holder) for change in self.changes()}
        changed = set(map(id, [*self.changed_tensors(), *self.changed_arrays()]))
        self.holders = [holder for holder in self.holders if id(holder) in holders]
        self._data = [saved for saved in self._data if id(saved[0]) in changed]
        self._arrays = [saved for saved in self._arrays if id(saved[0]) in changed]

    def restore(self) -> None:
        for holder in dict.fromkeys(change.holder for change in self.changes()):
            holder.write(holder.items)
        for tensor, data, values in self._data:
            if not _is_same_memory(tensor, data):
                tensor.data = data
            if values is not None and not same_values(data, values):
                data.copy_(values)
        for array, saved in self._arrays:
            if array.tobytes() != saved.tobytes():
                array[...] = saved


def _is_same_memory(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    if tensor.layout != torch.strided:
        return True
    first, second = ((x.data_ptr(), x.shape, x.stride(), x.dtype) for x in (tensor, data))
    return first == second
