"""Under int4, a checkpoint's 4-bit weights reach the kernels bit for bit."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import quantized_checkpoints as checkpoints
import torch
from helpers import assert_close, export_json, feeds, ops, parse, run, snr
from small_layers import calibrated, quantized

import export_model
from export_model.graph.analysis.prequantized import (
    PrequantizedWeights,
    QuantizedMatrix,
    QuantizedRows,
)
from export_model.graph.builder import make_names_unique
from export_model.precision.quantization.config import PREQUANTIZED, PREQUANTIZED_INT8_INPUT
from export_model.precision.quantization.layers import find_layers
from export_model.precision.quantization.prequantized import separate_prequantized


def random_matrix(outputs, groups, seed=0):
    """Return a checkpoint's matrix, and its weights."""
    random, shape = np.random.default_rng(seed), (outputs, groups.max() + 1)
    values = random.integers(16, size=(outputs, len(groups)), dtype=np.uint8)
    scales, zeros = (
        random.random(shape, np.float32),
        random.integers(16, size=shape, dtype=np.uint8),
    )

    def read(rows):
        return QuantizedRows(values[rows], scales[rows], zeros[rows], groups)

    weights = (values - zeros[:, groups].astype(np.float32)) * scales[:, groups]
    return QuantizedMatrix(outputs, groups, 4, read), weights


def kept(model, matrices, folder, config=PREQUANTIZED):
    make_names_unique(model)
    layers = find_layers(model, is_decoder=True)
    layers, found = separate_prequantized(layers, PrequantizedWeights(matrices))
    backend = calibrated(model, [], [], folder)
    backend.store.prequantized = found
    return quantized(model, backend, [layer for layer in layers if layer.is_prequantized], config)


def linear(weights):
    outputs, inputs = weights.shape
    text = f"(float[n,{inputs}] x) => (float[n,{outputs}] y) {{ y = MatMul(x, w) }}"
    return parse(text, w=np.ascontiguousarray(weights.T))


