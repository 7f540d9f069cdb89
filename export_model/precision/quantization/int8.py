"""The int8 scheme."""

from __future__ import annotations

from export_model.precision.quantization.scheme import IntegerScheme
from export_model.providers.provider import Provider
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.tokens import USUAL_LIMITS


class Int8(IntegerScheme):
    criteria = Criteria(min_psnr=35.0, min_snr=30.0, tokens=USUAL_LIMITS)

    def why_not_on(self, provider: Provider) -> str | None:
        return provider.why_no_int8
