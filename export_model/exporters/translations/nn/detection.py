"""The ops that the patches of torchvision's detectors call."""

from __future__ import annotations

import math

import onnx_ir as ir
import torch
from onnxscript import opset18 as op
from torch import Tensor

from export_model.exporters.translations.deferred import lowers
from export_model.exporters.translations.tables import composite, define_op, translates
from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.composite_ops import define

_ZERO = ir.tensor([0], q.INT64)


def _eager_nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    kept = [torch.zeros(0, dtype=torch.int64)]
    for row in scores:
        members = (row > -math.inf).nonzero()[:, 0]
        kept.append(members[torch.ops.torchvision.nms(boxes[members], row[members], iou_threshold)])
    return torch.cat(kept)


def _fake_nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


nms_by_class = define_op(
    "nms_by_class(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor",
    _eager_nms,
    _fake_nms,
)
"""Gives the indices of the kept boxes, class by class.

The scores are [classes, boxes], with -inf where a box is not of that class.
"""


@translates(nms_by_class)
def _translate_nms(boxes: ir.Value, scores: ir.Value, iou_threshold: float) -> ir.Value:
    selected = op.NonMaxSuppression(
        op.Unsqueeze(boxes, [0]),
        op.Unsqueeze(scores, [0]),
        [2**31 - 1],
        [iou_threshold],
        [-math.inf],
    )
    return op.Gather(selected, 2, axis=1)


def _eager_pool(x: Tensor, rois: Tensor, size: list[int], scale: float) -> Tensor:
    pooled: Tensor = torch.ops.torchvision.roi_pool(x, rois, scale, *size)[0]
    return pooled


def _fake_pool(x: Tensor, rois: Tensor, size: list[int], scale: float) -> Tensor:
    return x.new_empty(rois.shape[0], x.shape[1], *size)


max_roi_pool = define_op(
    "max_roi_pool(Tensor x, Tensor rois, int[] size, float scale) -> Tensor",
    _eager_pool,
    _fake_pool,
)


@translates(max_roi_pool)
def _translate_pool(x: ir.Value, rois: ir.Value, size: list[int], scale: float) -> ir.Value:
    return op.MaxRoiPool(x, rois, pooled_shape=size, spatial_scale=scale)


def _eager_peaks(heatmaps: Tensor, sizes: Tensor) -> Tensor:
    peaks = _fake_peaks(heatmaps, sizes)
    for index, size in enumerate(sizes.tolist()):
        resized = torch.nn.functional.interpolate(heatmaps[index, None], size, mode="bicubic")
        peaks[index] = resized[0].flatten(1).argmax(1)
    return peaks


def _fake_peaks(heatmaps: Tensor, sizes: Tensor) -> Tensor:
    return sizes.new_empty(heatmaps.shape[:2])


heatmap_peaks = define_op(
    "heatmap_peaks(Tensor heatmaps, Tensor sizes) -> Tensor", _eager_peaks, _fake_peaks
)
"""Gives the flat position of each heatmap's peak, after bicubic resizing to its box's size.

The heatmaps are [boxes, keypoints, height, width], and the sizes are [boxes, 2].
"""


@translates(heatmap_peaks)
def _translate_peaks(heatmaps: ir.Value, sizes: ir.Value) -> ir.Value:
    return composite.HeatmapPeaks(heatmaps, sizes)


@lowers(define("HeatmapPeaks", "heatmaps sizes#", floats="", ints=""))
def _lower_peaks(b: Builder, node: ir.Node) -> ir.Value:
    """Loop over the boxes, since each has its own size. A Scan would fail if there is none."""
    heatmaps, sizes = q.operands(node)
    keypoints = (q.dims(heatmaps) or [])[1]

    def step(b: Builder, peaks: ir.Value) -> list[ir.Value]:
        index = b.Shape(peaks, end=1)
        size = b.Concat(b.const([1, keypoints]), b.Gather(sizes, b.Squeeze(index)), axis=0)
        resized = b.Resize(b.Gather(heatmaps, index), None, None, size, mode="cubic")
        found = b.ArgMax(b.Reshape(resized, [1, keypoints, -1]), axis=2, keepdims=0)
        return [typed_like(b.Concat(peaks, found, axis=0), peaks)]

    count = b.Shape(heatmaps, end=1)
    none = b.Slice(b.ConstantOfShape(b.Shape(heatmaps, end=2), value=_ZERO), [0], [0], [0])
    return b.repeat(b.Squeeze(count), step, typed_like(none, none, [None, keypoints]))[0]
