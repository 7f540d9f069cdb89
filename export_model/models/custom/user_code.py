"""Loading the user's model from a Python file (FILE.py:FACTORY) or a saved program (FILE.pt2)."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from export_model.errors import InputError, first_line, refuse_lfs_pointer, unknown
from export_model.exporters import failures
from export_model.exporters.capture.specialization import fake_inputs
from export_model.exporters.spec import CaptureSpec
from export_model.inference.pytree import leaves
from export_model.kinds import Request
from export_model.models.custom import user_module


def _existing(text: str) -> Path:
    path = Path(text).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {path}.", "Check the path.")
    refuse_lfs_pointer(path)
    return path


def specify_factory(request: Request) -> CaptureSpec:
    """Call a factory. It returns a module, its arguments, and perhaps shapes and translations."""
    file, _, name = request.model.rpartition(":")
    returned = _call_factory(_existing(file), name)
    is_sequence = isinstance(returned, tuple | list) and len(returned) in (2, 3, 4)
    if not is_sequence or not isinstance(returned[0], torch.nn.Module):
        raise InputError(
            f"{name}() returned a {type(returned).__name__} that is not (module, args).",
            "Return (module, example_args), and after them dynamic_shapes and translations if you "
            "have any.",
        )
    module, given, shapes, translations = (*returned, None, None)[:4]
    args, kwargs = ((), given) if isinstance(given, Mapping) else (given, {})
    return user_module.specify(module, args, kwargs, shapes, request, translations)


def _call_factory(path: Path, name: str) -> Any:
    # As when Python runs a script: the file can import its neighbours.
    sys.path.insert(0, str(path.resolve().parent))
    module_name = f"user_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(module_name, path.resolve())
    assert spec is not None and spec.loader is not None
    code = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        # Our own arguments are not the file's, should it parse any.
        with mock.patch.object(sys, "argv", [str(path)]):
            spec.loader.exec_module(code)
        if not callable(getattr(code, name, None)):
            homes = {key: getattr(value, "__module__", None) for key, value in vars(code).items()}
            defined = [key for key, home in homes.items() if home == module_name]
            raise unknown(f"function in {path.name}", name, defined)
        return getattr(code, name)()
    except InputError:
        raise
    except SystemExit as error:
        raise InputError(
            f"{path.name} called sys.exit({error.code!r}) before {name}() returned."
            f"{failures.error_location(error)}",
            'Put the code that runs it as a script under `if __name__ == "__main__":`.',
        ) from error
    except Exception as error:
        raise InputError(
            f"{path.name} raised {type(error).__name__}: "
            f"{first_line(error)}{failures.error_location(error)}",
            f"Fix it, so that {name}() runs with no arguments.",
        ) from error


def specify_program(request: Request) -> CaptureSpec:
    """Load a saved ExportedProgram. It is its own reference, and its example is the sample."""
    path = _existing(request.model)
    program = _load_program(path)
    if program.example_inputs is None:
        raise InputError(
            f"{path.name} holds no example inputs.",
            "Save the program as torch.export.export returns it.",
        )
    args, kwargs = program.example_inputs
    shapes, labels = torch.export.ShapesCollection(), dict[str, str]()
    fakes = [value for value in fake_inputs(program) if isinstance(value, torch.Tensor)]
    tensors = [x for _, x in leaves([args, kwargs]) if isinstance(x, torch.Tensor)]
    for tensor, fake in zip(tensors, fakes, strict=True):
        axes: dict[int, object] = {}
        for axis, size in enumerate(map(str, fake.shape)):
            if size.isidentifier():
                label = "batch" if not labels and not axis else f"axis_{len(labels)}"
                axes[axis] = labels.setdefault(size, label)
            elif not size.isdecimal():
                axes[axis] = torch.export.Dim.AUTO
        shapes[tensor] = axes
    spec = user_module.specify(program.module(), args, kwargs, shapes, request)
    spec.name = path.stem
    return spec


def _load_program(path: Path) -> torch.export.ExportedProgram:
    remedy = "Write it with torch.export.save, from a model and inputs that are plain tensors."
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            configs = (archive.read(name) for name in names if name.endswith(".json"))
            has_objects = any(re.search(r"(custom|opaque)_obj|aotinductor", name) for name in names)
            if has_objects or any(re.search(rb'"use_pickle":\s*true', text) for text in configs):
                raise InputError(
                    f"{path.name} holds pickled objects or compiled code, which are never loaded.",
                    remedy,
                )
        # torch would otherwise retry with full pickle whatever its safe loader refuses.
        with (
            mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
            path.open("rb") as file,
        ):
            return torch.export.load(file)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path.name} is truncated, holds pickled objects, or is not a saved program.", remedy
        ) from error
