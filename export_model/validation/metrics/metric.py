"""What validation and the precision search ask of a metric."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np

from export_model.report import Comparison
from export_model.shapes.arrays import Arrays

ErrorVectors = Callable[[np.ndarray], list[np.ndarray]]
"""From a tensor to one vector for each measure. A vector's squares add up to its error power."""


class Metric(abc.ABC):
    """A way to measure an output's error, with the limits that it must stay within."""

    is_in_decibels: ClassVar[bool] = False
    weighs_tokens_equally: ClassVar[bool] = False
    """Whether each token's error is relative to its own magnitude, and not to the tensor's."""

    @property
    @abc.abstractmethod
    def limit(self) -> float:
        """About the largest error power that passes, in the unit of `error_vectors`."""

    @abc.abstractmethod
    def measure(
        self, result: Comparison, actual: np.ndarray, expected: np.ndarray, inputs: Arrays
    ) -> None:
        """Fill in the figures of `result`, or its `problem` if no figure can be given."""

    @abc.abstractmethod
    def error_ratios(self, result: Comparison) -> Iterator[tuple[float, str]]:
        """Yield each error power as a multiple of its limit, and what to say if that is above 1."""

    def observes(self, tensor: str) -> bool:
        """Tell whether sensitivity analysis should look at this tensor."""
        return True

    @abc.abstractmethod
    def error_vectors(
        self, expected: np.ndarray, tensor: str, inputs: Arrays, rounded: np.ndarray | None = None
    ) -> ErrorVectors:
        """Return the metric's linear approximation around `expected`, for sensitivity analysis.

        `rounded` is the tensor with every layer's error. It shows which rows amplify errors.
        """

    @abc.abstractmethod
    def as_snr_and_kl(self, error_power: float) -> tuple[float | None, float | None]:
        """Give an error power as the report's two figures, one of which is None."""

    def describe_miss(self, psnr: float | None, error_ratio: float) -> str:
        """Say how a failed plan did, as in "31.2 dB"."""
        return "a non-finite result" if psnr is None else f"{psnr:.1f} dB"
