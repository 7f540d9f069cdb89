"""The end-to-end parity check: one run of the exported pipeline, compared with PyTorch's."""

from __future__ import annotations

import functools
import logging
import warnings

from export_model import progress
from export_model.errors import ExportError
from export_model.logs import ExportWarning
from export_model.models.bundle import Bundle, ReferenceRun
from export_model.report import Diagnosis, Validation
from export_model.runtime.model import Model
from export_model.validation.verdict import failing_check
from export_model.workflow.recipe import Recipe

logger = logging.getLogger(__name__)


def check_parity(
    bundle: Bundle, reference: ReferenceRun, validation: Validation, recipe: Recipe
) -> None:
    """Run the pipeline on the provider of each check, and add the results to `validation`.

    A pipeline with no outputs of its own to compare runs once, to test its files.
    """
    criteria = recipe.criteria.for_logits(reference.outputs if reference.are_logits else ())
    checks = [check for check in validation.checks if check.status != "not run"]
    for check in checks if reference.outputs else checks[:1]:
        progress.stage(f"Running the pipeline on {check.label}")
        emulate = check.kernels_of or check.emulated
        open_model = functools.partial(Model, provider=check.provider, emulate=emulate)
        try:
            # The check's label already says how the model is run.
            with warnings.catch_warnings(action="ignore", category=ExportWarning):
                outputs = bundle.run_export(open_model)
        except ExportError as error:
            logger.debug("The pipeline does not run on %s", check.label, exc_info=True)
            check.reason = error.cause
        else:
            check.comparisons += criteria.raised(check.margin_db).compare_all(
                outputs, reference.outputs, reference.label
            )
            if validation.passed:  # the page shows the first failure, if there is one
                bundle.save_example(outputs)
        if check.reason or not check.comparisons or not all(x.passed for x in check.comparisons):
            check.status, validation.passed = "failed", False
    if not validation.passed:
        validation.diagnosis = _diagnosis(validation, recipe)


def _diagnosis(validation: Validation, recipe: Recipe) -> Diagnosis:
    if any(check.status == "failed" and check.reason for check in validation.checks):
        return Diagnosis("pipeline", "Each graph passes alone.")
    stage = "provider" if failing_check(validation).offloaded else "pipeline"
    return Diagnosis(
        stage if recipe.scheme is None else "precision",
        "Each graph passes alone, but the errors add up over the steps.",
    )
