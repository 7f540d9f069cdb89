"""A tied output layer reads the table in another graph's file."""

import dataclasses

import numpy as np
import pytest
from helpers import check_pass, check_untouched, ops, parse

from export_model.graph.files import external_tensors, save_external_data, serialize
from export_model.options import Options
from export_model.passes.cleanup.share_transposed import ShareTransposed
from export_model.workflow.diagnosis import replay
from export_model.workflow.recipe import Plan, Recipe, check_skips

TABLE = np.random.default_rng(0).standard_normal((64, 16), np.float32)


def head(table):
    return parse("(float[2,16] x) => (float[2,64] y) { y = MatMul(x, w) }", w=table.T.copy())


@pytest.fixture
def embedding(tmp_path):
    model = parse("(int64[2] ids) => (float[2,16] y) { y = Gather(table, ids) }", table=TABLE)
    path = tmp_path / "embedding" / "model.onnx"
    path.parent.mkdir()
    save_external_data(model, path.with_name("weights"))
    path.write_bytes(serialize(model))
    return path


def test_only_the_same_table_is_shared(tmp_path, embedding):
    check_untouched(lambda: ShareTransposed(embedding), head(TABLE + 1e-3))
    model = head(TABLE)
    check_pass(lambda: ShareTransposed(embedding), model, "Transpose MatMul")
    save_external_data(model, tmp_path / "weights", embedding)
    assert [x.location for x in external_tensors(model)] == ["embedding/weights"]


@pytest.mark.parametrize(
    ("skip", "expected"), [([], ["Transpose", "MatMul"]), (["share-transposed"], ["MatMul"])]
)
def test_diagnosis_replays_it_unless_it_is_skipped(embedding, skip, expected):
    check_skips(skip)
    recipe = dataclasses.replace(Recipe.from_options(Options(skip=skip)), shared_weights=embedding)
    _, last = replay(head(TABLE), recipe, Plan({}, None), None)[-1]
    assert ops(last) == expected
