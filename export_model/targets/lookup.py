"""Finding targets, and their providers, by name."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

from export_model.catalog import DEFAULT_TARGET, PROVIDERS, TARGETS
from export_model.options import choice
from export_model.providers.lookup import emulated_provider, provider_named
from export_model.providers.provider import Provider
from export_model.report import Report

if TYPE_CHECKING:
    from export_model.targets.target import Target


def target_named(name: str) -> Target:
    name = choice("target", name, TARGETS)
    return pkgutil.resolve_name(TARGETS[name])(name)


def all_targets() -> list[Target]:
    return [target_named(name) for name in TARGETS]


def default_provider(target: str) -> Provider:
    """Return the provider that an export for this target runs on, unless the user chooses.

    A target that is named after a provider is built for it. So `load()` need not import its passes.
    """
    name = choice("target", target, TARGETS)
    return provider_named(name if name in PROVIDERS else target_named(name).provider)


def runs_anywhere(target: str) -> bool:
    """Return `Target.runs_anywhere`, without importing a target that is named after a provider."""
    return target not in PROVIDERS and target_named(target).runs_anywhere


def planned_for(report: Report | None) -> Provider:
    """Return the provider whose rounding was emulated when the export was validated."""
    if report is None:
        return default_provider(DEFAULT_TARGET)
    validations = (part.validation for part in (report, *report.components.values()))
    names = (check.kernels_of for each in validations if each for check in each.checks)
    name = next(filter(None, names), None)
    return default_provider(report.optimize_for) if name is None else emulated_provider(name)
