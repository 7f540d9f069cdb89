"""The steps of validation that only a detector needs."""

from __future__ import annotations

from collections.abc import Sequence

from export_model import progress
from export_model.data.cases import Case
from export_model.graph.analysis.detectors import selections
from export_model.graph.files import load_graph
from export_model.graph.inference import with_known_types
from export_model.report import Diagnosis, Validation
from export_model.validation.detections import fault_without_detections, require_detections
from export_model.workflow.steps import BuildContext, captured_in_a_file, offload_weights


class DetectorCheck:
    """Makes sure that a detector is tested both with detections and without any."""

    def __init__(self, build: BuildContext, cases: Sequence[Case]) -> None:
        """Refuse samples that have no detection, so create it before any search."""
        self._build, self._inputs = build, cases[0].sample.inputs
        self._is_detector = bool(selections(build.simplified.graph))
        if self._is_detector:
            offload_weights(build)
            require_detections(build.simplified, cases)

    def add_to(self, validation: Validation) -> None:
        """Fail a validation that has passed, if the saved graph cannot give an empty result."""
        if not self._is_detector or not validation.passed:
            return
        progress.stage("Running without detections")
        saved = with_known_types(load_graph(self._build.destination.model_file))
        if fault := fault_without_detections(captured_in_a_file(self._build), saved, self._inputs):
            validation.passed = False
            validation.diagnosis = Diagnosis("graph", f"It fails if it detects nothing: {fault}")
