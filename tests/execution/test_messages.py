"""The messages between a job and its worker."""

import io
import tracemalloc

import numpy as np
import pytest

from export_model.execution import messages


def test_arrays_of_any_layout_arrive_unchanged() -> None:
    grid = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    sent = {
        "scalar": np.array(True),
        "empty": np.zeros((2, 0, 4), np.float32),
        "transposed": grid.T,
        "strided": np.arange(9)[::2],
        "broadcast": np.broadcast_to(np.float32(3), (5,)),
        "strings": np.array([["é", "longer"]]),
        "blank": np.array(["", ""]),
    }
    pipe = io.BytesIO()
    messages.send(pipe, {"do": "run"}, sent | {"objects": np.array(["a", "bc"], object)})
    pipe.seek(0)
    header, arrived = messages.receive(pipe)
    assert header == {"do": "run"}
    assert arrived.pop("objects").tolist() == ["a", "bc"]
    assert list(arrived) == list(sent)
    for name, array in sent.items():
        np.testing.assert_array_equal(arrived[name], array, strict=True)


def test_a_message_that_is_cut_short_is_not_taken_for_whole() -> None:
    pipe = io.BytesIO()
    messages.send(pipe, {}, {"x": np.ones(8)})
    with pytest.raises(EOFError):
        messages.receive(io.BytesIO(pipe.getvalue()[:-1]))


def test_an_array_is_not_copied_on_its_way(tmp_path) -> None:
    array = np.ones(1 << 20)
    tracemalloc.start()
    try:
        with (tmp_path / "pipe").open("w+b") as pipe:
            messages.send(pipe, {}, {"x": array})
            assert tracemalloc.get_traced_memory()[1] < 0.1 * array.nbytes
            pipe.seek(0)
            messages.receive(pipe)
            assert tracemalloc.get_traced_memory()[1] < 1.1 * array.nbytes
    finally:
        tracemalloc.stop()
