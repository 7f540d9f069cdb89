"""A node that differs from an earlier one in any way gets its own types, not the cached ones."""

import onnx_ir as ir
import pytest

from export_model.graph import query as q
from export_model.graph.builder import new_model

FLOAT, HALF = q.FLOAT, q.FLOAT16
CASES = [
    (FLOAT, [2, 6], lambda b, x: b.Reshape(x, [3, 4]), FLOAT, [3, 4]),
    (FLOAT, [2, 6], lambda b, x: b.Reshape(x, [4, 3]), FLOAT, [4, 3]),
    (HALF, [2, 6], lambda b, x: b.Reshape(x, [4, 3]), HALF, [4, 3]),
    (FLOAT, ["n", 2, 3], lambda b, x: b.Transpose(x, perm=[2, 0, 1]), FLOAT, [3, "n", 2]),
    (FLOAT, ["m", 2, 3], lambda b, x: b.Transpose(x, perm=[2, 0, 1]), FLOAT, [3, "m", 2]),
    (FLOAT, ["m", 2, 3], lambda b, x: b.Transpose(x, perm=(1, 0, 2)), FLOAT, [2, "m", 3]),
    (FLOAT, [], lambda b, x: b.Cast(x, to=int(HALF)), HALF, []),
    (FLOAT, None, lambda b, x: b.Cast(x, to=int(HALF)), HALF, None),
    (FLOAT, None, lambda b, x: b.Cast(x, to=int(q.INT64)), q.INT64, None),
    (FLOAT, [6], lambda b, x: b.op("Split", x, outputs=2, num_outputs=2), FLOAT, [3]),
    (FLOAT, [6], lambda b, x: b.op("Split", x, outputs=3, num_outputs=3), FLOAT, [2]),
]


def test_similar_nodes_get_their_own_types():
    _, b = new_model("test")
    for dtype, shape, emit, expected_type, expected_shape in CASES * 2:
        result = emit(b, ir.val(b.name(), dtype, shape))
        assert (result.dtype, q.dims(result)) == (expected_type, expected_shape)


def test_editing_one_output_changes_no_other():
    _, b = new_model("test")
    x = ir.val("x", FLOAT, [5, 7])
    for _ in range(3):
        result = b.Relu(x)
        assert (result.dtype, q.dims(result)) == (FLOAT, [5, 7])
        result.dtype = HALF


def test_a_sequence_is_not_taken_for_its_tensor():
    _, b = new_model("test")
    x = ir.val("x", FLOAT, [4])
    for _ in range(2):
        assert isinstance(b.Identity(x).type, ir.TensorType)
        assert isinstance(b.Identity(b.SequenceConstruct(x)).type, ir.SequenceType)


def test_an_invalid_node_fails_every_time():
    _, b = new_model("test")
    for _ in range(2):
        with pytest.raises(Exception, match="Incompatible dimensions"):
            b.MatMul(ir.val("a", FLOAT, [2, 3]), ir.val("b", FLOAT, [4, 5]))
