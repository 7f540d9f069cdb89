"""The steps of validation that only a mixture of experts needs."""

from __future__ import annotations

from export_model.graph.analysis.experts import expert_layers, expert_modules, has_experts
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.precision.lookup import emulation_for
from export_model.precision.search import Search
from export_model.providers.kernels import Kernels
from export_model.report import Diagnosis, Validation
from export_model.report.notes import add_note
from export_model.shapes.arrays import Sample
from export_model.validation.experts import ExpertResult, run_every_expert
from export_model.validation.metrics.measures import EXACT_DB
from export_model.workflow.steps import BuildContext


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

    def review(self, validation: Validation, search: Search | None) -> bool:
        """Run the experts of a saved graph that has passed. Returns True if the plan has changed.

        A layer with an inaccurate expert gets a higher precision. If it has the highest, the
        validation fails.
        """
        if not self._cases or not validation.passed:
            return False
        recipe, results = self._build.recipe, self._run()
        worst, least = min(results), recipe.criteria.min_snr or recipe.criteria.min_psnr
        if recipe.scheme is not None:
            least = min(least, recipe.scheme.min_expert_snr)
        if worst.snr >= least:
            add_note(
                f"Each of the {len(results):,} experts also ran alone on the CPU, on inputs that "
                f"were made for it. The lowest SNR is {min(worst.snr, EXACT_DB):.0f} dB."
            )
            return False
        message = (
            f"Expert {worst.expert} of {worst.module or 'the model'}, run alone, has an SNR of "
            f"{worst.snr:.1f} dB, under {least:g} dB."
        )
        modules = sorted({result.module for result in results if result.snr < least})
        if search is not None and search.repair_modules(modules):
            search.add_repair(f"{message} Raised the precision of {', '.join(modules)}")
            return True
        validation.passed = False
        validation.diagnosis = Diagnosis("graph", message, module=worst.module)
        return False

    def _run(self) -> list[ExpertResult]:
        model = load_graph(self._build.destination.model_file)
        emulation = emulation_for(with_known_types(model), Kernels())
        return run_every_expert(model, emulation, self._cases, self._sample.inputs)
