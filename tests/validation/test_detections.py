"""Detections are compared as sets. Near ties may change them, and nothing else may."""

import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import parse, run

import export_model
from export_model.data.cases import read_cases
from export_model.graph import query as q
from export_model.graph.analysis import detectors
from export_model.graph.builder import Builder, begin_edit, redirect
from export_model.passes.cleanup.reshapes import SimplifyReshapes
from export_model.precision.lookup import emulation_for
from export_model.providers.lookup import host
from export_model.validation.checks import ProvidersToCheck, run_checks
from export_model.validation.criteria import Criteria
from export_model.validation.detections import fault_without_detections

LOW_PRECISION = Criteria(min_psnr=35, min_snr=30)
HEAD = """(float[anchors,32] x) => (float[n,4] boxes, float[n] scores, int64[n] labels,
                                float[n,8,8] masks) {
    linear = MatMul(x, w)
    hidden = Tanh(linear)
    logits = MatMul(hidden, w_class)
    probabilities = Sigmoid(logits)
    best = ReduceMax<keepdims=0>(probabilities, one)
    classes = ArgMax<axis=1, keepdims=0>(probabilities)
    centers = MatMul(hidden, w_box)
    candidates = Add(centers, extents)
    batch_boxes = Unsqueeze(candidates, zero)
    batch_scores = Unsqueeze(best, zero_one)
    selected = NonMaxSuppression(batch_boxes, batch_scores, most, iou, threshold)
    kept = Gather<axis=1>(selected, two)
    boxes = Gather(candidates, kept)
    scores = Gather(best, kept)
    labels = Gather(classes, kept)
    features = Gather(hidden, kept)
    flat = MatMul(features, w_mask)
    square = Reshape(flat, mask_shape)
    masks = Sigmoid(square)
}"""


def head(threshold=0.7):
    rng = np.random.default_rng(0)
    w, w_class, w_box, w_mask = (
        rng.standard_normal(shape, np.float32) / 8
        for shape in [(32, 64), (64, 3), (64, 2), (64, 64)]
    )
    return parse(
        HEAD,
        w=w,
        w_class=2 * w_class,
        w_box=np.tile(100 * w_box, 2),
        w_mask=3 * w_mask,
        extents=np.float32([200, 200, 260, 250]),
        iou=np.float32([0.5]),
        threshold=np.float32([threshold]),
        most=[300],
        zero=[0],
        one=[1],
        two=2,
        zero_one=[0, 1],
        mask_shape=[-1, 8, 8],
    )


def anchors(seed, count=400):
    return {"x": np.random.default_rng(seed).standard_normal((count, 32), np.float32)}


def optimized(model, folder, samples=3, **options):
    onnx.save(ir.to_proto(model), folder / "in.onnx")
    given = [anchors(seed) for seed in range(samples)]
    export_model.optimize(folder / "in.onnx", folder / "out", samples=given, **options)
    return folder / "out"


def iou(first, second):
    starts = np.maximum(first[:, None, :2], second[:, :2])
    common = (np.minimum(first[:, None, 2:], second[:, 2:]) - starts).clip(0).prod(-1)
    areas = [(x[:, 2:] - x[:, :2]).prod(-1) for x in (first, second)]
    return common / (areas[0][:, None] + areas[1] - common)


def share_found(folder, inputs):
    """Of the original's detections, by IoU and label, and not through the code under test."""
    (boxes, _, labels, _), (ours, _, our_labels, _) = (
        run(model, inputs) for model in (head(), folder / "model.onnx")
    )
    return ((iou(boxes, ours) > 0.9) & (labels[:, None] == our_labels)).any(1).mean()


@pytest.fixture(scope="module")
def in_fp16(tmp_path_factory):
    return optimized(head(), tmp_path_factory.mktemp("head"), fp16=True)


def verdict_after(edit, folder, tmp_path):
    """Validate a damaged copy on its first saved case, as `validate` does but for the checksums."""
    shutil.copytree(folder, copy := tmp_path / "copy")
    model = ir.load(copy / "model.onnx")
    begin_edit(model)
    edit(model)
    onnx.save(ir.to_proto(model), copy / "model.onnx")
    cases = read_cases(copy, export_model.read_report(copy))[:1]
    to_check = ProvidersToCheck([host()], host(), emulation_for)
    return run_checks(copy / "model.onnx", cases, LOW_PRECISION, to_check).validation(cases)


def changing(index, change):
    """Edit an operand of NMS or, with None, its result."""

    def edit(model):
        (node,) = detectors.selections(model.graph)
        value = node.outputs[0] if index is None else node.inputs[index]
        uses = list(value.uses()) if index is None else [(node, index)]
        redirect(value, change(Builder(node, after=index is None), value), uses)

    return edit


