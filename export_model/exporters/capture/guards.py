"""The guards that tracing assumed about the dynamic axes, written in the axes' own names."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from export_model.errors import InputError
from export_model.exporters import torch_internals
from export_model.exporters.capture import call_log
from export_model.exporters.capture.specialization import fake_inputs
from export_model.exporters.spec import CaptureSpec, label_of
from export_model.shapes.expressions import Expression, try_parse

logger = logging.getLogger(__name__)
_SYMBOL = re.compile(r"\b[su]\d+\b")


def default_label(input_name: str, axis: int) -> str:
    """Return a name for a dynamic axis that the user did not name."""
    return re.sub(r"\W", "_", f"{input_name}_{axis}")


def symbol_names(spec: CaptureSpec, shapes: Mapping[str, Sequence[object]]) -> dict[str, str]:
    """Map each of torch's symbols, such as `s0`, to the name of the first input axis with it."""
    names: dict[str, str] = {}
    roots: dict[str, str] = {}
    for name, shape in shapes.items():
        for axis, size in enumerate(map(str, shape)):
            dim: Any = spec.dynamic.get(name, {}).get(axis)
            if not _SYMBOL.fullmatch(size):
                symbols = set(_SYMBOL.findall(size))
                if hasattr(dim, "root") and len(symbols) == 1:  # a derived Dim, such as 2 * n
                    roots[symbols.pop()] = dim.root.__name__
            elif isinstance(dim, str):  # a library model's axis name, or an expression
                is_name = try_parse(dim) is None or dim.isidentifier()
                names.setdefault(size, dim if is_name else f"({dim})")
            else:
                label = label_of(dim)
                names.setdefault(size, label if label.isidentifier() else default_label(name, axis))
    return roots | names


def rename_symbols(text: str, names: Mapping[str, str]) -> str:
    return _SYMBOL.sub(lambda match: names.get(match[0], match[0]), text)


class Guards(NamedTuple):
    """What one trace assumed."""

    conditions: Sequence[str] = ()
    """The program is right wherever all of these hold. Elsewhere it may or may not be."""
    branches: Sequence[str] = ()
    """Those of them that the model's own code tests."""
    calls: Sequence[Any] = ()
    """The log of its PyTorch calls, as JSON, if there are any such branches."""


def guards_of(spec: CaptureSpec, program: torch.export.ExportedProgram) -> Guards:
    """Return the guards of a program that was traced from `spec`."""
    inputs = dict(zip(spec.example, fake_inputs(program), strict=True))
    shapes = {name: [str(size) for size in tensor.shape] for name, tensor in inputs.items()}
    names = symbol_names(spec, shapes)
    input_symbols = set(_SYMBOL.findall(" ".join(map(" ".join, shapes.values()))))

    def in_axis_names(guards: Sequence[str]) -> Iterator[str]:
        for guard in dict.fromkeys(guards):
            symbols = set(_SYMBOL.findall(guard))
            if not symbols or not symbols <= input_symbols:
                continue  # it is constant, or is about the inputs' values
            if try_parse(text := rename_symbols(guard, names)) is not None:
                yield text
                continue
            logger.debug("The guard %s cannot be parsed, so its axes keep their sizes", text)
            for name, shape in shapes.items():
                for size, traced in zip(shape, spec.example[name].shape, strict=True):
                    if symbols.intersection(_SYMBOL.findall(size)):
                        yield f"{rename_symbols(size, names)} == {traced}"

    log: call_log.CallLog = program.graph_module.meta[call_log.KEY]
    tests = [str(test if result else torch.sym_not(test)) for test, result in log.branches]
    branches = list(in_axis_names(tests))
    conditions = [*in_axis_names(torch_internals.recorded_guards(list(inputs.values()))), *branches]
    for name, axes in spec.dynamic.items():
        for axis, label in axes.items():
            size = rename_symbols(shapes[name][axis], names)
            # The graph's input shows the user's label, even where tracing tied it to another.
            if isinstance(label, str) and size not in (label, f"({label})"):
                conditions.append(f"({label}) == ({size})")
    unreadable = [text for text in conditions if try_parse(text) is None]
    if unreadable:
        raise InputError(
            f"The graph holds only if {unreadable[0]}, which cannot be checked under these names.",
            "Name each dynamic axis with one plain word, such as 'sequence'.",
        )
    rename = functools.cache(lambda text: rename_symbols(text, names))
    return Guards(
        [Expression(text).text for text in dict.fromkeys(conditions)],
        [Expression(text).text for text in dict.fromkeys(branches)],
        call_log.as_json(log.calls, rename) if branches else [],
    )
