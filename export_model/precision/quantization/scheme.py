"""A scheme that gives each layer the cheapest form on its menu that the criteria allow."""

from __future__ import annotations

from typing import ClassVar

from export_model.precision.quantization.candidates import Menu
from export_model.precision.quantization.search import IntegerSearch
from export_model.precision.scheme import Scheme
from export_model.precision.search import Search, SearchContext
from export_model.report import Precision, Report


class IntegerScheme(Scheme):
    menu: ClassVar[type[Menu]] = Menu
    size = 2.0
    """The search keeps about seven roundings of each weight, and the export is one more."""
    least_size = 1 / 4
    trades_accuracy = True

    def search(self, context: SearchContext) -> Search:
        return IntegerSearch(context, self.menu(context))

    def plans_for(self, processor: str) -> bool:
        return True

    def notes(self, report: Report) -> list[str]:
        precision = report.precision
        if precision is None or not (precision.int8_share or precision.layers):
            return [f"Nothing is {self.name}: the model has no layers with fp32 weights."]
        looser = "A lower --min-snr" if report.max_kl is None else "A higher --max-kl"
        shortfall = self.describe_low_share(precision)
        return [] if shortfall is None else [f"{shortfall} {looser} may allow more."]

    def describe_low_share(self, precision: Precision) -> str | None:
        """Say so if less than half of the model has this scheme's precision."""
        if precision.int8_share is None or precision.int8_share >= 0.5:
            return None
        return (
            f"Only {precision.int8_share:.0%} of the arithmetic is int8: the rest is as fast in "
            "fp32, or needs its accuracy."
        )
