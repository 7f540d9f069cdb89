"""The user's options, with each name looked up."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from export_model.catalog import ARM, SCHEMES
from export_model.errors import InputError, unknown
from export_model.graph.analysis.prequantized import PrequantizedWeights
from export_model.graph.ops import OPSET
from export_model.options import Options
from export_model.passes import order
from export_model.passes.base import Pass
from export_model.passes.cleanup.share_transposed import ShareTransposed
from export_model.passes.layout.transposes import CancelTransposes
from export_model.passes.opsets.converting import ConvertOpset
from export_model.precision.lookup import emulation_for, scheme_named
from export_model.precision.plan import PrecisionPlan
from export_model.precision.scheme import Scheme
from export_model.precision.search import Search
from export_model.providers.availability import why_unavailable
from export_model.providers.lookup import emulated_provider, host, provider_named
from export_model.providers.processors import VNNI
from export_model.providers.provider import Provider
from export_model.targets.lookup import all_targets, default_provider, target_named
from export_model.targets.target import Algorithms, Target
from export_model.validation.checks import ProvidersToCheck
from export_model.validation.criteria import Criteria


@dataclass(frozen=True)
class Plan:
    """The choices for one model, as data that fits JSON. A plan always gives the same graph."""

    algorithms: Algorithms
    precision: PrecisionPlan | None


@dataclass(frozen=True)
class Recipe:
    """How to build a graph: its target, precision scheme, thresholds and providers."""

    options: Options
    target: Target
    scheme: Scheme | None
    criteria: Criteria
    providers: Sequence[Provider]
    """The providers that --provider names."""
    emulated: Provider
    """The provider whose kernels a lower precision is planned for."""
    margin_db: float = 0
    """How much error a graph is to save for its pipeline's sake, since the graphs' errors add up.

    Quantization aims this far above the thresholds. Mixed precision cuts its error by this much.
    """
    allow_unmatched_pins: bool = False
    """Whether a --keep-fp32 pattern may match nothing, as it may be meant for another graph."""
    second_scheme: Scheme | None = None
    """The precision of the layers that `scheme` leaves in floats."""
    prequantized: PrequantizedWeights = field(default_factory=PrequantizedWeights)
    """The checkpoint's weights that the scheme is to keep as they are."""
    shared_weights: Path | None = None
    """Another graph of the bundle, whose weights file this one is to read too."""
    is_quantized: bool = False
    """Whether the source is a PyTorch module with quantizers of its own."""

    @classmethod
    def from_options(cls, options: Options) -> Recipe:
        target = target_named(options.optimize_for)
        providers = [provider_named(name) for name in options.providers]
        emulated = _planned_for(options, target, providers)
        scheme = None if options.scheme is None else scheme_named(options.scheme, emulated.kernels)
        _check_combination(options, target, scheme, providers)
        second = scheme_named("bf16") if _adds_bf16(options, target) else None
        criteria = Criteria() if scheme is None else scheme.criteria
        criteria = criteria.overridden(*options.limits)
        return cls(options, target, scheme, criteria, providers, emulated, second_scheme=second)

    @property
    def to_check(self) -> ProvidersToCheck:
        named = None if self.target.runs_anywhere else default_provider(self.target.name)
        return ProvidersToCheck(self.providers, self.emulated, emulation_for, named)

    @property
    def provider(self) -> Provider:
        """The provider that the graph is built for. A portable graph counts as the CPU's."""
        return host() if self.target.runs_anywhere else default_provider(self.target.name)

    @property
    def follows_rounding(self) -> bool:
        """Whether the reference is to round its ties as the graph does."""
        return self.is_quantized and self.scheme is None

    @property
    def can_grow_weights(self) -> bool:
        return self.target.added_bytes(1 << 20, None) > 0

    def least_weight_bytes(self, weight_bytes: int) -> int:
        return int(weight_bytes * (1 if self.scheme is None else self.scheme.smallest_size))

    def simplifying_passes(self) -> list[Pass]:
        opset = self.options.opset
        first = [] if opset is None else [ConvertOpset(max(opset, OPSET))]
        quantized = order.for_quantized_module() if self.is_quantized else []
        return [*first, *self._without_skipped([*quantized, *order.simplifying(self.prequantized)])]

    def precision_passes(self, plan: Plan, search: Search | None) -> list[Pass]:
        if search is None or plan.precision is None:
            return []
        return [search.conversion(plan.precision, self.options.fp16_io)]

    def target_passes(self, plan: Plan) -> list[Pass]:
        opset = self.options.opset
        last = [] if opset is None else [ConvertOpset(opset)]
        sharing = [] if self.shared_weights is None else [ShareTransposed(self.shared_weights)]
        return self._without_skipped([*self.target.passes(plan.algorithms), *last, *sharing])

    def _without_skipped(self, passes: Sequence[Pass]) -> list[Pass]:
        # Validation pairs a quantized module's tensors with the graph's, so they keep their layout.
        skipped = [*self.options.skip, *[CancelTransposes.name] * self.is_quantized]
        return [step for step in passes if step.name not in skipped]


