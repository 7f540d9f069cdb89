"""`run`: an export, from a file of inputs to a file of outputs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from export_model.errors import InputError
from export_model.runtime.model import Model
from export_model.shapes.arrays import write_npz
from export_model.shapes.input_checks import conform, read_sample


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}.", "Choose another file with -o."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def run_file(folder: Path, inputs: Path, output: Path, provider: str | None) -> dict[str, Any]:
    if output.resolve() == inputs.resolve() or output.is_dir():
        raise InputError(
            f"The output {output} is a folder, or the input file.", "Choose another file with -o."
        )
    model = Model(folder, provider)
    given = read_sample(inputs, model.inputs)
    results = model(conform(given, model.inputs, inputs.name))
    with replacing(output) as partial:
        write_npz(partial, results)
    shapes = {name: list(array.shape) for name, array in results.items()}
    return {"provider": model.provider, "file": str(output), "outputs": shapes}
