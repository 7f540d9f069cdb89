"""Files as other exporters write them, and one check that `optimize` keeps what they compute."""

import numpy as np
import onnx
import onnxruntime as ort
from helpers import run, snr

import export_model


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def graph(text, opset=17, **weights):
    """A model from ONNX text, with no shapes inside. A weight is an array, or a shape."""
    domains = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3'
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{domains}]> g {text}")
    for seed, (name, data) in enumerate(weights.items()):
        array = noise(*data, seed=seed) if isinstance(data, tuple) else np.asarray(data)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def declare(port, *dims):
    """Give an input or output any sizes or names, which ONNX text could not spell."""
    port.CopyFrom(
        onnx.helper.make_tensor_value_info(port.name, port.type.tensor_type.elem_type, dims)
    )


def optimized(model, folder, *feeds, samples=1, db=90, as_users_run_it=False, **options):
    """Optimize with the first feeds as samples. On all, the file and `load` match the original."""
    original, out = folder / "theirs.onnx", folder / "out"
    onnx.save(model, original)
    report = export_model.optimize(original, out, samples=feeds[:samples], **options)
    session, loaded = ort.InferenceSession(out / "model.onnx"), export_model.load(out, "cpu")
    for feed in feeds:
        theirs = ort.InferenceSession(original) if as_users_run_it else None
        expected = theirs.run(None, feed) if theirs else run(original, feed)
        assert_same(session.run(None, feed), expected, db)
        assert_same(list(loaded(feed).values()), expected, db)
    return report


def assert_same(actual, expected, db):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, db)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(np.array([*actual.values()]), np.array([*expected.values()]), db)
    elif not np.array_equal(actual, expected):
        assert expected.dtype.kind == "f"
        assert snr(actual, expected) >= db
