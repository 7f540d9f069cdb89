"""A scheme that gives each layer the cheapest form on its menu that the criteria allow."""

from __future__ import annotations

from typing import ClassVar

from export_model.passes.base import Pass
from export_model.precision.integers.conversion import ConvertToIntegers, IntegerPlan
from export_model.precision.integers.menu import Menu
from export_model.precision.integers.search import IntegerSearch
from export_model.precision.plan import PrecisionPlan
from export_model.precision.scheme import Scheme
from export_model.precision.search import Brief, Search


class IntegerScheme(Scheme):
    menu: ClassVar[type[Menu]] = Menu
    size = 2.0
    """The search keeps about seven roundings of each weight, and the export is one more."""
    least_size = 1 / 4
    trades_accuracy = True

    def search(self, brief: Brief) -> Search:
        return IntegerSearch(brief, self.menu(brief))

    def conversion(self, plan: PrecisionPlan, narrow_ports: bool) -> Pass:
        assert isinstance(plan, IntegerPlan)
        return ConvertToIntegers(plan)
