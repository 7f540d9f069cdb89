"""The test cases that only a random model needs. All its other cases have the noise of seed 0."""

from __future__ import annotations

import numpy as np

from export_model import progress
from export_model.data.cases import Case
from export_model.errors import InputError
from export_model.graph import query as q
from export_model.graph.analysis.randomness import random_nodes
from export_model.shapes.arrays import NOISE_SEED, Sample
from export_model.validation.guards.suite import ValidationSuite

_FEWEST_SEEDS, _MOST_SEEDS = 2, 16
_BUDGET = 1 << 24
"""In values that the runs compute, or read as weights."""


def require_fixable_noise(suite: ValidationSuite) -> None:
    """Refuse a PyTorch model whose draws cannot be matched with the nodes of its graph."""
    source = suite.source
    for node in [] if source.kind == "onnx" else random_nodes(suite.model):
        where = f"{node.op_type} in {q.module_of(node) or 'its forward'}"
        if not source.is_users_code:
            raise InputError(
                f"The model itself is random ({where}), so its pipeline's results cannot be "
                "compared.",
                "Export it as a module of your own, or pass --no-validate.",
            )
        if node.graph is not suite.model.graph:
            raise InputError(
                f"The model draws random numbers inside a branch or a loop ({where}), where "
                "PyTorch cannot be given the same noise as the graph.",
                "Draw them before that branch or loop, or pass --no-validate.",
            )


def add_other_noise(suite: ValidationSuite) -> None:
    """Repeat the smallest sample with other seeds, since one draw may be a single number."""
    if not random_nodes(suite.model):
        return
    required = (case for case in suite.cases if case.required)
    base = min(required, key=lambda case: suite.workload.values(case.sizes))
    cost = 1 + suite.workload.values(base.sizes) + suite.source.weight_bytes() // 8
    seeds = range(1, 1 + max(_FEWEST_SEEDS, min(_MOST_SEEDS, _BUDGET // cost)))
    for seed in progress.track(seeds, "Running the reference, with other noise"):
        inputs = base.sample.inputs | {NOISE_SEED: np.array(seed)}
        sample = Sample(f"{base.sample.label}, with noise {seed}", inputs, base.sample.held_out)
        if (expected := suite.try_reference(sample)) is not None:
            suite.keep(Case(sample, expected, base.sizes))
