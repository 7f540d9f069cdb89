"""The user's options, with each name looked up."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from export_model.catalog import ARM
from export_model.errors import InputError, unknown
from export_model.graph.ops import OPSET
from export_model.options import Options
from export_model.passes import order
from export_model.passes.base import Pass
from export_model.passes.opsets.converting import ConvertOpset
from export_model.precision.lookup import emulation_for, scheme_named
from export_model.precision.plan import PrecisionPlan
from export_model.precision.scheme import Scheme
from export_model.targets.lookup import (
    all_targets,
    default_provider,
    emulated_provider,
    host,
    provider_named,
    target_named,
)
from export_model.targets.provider import Provider
from export_model.targets.target import Forms, Target
from export_model.validation.checks import Venues
from export_model.validation.criteria import Criteria


@dataclass(frozen=True)
class Plan:
    """The choices for one model. Passes only apply them, so a plan always gives the same graph."""

    forms: Forms
    precision: PrecisionPlan | None


@dataclass(frozen=True)
class Recipe:
    options: Options
    target: Target
    scheme: Scheme | None
    criteria: Criteria
    providers: Sequence[Provider]
    """Those asked for by name."""
    emulated: Provider
    """Whose kernels a lower precision is planned for."""
    spare_db: float = 0
    """How far above the floor a scheme that trades accuracy is to aim."""

    @classmethod
    def from_options(cls, options: Options) -> Recipe:
        target = target_named(options.optimize_for)
        providers = [provider_named(name) for name in options.providers]
        emulated = _planned_for(options, target, providers)
        scheme = None if options.scheme is None else scheme_named(options.scheme, emulated.kernels)
        _check_combination(options, target, scheme, providers)
        criteria = Criteria() if scheme is None else scheme.criteria
        return cls(
            options,
            target,
            scheme,
            criteria.overridden(*options.limits),
            providers,
            emulated,
        )

    @property
    def venues(self) -> Venues:
        named = None if self.target.runs_anywhere else default_provider(self.target.name)
        return Venues(self.providers, self.emulated, emulation_for, named)

    def disk_needed(self, weight_bytes: int) -> int:
        """The most bytes that an export holds on disk at one time."""
        if self.scheme is None:
            growth = self.options.max_weight_growth
            return weight_bytes + self.target.added_bytes(weight_bytes, growth)
        # Calibration needs the fp32 weights in a file, beside the converted ones.
        calibration = weight_bytes if self.scheme.needs_calibration(self.target) else 0
        return calibration + int(self.scheme.size * weight_bytes)

    def least_weight_bytes(self, weight_bytes: int) -> int:
        return int(weight_bytes * (1 if self.scheme is None else self.scheme.least_size))

    def simplifying_passes(self) -> list[Pass]:
        opset = self.options.opset
        first = [] if opset is None else [ConvertOpset(max(opset, OPSET))]
        return [*first, *self._without_skipped(order.simplifying())]

    def precision_passes(self, plan: Plan) -> list[Pass]:
        if self.scheme is None or plan.precision is None:
            return []
        return [self.scheme.conversion(plan.precision, self.options.fp16_io)]

    def target_passes(self, plan: Plan) -> list[Pass]:
        opset = self.options.opset
        last = [] if opset is None else [ConvertOpset(opset)]
        return [*self._without_skipped(self.target.passes(plan.forms)), *last]

    def _without_skipped(self, passes: Sequence[Pass]) -> list[Pass]:
        return [step for step in passes if step.name not in self.options.skip]


def _planned_for(options: Options, target: Target, providers: Sequence[Provider]) -> Provider:
    """Of the places where the export is to be validated, the one whose kernels round most."""
    own = default_provider(target.name)
    if options.processor == ARM and (target.runs_anywhere or own.is_host):
        return emulated_provider(ARM)
    venues = providers or ([host()] if target.runs_anywhere else [own])
    coarse = next((each for each in venues if each.kernels.sums_in_fp16), own)
    return emulated_provider(ARM) if coarse.is_host and coarse.kernels.sums_in_fp16 else coarse


def _check_combination(
    options: Options, target: Target, scheme: Scheme | None, providers: Sequence[Provider]
) -> None:
    if options.tune and not target.can_be_tuned:
        tunable = " or ".join(each.name for each in all_targets() if each.can_be_tuned)
        raise InputError(
            f"--tune has no forms to choose among for the {target.name} target.",
            f"Add --optimize-for {tunable}, or drop --tune.",
        )
    own = [] if target.runs_anywhere else [default_provider(target.name)]
    if options.processor == ARM and not all(each.is_host for each in own):
        raise InputError(
            f"--processor {ARM} plans for a CPU, and --optimize-for {target.name} does not.",
            "Drop one of them.",
        )
    for provider in (*own, *providers):
        if scheme is not None and (reason := scheme.why_not_on(provider)) is not None:
            raise InputError(
                f"--{scheme.name} is not for the {provider.title} provider: {reason}.",
                f"Use --fp16 there, or export with --{scheme.name} for the CPU.",
            )


def _all_passes() -> list[Pass]:
    return [*order.simplifying(), *(step for each in all_targets() for step in each.passes({}))]


def skippable_passes() -> list[str]:
    return sorted({step.name for step in _all_passes() if not step.required})


def check_skips(names: Collection[str]) -> None:
    for name in names:
        if name in {step.name for step in _all_passes() if step.required}:
            raise InputError(
                f"Pass '{name}' cannot be skipped: the graph would not load.", "Drop that --skip."
            )
        if name not in skippable_passes():
            raise unknown("pass", name, skippable_passes())
