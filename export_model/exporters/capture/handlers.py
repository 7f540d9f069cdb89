"""Reading from bytecode whether an exception would be caught, and the program would carry on.

`finally`, `with` and a handler that raises again do not carry on. Source may not be at hand.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

Kind = type[BaseException] | None
"""The class of an exception. None stands for any."""

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_NOT_FROM_VALUES = (torch.OutOfMemoryError, NotImplementedError, RecursionError)
_NAMES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF")


class _Code:
    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        self.steps = [each for each in bytecode if each.opname != "EXTENDED_ARG"]
        self.entries = bytecode.exception_entries

    def index(self, offset: int) -> int:
        """Of the first instruction from this offset on."""
        return sum(each.offset < offset for each in self.steps)

    def handlers(self, offset: int) -> list[int]:
        return [self.index(x.target) for x in self.entries if x.start <= offset < x.end]


_read = functools.lru_cache(maxsize=1024)(_Code)


def _named_classes(frame: FrameType, before: list[dis.Instruction]) -> list[Any] | None:
    """Those of the `except` clause that these instructions end with. None if they are computed."""
    found: list[Any] = []
    start = max(i for i, x in enumerate(before) if x.is_jump_target or x.opname == "PUSH_EXC_INFO")
    for step in before[start:]:
        if step.opname in _NAMES:
            found.append((frame.f_builtins | frame.f_globals | frame.f_locals).get(step.argval))
        elif step.opname == "LOAD_ATTR" and found:
            found.append(getattr(found.pop(), step.argval, None))
        elif step.opname not in ("PUSH_EXC_INFO", "BUILD_TUPLE", "NOT_TAKEN", "NOP"):
            return None
    classes = [x for each in found for x in (each if isinstance(each, tuple) else [each])]
    return classes if classes and all(isinstance(each, type) for each in classes) else None


def _matches(kind: Kind, classes: Any) -> bool:
    """Whether the clause may catch it: torch raises subclasses, such as LinAlgError."""
    on_inputs = [x for x in classes if not issubclass(x, _NOT_FROM_VALUES)]
    return kind is None or any(issubclass(kind, x) or issubclass(x, kind) for x in on_inputs)


def _ends(frame: FrameType, starts: list[int], kind: Kind) -> Iterator[Kind | bool]:
    """How the function may end from these instructions: True to return, or what it raises."""
    code, pending = _read(frame.f_code), [(index, kind) for index in starts]
    seen = set()
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        index, kind = state
        step, following = code.steps[index], [index + 1]
        if step.opname.startswith(("RETURN_", "YIELD_")):
            yield True
            continue
        if step.opname in ("RERAISE", "RAISE_VARARGS", "WITH_EXCEPT_START", "CLEANUP_THROW"):
            kind = None if step.opname == "RAISE_VARARGS" and step.arg else kind
            if not (following := code.handlers(step.offset)):
                yield kind
        elif step.opname == "CHECK_EXC_MATCH":
            classes = _named_classes(frame, code.steps[:index])
            if classes is not None and not _matches(kind, classes):
                following = [code.index(code.steps[index + 1].argval)]
        elif step.opcode in _JUMPS:
            following = [code.index(step.argval), *following * (step.opname not in _ALWAYS_JUMP)]
        pending += [(each, kind) for each in following]


def raised_from(frame: FrameType, kind: Kind) -> set[Kind] | None:
    """What leaves the frame if its current step raises. None if the frame may carry on."""
    if not (starts := _read(frame.f_code).handlers(frame.f_lasti)):
        return {kind}
    ends: set[Any] = set(_ends(frame, starts, kind))
    return None if True in ends else ends


def has_a_catch(frame: FrameType) -> bool:
    """Whether the function carries on after some exception, anywhere in it."""
    code = _read(frame.f_code)
    return True in _ends(frame, [code.index(each.target) for each in code.entries], None)


def suppresses(manager: Any, kind: Kind) -> bool:
    """Whether a context manager that has been entered may swallow the exception."""
    if isinstance(manager, contextlib.suppress):
        return _matches(kind, vars(manager)["_exceptions"])
    if isinstance(manager, contextlib.ExitStack):
        held = (getattr(each, "__self__", None) for _, each in vars(manager)["_exit_callbacks"])
        return any(suppresses(each, kind) for each in held if each is not None)
    if inspect.isgenerator(generator := getattr(manager, "__dict__", {}).get("gen")):
        return generator.gi_frame is not None and raised_from(generator.gi_frame, kind) is None
    if (code := getattr(getattr(manager, "__exit__", None), "__code__", None)) is None:
        return False
    returned = (
        step if step.opname == "RETURN_CONST" else before
        for before, step in itertools.pairwise(_read(code).steps)
        if step.opname.startswith("RETURN_")
    )
    return any(not each.opname.endswith("_CONST") or each.argval for each in returned)


def only_checks(frame: FrameType) -> bool:
    """Whether the value being computed only decides whether to raise, as in an `assert`."""
    code = _read(frame.f_code)
    for index in range(code.index(frame.f_lasti), len(code.steps)):
        step = code.steps[index]
        if step.opname.startswith("POP_JUMP"):
            sides = index + 1, code.index(step.argval)
            return any(True not in _ends(frame, [side], None) for side in sides)
        if step.opcode in _JUMPS or step.opname.startswith(("STORE", "RETURN", "POP_TOP")):
            break
    return False
