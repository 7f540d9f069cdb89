"""Adding test cases at edge-case shapes, where an error in a graph's shape arithmetic shows."""

from __future__ import annotations

import itertools

import numpy as np

from export_model.data import augmentation
from export_model.graph.analysis.shapes import axis_role
from export_model.shapes.arrays import Sample
from export_model.shapes.decoder import DecoderSpec, token_input
from export_model.validation.checks import has_tiny_output
from export_model.validation.guards.suite import ValidationSuite

_BATCH_FOR_TINY_OUTPUTS = 18
_SHORT_PAST = 3
"""In tokens. The case is saved for `validate` only if its cache is small."""


def add_edge_cases(suite: ValidationSuite) -> list[str]:
    """Add a padded sample, and the smallest, prime, odd and largest sizes of each axis.

    Returns the sizes that could not be tried, each with the reason.
    """
    shapes, axes, first = suite.shapes, list(suite.traced), suite.cases[0]
    padded = augmentation.padded(first.sample.inputs)
    if padded is not None:
        sample = Sample(f"{first.sample.label}, padded", padded, first.sample.held_out)
        suite.add_optional(sample, first.sizes)
    if not axes:
        return []

    def has_odd_size(axis: str) -> bool:
        return any(shapes.is_odd(axis, case.sizes[axis]) for case in suite.cases)

    suite.case_at_first(shapes.from_smallest(axes))
    suite.case_at_first(shapes.primes(tied=False))
    if suite.source.is_users_code or not all(map(has_odd_size, axes)):
        suite.case_at_first(shapes.primes(tied=True))
    untried = []
    for axis in itertools.filterfalse(has_odd_size, axes):
        if suite.case_at_first(itertools.islice(shapes.with_odd_size(axis), 8)) is None:
            untried.append(f"an odd {axis}: none that is cheap suits the original")
    for axis in axes:
        if suite.source.is_users_code:
            for skipped in (0, 1):  # size 1 is often a special case, so 2 is an edge case too
                suite.case_at_first(itertools.islice(shapes.from_smallest([axis]), skipped, None))
        untried += _add_largest(suite, axis)
    batch = next((axis for axis in axes if axis_role(axis) == "batch"), None)
    if batch is not None and has_tiny_output(first):
        suite.case_at_first(shapes.with_size(batch, _BATCH_FOR_TINY_OUTPUTS)[:1])
    _add_unpadded_steps(suite)
    return untried


def _add_unpadded_steps(suite: ValidationSuite) -> None:
    """Continue one text by one token, and by several. A GPU has other kernels without padding."""
    decoder = DecoderSpec.of(suite.model.graph)
    if decoder is None:
        return
    dims = {port.name: port.shape or [] for port in suite.ports}
    past = dims[next(iter(decoder.growing))][2:3] if decoder.growing else ["past"]
    axes = [*dims.get(token_input(dims), [])[:2], *past]
    if len(axes) != 3:
        return
    for length in (1, 2):
        wanted = dict.fromkeys(dims.get("attention_mask", [])[1:], _SHORT_PAST + length)
        wanted |= dict(zip(axes, (1, length, _SHORT_PAST), strict=True))
        sizes = {axis: wanted.get(axis, size) for axis, size in suite.cases[0].sizes.items()}
        case = suite.case_at(sizes)
        mask = None if case is None else case.sample.inputs.get("attention_mask")
        if case is not None and mask is not None and not mask.all():
            inputs = case.sample.inputs | {"attention_mask": np.ones_like(mask)}
            sample = Sample(f"{case.sample.label}, unpadded", inputs, case.sample.held_out)
            suite.add_optional(sample, sizes, case.is_resized)


def _add_largest(suite: ValidationSuite, axis: str) -> list[str]:
    """Try the axis's limit, halving it until it can be run. Returns what could not be tried."""
    shapes, limit = suite.shapes, suite.shapes.limit(axis)
    tried = max(case.sizes[axis] for case in suite.cases)
    if limit is None:
        if suite.source.is_users_code:
            larger = shapes.with_size(axis, shapes.far_above(axis, tried))
            suite.case_at_first(filter(shapes.is_cheap, larger))
        return []
    at_limit = shapes.with_size(axis, limit)
    if at_limit and not any(map(suite.is_supported, at_limit)):
        # The axis may share its limit with another, as a decoder's sequence does with its past.
        least = {other: min(case.sizes[other] for case in suite.cases) for other in suite.traced}
        at_limit = [least | {axis: limit}]
    if suite.case_at_first(at_limit) is not None:
        return []
    for power in range(3, 24):
        size = shapes.far_above(axis, limit >> power)
        if size <= tried or suite.case_at_first(shapes.with_size(axis, size)[:1]) is not None:
            break
    if any(suite.is_supported(sizes) and sizes in suite.refused for sizes in at_limit):
        return [f"{axis}={limit}: the original refuses it"]
    is_excluded = at_limit and not any(map(suite.is_supported, at_limit))
    return [f"{axis}={limit}: it {'breaks a condition' if is_excluded else 'is over the budget'}"]
