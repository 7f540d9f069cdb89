"""Targets by name."""

from __future__ import annotations

import pkgutil

from export_model.catalog import DEFAULT_TARGET, TARGETS
from export_model.options import choice
from export_model.providers.lookup import emulated_provider, provider_named
from export_model.providers.provider import Provider
from export_model.report import Report
from export_model.targets.target import Target


def target_named(name: str) -> Target:
    name = choice("target", name, TARGETS)
    return pkgutil.resolve_name(TARGETS[name])(name)


def planned_for(report: Report | None) -> Provider:
    """The provider whose rounding was emulated when the export was validated."""
    if report is None:
        return default_provider(DEFAULT_TARGET)
    validations = (part.validation for part in (report, *report.components.values()))
    names = (check.kernels_of for each in validations if each for check in each.checks)
    name = next(filter(None, names), None)
    return default_provider(report.optimize_for) if name is None else emulated_provider(name)


def default_provider(target: str) -> Provider:
    """Where an export for that target runs, unless the user chooses."""
    return provider_named(target_named(target).provider)


def all_targets() -> list[Target]:
    return [target_named(name) for name in TARGETS]
