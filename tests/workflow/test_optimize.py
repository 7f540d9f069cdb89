import huggingface_hub
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import tiny
import torch
from helpers import assert_close, assert_refused, cli, export_json, lowest_psnr, op_counts, run

import export_model
from export_model.exporters.onnx_source import model_name


def saved(tmp_path, text, **weights):
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(x, np.float32), name) for name, x in weights.items()
    )
    onnx.helper.set_model_props(model, {"licence": "MIT"})
    onnx.save(model, tmp_path / "theirs.onnx")
    return tmp_path / "theirs.onnx"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_another_exporters_unet_is_fully_fused(tmp_path, exporter):
    names, path = ["sample", "timestep", "encoder_hidden_states"], tmp_path / "theirs.onnx"
    args = (torch.randn(2, 4, 8, 8), torch.ones(1), torch.randn(2, 5, 32))
    axes = {
        "sample": {0: "batch", 2: "height", 3: "width"},
        "timestep": {},
        "encoder_hidden_states": {0: "batch", 1: "sequence"},
    }
    options = (
        {"dynamo": False, "opset_version": 14, "dynamic_axes": axes}
        if exporter == "torchscript"
        else {}
    )
    torch.onnx.export(
        tiny.conditional_unet(),
        args,
        path,
        input_names=names,
        output_names=["noise"],
        verbose=False,
        **options,
    )
    report = export_model.optimize(
        path, tmp_path / "out", fp16=True, optimize_for="cuda", providers=["cpu"]
    )
    assert [port.name for port in report.inputs + report.outputs] == [*names, "noise"]
    assert (report.tallies()["attentions"], report.tallies()["group norms"]) == ((2, 2), (18, 18))
    assert report.after.transposes == 2
    assert (report.precision.regions[0].kind, report.precision.regions[0].module) == (
        "angle",
        "time_proj",
    )


def test_an_old_opset_is_upgraded_and_metadata_is_kept(tmp_path):
    path = saved(
        tmp_path,
        """<ir_version: 3, opset_import: ["": 9], producer_name: "them"> g (float[batch,3,4] x, float[4,4] w) => (float[] y) {
            a = MatMul(x, w) b = Softmax<axis=1>(a) c = ReduceSum<axes=[2], keepdims=0>(b) y = Unsqueeze<axes=[0]>(c) }""",
        w=np.arange(16).reshape(4, 4) / 16,
    )
    report = export_json("optimize", path, "--shape", "batch=2", "-o", tmp_path / "out")
    model, x = (
        ir.load(tmp_path / "out" / "model.onnx"),
        np.linspace(0, 1, 24, dtype=np.float32).reshape(2, 3, 4),
    )
    assert (model.opset_imports[""], model.metadata_props, model.producer_name) == (
        20,
        {"licence": "MIT"},
        "them",
    )
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": [2, 3, 4]}]
    assert_close(run(tmp_path / "out" / "model.onnx", {"x": x})[0], run(path, {"x": x})[0])


def test_a_loop_and_a_local_function_convert_to_fp16(tmp_path):
    path = saved(
        tmp_path,
        """<ir_version: 10, opset_import: ["": 20, "mine": 1]> g (float[batch,8] x) => (float[batch,8] y) {
            n = Constant<value_int=3>() go = Constant<value=bool {1}>()
            big = Loop(n, go, x) <body = step (int64 i, bool c, float[batch,8] v) => (bool d, float[batch,8] r) {
                d = Identity(c) m = MatMul(v, w) r = Mul(m, gain) }>
            s = Div(big, scale) y = mine.Squash(s) }
        <opset_import: ["": 20], domain: "mine"> Squash (a) => (b) { b = Tanh(a) }""",
        w=np.eye(8),
        gain=100,
        scale=1e6,
    )
    report = export_json("optimize", path, "--fp16", "-o", tmp_path / "out")
    assert "overflow" in {region["kind"] for region in report["precision"]["regions"]}
    assert lowest_psnr(report) > 55
    assert not report["precision"]["repairs"]


