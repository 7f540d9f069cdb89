"""The int4 scheme."""

from __future__ import annotations

import numpy as np

from export_model.precision.int4.compensation import Compensator
from export_model.precision.int4.moments import input_moments
from export_model.precision.integers import forms
from export_model.precision.integers.forms import Form
from export_model.precision.integers.layers import Kind, Layer
from export_model.precision.integers.menu import Menu
from export_model.precision.integers.scheme import IntegerScheme
from export_model.precision.integers.weights import WeightStore
from export_model.targets.lookup import provider_named
from export_model.targets.provider import Provider
from export_model.validation.criteria import Criteria
from export_model.validation.tokens import TokenLimits


class _Int4Menu(Menu):
    def size_against_time(self) -> float:
        """Enough for 4 bits to be the cheapest form. In a decoder they also save time."""
        return 4 if self.brief.writes_text else 8

    def rivals(self, layer: Layer) -> list[Form]:
        """int8's faster products are for the CPU alone. Blocks run on GPUs too."""
        on_cpu = provider_named(self.brief.target.provider).why_no_int8 is None
        return [*(super().rivals(layer) if on_cpu else ()), *layer.block_forms()]

    def prepare(self, layers: list[Layer], store: WeightStore) -> None:
        self.brief.progress("Rounding to 4 bits")
        products = [x for x in layers if x.kind == Kind.PRODUCT and x.block_forms()]
        for layer, moments in input_moments(self.brief.model, products, self.brief.calibration):
            for form in (forms.BLOCKS_OF_4, forms.ROTATED_BLOCKS_OF_4):
                if np.isfinite(seen := store.as_the_product_sees(layer, form, moments)).all():
                    store.round_with(layer, form, Compensator(seen).rounded)


class Int4(IntegerScheme):
    criteria = Criteria(min_psnr=35.0, min_snr=30.0, tokens=TokenLimits(0.1, 0.75))
    menu = _Int4Menu
    size = 2.7
    """It has the forms in blocks, beside int8's."""
    least_size = 1 / 8
    text_length = 6144

    def why_not_on(self, provider: Provider) -> str | None:
        return provider.why_no_int4
