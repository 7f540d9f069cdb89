import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import check_pass, check_untouched, parse
from onnxruntime.tools.mobile_helpers import usability_checker

from export_model.graph import query as q
from export_model.passes.cleanup.reshapes import SimplifyReshapes
from export_model.targets.coreml.limit_rank import LimitRank
from export_model.targets.coreml.unsupported_ops import RewriteForCoreML


def refused_by_coreml(model):
    """The ops that onnxruntime's own checker leaves on the CPU, and its count of partitions."""
    proto = onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True)
    found = usability_checker.check_coreml_partitions(
        proto, True, "coreml_supported_mlprogram_ops.md"
    )
    assert found.nodes_unsupported_due_to_dynamic_input == 0
    return found.unsupported_ops | found.ops_with_unsupported_rank, found.num_partitions


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Expand(x, shape)", "Reshape Tile"),
        ("Neg(x)", "Mul"),
        ("Abs(x)", "Mul Max"),
        ("Reciprocal(x)", "Div"),
        ("Min(x, w)", "Mul Mul Max Mul"),
        ("Flatten<axis=0>(x)", "Reshape"),
        ("Gemm(x, w)", "Transpose Gemm"),
    ],
)
def test_refused_ops_are_rewritten(line, expected):
    rank = "?,?,?" if "Expand" in line else "?,?"
    model = parse(
        f"(float[1,4] x) => (float[{rank}] y) {{ a = {line} y = Relu(a) }}",
        shape=[2, 3, 1],
        w=(4, 4),
    )
    op = line.partition("(")[0].partition("<")[0]
    # Those two are listed, but one adds an epsilon, and the other writes its weights as text.
    assert refused_by_coreml(model)[0] == (
        set() if op in ("Reciprocal", "Gemm") else {f"ai.onnx:{op}"}
    )
    check_pass(RewriteForCoreML, model, expected + " Relu")
    assert refused_by_coreml(model) == (set(), 1)


def test_dynamic_shapes_are_left():
    check_untouched(
        RewriteForCoreML, parse("(float[1] x, int64[1] s) => (float[n] y) { y = Expand(x, s) }")
    )


@pytest.mark.parametrize(
    ("shape", "perm", "count"),
    [
        ([1, 2, 3, 2, 3, 2], [0, 5, 1, 3, 2, 4], 1),
        ([2, 3, 2, 3, 2, 3], [0, 1, 4, 2, 3, 5], 1),
        ([2, 3, 2, 3, 2, 3], [5, 3, 1, 4, 2, 0], 5),
    ],
)
def test_no_tensor_above_rank_five_is_left(shape, perm, count):
    size = np.prod(shape)
    text = f"(float[{size}] x) => (float[{size}] y) {{ a = Reshape(x, s) b = Transpose<perm={perm}>(a) y = Reshape(b, flat) }}"
    model = parse(text, s=shape, flat=[-1])
    assert "ai.onnx:Transpose" in refused_by_coreml(model)[0]
    check_pass(LimitRank, model)
    SimplifyReshapes()(model)
    assert max(map(q.rank, q.all_values(model))) <= 5
    assert sum(node.op_type == "Transpose" for node in model.graph) == count


def test_rank_five_is_left():
    check_untouched(
        LimitRank, parse("(float[2,2,2,2,2] x) => (float[2,2,2,2,2] y) { y = Transpose(x) }")
    )


def test_a_whole_unet_is_static_and_in_one_piece(unet_export):
    folder, report = unet_export("--fp16", "--optimize-for", "coreml", "--shape", "batch=2")
    assert [port["shape"] for port in report["inputs"]] == [[2, 4, 16, 16], [1], [2, 77, 32]]
    assert report["predicted_fit"] == [{"provider": "coreml", "partitions": 1, "fallbacks": []}]
    model = ir.load(folder / "model.onnx")
    for resize in (node for node in model.graph if node.op_type == "Resize"):
        # The checker takes an absent `roi` for a dynamic shape, so give it a placeholder.
        resize.replace_input_with(1, resize.inputs[-1])
    assert refused_by_coreml(model) == (set(), 1)
    assert report["validation"]["passed"]