def test_an_unknown_op_is_left_alone(tmp_path):
    path = saved(
        tmp_path,
        """<ir_version: 10, opset_import: ["": 20, "mine": 1]> g (float[2,3] x) => (float[2,3] y) {
            a = Transpose(x) b = Transpose(a) c = mine.Mystery<level=3>(b) y = Relu(c) }""",
    )
    assert_refused(cli("optimize", path, "-o", tmp_path / "out"), "Mystery", "--no-validate")
    report = export_json("optimize", path, "--no-validate", "-o", tmp_path / "out")
    assert op_counts(tmp_path / "out") == {"Mystery": 1, "Relu": 1}
    assert report["after"]["uncounted"] == ["mine.Mystery"]


def test_samples_that_cannot_be_guessed_are_asked_for(tmp_path):
    path = saved(
        tmp_path,
        '<ir_version: 10, opset_import: ["": 20]> g (float[6] x, int64[2] size) => (float[] y) { y = Reshape(x, size) }',
    )
    assert_refused(cli("optimize", path, "-o", tmp_path / "out"), "'size'", "--inputs")
    np.savez(tmp_path / "in.npz", x=np.arange(6.0), size=np.array([2, 3], np.int32))
    assert export_json("optimize", path, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out")[
        "samples"
    ] == ["in.npz"]


def test_the_source_file_is_never_replaced(small_export, tmp_path):
    assert_refused(
        cli("optimize", small_export / "model.onnx", "-o", small_export), "holds the original"
    )
    assert export_json("optimize", small_export, "--fp16", "-o", tmp_path / "out")["validation"][
        "passed"
    ]


@pytest.mark.pretrained
def test_a_real_onnx_file_from_the_hub(tmp_path):
    folder = huggingface_hub.snapshot_download(
        "Xenova/all-MiniLM-L6-v2", allow_patterns=["onnx/model.onnx", "tokenizer.json"]
    )
    result = cli("optimize", f"{folder}/onnx/model.onnx", "--fp16", "-o", tmp_path / "out")
    assert result.exit_code == 0, result.stderr
    assert "6 of 6 found" in result.stdout
    assert "tokenizer beside" in result.stdout


HEADER = '<ir_version: 10, opset_import: ["": 20]> g '


@pytest.mark.parametrize("target", ["portable", "cuda"])
def test_an_output_that_is_left_out_stays_out(tmp_path, target):
    text = '(float[3,batch,4] x) => (float[1,batch,2] y) { "", y = LSTM<hidden_size=2>(x, w, r) }'
    path = saved(tmp_path, HEADER + text, w=np.full((1, 8, 4), 0.1), r=np.full((1, 8, 2), 0.2))
    sample = {"x": np.ones((3, 2, 4))}
    export_model.optimize(path, tmp_path / "out", fp16=True, optimize_for=target, samples=[sample])
    (lstm,) = (n for n in ir.load(tmp_path / "out" / "model.onnx").graph if n.op_type == "LSTM")
    assert [bool(value.name) for value in lstm.outputs] == [False, True]


def test_strings_are_saved_without_pickle(tmp_path):
    path = saved(tmp_path, HEADER + "(string[n] x) => (string[n] y) { y = StringConcat(x, x) }")
    export_model.optimize(path, tmp_path / "out", samples=[{"x": np.array(["é", "ab"], object)}])
    assert export_model.validate(tmp_path / "out").passed
    assert list(export_model.load(tmp_path / "out")(x=["c"])["y"]) == ["cc"]


