"""Files as onnxruntime's own optimizer and quantizer write them, and as optimum merges them."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from foreign_graphs import graph, noise, optimized
from helpers import assert_refused, cli
from onnxruntime import quantization

import export_model
from export_model.graph import query as q
from export_model.graph.builder import Builder
from export_model.passes.workarounds import AvoidRuntimeFaults

NETWORK = """(float[b,4,8,8] x) => (float[b,16] y) {
    c = Conv<pads=[1,1,1,1]>(x, k) r = Relu(c) d = Conv(r, j) s = Add(d, r) g = Sigmoid(s) m = Mul(s, g)
    p = GlobalAveragePool(m) f = Flatten(p) h = Gemm(f, w, bias) t = MatMul(h, v)
    mean = ReduceMean<axes=[-1]>(t) e = Sub(t, mean) square = Pow(e, two) variance = ReduceMean<axes=[-1]>(square)
    wider = Add(variance, epsilon) deviation = Sqrt(wider) n = Div(e, deviation) u = Mul(n, gain) y = Add(u, shift) }"""
FEEDS = [{"x": noise(4, 4, 8, 8)}, {"x": noise(1, 4, 8, 8)}]


def network(tmp_path):
    weights = {"k": (16, 4, 3, 3), "j": (16, 16, 1, 1), "w": (16, 16), "v": (16, 16)}
    weights |= {
        "bias": (16,),
        "gain": (16,),
        "shift": (16,),
        "two": np.float32(2),
        "epsilon": np.float32(1e-5),
    }
    model = graph(NETWORK, 14, **weights)
    del model.opset_import[1:]
    onnx.save(model, tmp_path / "plain.onnx")
    return tmp_path / "plain.onnx", tmp_path / "written.onnx"


@pytest.mark.parametrize("level", ["ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL"])
@pytest.mark.parametrize(("scheme", "db"), [({}, 90), ({"fp16": True}, 40)])
def test_a_file_that_its_optimizer_wrote(tmp_path, level, scheme, db):
    """It has contrib ops, blocked layouts, and a LayerNormalization from before opset 17."""
    (plain, written), options = network(tmp_path), ort.SessionOptions()
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(written), 4
    ort.InferenceSession(plain, options)
    report = optimized(onnx.load(written), tmp_path, *FEEDS, db=db, **scheme)
    assert "LayerNormalization" in report.before.ops


def test_its_own_format_is_refused_by_name(tmp_path):
    options, path = ort.SessionOptions(), tmp_path / "model.ort"
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    ort.InferenceSession(network(tmp_path)[0], options)
    assert_refused(cli("optimize", path, "-o", tmp_path / "out"), "onnxruntime's own format")


def test_token_ids_are_guessed_for_a_fused_embedding(tmp_path):
    text = """(int32[batch,sequence] ids) => (float[batch,sequence,8] y) {
        y, ends = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, gain) }"""
    model = graph(text, words=(11, 8), places=(99, 8), gain=(8,))
    optimized(model, tmp_path, {"ids": np.int32([[10, 0, 3]])}, samples=0)


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = iter(FEEDS)

    def get_next(self):
        return next(self.left, None)


def kernels(path):
    """The ops that onnxruntime runs for a file, after its own fusions."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path.with_name("run")), 4
    ort.InferenceSession(path, options)
    nodes = onnx.load(path.with_name("run"), format="protobuf", load_external_data=False).graph.node
    return sorted(x.op_type for x in nodes if x.op_type.endswith(("Conv", "Gemm", "MatMul")))


@pytest.mark.parametrize("form", ["QOperator", "QDQ", "dynamic"])
def test_a_file_that_its_quantizer_wrote(tmp_path, form):
    plain, written = network(tmp_path)
    if form == "dynamic":
        quantization.quantize_dynamic(plain, written)
    else:
        types = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        form = quantization.QuantFormat[form]
        quantization.quantize_static(plain, written, Samples(), form, **types)
    optimized(onnx.load(written), tmp_path, *FEEDS, db=40, as_users_run_it=True)
    assert kernels(tmp_path / "out" / "model.onnx") == kernels(written)


def test_a_weight_that_both_branches_of_a_merged_graph_share_is_quantized(tmp_path):
    text = """(float[b,256] x, bool[1] use_cache) => (float[b,256] y) { y = If(use_cache) <
        then_branch = a () => (float[?,256] t) { t = MatMul(x, w) },
        else_branch = b () => (float[?,256] e) { r = Relu(x) e = MatMul(r, w) }> }"""
    feeds = [{"x": noise(8, 256), "use_cache": np.array([side])} for side in (True, False)]
    report = optimized(graph(text, w=(256, 256)), tmp_path, *feeds, samples=2, db=27, int8=True)
    assert report.after.weight_bytes < 0.6 * report.before.weight_bytes


def dynamically_quantized(tmp_path, depth=12):
    """So deep that one value which is rounded the other way changes all the outputs."""
    layers = (
        f"m{n} = MatMul(h{n}, w{n}) g{n} = Mul(m{n}, gain) h{n + 1} = Sin(g{n})"
        for n in range(depth)
    )
    text = f"(float[b,64] h0) => (float[b,64] h{depth}) {{ {' '.join(layers)} }}"
    weights = {f"w{n}": noise(64, 64, seed=n) / 8 for n in range(depth)}
    onnx.save(graph(text, gain=np.float32(2.5), **weights), tmp_path / "plain.onnx")
    quantization.quantize_dynamic(tmp_path / "plain.onnx", tmp_path / "dynamic.onnx")
    return tmp_path / "dynamic.onnx"


def test_a_tie_in_a_dynamic_quantizer_passes_and_a_small_error_does_not(tmp_path, monkeypatch):
    def rewrite(self, node):
        if node.op_type == "Sin" and not q.made_by(node.inputs[0], "Add"):
            node.replace_input_with(0, Builder(node).Add(node.inputs[0], shift))
            return True
        return False

    monkeypatch.setattr(AvoidRuntimeFaults, "rewrite", rewrite)
    file, samples, shift = dynamically_quantized(tmp_path), [{"h0": noise(64, 64)}], 1e-6
    report = export_model.optimize(file, tmp_path / "out", samples=samples)
    assert any("both files rounding alike" in note for note in report.notes)
    assert export_model.validate(report.folder).passed
    assert export_model.validate(report.folder, samples=[{"h0": noise(50, 64)}], model=file).passed
    shift = 3e-3
    with pytest.raises(export_model.ValidationError):
        export_model.optimize(file, tmp_path / "wrong", samples=samples)