def _planned_for(options: Options, target: Target, providers: Sequence[Provider]) -> Provider:
    """Return, of the providers that will validate the export, the one that rounds most."""
    default = default_provider(target.name)
    if options.processor == ARM and (target.runs_anywhere or default.is_host):
        return emulated_provider(ARM)
    to_check = providers or ([host()] if target.runs_anywhere else [default])
    coarse = next((each for each in to_check if each.kernels.sums_in_fp16), default)
    return emulated_provider(ARM) if coarse.is_host and coarse.kernels.sums_in_fp16 else coarse


def _adds_bf16(options: Options, target: Target) -> bool:
    """Tell whether int8 gets bf16 too. Unasked, it does where bf16 kernels will validate it."""
    if options.scheme != "int8" or options.with_bf16:
        return options.with_bf16
    provider = provider_named(target.provider)
    is_checked = options.validate and provider.name in (options.providers or [provider.name])
    if not (provider.has_bf16_kernels and is_checked) or options.processor is not None:
        return False
    return why_unavailable(provider) is None and provider.has_bf16_instructions()


def _check_bf16(options: Options, target: Target) -> None:
    if not provider_named(target.provider).has_bf16_kernels:
        fit = (x.name for x in all_targets() if provider_named(x.provider).has_bf16_kernels)
        raise InputError(
            f"--bf16 is not for the {target.name} target, which has no bf16 kernels.",
            f"Use --optimize-for {' or '.join(fit)}, or drop --bf16.",
        )
    if options.processor not in (None, VNNI.name):
        raise InputError(
            f"--bf16 needs instructions that --processor {options.processor} does not have.",
            "Drop one of them.",
        )


def _check_combination(
    options: Options, target: Target, scheme: Scheme | None, providers: Sequence[Provider]
) -> None:
    if options.scheme == "bf16" or options.with_bf16:
        _check_bf16(options, target)
    if options.fp16_io and not (scheme and scheme.converts_inputs_and_outputs):
        raise InputError("--fp16-io applies to fp16 exports only.", "Add --fp16, or drop it.")
    if options.processor is not None:
        schemes = [name for name in SCHEMES if scheme_named(name).plans_for(options.processor)]
        is_timed = options.tune and scheme is not None and scheme.trades_accuracy
        if scheme is None or scheme.name not in schemes or is_timed:
            raise InputError(
                f"--processor {options.processor} says what a lower precision is planned for, "
                "when nothing is timed.",
                f"Use it with {' or '.join(f'--{name}' for name in schemes)}, and without --tune.",
            )
    if options.tune and not target.can_be_tuned:
        tunable = " or ".join(each.name for each in all_targets() if each.can_be_tuned)
        raise InputError(
            f"--tune has no algorithms to choose among for the {target.name} target.",
            f"Add --optimize-for {tunable}, or drop --tune.",
        )
    default = [] if target.runs_anywhere else [default_provider(target.name)]
    if options.processor == ARM and not all(each.is_host for each in default):
        raise InputError(
            f"--processor {ARM} plans for a CPU, and --optimize-for {target.name} does not.",
            "Drop one of them.",
        )
    for provider in (*default, *providers):
        if scheme is not None and (reason := scheme.why_not_on(provider)) is not None:
            raise InputError(
                f"--{scheme.name} is not for the {provider.title} provider: {reason}.",
                f"Use --{'fp16' if provider.why_no_int8 else 'int8'} there, or export with "
                f"--{scheme.name} for the CPU.",
            )


def _all_passes() -> list[Pass]:
    of_targets = (step for each in all_targets() for step in each.passes({}))
    return [
        *order.for_quantized_module(),
        *order.simplifying(),
        *of_targets,
        ShareTransposed(Path()),
    ]


def skippable_passes() -> list[str]:
    return sorted({step.name for step in _all_passes() if not step.required})


def check_skips(names: Collection[str]) -> None:
    """Refuse a --skip that names an unknown or a required pass."""
    for name in names:
        if name in {step.name for step in _all_passes() if step.required}:
            raise InputError(
                f"Pass '{name}' cannot be skipped: the graph would not load.", "Drop that --skip."
            )
        if name not in skippable_passes():
            raise unknown("pass", name, skippable_passes())
