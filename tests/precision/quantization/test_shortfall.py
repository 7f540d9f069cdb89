"""The note that says why little of a model is quantized."""

import numpy as np
import onnx_ir as ir
import pytest
from helpers import feeds, parse

import export_model


def report_of(model, folder, **options):
    ir.save(model, folder / "in.onnx")
    samples = [tuple(feeds(model).values())]
    options = {"int8": "int4" not in options, "processor": "vnni", "validate": False} | options
    export_model.optimize(folder / "in.onnx", folder / "out", samples=samples, **options)
    return export_model.read_report(folder / "out")


def note_of(report):
    (note,) = (note for note in report.notes if note.startswith(("Only", "Nothing")))
    return note


def test_each_cause_has_its_share_of_the_arithmetic(tmp_path):
    model = parse(
        """(float[1,256,256] x) => (float[1,256,256] a, float[1,256,512] b, float[1,768,256] c,
                float[1,256,256] d, float[1,256,1024] e, float[1,256,256] f) {
            [kept] a = MatMul(x, w)
            wide = DequantizeLinear(bytes, scale)  b = MatMul(x, wide)
            c = ConvTranspose(x, k)
            d = MatMul(x, x)
            e = MatMul(x, v)
            angle = MatMul(x, u)  f = Sin(angle) }""",
        **{"w": (256, 256), "k": (256, 768, 1), "v": (256, 1024), "u": (256, 256)},
        bytes=np.random.default_rng(0).integers(-99, 99, (256, 512), np.int8),
        scale=np.float32(0.01),
    )
    report = report_of(model, tmp_path, keep_fp32=["kept"], min_snr=70)
    twelfths = {"accuracy": 4, "no kernel": 3, "already quantized": 2}
    twelfths |= {"pinned": 1, "no weights": 1, "exact": 1}
    assert report.precision.shortfall == pytest.approx({x: n / 12 for x, n in twelfths.items()})
    assert note_of(report).startswith(
        "Only 0% of the arithmetic is int8: 33% would lose too much accuracy, 25% has no such"
    )
    assert note_of(report).endswith("A lower --min-snr may allow more.")


def test_a_lower_threshold_is_not_advised_where_it_would_not_help(tmp_path):
    model = parse(
        """(float[1,2,96,8] x) => (float[1,2,96,8] y) {
            a = MatMul(x, w)  t = Transpose<perm=[0,1,3,2]>(x)
            s = MatMul(a, t)  p = Softmax(s)  y = MatMul(p, x) }""",
        w=(8, 8),
    )
    report = report_of(model, tmp_path)
    assert report.precision.shortfall == pytest.approx({"attention": 0.96, "not faster": 0.04})
    assert "--min-snr" not in note_of(report)


def test_int4_gives_shares_of_the_weights(tmp_path):
    model = parse(
        "(float[16,64] x) => (float[16,96] y) { a = MatMul(x, w)  y = MatMul(a, v) }",
        w=(64, 48),
        v=(48, 96),
    )
    report = report_of(model, tmp_path, int4=True)
    assert report.precision.shortfall == pytest.approx({"no kernel": 0.6, "accuracy": 0.4})
    assert note_of(report).startswith("Only 0% of the weights have 4 bits: 60% has no such kernel")