def one_output(name, change):
    def edit(model):
        index = [x.name for x in model.graph.outputs].index(name)
        old = model.graph.outputs[index]
        b = Builder.at_end(model.graph, "damage")
        first = change(b, b.Slice(old, [0], [1]))
        new = b.Concat(first, b.Slice(old, [1], [9999]), axis=0)
        old.name, new.name = b.name(), name
        model.graph.outputs[index] = new

    return edit


def without_best_score(b, scores):
    return b.Where(b.Less(scores, b.ReduceMax(scores)), scores, b.Mul(scores, 0.5))


DAMAGES = {
    "the worst first": changing(None, lambda b, x: b.Slice(x, [-1], [-9999], [0], [-1])),
    "a missing box": changing(None, lambda b, x: b.Slice(x, [1], [9999])),
    "a box twice": changing(None, lambda b, x: b.Concat(x, b.Slice(x, [0], [1]), axis=0)),
    "a lost score": changing(1, without_best_score),
    "lower scores": changing(1, lambda b, x: b.Mul(x, 0.93)),
    "another IoU": changing(3, lambda b, x: b.const(np.float32([0.47]))),
    "another threshold": changing(4, lambda b, x: b.const(np.float32([0.76]))),
    "a wrong label": one_output("labels", lambda b, x: b.Add(x, 1)),
    "a wrong score": one_output("scores", lambda b, x: b.Sub(x, 0.1)),
    "a shifted box": one_output("boxes", lambda b, x: b.Add(x, 8.0)),
    "a shifted mask": one_output("masks", lambda b, x: b.Gather(x, np.roll(range(8), 1), axis=2)),
}


def test_fp16_keeps_the_detections(in_fp16):
    saved = ir.load(in_fp16 / "model.onnx")
    assert {x.outputs[0].dtype for x in saved.graph if x.op_type == "MatMul"} == {q.FLOAT16}
    assert share_found(in_fp16, anchors(50, 1000)) > 0.95
    assert export_model.validate(in_fp16).passed


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (i % 3 > 0)) for i, x in enumerate(DAMAGES)]
)
def test_a_damaged_detector_fails(in_fp16, tmp_path, name):
    assert not verdict_after(DAMAGES[name], in_fp16, tmp_path).passed


def test_near_ties_may_change_the_detections(in_fp16, tmp_path):
    noise = 1 + 0.01 * np.random.default_rng(0).standard_normal(400, np.float32)
    validation = verdict_after(changing(1, lambda b, x: b.Mul(x, noise)), in_fp16, tmp_path)
    assert 0.8 < share_found(tmp_path / "copy", anchors(0)) < 1
    assert validation.passed and "Near ties changed" in validation.notes[0]


@pytest.mark.slow
def test_int8_keeps_the_detections(tmp_path):
    folder = optimized(head(), tmp_path, samples=6, int8=True)
    assert any(
        x.dtype == q.INT8 for x in ir.load(folder / "model.onnx").graph.initializers.values()
    )
    assert share_found(folder, anchors(50, 1000)) > 0.85
    assert export_model.validate(folder).passed
    given = {"model": tmp_path / "in.onnx", "samples": [anchors(seed) for seed in range(60, 64)]}
    validation = export_model.validate(folder, **given)
    assert validation.passed and "Near ties changed" in validation.notes[0]
    with pytest.raises(export_model.InputError, match="detects nothing"):
        export_model.validate(folder, **given | {"samples": [{"x": 0.01 * anchors(0)["x"]}]})


def test_samples_without_a_detection_are_refused_beside_a_dense_output(tmp_path):
    model = head(threshold=1)
    model.graph.outputs.append(next(x for x in q.all_values(model) if x.name == "best"))
    with pytest.raises(export_model.InputError, match="detects nothing"):
        optimized(model, tmp_path, samples=1)


def test_a_graph_that_cannot_give_an_empty_result_is_found():
    broken = head()
    assert not fault_without_detections(head(), broken, anchors(0))
    broken.graph.initializers["mask_shape"].const_value = ir.tensor([0, -1, 8], q.INT64)
    assert "Reshape" in fault_without_detections(head(), broken, anchors(0))


def test_a_reshape_of_no_boxes_still_runs():
    model = parse(
        """(float[a] scores, float[a,w] x) => (float[n,1,w] y) {
            is_kept = Greater(scores, limit)
            rows = Compress<axis=0>(x, is_kept)
            column = Unsqueeze(rows, two)
            flat = Squeeze(column, two)
            y = Unsqueeze(flat, one)
        }""",
        limit=np.float32(9),
        one=[1],
        two=[2],
    )
    for value in q.all_values(model):
        if value.name in ("rows", "column", "flat"):
            value.shape = ir.Shape(["n", "w", 1][: len(value.shape)])
    SimplifyReshapes()(model)
    (y,) = run(model, {"scores": np.zeros(3, "f"), "x": np.zeros((3, 5), "f")})
    assert y.shape == (0, 1, 5)


