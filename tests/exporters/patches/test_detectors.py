"""torchvision's NMS and detectors. `make test-torchvision` installs it and runs these."""

import importlib.util

import numpy as np
import pytest
import tiny_detectors
import torch
from helpers import Function, answer, assert_close, exported, run
from tiny_detectors import image
from torch.export import Dim

import export_model
from export_model.exporters.near_ties import FollowTies
from export_model.exporters.patches.detectors import patched_torchvision

pytestmark = [
    pytest.mark.torchvision,
    pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision"),
]
SIZES = ([{1: Dim("height"), 2: Dim("width")}],)
exhaustive = pytest.mark.exhaustive


def boxes(count):
    corners = torch.rand(count, 2) * 200
    return torch.cat([corners, corners + 20 + torch.rand(count, 2) * 80], 1)


def test_a_score_filter_and_batched_nms_are_right_for_any_number_of_boxes(tmp_path):
    from torchvision.ops import batched_nms

    def detect(boxes, probabilities):
        scores, labels = probabilities.max(1)
        boxes, scores, labels = (x[scores > 0.8] for x in (boxes, scores, labels))
        return boxes[batched_nms(boxes, scores, labels, 0.4)]

    shapes = ({0: Dim("n")},) * 2
    call = exported(detect, (boxes(30), torch.rand(30, 3)), tmp_path, dynamic_shapes=shapes)
    assert not call.report.conditions
    for count, most in [(1, 1), (300, 1), (4000, 1), (50, 0.5)]:
        candidates, probabilities = boxes(count), most * torch.rand(count, 3)
        candidates[::7] = candidates[::7].roll(2, 1)  # with swapped corners
        expected = detect(candidates, probabilities)
        np.testing.assert_array_equal(call(candidates, probabilities), expected)


@pytest.mark.parametrize("is_scripted", [False, True])
def test_swapped_corners_overlap_nothing_in_the_op_itself(is_scripted, tmp_path):
    import torchvision  # noqa: F401

    def kept(boxes, scores):
        return torch.ops.torchvision.nms(boxes, scores, 0.5)

    function = torch.jit.script(kept) if is_scripted else Function(kept)
    shapes = ({0: Dim("n")},) * 2
    inputs = boxes(30), torch.rand(30)
    assert export_model.export(function, inputs, tmp_path, dynamic_shapes=shapes).passed
    pair = np.float32([[10, 10, 50, 50], [50, 10, 10, 50]])
    assert answer(tmp_path / "model.onnx", pair, np.float32([0.9, 0.8])).tolist() == [0, 1]


def test_equal_scores_of_many_boxes_come_in_a_stable_sorts_order():
    from torchvision.ops import batched_nms

    arguments = boxes(1500), torch.randint(3, (1500,)).float(), torch.randint(5, (1500,)), 0.5
    with FollowTies([]):
        expected = batched_nms(*arguments)
    with patched_torchvision():
        assert torch.equal(batched_nms(*arguments), expected)


@pytest.mark.parametrize("name", ["roi_pool", "roi_align"])
def test_the_crops_of_kept_boxes_can_be_the_only_output(name, tmp_path):
    from torchvision import ops

    def crop(features, boxes, scores):
        boxes, scores = boxes[scores > 0.5], scores[scores > 0.5]
        return getattr(ops, name)(features, [boxes[ops.nms(boxes, scores, 0.5)]], (2, 3), 1 / 16)

    call = exported(crop, (torch.randn(1, 2, 16, 16), boxes(30), torch.rand(30)), tmp_path)
    for most in (1, 0.5):
        inputs = torch.randn(1, 2, 16, 16), boxes(30), most * torch.rand(30)
        assert_close(call(*inputs), crop(*inputs), 1e-5)


def test_probes_do_not_crash_torchvisions_kernels(tmp_path):
    from torchvision import ops

    def sample(x, offsets, weight, rois):
        return ops.roi_align(ops.deform_conv2d(x, offsets, weight, padding=1), rois, 2, 1 / 32)

    def inputs():
        rois = torch.cat([torch.arange(20)[:, None] % 2, boxes(20)], 1)
        return torch.randn(2, 2, 8, 8), torch.randn(2, 18, 8, 8), torch.randn(3, 2, 3, 3), rois

    call, fresh = exported(sample, inputs(), tmp_path), inputs()
    assert_close(call(*fresh), sample(*fresh), 1e-5)


