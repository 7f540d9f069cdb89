"""What tracing assumed about the sizes of the dynamic axes, in the axes' own names."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from export_model.errors import InputError
from export_model.exporters import torch_internals
from export_model.exporters.capture import call_log
from export_model.exporters.capture.frozen_axes import input_values
from export_model.exporters.spec import CaptureSpec, label_of
from export_model.shapes.expressions import Expression, parsed

SYMBOL = re.compile(r"\b[su]\d+\b")


def symbol_names(spec: CaptureSpec, shapes: Mapping[str, Sequence[object]]) -> dict[str, str]:
    """What to write for each of torch's symbols, from the first input axis that has it."""
    names: dict[str, str] = {}
    roots: dict[str, str] = {}
    for name, shape in shapes.items():
        for axis, size in enumerate(map(str, shape)):
            given = spec.dynamic.get(name, {}).get(axis)
            if not SYMBOL.fullmatch(size):
                if hasattr(given, "root") and len(symbols := set(SYMBOL.findall(size))) == 1:
                    roots[symbols.pop()] = given.root.__name__  # type: ignore[union-attr]
                continue
            if isinstance(given, str):  # a family's name, or its exact expression
                label = given if parsed(given) is None or given.isidentifier() else f"({given})"
            elif not (label := label_of(given)).isidentifier():
                label = re.sub(r"\W", "_", f"{name}_{axis}")
            names.setdefault(size, label)
    return roots | names


class Guards(NamedTuple):
    conditions: Sequence[str] = ()
    """The program is right wherever all of these hold. Elsewhere it may or may not be."""
    branches: Sequence[str] = ()
    """Those of them that the model's own code tests."""
    calls: Sequence[Any] = ()
    """The log of its PyTorch calls, as JSON, if there are any such branches."""


def guards_of(spec: CaptureSpec, program: torch.export.ExportedProgram) -> Guards:
    values = dict(zip(spec.example, input_values(program), strict=True))
    shapes = {name: [str(size) for size in value.shape] for name, value in values.items()}
    names = symbol_names(spec, shapes)
    ours = {
        symbol for shape in shapes.values() for size in shape for symbol in SYMBOL.findall(size)
    }

    def on_sizes(facts: Sequence[str]) -> dict[str, None]:
        """The others are about values, or are constant."""
        usable = (x for x in dict.fromkeys(facts) if set() < set(SYMBOL.findall(x)) <= ours)
        return {text: None for fact in usable for text in _readable(fact, names, spec, shapes)}

    log: call_log.CallLog = program.graph_module.meta[call_log.KEY]
    branches = on_sizes([str(x if held else torch.sym_not(x)) for x, held in log.branches])
    found = on_sizes(torch_internals.assumed_facts(list(values.values()))) | branches
    for name, axes in spec.dynamic.items():
        for axis, label in axes.items():
            size = _renamed(shapes[name][axis], names)
            # The graph's input shows the user's label, even where tracing tied it to another.
            if isinstance(label, str) and size not in (label, f"({label})"):
                found[f"({label}) == ({size})"] = None
    if unreadable := [text for text in found if parsed(text) is None]:
        raise InputError(
            f"The graph holds only if {unreadable[0]}, which cannot be checked under these names.",
            "Name each dynamic axis with one plain word, such as 'sequence'.",
        )
    renamed = functools.cache(lambda text: _renamed(text, names))
    return Guards(
        [Expression(text).text for text in found],
        [Expression(text).text for text in branches],
        call_log.as_json(log.calls, lambda size: renamed(str(size))) if branches else [],
    )


def _renamed(text: str, names: Mapping[str, str]) -> str:
    return SYMBOL.sub(lambda match: names.get(match[0], match[0]), text)


def _readable(
    fact: str, names: Mapping[str, str], spec: CaptureSpec, shapes: Mapping[str, Sequence[str]]
) -> Iterator[str]:
    """A fact that cannot be read gives way to a stricter one: its axes keep their traced sizes."""
    if parsed(text := _renamed(fact, names)) is not None:
        yield text
        return
    for name, shape in shapes.items():
        for size, traced in zip(shape, spec.example[name].shape, strict=True):
            if set(SYMBOL.findall(size)) & set(SYMBOL.findall(fact)):
                yield f"{_renamed(size, names)} == {traced}"