@pytest.mark.parametrize(
    "body",
    [
        # One branch has no known shape.
        """r = If(more) <then_branch = a () => (float[] t) { s = SequenceConstruct(x, x) t = ConcatFromSequence<axis=0>(s) },
            else_branch = b () => (float[] e) { e = Neg(x) }>""",
        # A carried tensor grows.
        """two = Constant<value_int=2>() r = Loop(two, more, x) <body = step (int64 i, bool c, float[] v) => (bool d, float[] u) {
            d = Identity(c) n = Shape(v) f = Cast<to=1>(n) t = Add(v, f) u = Concat<axis=0>(t, t) }>""",
        # A Loop has no condition, or stops before its count.
        """r = Loop(three, "") <body = step (int64 i, bool c) => (bool d, float[] u) { d = Identity(c) u = Neg(x) }>""",
        """r = Loop(three, yes) <body = step (int64 i, bool c) => (bool d, float[] u) { d = Identity(more) u = Neg(x) }>""",
        # The branch that is not taken does not fit these sizes.
        """r = If(yes) <then_branch = a () => (float[] t) { t = Neg(x) },
            else_branch = b () => (float[] e) { e = MatMul(x, w) }>""",
    ],
)
def test_control_flow_whose_shapes_vary(tmp_path, body):
    size = "n" if "MatMul" in body else 3
    text = f"""(float[{size}] x, bool more) => (float[] y) {{
        size = Size(x) three = Constant<value_int=3>() yes = Equal(size, three) {body}
        length = Shape<end=1>(r) count = Cast<to=1>(length) y = Mul(r, count) }}"""
    path = saved(tmp_path, HEADER + text, w=np.ones((5, 5)))
    samples = [{"x": np.float32([1, 2, 3]), "more": np.array(more)} for more in (False, True)]
    export_model.optimize(path, tmp_path / "out", samples=samples[:1])
    assert_close(run(tmp_path / "out" / "model.onnx", samples[1])[0], run(path, samples[1])[0])


def test_attention_with_a_mask_of_computed_size_is_found(tmp_path):
    text = """(float[1,sequence,4] x) => (float[1,sequence,4] y) {
        size = Shape<end=2>(x) zeros = ConstantOfShape(size) at = Constant<value_ints=[1]>() bias = Unsqueeze(zeros, at)
        k = Transpose<perm=[0,2,1]>(x) s = MatMul(x, k) a = Add(s, bias) p = Softmax(a) y = MatMul(p, x) }"""
    report = export_model.optimize(saved(tmp_path, HEADER + text), tmp_path / "out")
    assert report.tallies()["written-out attentions"] == (1, 1)


def test_a_quantized_source_has_the_threshold_of_fp16_and_says_so(tmp_path):
    text = "(float[batch,8] x) => (float[batch,8] y) { a, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(a, s, z) }"
    report = export_model.optimize(saved(tmp_path, HEADER + text), tmp_path / "out")
    assert report.floor_db == 35
    assert "The original is quantized" in report.notes[-1]


def test_no_pass_is_blamed_for_a_model_that_amplifies_rounding(tmp_path):
    text = """(float[batch,64] x) => (float[batch,64] y) {
        a = Div(x, root) e = Erf(a) s = Add(e, one) m = Mul(x, s) g = Mul(m, half) t = Mul(g, huge) y = Sin(t) }"""
    path = saved(tmp_path, HEADER + text, root=2**0.5, one=1, half=0.5, huge=1e7)
    result = cli("optimize", path, "-o", tmp_path / "out")
    assert_refused(result, "amplifies fp32's rounding", "--min-psnr", status=1)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("a/voice.onnx", "voice"),
        ("a/unet/model.onnx", "unet"),
        ("a/bert/onnx/model.onnx", "bert"),
        ("hub/models--them--bert/snapshots/0a1b/onnx/model.onnx", "bert"),
    ],
)
def test_a_file_is_named_after_what_says_most(tmp_path, path, name):
    assert model_name(tmp_path / path) == name


def test_external_data_in_a_hub_cache_is_followed(small_export, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "0a1b" / "onnx"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    for digest, name in enumerate(["model.onnx", "model.onnx.data"]):
        (snapshot / name).symlink_to((small_export / name).rename(blobs / str(digest)))
    assert export_model.optimize(snapshot / "model.onnx", tmp_path / "out", fp16=True).passed
    assert export_model.optimize(snapshot / "model.onnx", tmp_path / "out").passed