@pytest.mark.parametrize("uses_len", [True, False])
def test_a_branch_on_the_number_of_boxes_is_to_be_left_out(uses_len, tmp_path):
    def detect(boxes):
        boxes = boxes[boxes[:, 0] > 50]
        if uses_len:
            return boxes if len(boxes) == 0 else boxes + 1
        return boxes if boxes.numel() == 0 else boxes + 1

    with pytest.raises(export_model.ExportError, match="no rows, leave it out"):
        exported(detect, (boxes(30),), tmp_path)


@pytest.mark.parametrize("name", ["MaskRCNN", "KeypointRCNN"])
def test_the_patches_give_what_torchvision_gives(name):
    model, images = tiny_detectors.detector(name), [image(1), image(2, 120, 70)]
    with torch.no_grad():
        expected = model(images)
        with patched_torchvision():
            actual = model(images)
    for ours, theirs in zip(actual, expected, strict=True):
        assert len(theirs["boxes"]) > 3
        for key in theirs:
            assert_close(ours[key], theirs[key], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "MaskRCNN",
        *(
            pytest.param(name, marks=exhaustive)
            for name in ("FasterRCNN", "KeypointRCNN", "RetinaNet", "FCOS", "SSD")
        ),
    ],
)
def test_a_detector_is_right_at_other_sizes(name, tmp_path):
    model = tiny_detectors.detector(name)
    call = exported(model, ([image(0)],), tmp_path, dynamic_shapes=SIZES)
    assert all(getattr(layer, "map_levels", None) is None for layer in model.modules())
    counts = []
    for pixels in (image(11, 131, 77), image(12, 60, 200), 0.44 + 0.02 * torch.rand(3, 80, 100)):
        with torch.no_grad():
            (expected,) = model([pixels])
        for ours, theirs in zip(call(pixels), expected.values(), strict=True):
            assert_close(ours, theirs, 1e-4)
        counts.append(len(expected["boxes"]))
    assert sum(counts) > 10 and (name != "MaskRCNN" or counts[-1] == 0)


@pytest.mark.slow
@exhaustive
@pytest.mark.parametrize("scheme", ["fp16", "int8"])
def test_mask_rcnn_finds_the_same_objects_in_a_lower_precision(scheme, tmp_path):
    from torchvision.ops import box_iou

    model, found = tiny_detectors.detector("MaskRCNN"), []
    export_model.export(model, ([image(0)],), tmp_path, dynamic_shapes=SIZES, **{scheme: True})
    for pixels in (image(seed, 90, 120) for seed in range(20, 28)):
        with torch.no_grad():
            (expected,) = model([pixels])
        ours, labels, _, _ = map(
            torch.tensor, run(tmp_path / "model.onnx", {"images_0": pixels.numpy()})
        )
        is_same = (box_iou(expected["boxes"], ours) > 0.9) & (expected["labels"][:, None] == labels)
        found += is_same.any(1).tolist()
    assert len(found) > 50 and np.mean(found) > 0.9


@pytest.mark.slow
@exhaustive
def test_torchscripts_mask_rcnn_is_optimized_with_its_ifs_and_loops(tmp_path):
    model, file = tiny_detectors.detector("MaskRCNN"), tmp_path / "theirs.onnx"
    axes = {"input_names": ["image"], "dynamic_axes": {"image": {1: "height", 2: "width"}}}
    torch.onnx.export(model, ([image(0)],), file, dynamo=False, opset_version=11, **axes)
    samples = [{"image": image(seed).numpy()} for seed in range(3)]
    report = export_model.optimize(file, tmp_path / "out", samples=samples, fp16=True)
    assert report.precision.fp16_share > 0.9
    inputs = {"image": image(11, 131, 77).numpy()}
    (boxes, *_, masks), (ours, *_) = (run(x, inputs) for x in (file, tmp_path / "out/model.onnx"))
    assert masks.any() and (np.abs(boxes[:, None] - ours).max(2).min(1) < 1).mean() > 0.8