@pytest.mark.slow
def test_a_head_without_nms_is_compared_as_a_set_too(tmp_path):
    model = parse(
        """(float[400,32] x) => (float[100,4] boxes, float[100] scores) {
            linear = MatMul(x, w)
            hidden = Tanh(linear)
            logits = MatMul(hidden, w_score)
            top, chosen = TopK(logits, count)
            scores = Sigmoid(top)
            centers = MatMul(hidden, w_box)
            candidates = Add(centers, extents)
            boxes = Gather(candidates, chosen)
        }""",
        w=q.read(head().graph.initializers["w"].const_value),
        w_box=q.read(head().graph.initializers["w_box"].const_value),
        w_score=np.random.default_rng(1).standard_normal(64, np.float32) / 4,
        extents=np.float32([200, 200, 260, 250]),
        count=[100],
    )
    folder = optimized(model, tmp_path, fp16=True)
    assert not export_model.read_report(folder).precision.repairs
    (boxes, _), (ours, _) = (run(x, anchors(50)) for x in (model, folder / "model.onnx"))
    assert (iou(boxes, ours) > 0.95).any(1).mean() > 0.95


def table(count=200):
    """Rows of [image, x1, y1, x2, y2, label, score], as YOLO's exporters write them."""
    rng = np.random.default_rng(0)
    starts, labels = rng.uniform(0, 600, (count, 2)), rng.integers(70, 80, (count, 1))
    ends, scores = starts + rng.uniform(20, 200, (count, 2)), rng.uniform(0.3, 1, (count, 1))
    scores = -np.sort(-scores, axis=0)
    return np.hstack([np.zeros((count, 1)), starts, ends, labels, scores]).astype("f")


def swapped(rows):
    """Swap each two neighbours, as a small change in their scores does."""
    return rows[np.arange(len(rows)) ^ 1]


def passes(actual, expected):
    criteria = Criteria(min_psnr=35, min_snr=30, detections=[list(expected)])
    return all(result.passed for result in criteria.compare_all(actual, expected))


@pytest.mark.parametrize(("column", "error"), [(0, 1), (1, 20), (5, 1), (6, 0.1)])
def test_one_wrong_value_in_a_table_of_detections_fails(column, error):
    expected = table()
    actual = np.hstack([swapped(expected)[:, :6], expected[:, 6:]])
    assert passes({"y": actual}, {"y": expected})
    actual[7, column] += error
    assert not passes({"y": actual}, {"y": expected})


def test_a_detection_stays_with_its_image_and_its_label():
    boxes, labels = table()[:, 1:5].reshape(2, 100, 4), np.arange(200).reshape(2, 100)
    expected = {"labels": labels, "boxes": boxes, "scores": table()[:, 6].reshape(2, 100)}
    moved = {name: swapped(expected[name].swapaxes(0, 1)).swapaxes(0, 1) for name in expected}
    assert passes(moved | {"scores": expected["scores"]}, expected)
    assert not passes(expected | {"boxes": moved["boxes"]}, expected)
    assert not passes({name: x[::-1] for name, x in expected.items()}, expected)


def test_detections_must_be_sorted_by_their_own_scores():
    expected = table()
    assert not passes({"y": swapped(expected)}, {"y": expected})
    expected[:, 6] = expected[::2, 6].repeat(2)
    assert passes({"y": swapped(expected)}, {"y": expected})


@pytest.mark.parametrize(
    "expected",
    [table()[:, 1:5], np.arange(200) % 7 == 0, table()[:, 1:5].reshape(200, 1, 2, 2)],
    ids=["boxes", "a mask of the kept boxes", "crops"],
)
def test_rows_without_a_score_keep_their_order(expected):
    assert passes({"y": expected.copy()}, {"y": expected})
    assert not passes({"y": swapped(expected)}, {"y": expected})
    assert not passes({"y": expected[:0]}, {"y": expected})


def test_ties_may_not_change_many_detections():
    criteria, expected = Criteria(min_psnr=35, min_snr=30, detections=[["y"]]), table()

    def passes_with(count):
        (result,) = criteria.compare_all({"y": expected[:count]}, {"y": expected})
        assert result.problem == f"has {count} detections in place of 200"
        return criteria.judge_count(result).passed

    assert passes_with(190) and not passes_with(140)
