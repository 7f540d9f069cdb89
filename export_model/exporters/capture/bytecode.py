"""Reading from bytecode whether an exception would be swallowed: caught, and not raised again.

`finally` and the clean-up of a `with` do not count. We read bytecode because the source may not be
available.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch

ErrorType = type[BaseException] | None
"""The class of an exception. None stands for any."""

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ALWAYS_JUMP = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_NOT_DATA_DEPENDENT = (torch.OutOfMemoryError, NotImplementedError, RecursionError)
_NAMES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF")


class _Code:
    """A function's instructions and exception table."""

    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        self.instructions = [step for step in bytecode if step.opname != "EXTENDED_ARG"]
        self.entries = bytecode.exception_entries

    def index(self, offset: int) -> int:
        """Return the index of the first instruction from this offset on."""
        return sum(step.offset < offset for step in self.instructions)

    def handlers(self, offset: int) -> list[int]:
        return [self.index(x.target) for x in self.entries if x.start <= offset < x.end]


_disassemble = functools.lru_cache(maxsize=1024)(_Code)


def _named_classes(frame: FrameType, before: list[dis.Instruction]) -> list[Any] | None:
    """Return the classes of the `except` that these instructions end with, or None if computed."""
    loaded: list[Any] = []
    start = max(i for i, x in enumerate(before) if x.is_jump_target or x.opname == "PUSH_EXC_INFO")
    for step in before[start:]:
        if step.opname in _NAMES:
            loaded.append((frame.f_builtins | frame.f_globals | frame.f_locals).get(step.argval))
        elif step.opname == "LOAD_ATTR" and loaded:
            loaded.append(getattr(loaded.pop(), step.argval, None))
        elif step.opname not in ("PUSH_EXC_INFO", "BUILD_TUPLE", "NOT_TAKEN", "NOP"):
            return None
    classes = [x for item in loaded for x in (item if isinstance(item, tuple) else [item])]
    return classes if classes and all(isinstance(cls, type) for cls in classes) else None


def _matches(error: ErrorType, classes: Iterable[type]) -> bool:
    """Tell whether a clause may catch the error. torch raises subclasses, such as LinAlgError."""
    on_inputs = [x for x in classes if not issubclass(x, _NOT_DATA_DEPENDENT)]
    return error is None or any(issubclass(error, x) or issubclass(x, error) for x in on_inputs)


def _exits(frame: FrameType, starts: list[int], error: ErrorType) -> Iterator[ErrorType | bool]:
    """Yield each way that the function may end from here: True to return, or what it raises."""
    code, pending = _disassemble(frame.f_code), [(index, error) for index in starts]
    seen = set()
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        index, error = state
        step, following = code.instructions[index], [index + 1]
        if step.opname.startswith(("RETURN_", "YIELD_")):
            yield True
            continue
        if step.opname in ("RERAISE", "RAISE_VARARGS", "WITH_EXCEPT_START", "CLEANUP_THROW"):
            error = None if step.opname == "RAISE_VARARGS" and step.arg else error
            if not (following := code.handlers(step.offset)):
                yield error
        elif step.opname == "CHECK_EXC_MATCH":
            classes = _named_classes(frame, code.instructions[:index])
            if classes is not None and not _matches(error, classes):
                following = [code.index(code.instructions[index + 1].argval)]
        elif step.opcode in _JUMPS:
            target = code.index(step.argval)
            following = [target] if step.opname in _ALWAYS_JUMP else [target, index + 1]
        pending += [(successor, error) for successor in following]


def escaping_errors(frame: FrameType, error: ErrorType) -> set[ErrorType] | None:
    """Return what leaves the frame if its current instruction raises. None if it is swallowed."""
    starts = _disassemble(frame.f_code).handlers(frame.f_lasti)
    if not starts:
        return {error}
    exits: set[Any] = set(_exits(frame, starts, error))
    return None if True in exits else exits


def can_catch(frame: FrameType) -> bool:
    """Tell whether any handler in the function can swallow an exception."""
    code = _disassemble(frame.f_code)
    return True in _exits(frame, [code.index(entry.target) for entry in code.entries], None)


def suppresses(manager: object, error: ErrorType) -> bool:
    """Tell whether a context manager that has been entered may swallow the exception."""
    if isinstance(manager, contextlib.suppress):
        return _matches(error, vars(manager)["_exceptions"])
    if isinstance(manager, contextlib.ExitStack):
        callbacks = (callback for _, callback in vars(manager)["_exit_callbacks"])
        return any(suppresses(getattr(callback, "__self__", None), error) for callback in callbacks)
    generator = getattr(manager, "__dict__", {}).get("gen")  # of a @contextmanager
    if inspect.isgenerator(generator):
        return generator.gi_frame is not None and escaping_errors(generator.gi_frame, error) is None
    code = getattr(getattr(manager, "__exit__", None), "__code__", None)
    if code is None:
        return False
    returned = (
        step if step.opname == "RETURN_CONST" else before
        for before, step in itertools.pairwise(_disassemble(code).instructions)
        if step.opname.startswith("RETURN_")
    )
    return any(not step.opname.endswith("_CONST") or step.argval for step in returned)


def is_assertion(frame: FrameType) -> bool:
    """Tell whether the value being computed only decides whether to raise, as in an `assert`."""
    code = _disassemble(frame.f_code)
    for index in range(code.index(frame.f_lasti), len(code.instructions)):
        step = code.instructions[index]
        if step.opname.startswith("POP_JUMP"):
            sides = index + 1, code.index(step.argval)
            return any(True not in _exits(frame, [side], None) for side in sides)
        if step.opcode in _JUMPS or step.opname.startswith(("STORE", "RETURN", "POP_TOP")):
            break
    return False
