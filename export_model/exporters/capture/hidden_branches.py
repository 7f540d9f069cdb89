"""Watching a call of the user's model for the branches that a trace would not show.

A trace records no `except` clause. So we refuse one that catches an exception which only tracing
raises, and one around an op that raises for some of the inputs' values.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils.weak import WeakIdKeyDictionary

from export_model.errors import InputError, first_line
from export_model.exporters import failures
from export_model.exporters.capture import handlers
from export_model.exporters.state.dataflow import READING_VALUES

_FAIL_ON_VALUES = {
    *("_assert_async", "_pack_padded_sequence", "binary_cross_entropy", "bincount", "cholesky"),
    *("cholesky_inverse", "gaussian_nll_loss", "histc", "histogram", "inverse", "lu"),
    *("masked_scatter", "matrix_power", "multinomial", "pinverse", "repeat_interleave", "svd"),
    *(f"linalg_{x}" for x in ("cholesky", "cond", "eig", "eigh", "eigvals", "eigvalsh", "inv")),
    *(f"linalg_{x}" for x in ("ldl_factor", "lstsq", "lu_factor", "matrix_power", "pinv")),
    *(f"linalg_{x}" for x in ("solve", "svd", "svdvals", "tensorinv", "tensorsolve")),
}
_FAIL_ON_VALUES |= {"cond", "map_impl", "scan", "while_loop"}  # they may hold any op
_INDEXING = (
    *("__getitem__", "__setitem__", "cross_entropy", "embedding", "gather", "index_", "max_unpool"),
    *("narrow", "nll_loss", "one_hot", "put", "scatter", "select", "take"),
)
_DIVISIONS = ("div", "floor_divide", "floordiv", "rfloordiv", "fmod", "mod", "rmod", "remainder")
_REMEDY = (
    "Remove the `try`, or catch only errors that do not depend on the inputs. To keep both "
    "results, test for the failure with tensors, and choose with torch.where."
)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(each)


def _errors_of(name: str, args: Any, varying: list[torch.Tensor], kwargs: Any) -> set[Any]:
    """What the op may raise for some values of its `varying` operands."""
    if name in READING_VALUES:
        return {None}
    if name.rstrip("_") in _FAIL_ON_VALUES or kwargs.get("check_errors"):
        return {RuntimeError}
    if name != "__get__" and any(has_free_unbacked_symbols(x.shape) for x in varying):
        return {RuntimeError, IndexError}  # it may be empty, or not fit the other operand
    integers = [x for x in varying if not x.is_floating_point() and x.dtype != torch.bool]
    if name.startswith(_INDEXING) and integers:
        return {IndexError} if name == "embedding" else {RuntimeError, IndexError}
    is_divisor = any(x is each for x in integers for each in args[name.startswith("__r") ^ 1 :])
    return {RuntimeError} if name.strip("_") in _DIVISIONS and is_divisor else set()


class Watch(torch.overrides.TorchFunctionMode):
    """What one call did. To watch a trace, give the `eager` call on the same inputs."""

    def __init__(self, eager: Watch | None = None) -> None:
        super().__init__()
        self.names: set[str] = set()
        """The names that the model's code spells, and those of the functions that it called."""
        self.testing_types: list[dict[str, Any]] = []
        """The globals of the model's functions that call `isinstance`."""
        self.has_a_catch = False
        """Whether some of the model's code can carry on after an exception."""
        self.computes_in_a_try = False
        self.reads_values = False
        """Whether the inputs' values reach Python, other than to be checked."""
        self.uses_data = False
        self.calls_script = False
        self._eager = eager
        self._codes: set[Any] = set()
        self._raised: set[Any] = set()
        self._managers: list[tuple[FrameType, Any]] = []
        self._varying = WeakIdKeyDictionary()
        self._refusal: InputError | None = None
        self._outermost: FrameType | None = None

    @contextlib.contextmanager
    def over(self, inputs: Iterable[torch.Tensor]) -> Iterator[None]:
        """A refusal is raised afterwards, since the model could catch that too."""
        self._varying.update((each, True) for each in inputs)
        self._outermost, before = sys._getframe(2), sys.gettrace()
        sys.settrace(self._on_call)
        try:
            with self:
                yield
        finally:
            sys.settrace(before)
            self._managers, self._outermost = [], None
        if self._refusal is not None:
            raise self._refusal

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code, caller = frame.f_code, frame.f_back
        if caller is not None and failures.is_users(caller.f_code.co_filename):
            self.names.add(code.co_name)
            if code.co_name in ("__enter__", "__exit__") and code.co_argcount:
                self._on_with(caller, frame.f_locals[code.co_varnames[0]], code.co_name)
        if not failures.is_users(code.co_filename):
            return None
        if code not in self._codes:
            self._codes.add(code)
            self.names.update(code.co_names)
            self.testing_types += [frame.f_globals] if "isinstance" in code.co_names else []
            self.has_a_catch = self.has_a_catch or handlers.has_a_catch(frame)
        frame.f_trace_lines = False
        return self._on_event

    def _on_with(self, frame: FrameType, manager: Any, method: str) -> None:
        if method == "__exit__":
            self._managers = [each for each in self._managers if each[1] is not manager]
        elif _may_suppress(manager):
            self._managers.append((frame, manager))

    def _on_event(self, frame: FrameType, event: str, details: Any) -> Any:
        if event != "exception" or issubclass(details[0], StopIteration | GeneratorExit):
            return self._on_event
        self._raised.add(key := (frame.f_code, frame.f_lineno, details[0]))
        eager = self._eager
        if eager is not None and frame.f_code in eager._codes and key not in eager._raised:
            self._refusal = self._refusal or InputError(
                "The model's code catches an exception that only tracing raises, so the graph "
                f"would take a path that PyTorch does not. {first_line(details[1], 120)}"
                f"{failures.place_of(frame)}",
                "Remove the `try`, or catch only the error that you expect. Use torch.where or "
                "torch.cond in place of an `if` on a tensor's values.",
            )
        return self._on_event

    def _frames(self) -> list[FrameType]:
        """The model's own, innermost first."""
        found, frame = [], inspect.currentframe()
        while frame is not None and frame is not self._outermost:
            found += [frame] if failures.is_users(frame.f_code.co_filename) else []
            frame = frame.f_back
        return found

    def _is_caught(self, frames: list[FrameType], kinds: set[Any]) -> bool:
        for frame in frames:
            managers = (manager for owner, manager in self._managers if owner is frame)
            if any(handlers.suppresses(x, kind) for x in managers for kind in kinds):
                return True
            results = [handlers.raised_from(frame, kind) for kind in kinds]
            if None in results:
                return True
            kinds = {kind for each in results for kind in each or ()}
        return False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():  # torch.cond compiles its branches
            return func(*args, **kwargs or {})
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        operands = list(tensors_in((args, kwargs)))
        varying = [each for each in operands if each in self._varying]
        self.uses_data |= getattr(func, "__self__", None) is vars(torch.Tensor.__base__)["data"]
        if name != "__get__" and (sparse := [x for x in operands if x.layout != torch.strided]):
            self._refusal = self._refusal or InputError(
                f"The model computes with a sparse tensor ({sparse[0].layout}), and ONNX has no "
                f"ops for those.{''.join(map(failures.place_of, self._frames()[:1]))}",
                "Store it with .to_dense(), or sum over its entries with index_add.",
            )
        if self.has_a_catch or self._managers or name in READING_VALUES:
            self._check(name, varying, _errors_of(name, args, varying, kwargs))
        result = func(*args, **kwargs)
        if varying:
            is_write = name in ("__setitem__", "__set__") or result is operands[0]
            written = [operands[0], operands[0]._base] if is_write else []
            self._varying.update((each, True) for each in tensors_in((result, written)))
        return result

    def _check(self, name: str, varying: list[torch.Tensor], errors: set[Any]) -> None:
        if not (frames := self._frames()):
            return
        if varying and name in READING_VALUES and not handlers.only_checks(frames[0]):
            self.reads_values = True
        if not self._is_caught(frames, {None}):
            return
        self.has_a_catch = self.computes_in_a_try = True
        if varying and errors and self._refusal is None and self._is_caught(frames, errors):
            self._refusal = InputError(
                f"The model's code catches the errors of a step that depends on the inputs' values "
                f"({name.strip('_')}). A graph cannot take the `except` branch."
                f"{failures.place_of(frames[0])}",
                _REMEDY,
            )


def _may_suppress(manager: Any) -> bool:
    """torch's and other libraries' own context managers are taken to swallow nothing."""
    code = getattr(getattr(manager, "__dict__", {}).get("gen"), "gi_code", None)
    code = code or getattr(getattr(manager, "__exit__", None), "__code__", None)
    is_own = code is not None and failures.is_users(code.co_filename)
    return is_own or isinstance(manager, contextlib.suppress | contextlib.ExitStack)
