"""Writing an export's domain into its graph, once validation has found it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from export_model.execution.reference_cpu import evaluate
from export_model.graph import query as q
from export_model.graph.files import load_graph, serialize
from export_model.passes.assertions import (
    StoredDomain,
    add_assertions,
    only_assertions,
    store_domain,
)
from export_model.providers.fit import predict
from export_model.providers.lookup import provider_named
from export_model.report import Report
from export_model.shapes.arrays import Arrays
from export_model.workflow.steps import BuildContext

_RULES = {"minimum": "{} >= {}", "limit": "{} <= {}", "multiple": "{} % {} == 0"}


def enforce_in_file(build: BuildContext, report: Report, accepted: Sequence[Arrays]) -> None:
    """Add assertions beside the validated nodes, and check that they pass the `accepted` inputs."""
    assert report.domain is not None and report.after is not None
    source, target, path = build.source, build.recipe.target, build.destination.model_file
    conditions = [
        _RULES[key].format(axis, size)
        for axis, rule in report.axis_rules.items()
        for key, size in rule.items()
        if axis.isidentifier() and (key, size) != ("multiple", 1)
    ]
    conditions += report.domain.conditions
    # A library's many remote guards are about strides inside PyTorch's ops.
    conditions += [
        text
        for text in report.domain.remote_conditions
        if text in build.captured.branches or not source.dataset.knows_inputs
    ]
    # A test of values makes the host wait for the device, and rules out CUDA graphs.
    tests_values = target.runs_anywhere or provider_named(target.provider).is_host
    model = load_graph(path)
    before = set(model.graph)
    add_assertions(
        model, conditions, report.value_ranges if tests_values else {}, source.is_users_code
    )
    if len(model.graph) > len(before):
        evaluate(only_assertions(model), accepted)  # it raises if one of them fails
    store_domain(model, StoredDomain(report.axis_rules, report.conditions, report.value_ranges))
    path.write_bytes(serialize(model))
    report.predicted_fit = predict(model, target.predicted_providers)
    added = Counter(q.kind(node) for node in model.graph if node not in before)
    report.after.nodes += added.total()
    report.after.ops = dict((Counter(report.after.ops) + added).most_common())
