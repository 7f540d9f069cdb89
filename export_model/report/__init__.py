"""What an export did and how it was checked: the record itself, its wording and its page."""

from export_model.report.schema import (
    FORMAT_VERSION,
    Check,
    Comparison,
    Decision,
    Diagnosis,
    Fallback,
    Fit,
    Port,
    Precision,
    Region,
    Report,
    Stats,
    TensorRange,
    Validation,
)

__all__ = [
    "FORMAT_VERSION",
    "Check",
    "Comparison",
    "Decision",
    "Diagnosis",
    "Fallback",
    "Fit",
    "Port",
    "Precision",
    "Region",
    "Report",
    "Stats",
    "TensorRange",
    "Validation",
]
