"""However a file spells its inputs' axes, it takes the same sizes after `optimize`."""

import pytest
from onnx_files import declare, graph, noise, optimized

CONV = "(float[b,3,h,w] x) => (float[b,4,?,?] y) { y = Conv(x, k) }"
IMAGES = [{"x": noise(1, 3, 8, 12)}, {"x": noise(2, 3, 9, 5)}]


@pytest.mark.parametrize("size", [-1, "?", "None"])
def test_a_placeholder_stands_for_any_size(tmp_path, size):
    model = graph(CONV, 11, k=(4, 3, 3, 3))
    declare(model.graph.input[0], size, 3, size, size)
    declare(model.graph.output[0], size, 4, size, size)
    optimized(model, tmp_path, *IMAGES)