@pytest.mark.parametrize(
    ("groups", "block_size"),
    [
        (np.arange(96) // 32, 32),
        (np.arange(576) // 128, 128),
        (np.arange(512) // 256, 128),
        (np.arange(144) // 48, 16),
        (np.zeros(192, int), 64),
        (np.zeros(40, int), 16),
        (np.random.default_rng(0).permutation(np.arange(160) // 64), 64),
        (np.arange(96) // 24, None),
    ],
)
def test_any_groups_that_fit_blocks_are_exact(tmp_path, groups, block_size):
    matrix, weights = random_matrix(24, groups)
    model = linear(weights)
    small, inputs = kept(model, [matrix], tmp_path), feeds(model, n=5)
    sizes = [x.attributes["block_size"].value for x in small.graph if x.op_type == "MatMulNBits"]
    assert sizes == [block_size] * (block_size is not None)
    assert_close(run(small, inputs)[0], run(model, inputs)[0], 1e-5)
    faster = kept(model, [matrix], tmp_path, PREQUANTIZED_INT8_INPUT)
    assert snr(run(faster, inputs)[0], run(model, inputs)[0]) > 38


def test_rows_are_found_when_joined_or_permuted_but_not_when_changed(tmp_path):
    (first, a), (second, b) = (random_matrix(16, np.arange(64) // 32, seed) for seed in (0, 1))
    other, c = random_matrix(16, np.arange(64) // 16)
    changed = a.copy()
    changed[-1, -1] = np.nextafter(changed[-1, -1], np.inf)
    for weights, is_kept in [
        (np.vstack([b[4:], a[::-1]]), True),
        (changed, False),
        (np.vstack([a, c]), False),
    ]:
        model = linear(weights)
        small, inputs = kept(model, [first, second, other], tmp_path), feeds(model, n=3)
        assert ("MatMulNBits" in ops(small)) == is_kept
        assert_close(run(small, inputs)[0], run(model, inputs)[0], 1e-5)


def test_a_layer_beside_an_unquantized_one_and_a_table_are_kept(tmp_path):
    (matrix, w), (table, t) = (random_matrix(24, np.arange(96) // 32, seed) for seed in (0, 1))
    text = """(int64[n] ids) => (float[n,24] y, float[n,24] z) {
        x = Gather(t, ids)  y = MatMul(x, w)  z = MatMul(x, v) }"""
    model = parse(text, t=t, w=np.ascontiguousarray(w.T), v=(96, 24))
    small, inputs = kept(model, [matrix, table], tmp_path), {"ids": np.arange(24)}
    assert {"GatherBlockQuantized", "MatMulNBits", "MatMul"} <= set(ops(small))
    for actual, expected in zip(run(small, inputs), run(model, inputs), strict=True):
        assert_close(actual, expected, 1e-5)


def stored_rows(folder):
    """Return the integers, scales and zero points of each output of each 4-bit MatMulNBits."""
    graph, rows = onnx.load(folder / "model.onnx").graph, set()
    arrays = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}

    def nibbles(name):
        data = arrays[name].reshape(len(arrays[name]), -1)
        return np.stack([data & 15, data >> 4], -1).reshape(len(data), -1)

    for node in ir.from_proto(graph).all_nodes():
        if node.op_type == "MatMulNBits" and node.attributes["bits"].value == 4:
            _, values, scales, zeros, *_ = (x and x.name for x in (*node.inputs, None))
            scales = arrays[scales]
            zeros = nibbles(zeros)[:, : scales.shape[1]] if zeros else np.full(scales.shape, 8)
            rows |= set(map(tuple, np.hstack([nibbles(values), scales, zeros]).tolist()))
    return rows


def packed_rows(name, layer):
    grid = checkpoints.grid(name, layer)
    by_group = grid.values[:, grid.groups.argsort(stable=True)]
    return set(map(tuple, torch.hstack([by_group, grid.scales, grid.zeros]).tolist()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("gptq-act-order", "cpu"),
        pytest.param("ct-4-embedding", "portable", marks=pytest.mark.exhaustive),
        pytest.param("gptq-gpt2", "cpu", marks=pytest.mark.exhaustive),
        pytest.param("gptq", "cpu", marks=pytest.mark.exhaustive),
    ],
)
def test_an_export_has_the_checkpoints_integers(tmp_path, name, target):
    source, out = checkpoints.saved(name, tmp_path / "model"), tmp_path / "out"
    options = "--int4", "--optimize-for", target, "-o", out
    report = export_json("transformers", "--model", source, *options)
    layers, stored = checkpoints.VARIANTS[name].layers, stored_rows(out)
    for layer in layers.keys() - {"model.embed_tokens"}:
        assert packed_rows(name, layer) <= stored, layer
    count = len(layers)
    assert any(f"{count} of the checkpoint's {count} matrices" in x for x in report["notes"])
    ids = torch.arange(5, 40)[None]
    expected = checkpoints.dequantized(name)(ids).logits.detach().numpy()
    assert snr(export_model.load_pipeline(out).model(ids).logits.numpy(), expected) > 15
    assert "quantization_config" not in (out / "config.json").read_text()


@pytest.mark.slow
def test_experts_keep_their_integers_too(tmp_path):
    name, out = "awq", tmp_path / "out"
    model, tensors = checkpoints.mixture(name)
    source = checkpoints.save(model, checkpoints.packed(name)[0], tensors, tmp_path / "model")
    options = "--int4", "--optimize-for", "cpu", "-o", out
    precision = export_json("transformers", "--model", source, *options)["precision"]
    for part in ("gate", "up", "down"):
        assert packed_rows(name, f"model.layers.0.mlp.{part}_proj") <= stored_rows(out)
    assert precision["kept_matrices"] == precision["prequantized_matrices"] == 9
