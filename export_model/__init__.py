"""Turn a PyTorch model into an ONNX model that is checked, safe in fp16, and fast.

Each function imports what it needs, so that `load` and `validate` never import torch.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from export_model.catalog import DEFAULT_TARGET
from export_model.errors import ExportError, InputError, ProviderError, ValidationError
from export_model.report import Report

if TYPE_CHECKING:
    import torch

    from export_model.runtime.model import Model

__version__ = "0.1.0"
__all__ = [
    "ExportError",
    "InputError",
    "ProviderError",
    "Report",
    "ValidationError",
    "export",
    "load",
    "load_pipeline",
    "optimize",
    "read_report",
    "validate",
]


def export(
    module: torch.nn.Module,
    args: Any,
    output: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    fp16: bool = False,
    optimize_for: str = DEFAULT_TARGET,
    providers: Sequence[str] | None = None,
    samples: Sequence[Any] | None = None,
    validate: bool = True,
    translations: Mapping[Any, Callable[..., Any]] | None = None,
    **more: Any,
) -> Report:
    """Export `module`, in eval mode, to the folder `output`.

    `args`, `kwargs` and `dynamic_shapes` are torch.export's. Each of `samples` is a dict by input
    name, a tuple in input order, or an .npz path; without any, `args` is the sample. `more` takes
    `int8`, `int4`, `tune`, `processor`, `fp16_io`, `keep_fp32`, `skip`, `min_snr`, `min_psnr`,
    `max_weight_growth`, `opset` and `single_file`, as the command line does. `translations` gives
    an onnxscript function for a `torch.ops` overload. A failed validation raises `ValidationError`.
    """
    from export_model.kinds import Request
    from export_model.logs import quiet_libraries
    from export_model.models.custom import user_module
    from export_model.options import Options
    from export_model.shapes.input_checks import as_list
    from export_model.workflow import jobs
    from export_model.workflow.recipe import Recipe

    options = Options.from_keywords(
        fp16=fp16, optimize_for=optimize_for, providers=providers or (), validate=validate, **more
    )
    recipe = Recipe.from_options(options)
    request = Request("module", static=recipe.target.static_shapes, samples=as_list(samples))
    with quiet_libraries(), contextlib.ExitStack() as undo:
        given = (module, args, kwargs, dynamic_shapes, request, translations, undo)
        return jobs.export_spec(lambda: user_module.specify(*given), recipe, output)


def optimize(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    fp16: bool = False,
    optimize_for: str = DEFAULT_TARGET,
    providers: Sequence[str] | None = None,
    samples: Sequence[Any] | None = None,
    validate: bool = True,
    shape: Mapping[str, int] | None = None,
    **more: Any,
) -> Report:
    """The passes and checks of `export`, on an ONNX file from any exporter.

    The original is the reference. Without `samples`, they are guessed from the inputs' names.
    """
    from export_model.logs import quiet_libraries
    from export_model.options import Options
    from export_model.shapes.input_checks import as_list
    from export_model.workflow import jobs

    options = Options.from_keywords(
        fp16=fp16, optimize_for=optimize_for, providers=providers or (), validate=validate, **more
    )
    with quiet_libraries():
        return jobs.optimize_file(path, options, output, shape or {}, as_list(samples))


def load_pipeline(
    folder: str | os.PathLike[str],
    provider: str | None = None,
    *,
    task: str | None = None,
    threads: int | None = None,
) -> Any:
    """The diffusers or transformers pipeline that was exported, with onnxruntime behind it.

    `task` gives its sibling on the same graphs, such as "inpainting" or "zero-shot-classification".
    """
    from export_model.kinds import TRANSFORMERS
    from export_model.logs import quiet_libraries

    path = Path(folder).expanduser()
    with quiet_libraries():
        if read_report(path).kind == TRANSFORMERS:
            from export_model.inference.transformers import loading as transformers_backend

            return transformers_backend.load_pipeline(path, provider, task, threads)
        from export_model.inference.diffusers import loading

        return loading.load_pipeline(path, provider, task, threads)


def load(
    folder: str | os.PathLike[str],
    provider: str | None = None,
    *,
    threads: int | None = None,
    allow_failed: bool = False,
) -> Model:
    """Open an export as a function from named arrays to named arrays.

    Without `provider`, it runs where it was built to run; a portable export prefers CUDA.
    `threads` is how many the CPU computes on. The default is one for each core.
    An export that failed its validation is refused, unless `allow_failed` is set.
    """
    from export_model.runtime.model import Model

    return Model(folder, provider, threads=threads, allow_failed=allow_failed)


def read_report(folder: str | os.PathLike[str]) -> Report:
    """The report that was saved with an export. Nothing is run."""
    from export_model.folder import reports

    return reports.read_report(Path(folder).expanduser())


def validate(
    folder: str | os.PathLike[str],
    providers: Sequence[str] | None = None,
    *,
    min_psnr: float | None = None,
    min_snr: float | None = None,
    max_kl: float | None = None,
    min_agreement: float | None = None,
) -> Report:
    """Check an export again on this machine. A failed validation raises `ValidationError`."""
    from export_model.workflow.revalidation import validate_folder

    return validate_folder(
        folder, providers, min_psnr, min_snr, max_kl=max_kl, min_agreement=min_agreement
    )
