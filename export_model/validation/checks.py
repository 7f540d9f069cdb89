"""Checking a saved graph against its references, on each provider."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from export_model import sessions
from export_model.errors import ProviderError
from export_model.folder.cases import Case
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.passes.base import Pass
from export_model.progress import Progress
from export_model.report import Check, Validation
from export_model.sessions.availability import require, why_unavailable, why_unsuitable
from export_model.sessions.placement import find_placement
from export_model.sessions.reference_cpu import as_input_types, in_standard_ops
from export_model.targets.lookup import all_providers, provider_named, tied_to
from export_model.targets.provider import Provider
from export_model.validation.criteria import Criteria
from export_model.validation.verdict import verdict


def validate_file(
    path: Path,
    cases: Sequence[Case],
    criteria: Criteria,
    asked: Sequence[Provider],
    emulation_for: Callable[[ir.Model], Pass | None],
    progress: Progress,
) -> Validation:
    """Check on the providers that were `asked` for, or with none, on every one that works here.

    `emulation_for` gives the pass that makes the CPU round a graph as other hardware would.
    """
    model = with_known_types(load_graph(path))
    emulation = emulation_for(model)
    checks = list(_planned_checks(model, asked, emulated=emulation is not None))
    for check in checks:
        if check.status != "not run":
            progress(f"Validating on {check.label}")
            _carry_out(check, path, model, emulation, cases, criteria)
    return verdict(checks, criteria)


def _planned_checks(model: ir.Model, asked: Sequence[Provider], emulated: bool) -> Iterator[Check]:
    """Each one that is to run counts as failed until it has passed."""
    owner = tied_to(model)
    for provider in asked or all_providers():
        reason = why_unavailable(provider) or why_unsuitable(provider, owner)
        if reason is not None and asked:
            require(provider)
            raise ProviderError(
                f"Provider {provider.name} cannot run this export: {reason}.",
                "Export again for it.",
            )
        if reason is not None:
            yield Check(provider.name, "not run", reason=reason)
        elif not provider.is_host:
            yield Check(provider.name, "failed", offloaded=True)
        else:
            if owner is None:
                yield Check(provider.name, "failed")
            if owner is not None or emulated:
                yield Check(provider.name, "failed", emulated, expanded=owner is not None)


def _carry_out(
    check: Check,
    path: Path,
    model: ir.Model,
    emulation: Pass | None,
    cases: Sequence[Case],
    criteria: Criteria,
) -> None:
    try:
        if check.emulated or check.expanded:
            session = sessions.open_session(in_standard_ops(model, emulation), as_written=True)
        else:
            session = _open_saved_file(check, path)
        for case in cases:
            outputs = sessions.run(session, as_input_types(case.sample.inputs, model))
            check.comparisons += criteria.compare_all(outputs, case.expected, case.sample.label)
    except sessions.SessionError as error:
        check.reason = error.cause
    if not check.reason and check.comparisons and all(each.passed for each in check.comparisons):
        check.status = "passed"


def _open_saved_file(check: Check, path: Path) -> sessions.Session:
    """Also records where the nodes went."""
    provider = provider_named(check.provider)
    session = sessions.open_session(path, provider)
    placement = find_placement(session, provider)
    check.taken, check.left_on_cpu = placement.taken, placement.left_on_cpu
    if placement.idle:
        check.reason = "it took no real work, so the results came from the CPU"
    return session
