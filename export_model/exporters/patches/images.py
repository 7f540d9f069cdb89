"""Traceable forms of what vision-language models do with the values in their inputs.

Each holds for the one graph that it is entered for. The reference runs without them.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from export_model.exporters.patches.builtin_functions import patched


def is_traced(tensor: Tensor) -> bool:
    """Tell a trace's input from an eager call's. A weight would count as traced."""
    return type(tensor) is not Tensor


class OneImage(torch.overrides.TorchFunctionMode):
    """For a batch of one real image: there is no padding image to drop, and nothing to split.

    Either op would make each later size depend on values, where it now follows the input's shape.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        is_split = func in (torch.split, Tensor.split) and len(args) > 1
        if is_split and isinstance(args[1], list | tuple) and len(args[1]) == 1:
            return (args[0],)
        if func is Tensor.__getitem__ and _is_one_flag(args[1]):
            return args[0]
        return func(*args, **kwargs or {})


def _is_one_flag(index: object) -> bool:
    if not isinstance(index, Tensor) or index.dtype != torch.bool or index.ndim != 1:
        return False
    return isinstance(index.shape[0], int) and index.shape[0] == 1


class ScatterTokens(torch.overrides.TorchFunctionMode):
    """Makes `masked_scatter` put whole tokens in place, and none if it is given none.

    So one graph serves a prompt with images and a step without. It also needs one index for each
    token, and not for each value.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is Tensor.masked_scatter and len(args) == 3 and args[0].ndim == 3:
            return scatter_tokens(*args)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def any_number_of_features(model: object, ids: Tensor) -> Iterator[None]:
    """Patch a trace that merges image features. The model would assume one for each image token."""
    file = vars(sys.modules[type(model).__module__])
    with contextlib.ExitStack() as patches:
        if is_traced(ids):
            patches.enter_context(patched([(file, "torch_compilable_check", lambda *_: None)]))
            patches.enter_context(ScatterTokens())
        yield


def scatter_tokens(tokens: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Replace the marked ones of [batch, sequence, width] with the rows of `source`, in order."""
    source, marked = source.flatten(0, -2), mask[..., 0]
    has_rows = torch.full((), source.shape[0]) > 0
    places = marked.long().flatten().cumsum(0).view_as(marked) * (marked & has_rows)
    rows = torch.cat([source.new_zeros(1, source.shape[1]), source])
    return torch.where((places > 0)[..., None], torch.nn.functional.embedding(places, rows), tokens)


def add_deepstack(layer: object, states: Tensor, mask: Tensor, features: Tensor) -> Tensor:
    """Add features to the marked tokens. Indexing with the mask would give a size by its values."""
    return states + scatter_tokens(torch.zeros_like(states), mask[..., None], features)


class Windows(torch.overrides.TorchFunctionMode):
    """Attention within square windows of one image, as one batch of equal, padded windows.

    The model loops over windows, whose number follows the values in its grid.
    """

    def __init__(self, pixels: Tensor, grid: Tensor, config: Any) -> None:
        super().__init__()
        count, merge = pixels.shape[0], config.spatial_merge_size
        side, patches = config.window_size // merge // config.patch_size, merge * merge
        height, width = grid[0, 1] // merge, grid[0, 2] // merge
        across, down = (width + side - 1) // side, (height + side - 1) // side
        tokens = torch.arange(count // patches)
        row, column = tokens // width, tokens % width
        window = row // side * across + column // side
        places, self.order = (window * side * side + row % side * side + column % side).sort()
        """The tokens in the order of their windows, which the model puts them in."""
        self._places = (places[:, None] * patches + torch.arange(patches)).flatten()
        windows, size = (across * down).item(), side * side * patches
        torch._check(windows >= 1)
        table = torch.full((windows * size,), -1).scatter(0, self._places, torch.arange(count))
        self._table = table.view(windows, size)
        self.boundaries = torch.arange(2) * count
        """Stands for the windows' boundaries. A layer that is given it attends within windows."""
        self._is_windowed = False

    def watch(self, layer: object, args: object, kwargs: dict[str, Any]) -> None:
        """A hook for before each layer's call."""
        if "cu_seqlens" in kwargs:
            self._is_windowed = kwargs["cu_seqlens"] is self.boundaries

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if func is not torch.nn.functional.scaled_dot_product_attention or not self._is_windowed:
            return func(*args, **kwargs or {})
        patches, mask = self._table.clamp(min=0), (self._table >= 0)[:, None, None]
        by_window = (x[0].transpose(0, 1)[patches].transpose(1, 2) for x in args)
        result = func(*by_window, **kwargs | {"attn_mask": mask})
        return result.transpose(1, 2).flatten(0, 1)[self._places].transpose(0, 1)[None]


@contextlib.contextmanager
def one_image(tower: Any, pixels: Tensor, grid: Tensor | None) -> Iterator[dict[str, Tensor]]:
    """Patch a trace of a vision tower. Yields what transformers lets a caller compute for it."""
    precomputed: dict[str, Tensor] = {}
    with contextlib.ExitStack() as patches:
        if is_traced(pixels):
            patches.enter_context(OneImage())
        if grid is not None and is_traced(pixels):
            precomputed["cu_seqlens"] = torch.arange(2) * pixels.shape[0]  # an image is one frame
            if "get_vision_window_index" in vars(sys.modules[type(tower).__module__]):
                windows = Windows(pixels, grid, tower.config)
                precomputed["window_index"] = windows.order
                precomputed["cu_window_seqlens"] = windows.boundaries
                for layer in tower.modules():
                    hook = layer.register_forward_pre_hook(windows.watch, with_kwargs=True)
                    patches.enter_context(hook)
                patches.enter_context(windows)
        yield precomputed
