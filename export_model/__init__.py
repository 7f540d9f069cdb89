"""Export a PyTorch model to an optimized ONNX model, and validate it against the original.

Each function imports what it needs, so that `load` and a plain `validate` never import torch.
The `export_model` logger gets the stages of a job at INFO, and its decisions at DEBUG.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from export_model.catalog import DEFAULT_TARGET
from export_model.errors import (
    ExportError,
    InputError,
    ProviderError,
    ValidationError,
    needing_all_packages,
    require_packages,
)
from export_model.kinds import TRANSFORMERS, Request
from export_model.logs import quiet_libraries
from export_model.options import Options
from export_model.report import Report

if TYPE_CHECKING:
    import torch
    from diffusers import DiffusionPipeline
    from numpy.typing import ArrayLike
    from torch.export import AdditionalInputs, ShapesCollection
    from transformers import Pipeline

    from export_model.hub.manifest import Package
    from export_model.runtime.model import Model
    from export_model.runtime.text.classifier import Classifier
    from export_model.runtime.text.embedder import Embedder

    _Array = torch.Tensor | ArrayLike
    _Sample = Mapping[str, _Array] | Sequence[_Array] | _Array | os.PathLike[str]
    _DynamicShapes = Mapping[str, object] | Sequence[object] | ShapesCollection | AdditionalInputs

__version__ = "0.1.0"
__all__ = [
    "Classifier",
    "Embedder",
    "ExportError",
    "InputError",
    "ProviderError",
    "Report",
    "ValidationError",
    "export",
    "load",
    "load_pipeline",
    "optimize",
    "package",
    "read_report",
    "validate",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
# Otherwise onnxruntime reports on each model that it opens. It reads this as it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_LAZY_CLASSES = {
    "Classifier": "export_model.runtime.text.classifier:Classifier",
    "Embedder": "export_model.runtime.text.embedder:Embedder",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> type:
        """Import a class on first use, since it imports onnxruntime."""
        if name not in _LAZY_CLASSES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with needing_all_packages():
            return pkgutil.resolve_name(_LAZY_CLASSES[name])


@needing_all_packages()
def export(
    module: torch.nn.Module | torch.export.ExportedProgram | torch.jit.ScriptFunction[Any, object],
    args: Sequence[object] | Mapping[str, object] | torch.Tensor,
    output: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, object] | None = None,
    dynamic_shapes: _DynamicShapes | None = None,
    translations: Mapping[Callable[..., object], Callable[..., object]] | None = None,
    samples: Sequence[_Sample] | None = None,
    outputs: Sequence[str] = (),
    fp16: bool = False,
    int8: bool = False,
    int4: bool = False,
    bf16: bool = False,
    fp16_io: bool = False,
    keep_fp32: Sequence[str] = (),
    optimize_for: str = DEFAULT_TARGET,
    processor: str | None = None,
    tune: bool = False,
    max_weight_growth: float | None = None,
    skip: Sequence[str] = (),
    opset: int | None = None,
    single_file: bool = False,
    cache: bool = True,
    validate: bool = True,
    providers: Sequence[str] | None = None,
    min_snr: float | None = None,
    min_psnr: float | None = None,
    **other_schemes: bool,
) -> Report:
    """Export `module`, in eval mode, to the folder `output`, and return the report.

    Args:
        args, kwargs, dynamic_shapes: The example inputs and dynamic axes, as in `torch.export`.
        translations: An onnxscript function for each `torch.ops` overload that needs one.
        samples: Inputs for calibration and validation. Each is a dict by input name, a tuple in
            input order, or the path of an .npz file. Without any, the example is the sample.
        outputs: The names of the outputs to keep and validate. Default: all.
        fp16, int8, int4, bf16, other_schemes: The precision, by its name in `catalog.SCHEMES`.
            Set at most one, or else int8 and bf16.
        fp16_io: Make inputs and outputs fp16 too, where that is safe.
        keep_fp32: Regular expressions for the modules or nodes to keep in fp32.
        optimize_for: The provider to build the graph for. The default uses only standard ops.
        processor: The kind of CPU to plan for: "avx2", "vnni" or "arm". Default: this machine's.
        tune: Choose each layer's algorithm by timing it on this machine.
        max_weight_growth: The factor by which a target may enlarge the weights to gain speed.
        skip: The names of passes to leave out.
        opset: The ONNX opset, from 17 to 23. Default: 20.
        single_file: Put the weights inside model.onnx, and not in an external data file.
        cache: Keep quantization's measurements on disk, and reuse them.
        validate: Compare the export with `module`.
        providers: Where to validate. Default: all that work on this machine.
        min_snr, min_psnr: Thresholds in dB, in place of those that the precision has by default.

    Raises:
        InputError: An argument is wrong.
        ProviderError: One of `providers` cannot run here.
        ValidationError: The export does not match `module`. The error has the report.
    """
    options = Options.from_arguments(locals(), other_schemes)
    require_packages("torch", "onnxscript", "networkx")
    from export_model.models.custom import user_module
    from export_model.shapes.input_checks import as_list
    from export_model.workflow import jobs
    from export_model.workflow.recipe import Recipe

    recipe = Recipe.from_options(options)
    request = Request("module", static=recipe.target.static_shapes, samples=as_list(samples))
    with quiet_libraries(), contextlib.ExitStack() as undo:
        arguments = (module, args, kwargs, dynamic_shapes, request, translations, undo)
        return jobs.export_spec(
            lambda: user_module.specify(*arguments), recipe, output, request.samples
        )


@needing_all_packages()
def optimize(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    shape: Mapping[str, int] | None = None,
    samples: Sequence[_Sample] | None = None,
    outputs: Sequence[str] = (),
    fp16: bool = False,
    int8: bool = False,
    int4: bool = False,
    bf16: bool = False,
    fp16_io: bool = False,
    keep_fp32: Sequence[str] = (),
    optimize_for: str = DEFAULT_TARGET,
    processor: str | None = None,
    tune: bool = False,
    max_weight_growth: float | None = None,
    skip: Sequence[str] = (),
    opset: int | None = None,
    single_file: bool = False,
    cache: bool = True,
    validate: bool = True,
    providers: Sequence[str] | None = None,
    min_snr: float | None = None,
    min_psnr: float | None = None,
    **other_schemes: bool,
) -> Report:
    """Optimize an ONNX file from any exporter, and validate the result against that file.

    `shape` fixes dynamic axes by name. Without `samples`, inputs are generated from their names
    and types. The other keywords and the errors are those of `export`.
    """
    options = Options.from_arguments(locals(), other_schemes)
    from export_model.shapes.input_checks import as_list
    from export_model.workflow import jobs

    with quiet_libraries():
        return jobs.optimize_file(path, options, output, shape or {}, as_list(samples))


@needing_all_packages()
def load_pipeline(
    folder: str | os.PathLike[str],
    provider: str | None = None,
    *,
    task: str | None = None,
    threads: int | None = None,
    trust_remote_code: bool = False,
) -> DiffusionPipeline | Pipeline:
    """Load the diffusers or transformers pipeline that was exported, running on onnxruntime.

    `task` selects another one on the same graphs, such as "inpainting" or
    "zero-shot-classification". An export of a checkpoint with its own code needs
    `trust_remote_code`, which runs the copy of that code in its folder.
    """
    require_packages("torch")
    path = Path(folder).expanduser()
    with quiet_libraries():
        if read_report(path).kind == TRANSFORMERS:
            from export_model.inference.transformers import loading as transformers_backend

            return transformers_backend.load_pipeline(
                path, provider, task, threads, trust_remote_code
            )
        from export_model.inference.diffusers import loading

        return loading.load_pipeline(path, provider, task, threads)


def load(
    folder: str | os.PathLike[str],
    provider: str | None = None,
    *,
    threads: int | None = None,
    allow_failed: bool = False,
) -> Model:
    """Load an export as a function from named arrays to named arrays.

    Without `provider`, it runs where it was built to run; a portable export prefers CUDA.
    `threads` is the number of intra-op threads on the CPU. The default is one for each core.
    An export that failed its validation is refused, unless `allow_failed` is set.
    """
    with needing_all_packages():  # as a decorator, its frame would shift the warnings' stacklevel
        from export_model.runtime.model import Model

        return Model(folder, provider, threads=threads, allow_failed=allow_failed)


@needing_all_packages()
def package(
    folders: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str],
    *,
    license: str | None = None,
) -> Package:
    """Lay out exports of one transformers model, one for each precision, as a hub repository.

    Raises:
        InputError: The exports do not belong together, transformers.js cannot run one of them, or
            `output` holds files that would be lost.
        ValidationError: An export, or its packaged files, failed validation.
    """
    from export_model.hub.repository import package_exports

    listed = [folders] if isinstance(folders, str | os.PathLike) else folders
    with quiet_libraries():
        paths = [Path(x).expanduser() for x in listed]
        return package_exports(paths, Path(output).expanduser(), license)


def read_report(folder: str | os.PathLike[str]) -> Report:
    """Read the report that was saved with an export. Nothing is run."""
    from export_model.folder import reports

    return reports.read_report(Path(folder).expanduser())


@needing_all_packages()
def validate(
    folder: str | os.PathLike[str],
    providers: Sequence[str] | None = None,
    *,
    samples: Sequence[_Sample | str] | _Sample | str | None = None,
    model: str | os.PathLike[str] | torch.nn.Module | tuple[object, ...] | None = None,
    loras: Sequence[tuple[str | os.PathLike[str], float]] = (),
    config: str | None = None,
    trust_remote_code: bool = False,
    min_psnr: float | None = None,
    min_snr: float | None = None,
    max_kl: float | None = None,
    min_agreement: float | None = None,
) -> Report:
    """Validate an export again on this machine. A failure raises `ValidationError`.

    The thresholds default to those that it was exported with. `max_kl` and `min_agreement` limit
    a decoder's KL divergence and top-1 agreement.

    Args:
        samples: Compare with the source model on this data, and not on the saved samples. It takes
            what `--inputs` takes, and arrays as in `export`.
        model: The source model, unless it is on the hub: what `--model` takes, your module, or
            `(module, example_args)` if its arguments are not plain tensors in input order.
        loras: The path and scale of each LoRA that was merged at export.
        config: Where a single file's configs are.
        trust_remote_code: Run the code of the checkpoint that `model` names, and of the export.
    """
    options = Options.from_arguments(locals(), {})
    from export_model.workflow.revalidation import validate_folder

    adapters = [(Path(path).expanduser(), scale) for path, scale in loras]
    path = Path(folder).expanduser()
    with contextlib.nullcontext() if samples is None else quiet_libraries():
        return validate_folder(
            path, options, samples, trust_remote_code, model=model, loras=adapters, config=config
        )
