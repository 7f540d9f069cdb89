"""The int4 scheme."""

from __future__ import annotations

import numpy as np

from export_model import progress
from export_model.precision.quantization import config
from export_model.precision.quantization.candidates import Menu
from export_model.precision.quantization.config import Form
from export_model.precision.quantization.gptq import Compensator
from export_model.precision.quantization.hessians import input_moments
from export_model.precision.quantization.layers import Kind, Layer
from export_model.precision.quantization.scheme import IntegerScheme
from export_model.precision.quantization.weights import WeightStore
from export_model.providers.lookup import provider_named
from export_model.providers.provider import Provider
from export_model.report import Precision
from export_model.validation.criteria import Criteria
from export_model.validation.metrics.tokens import TokenLimits


class _Int4Menu(Menu):
    def size_against_time(self) -> float:
        """Enough for 4 bits to be the cheapest form. In a decoder they also save time."""
        return 4 if self.context.decoder is not None else 8

    def rivals(self, layer: Layer) -> list[Form]:
        """int8's faster products are for the CPU alone. Blocks run on GPUs too."""
        on_cpu = provider_named(self.context.target.provider).why_no_int8 is None
        return [*(super().rivals(layer) if on_cpu else ()), *layer.block_forms()]

    def prepare(self, layers: list[Layer], store: WeightStore) -> None:
        progress.stage("Rounding to 4 bits")
        products = [x for x in layers if x.kind == Kind.PRODUCT and x.block_forms()]
        for layer, moments in input_moments(self.context.model, products, self.context.calibration):
            for form in (config.BLOCKS_OF_4, config.ROTATED_BLOCKS_OF_4):
                if np.isfinite(seen := store.as_the_product_sees(layer, form, moments)).all():
                    store.round_with(layer, form, Compensator(seen).rounded)


class Int4(IntegerScheme):
    criteria = Criteria(min_psnr=35.0, min_snr=30.0, tokens=TokenLimits(0.1, 0.75))
    menu = _Int4Menu
    size = 2.7
    """It has the forms in blocks, beside int8's."""
    least_size = 1 / 8
    text_length = 6144

    def describe_low_share(self, precision: Precision) -> str | None:
        share = precision.int4_share or 0
        if share >= 0.5:
            return None
        return (
            f"Only {share:.0%} of the weights have 4 bits: the rest have no such form, or need "
            "their accuracy."
        )

    def why_not_on(self, provider: Provider) -> str | None:
        return provider.why_no_int4
