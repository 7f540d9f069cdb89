"""Monitoring a call of the user's model for the branches that a trace would not record.

A trace records no `except` clause. So we refuse one that catches an exception which only tracing
raises, and one around an op that raises for some of the inputs' values.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils.weak import WeakIdKeyDictionary

from export_model.errors import InputError, first_line
from export_model.exporters import failures
from export_model.exporters.capture import bytecode
from export_model.exporters.capture.bytecode import ErrorType
from export_model.exporters.state.dataflow import READING_VALUES
from export_model.inference.pytree import leaves

_FAIL_ON_VALUES = {
    *("_assert_async", "_pack_padded_sequence", "binary_cross_entropy", "bincount", "cholesky"),
    *("cholesky_inverse", "gaussian_nll_loss", "histc", "histogram", "inverse", "lu"),
    *("masked_scatter", "matrix_power", "multinomial", "pinverse", "repeat_interleave", "svd"),
    *(f"linalg_{x}" for x in ("cholesky", "cond", "eig", "eigh", "eigvals", "eigvalsh", "inv")),
    *(f"linalg_{x}" for x in ("ldl_factor", "lstsq", "lu_factor", "matrix_power", "pinv")),
    *(f"linalg_{x}" for x in ("solve", "svd", "svdvals", "tensorinv", "tensorsolve")),
    *("cond", "map_impl", "scan", "while_loop"),  # these may hold any op
}
_INDEXING = (
    *("__getitem__", "__setitem__", "cross_entropy", "embedding", "gather", "index_", "max_unpool"),
    *("narrow", "nll_loss", "one_hot", "put", "scatter", "select", "take"),
)
_DIVISIONS = ("div", "floor_divide", "floordiv", "rfloordiv", "fmod", "mod", "rmod", "remainder")


def _possible_errors(
    name: str, args: Sequence[object], kwargs: Mapping[str, object], varying: list[torch.Tensor]
) -> set[ErrorType]:
    """Return what an op may raise for some values of its `varying` operands."""
    if name in READING_VALUES:
        return {None}
    if name.rstrip("_") in _FAIL_ON_VALUES or kwargs.get("check_errors"):
        return {RuntimeError}
    if name != "__get__" and any(has_free_unbacked_symbols(x.shape) for x in varying):
        return {RuntimeError, IndexError}  # it may be empty, or not fit the other operand
    integers = [x for x in varying if not x.is_floating_point() and x.dtype != torch.bool]
    if name.startswith(_INDEXING) and integers:
        return {IndexError} if name == "embedding" else {RuntimeError, IndexError}
    divisors = args if name.startswith("__r") else args[1:]
    may_divide_by_zero = any(integer is divisor for integer in integers for divisor in divisors)
    return {RuntimeError} if name.strip("_") in _DIVISIONS and may_divide_by_zero else set()


class CallMonitor(torch.overrides.TorchFunctionMode):
    """Observes one call of the user's model: its Python frames and its tensor ops.

    To monitor a trace, pass as `eager` the monitor of an eager call on the same inputs.
    """

    def __init__(self, eager: CallMonitor | None = None) -> None:
        super().__init__()
        self.names: set[str] = set()
        """The names that appear in the model's code, and those of the functions that it called."""
        self.isinstance_namespaces: list[dict[str, Any]] = []
        """The globals of the model's functions that call `isinstance`."""
        self.can_catch = False
        """Whether some of the model's code can swallow an exception."""
        self.computes_in_a_try = False
        self.reads_values = False
        """Whether the inputs' values reach Python, other than in an assertion."""
        self.uses_data = False
        """Whether the code reads or sets `tensor.data`."""
        self.calls_script = False
        self._eager = eager
        self._codes: set[CodeType] = set()
        self._raised: set[tuple[CodeType, int, type]] = set()
        self._managers: list[tuple[FrameType, object]] = []
        """The open context managers that may swallow an exception, with their frames."""
        self._varying = WeakIdKeyDictionary()
        """The tensors that depend on the inputs."""
        self._error: InputError | None = None
        self._outermost: FrameType | None = None

    @contextlib.contextmanager
    def monitoring(self, inputs: Iterable[torch.Tensor]) -> Iterator[None]:
        """Monitor the block. An error is raised only after it, since the model could catch it."""
        self._varying.update((tensor, True) for tensor in inputs)
        self._outermost, previous_tracer = sys._getframe(2), sys.gettrace()
        sys.settrace(self._on_call)
        try:
            with self:
                yield
        finally:
            sys.settrace(previous_tracer)
            self._managers, self._outermost = [], None
        if self._error is not None:
            raise self._error

    def _refuse(self, cause: str, remedy: str) -> None:
        self._error = self._error or InputError(cause, remedy)

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        code, caller = frame.f_code, frame.f_back
        if caller is not None and failures.is_users_file(caller.f_code.co_filename):
            self.names.add(code.co_name)
            if code.co_name in ("__enter__", "__exit__") and code.co_argcount:
                self._on_with(caller, frame.f_locals[code.co_varnames[0]], code.co_name)
        if not failures.is_users_file(code.co_filename):
            return None
        if code not in self._codes:
            self._codes.add(code)
            self.names.update(code.co_names)
            if "isinstance" in code.co_names:
                self.isinstance_namespaces.append(frame.f_globals)
            self.can_catch = self.can_catch or bytecode.can_catch(frame)
        frame.f_trace_lines = False
        return self._on_event

    def _on_with(self, frame: FrameType, manager: object, method: str) -> None:
        if method == "__exit__":
            self._managers = [entry for entry in self._managers if entry[1] is not manager]
        elif _may_suppress(manager):
            self._managers.append((frame, manager))

    def _on_event(self, frame: FrameType, event: str, details: Any) -> Any:
        if event != "exception" or issubclass(details[0], StopIteration | GeneratorExit):
            return self._on_event
        raised, eager = (frame.f_code, frame.f_lineno, details[0]), self._eager
        self._raised.add(raised)
        if eager is not None and frame.f_code in eager._codes and raised not in eager._raised:
            self._refuse(
                "The model's code catches an exception that only tracing raises, so the graph "
                f"would take a path that PyTorch does not. {first_line(details[1], 120)}"
                f"{failures.frame_location(frame)}",
                "Remove the `try`, or catch only the error that you expect. Use torch.where or "
                "torch.cond in place of an `if` on a tensor's values.",
            )
        return self._on_event

    def _users_frames(self) -> list[FrameType]:
        """Return the running frames of the model's own code, innermost first."""
        frames, frame = [], inspect.currentframe()
        while frame is not None and frame is not self._outermost:
            if failures.is_users_file(frame.f_code.co_filename):
                frames.append(frame)
            frame = frame.f_back
        return frames

    def _would_catch(self, frames: list[FrameType], errors: set[ErrorType]) -> bool:
        for frame in frames:
            managers = (manager for owner, manager in self._managers if owner is frame)
            if any(bytecode.suppresses(manager, error) for manager in managers for error in errors):
                return True
            escaping = [bytecode.escaping_errors(frame, error) for error in errors]
            if None in escaping:
                return True
            errors = {error for group in escaping for error in group or ()}
        return False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if torch.compiler.is_dynamo_compiling():  # torch.cond compiles its branches
            return func(*args, **kwargs or {})
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        operands = _tensors_in((args, kwargs))
        varying = [tensor for tensor in operands if tensor in self._varying]
        self.uses_data |= getattr(func, "__self__", None) is vars(torch.Tensor.__base__)["data"]
        if name != "__get__" and (sparse := [x for x in operands if x.layout != torch.strided]):
            self._refuse(
                f"The model computes with a sparse tensor ({sparse[0].layout}), and ONNX has no "
                f"ops for those.{''.join(map(failures.frame_location, self._users_frames()[:1]))}",
                "Store it with .to_dense(), or sum over its entries with index_add.",
            )
        if self.can_catch or self._managers or name in READING_VALUES:
            self._check_op(name, bool(varying), _possible_errors(name, args, kwargs, varying))
        result = func(*args, **kwargs)
        if varying:
            is_write = name in ("__setitem__", "__set__") or result is operands[0]
            written = [operands[0], operands[0]._base] if is_write else []
            self._varying.update((tensor, True) for tensor in _tensors_in((result, written)))
        return result

    def _check_op(self, name: str, depends_on_inputs: bool, errors: set[ErrorType]) -> None:
        """Refuse an op if the inputs' values can make it raise an error that the model catches."""
        frames = self._users_frames()
        if not frames:
            return
        if depends_on_inputs and name in READING_VALUES and not bytecode.is_assertion(frames[0]):
            self.reads_values = True
        if not self._would_catch(frames, {None}):
            return
        self.can_catch = self.computes_in_a_try = True
        if depends_on_inputs and errors and self._would_catch(frames, errors):
            self._refuse(
                f"The model's code catches the errors of a step that depends on the inputs' values "
                f"({name.strip('_')}). A graph cannot take the `except` branch."
                f"{failures.frame_location(frames[0])}",
                "Remove the `try`, or catch only errors that do not depend on the inputs. To keep "
                "both results, test for the failure with tensors, and choose with torch.where.",
            )


def _may_suppress(manager: object) -> bool:
    """Tell whether a context manager may swallow an exception. A library's is taken not to."""
    code = getattr(getattr(manager, "__dict__", {}).get("gen"), "gi_code", None)
    code = code or getattr(getattr(manager, "__exit__", None), "__code__", None)
    is_users = code is not None and failures.is_users_file(code.co_filename)
    return is_users or isinstance(manager, contextlib.suppress | contextlib.ExitStack)


def _tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
