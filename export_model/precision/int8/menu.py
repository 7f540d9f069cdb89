"""What a scheme offers the search: the forms to choose among, and what a small file is worth."""

from __future__ import annotations

from typing import ClassVar

from export_model.precision.int8.forms import Form
from export_model.precision.int8.layers import Kind, Layer
from export_model.precision.int8.weights import WeightStore
from export_model.precision.search import Brief


class Menu:
    """The defaults are int8's."""

    size_against_time: ClassVar[float] = 0.5
    """At 0.5, halving the file is worth as much as taking a quarter off the time."""

    def __init__(self, brief: Brief) -> None:
        self.brief = brief

    def rivals(self, layer: Layer) -> list[Form]:
        """The forms that do not compute in fp32. The search measures the last one best."""
        found = layer.integer_forms()
        if self.brief.writes_text and layer.kind == Kind.PRODUCT:
            # With one scale for all tokens, each would depend on later ones and on other texts.
            return [form for form in found if form.by_row]
        return found

    def prepare(self, layers: list[Layer], store: WeightStore) -> None:
        """Any rounding that needs more than the store's statistics."""
