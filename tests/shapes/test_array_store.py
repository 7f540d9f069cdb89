"""Moving arrays to mapped files."""

import mmap
import tracemalloc

import numpy as np

from export_model.shapes import array_store
from export_model.shapes.array_store import ArrayStore


def test_moved_arrays_keep_their_values_and_leave_the_heap(tmp_path, monkeypatch):
    monkeypatch.setattr(array_store, "_FILE_BYTES", 3 << 20)

    def draw(seed):
        rng = np.random.default_rng(seed)
        return {
            "odd": rng.integers(9, size=3, dtype=np.uint8),
            "transposed": rng.random((512 * seed, 300)).T,
            "scalar": np.array(seed),
            "empty": np.zeros((2, 0)),
            "objects": np.array(["a"], object),
        }

    store, moved = ArrayStore(tmp_path), {}
    tracemalloc.start()
    try:
        for seed in (1, 4, 2, 3):
            moved[seed] = draw(seed)
            store.move(moved[seed])
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
    del store
    for seed, arrays in moved.items():
        assert arrays["transposed"].flags.aligned
        for name, expected in draw(seed).items():
            np.testing.assert_array_equal(arrays[name], expected, strict=True)


def test_many_arrays_share_one_file_and_none_is_moved_twice(tmp_path):
    store, samples = ArrayStore(tmp_path), [{"x": np.full(1 << 17, n * 1.0)} for n in range(9)]
    for sample in samples:
        store.move(sample)
    (mapping,) = {sample["x"].base for sample in samples}
    assert isinstance(mapping, mmap.mmap)
    before = samples[0]["x"]
    store.move(samples[0])
    assert samples[0]["x"] is before
