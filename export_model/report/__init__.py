"""The record of what an export did and how it was validated, and its text and HTML forms."""

from export_model.report.domain import Domain, ValueRange
from export_model.report.graph import Decision, Fallback, Fit, Port, Stats
from export_model.report.precision import LayerForm, Precision, Region, TensorRange, Tradeoff
from export_model.report.schema import FORMAT_VERSION, Adapter, Example, Report, Source
from export_model.report.validation import (
    Accuracy,
    Check,
    Comparison,
    Diagnosis,
    Forecast,
    ItemResult,
    Validation,
)

__all__ = [
    "FORMAT_VERSION",
    "Accuracy",
    "Adapter",
    "Check",
    "Comparison",
    "Decision",
    "Diagnosis",
    "Domain",
    "Example",
    "Fallback",
    "Fit",
    "Forecast",
    "ItemResult",
    "LayerForm",
    "Port",
    "Precision",
    "Region",
    "Report",
    "Source",
    "Stats",
    "TensorRange",
    "Tradeoff",
    "Validation",
    "ValueRange",
]
