"""The int8 scheme."""

from __future__ import annotations

from export_model.passes.base import Pass
from export_model.precision.int8.conversion import ConvertToInt8, Int8Plan
from export_model.precision.int8.menu import Menu
from export_model.precision.int8.search import Int8Search
from export_model.precision.plan import PrecisionPlan
from export_model.precision.scheme import Scheme
from export_model.precision.search import Brief, Search
from export_model.targets.provider import Provider
from export_model.validation.criteria import Criteria
from export_model.validation.tokens import USUAL_LIMITS


class Int8(Scheme):
    criteria = Criteria(min_psnr=35.0, min_snr=30.0, tokens=USUAL_LIMITS)
    size = 2.0
    """The search keeps about seven roundings of each weight, and the export is one more."""
    trades_accuracy = True

    def why_not_on(self, provider: Provider) -> str | None:
        return provider.why_no_int8

    def search(self, brief: Brief) -> Search:
        return Int8Search(brief, Menu(brief))

    def conversion(self, plan: PrecisionPlan, narrow_ports: bool) -> Pass:
        assert isinstance(plan, Int8Plan)
        return ConvertToInt8(plan)
