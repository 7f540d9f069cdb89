"""A bundle: the graphs and files of one pipeline, which are exported and checked together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from export_model.report import Report, Source
from export_model.runtime.model import Model
from export_model.shapes.arrays import Arrays
from export_model.validation.source import SourceModel


class ReferenceRun(NamedTuple):
    """One run of the PyTorch pipeline, which the exported one has to repeat."""

    label: str
    outputs: Arrays
    are_logits: bool = False
    with_ties_flipped: Arrays | None = None
    """If routers of experts had near ties, the outputs when each goes the other way."""
    following_ties: Callable[[Sequence[np.ndarray]], Arrays | None] | None = None
    """Runs again with near ties broken as in the graphs' choices. None if that changes nothing."""


class Bundle(Protocol):
    """A diffusers or transformers pipeline. Its methods are first called in the order below."""

    name: str
    kind: str
    provenance: Source | None
    components: list[str]
    """The graphs that each go in a subfolder of this name. `run_reference` may set them."""
    top_level: str | None
    """The name of the graph that goes in the folder itself, if there is one."""
    generates_text: bool

    @property
    def main_component(self) -> str:
        """The graph that does most of the work. The pipeline is checked on its providers."""

    def write_shared_files(self, folder: Path) -> None:
        """Write what lies beside the graphs, such as tokenizers and schedulers."""

    def weight_bytes(self) -> int: ...

    def stored_weight_bytes(self) -> int: ...

    def run_reference(self, calibrating: bool, validating: bool) -> ReferenceRun | None:
        """Run the PyTorch pipeline, if it is needed and there is one.

        Each call uses a new seed, so that a revised precision plan is tested on held-out data.
        """

    def open(self, component: str) -> SourceModel:
        """Load one graph's source model, with its samples."""

    def split_component(self, component: str) -> bool:
        """Replace an entry of `components` with its submodules. Returns whether it could."""

    def write_derived_files(self, report: Report) -> None:
        """Write the files that are made from the finished graphs, and check any new graph."""

    def fill_report(self, report: Report) -> None:
        """Add what is known of the pipeline so far to its report."""

    def run_export(self, open_model: Callable[[Path], Model]) -> Arrays:
        """Repeat the reference run on the exported graphs."""

    def save_example(self, outputs: Arrays, runtime: str) -> None:
        """Keep the result of the last `run_export` for the report. `runtime` computed it."""
