"""The steps of validation that only a mixture of experts needs."""

from __future__ import annotations

from export_model.graph.analysis.experts import expert_layers, expert_modules, has_experts
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.precision.lookup import emulation_for
from export_model.providers.kernels import Kernels
from export_model.report import Diagnosis, Validation
from export_model.report.notes import add_note
from export_model.shapes.arrays import Sample
from export_model.validation.checks import Outcome, run_checks
from export_model.validation.experts import follow_near_ties, run_every_expert
from export_model.validation.guards.resolver import GuardResolver
from export_model.validation.metrics.measures import EXACT_DB
from export_model.workflow.steps import BuildContext, check


def check_with_near_ties(build: BuildContext, resolver: GuardResolver) -> Outcome:
    """Run the test cases. In fp32, one that fails is compared again if a router had a near tie."""
    if build.recipe.scheme is not None or not has_experts(build.simplified.graph):
        return check(build, resolver)
    recipe, path, cases = build.recipe, build.destination.model_file, resolver.suite.cases
    outcome = run_checks(path, cases, recipe.criteria, recipe.to_check)
    failed = [case for case in cases if outcome.finite_failures(case) and case.rollout is None]
    if failed and follow_near_ties(path, build.source, failed):
        add_note(
            "Two experts' scores were at times equal up to rounding, and the export chose a "
            "different expert from PyTorch. Those samples were compared with PyTorch making the "
            "same choice."
        )
        return check(build, resolver)
    resolver.update(outcome)
    return outcome


class EveryExpertCheck:
    """Compares each expert alone with PyTorch's, since the test cases need not reach them all."""

    def __init__(self, build: BuildContext, sample: Sample) -> None:
        """Run the source model, so create it before that is released."""
        self._build, self._sample, graph = build, sample, build.simplified.graph
        by_module = build.source.expert_cases(sample) if has_experts(graph) else {}
        self._cases = {
            x: by_module[x.module] for x in expert_layers(graph) if x.module in by_module
        }
        if expert_modules(graph) - {layer.module for layer in self._cases}:
            add_note("Some experts were checked only where a test sample chose them.")

    def add_to(self, validation: Validation) -> None:
        """Fail a validation that has passed, if an expert of the saved graph is wrong."""
        if not self._cases or not validation.passed:
            return
        recipe, model = self._build.recipe, load_graph(self._build.destination.model_file)
        emulation = emulation_for(with_known_types(model), Kernels())
        results = run_every_expert(model, emulation, self._cases, self._sample.inputs)
        worst, least = min(results), recipe.criteria.min_snr or recipe.criteria.min_psnr
        if recipe.scheme is not None:
            least = min(least, recipe.scheme.min_expert_snr)
        if worst.snr >= least:
            add_note(
                f"Each of the {len(results):,} experts also ran alone on the CPU, on tokens that "
                "need not be those it is chosen for. The lowest SNR is "
                f"{min(worst.snr, EXACT_DB):.0f} dB."
            )
            return
        message = (
            f"Expert {worst.expert} of {worst.module or 'the model'}, run alone, has an SNR of "
            f"{worst.snr:.1f} dB, under {least:g} dB."
        )
        if recipe.scheme is not None:
            message += f" Pass --keep-fp32 '{worst.module}' to leave that layer as it is."
        stage = "graph" if recipe.scheme is None else "precision"
        validation.passed = False
        validation.diagnosis = Diagnosis(stage, message, module=worst.module)
