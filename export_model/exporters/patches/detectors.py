"""Traceable forms of the steps in torchvision's detectors that loop over boxes or count them.

They follow torchvision's eager code, and not its branches for TorchScript's tracer, which round
sizes differently.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from export_model.exporters.patches.builtin_functions import patched, symbolic_len
from export_model.exporters.state.preserving import preserved
from export_model.exporters.torch_internals import DispatchMode
from export_model.exporters.translations.nn.detection import (
    heatmap_peaks,
    max_roi_pool,
    nms_by_class,
)
from export_model.exporters.translations.shapes import is_symbolic
from export_model.exporters.translations.tables import REPLACEMENTS
from export_model.patching import wrapped_in_this_thread, wrapped_under_any_name

_MOST_BOXES_WITH_OFFSETS = 1000
"""Up to this many boxes, `batched_nms` keeps classes apart by adding an offset to their boxes."""
_CUBIC = -0.75
_ROI_OPS = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
_MOST_SAMPLING_POINTS = 2**24


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return _suppress(boxes, scores, scores.new_ones(1, 1, dtype=torch.bool), iou_threshold)


def _batched_nms(
    _: object, boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float
) -> Tensor:
    """Round as torchvision does at any number of boxes, and so decide close cases as it does."""
    has_offsets = torch.scalar_tensor(boxes.shape[0], dtype=torch.int64) <= _MOST_BOXES_WITH_OFFSETS
    largest = torch.cat([boxes.flatten(), boxes.new_full((1,), torch.finfo(boxes.dtype).min)]).max()
    boxes = boxes + (idxs.to(boxes.dtype) * (largest + 1) * has_offsets)[:, None]
    classes = idxs.long() * ~has_offsets
    members = torch.unique(classes)[:, None] == classes[None]
    kept = _suppress(boxes, scores, members, iou_threshold).sort().values
    return kept[scores[kept].sort(descending=True, stable=True).indices]


def _suppress(boxes: Tensor, scores: Tensor, members: Tensor, iou_threshold: float) -> Tensor:
    # In torchvision, a box with swapped corners overlaps nothing. ONNX would swap them back.
    starts, ends = boxes[:, :2].float(), boxes[:, 2:].float()
    boxes = torch.cat([starts, torch.maximum(starts, ends)], 1)
    scores = scores.float().clamp(min=torch.finfo(torch.float32).min)
    by_class = torch.where(members, scores[None], -torch.inf)
    return nms_by_class(boxes, by_class, min(iou_threshold, 1.0))


def _roi_pool(
    _: object,
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
) -> Tensor:
    """onnxscript's translation does not take the arguments that torchvision's op has."""
    if not isinstance(boxes, Tensor):
        boxes = torch.cat([functional.pad(x, (1, 0), value=i) for i, x in enumerate(boxes)])
    size = [output_size] * 2 if isinstance(output_size, int) else list(output_size)
    return max_roi_pool(input, boxes, size, spatial_scale)


def _new_size(size: Tensor) -> int:
    """Make a computed size a symbol of its own. Each later shape would repeat its formula."""
    symbol = size.long().item()
    torch._check(symbol >= 1)
    return symbol  # type: ignore[return-value]


def _resize_image(
    unpatched: Callable[..., object],
    image: Tensor,
    min_size: int,
    max_size: int,
    target: object = None,
    fixed_size: object = None,
) -> object:
    if target is not None or fixed_size is not None or not any(map(is_symbolic, image.shape)):
        return unpatched(image, min_size, max_size, target, fixed_size)
    height, width = (torch.scalar_tensor(x, dtype=torch.float64) for x in image.shape[-2:])
    # `number / tensor` would multiply by a reciprocal, which rounds differently.
    shorter, longer = (torch.full_like(height, size) for size in (min_size, max_size))
    scale = torch.minimum(shorter / height.minimum(width), longer / height.maximum(width))
    size = [_new_size(height * scale), _new_size(width * scale)]
    return functional.interpolate(image[None], size, mode="bilinear")[0], None


def _batch_images(
    _: object, layer: object, images: list[Tensor], size_divisible: int = 32
) -> Tensor:
    def padded_size(axis: int) -> int:
        sizes = [image.shape[axis] for image in images]
        if not any(map(is_symbolic, sizes)):
            return -(-max(sizes) // size_divisible) * size_divisible
        largest = torch.stack([torch.scalar_tensor(x, dtype=torch.int64) for x in sizes]).max()
        return _new_size((largest + size_divisible - 1) // size_divisible) * size_divisible

    height, width = padded_size(1), padded_size(2)
    pads = ((0, width - image.shape[2], 0, height - image.shape[1]) for image in images)
    return torch.stack([functional.pad(x, pad) for x, pad in zip(images, pads, strict=True)])


def _decode(_: object, coder: Any, codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    decoded: Tensor = coder.decode_single(codes.flatten(1), torch.cat(list(boxes)))
    return decoded.unflatten(1, (decoded.shape[1] // 4, 4))


def _paste_masks(
    _: object, masks: Tensor, boxes: Tensor, img_shape: Sequence[int], padding: int = 1
) -> Tensor:
    """Resize each mask into its box with two MatMuls, where torchvision loops over the boxes."""
    side = masks.shape[-1] + 2 * padding
    centers, halves = (boxes[:, 2:] + boxes[:, :2]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5
    halves = halves * (side / masks.shape[-1])
    first, last = (centers - halves).long(), (centers + halves).long()

    def weights(axis: int, size: int) -> Tensor:
        """Return [boxes, size, side]: bilinear weights inside each box, and zeros outside."""
        pixels = torch.arange(size)[None] - first[:, axis, None]
        length = (last - first + 1)[:, axis, None]
        source = (pixels + 0.5) * (side / length.clamp(min=1)) - 0.5
        distances = source.clamp(0, side - 1)[:, :, None] - torch.arange(side)
        return (1 - distances.abs()).relu() * ((pixels >= 0) & (pixels < length))[:, :, None]

    padded = functional.pad(masks[:, 0], (padding,) * 4)
    rows = torch.bmm(weights(1, img_shape[0]), padded)
    return torch.bmm(rows, weights(0, img_shape[1]).transpose(1, 2))[:, None]


def _heatmaps_to_keypoints(_: object, maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
    extents = (rois[:, 2:] - rois[:, :2]).clamp(min=1)
    sizes = extents.ceil().long()
    peaks = heatmap_peaks(maps, sizes.flip(1))
    row = peaks // sizes[:, :1]
    centers = torch.stack([peaks - row * sizes[:, :1], row], 2) + 0.5
    points = centers * (extents / sizes)[:, None] + rois[:, None, :2]
    across, down = (
        _cubic_weights(centers[:, :, axis] * (side / sizes[:, axis, None]) - 0.5, side)
        for axis, side in enumerate((maps.shape[3], maps.shape[2]))
    )
    scores = ((maps * across[:, :, None]).sum(3) * down).sum(2)
    return functional.pad(points, (0, 1), value=1), scores


def _cubic_weights(positions: Tensor, side: int) -> Tensor:
    """Return what each of `side` samples adds to a bicubic interpolation at these positions."""
    taps = torch.arange(-2, side + 2)
    x = (positions[..., None] - taps).abs().clamp(max=2)
    near = ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1
    weights = torch.where(x <= 1, near, _CUBIC * (((x - 5) * x + 8) * x - 4))
    first, last = (part.sum(-1, keepdim=True) for part in (weights[..., :3], weights[..., -3:]))
    return torch.cat([first, weights[..., 3:-3], last], -1)


@contextlib.contextmanager
def patched_torchvision() -> Iterator[None]:
    """Patch torchvision, if it has been imported."""
    torchvision = sys.modules.get("torchvision")
    with contextlib.ExitStack() as stack:
        if torchvision is not None:
            ops, detection = torchvision.ops, torchvision.models.detection
            nms = torch.ops.torchvision.nms
            stack.enter_context(mock.patch.dict(REPLACEMENTS, {nms: _nms, nms.default: _nms}))
            for function, replacement in (
                (ops.nms, lambda _, *args, **kwargs: _nms(*args, **kwargs)),
                (ops.batched_nms, _batched_nms),
                (ops.roi_pool, _roi_pool),
            ):
                stack.enter_context(wrapped_under_any_name(function, replacement))
            stack.enter_context(patched([(vars(ops.poolers), "len", symbolic_len)]))
            for owner, name, wrapper in (
                (detection.transform, "_resize_image_and_masks", _resize_image),
                (detection.transform.GeneralizedRCNNTransform, "batch_images", _batch_images),
                (detection.transform, "paste_masks_in_image", _paste_masks),
                (detection.roi_heads, "heatmaps_to_keypoints", _heatmaps_to_keypoints),
                (detection._utils.BoxCoder, "decode", _decode),
            ):
                stack.enter_context(wrapped_in_this_thread(owner, name, wrapper))
        yield


class _CheckCoordinates(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        library, _, name = op.name().partition("::")
        if library == "torchvision" and name == "deform_conv2d" and args[2].isnan().any():
            raise ValueError("deform_conv2d was given an offset that is NaN")
        if library == "torchvision" and name in _ROI_OPS:
            _check_rois(name, *args)
        return op(*args, **kwargs or {})


def _check_rois(name: str, images: Tensor, rois: Tensor, scale: float, *options: int) -> None:
    if not rois.isfinite().all():
        raise ValueError(f"{name} was given a box that is not finite")
    if ((rois[:, 0] <= -1) | (rois[:, 0] >= len(images))).any():
        raise ValueError(f"{name} was given a box of an image that is not in the batch")
    is_adaptive = name.endswith("align") and options[2] <= 0
    areas = ((rois[:, 3:] - rois[:, 1:3]) * scale).abs().clamp(min=1).prod(1)
    if is_adaptive and (areas > _MOST_SAMPLING_POINTS).any():
        raise ValueError(f"{name} was given a box of over {_MOST_SAMPLING_POINTS:,} pixels")


def coordinates_checked() -> contextlib.AbstractContextManager[object]:
    """Check coordinates in a reference run. torchvision does not, and crashes on a value probe."""
    return _CheckCoordinates() if "torchvision" in sys.modules else contextlib.nullcontext()


def set_pooling_scales(
    model: torch.nn.Module, call: Callable[[], object], undo: contextlib.ExitStack
) -> None:
    """Call a model whose `MultiScaleRoIAlign` has not yet run. That keeps its first scales."""
    torchvision = sys.modules.get("torchvision")
    pooler = () if torchvision is None else torchvision.ops.MultiScaleRoIAlign
    unset: list[Any] = [x for x in model.modules() if isinstance(x, pooler) and x.scales is None]
    if not unset:
        return
    with torch.no_grad(), preserved(model, weights=True):
        call()
        found = [(x, name, getattr(x, name)) for x in unset for name in ("scales", "map_levels")]
    undo.enter_context(patched((vars(layer), name, value) for layer, name, value in found))
