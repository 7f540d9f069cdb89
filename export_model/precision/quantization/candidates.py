"""What a scheme offers the search: the forms to choose among, and what a small file is worth."""

from __future__ import annotations

from export_model.precision.quantization.config import Form
from export_model.precision.quantization.layers import Kind, Layer
from export_model.precision.quantization.weights import WeightStore
from export_model.precision.search import SearchContext


class Menu:
    """The defaults are int8's."""

    def __init__(self, context: SearchContext) -> None:
        self.context = context

    def size_against_time(self) -> float:
        """At 0.5, halving the file is worth as much as taking a quarter off the time."""
        return 0.5

    def rivals(self, layer: Layer) -> list[Form]:
        """The forms that do not compute in fp32. The search measures the last one best."""
        found = layer.integer_forms()
        if self.context.decoder is None:
            return found
        # With one scale for all tokens, a single huge one would wipe out the rest of its text.
        return [form for form in found if form.by_row or layer.kind != Kind.PRODUCT]

    def prepare(self, layers: list[Layer], store: WeightStore) -> None:
        """Any rounding that needs more than the store's statistics."""
