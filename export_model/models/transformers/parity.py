"""The end-to-end parity check: one real input through a processor, a model and post-processing.

The export runs with teacher forcing: after each call, its pipeline continues from the reference's
outputs. So both generate the same text, each step's logits can be compared, and the results can
differ only if the saved tokenizer, processor or labels do.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import Pipeline

from export_model import progress
from export_model.errors import ExportError, InputError, first_line
from export_model.exporters.near_ties import FlipTies
from export_model.exporters.outputs import only, require_outputs
from export_model.exporters.patches.experts import is_experts_module
from export_model.exporters.spec import CaptureSpec, Tensors
from export_model.exporters.state.preserving import preserved
from export_model.inference.tensors import as_tensors
from export_model.inference.transformers import loading
from export_model.models.transformers.pipeline_calls import PipelineCall, sample_call
from export_model.models.transformers.preprocessing import UNLIMITED, context_length
from export_model.models.transformers.selection import Selection
from export_model.report.notes import add_note
from export_model.shapes import input_checks
from export_model.shapes.arrays import Arrays, Sample
from export_model.tasks import IMAGE_TEXT_TO_TEXT, TEXT_GENERATION

logger = logging.getLogger(__name__)
_SAMPLE_LABEL = "the pipeline's input"


class ParityCheck(NamedTuple):
    """A recorded run of the PyTorch pipeline, which the exported one has to repeat."""

    call: PipelineCall
    inputs: list[Tensors]
    outputs: list[Tensors]
    """Like `inputs`, it has one entry for each call to the model."""
    result: object
    answer: str
    end_ids: Sequence[int] = ()
    """The tokens that end a text, if each row is one text throughout. Beams change rows."""
    with_ties_flipped: Arrays | None = None

    def run_teacher_forced(self, pipeline: Pipeline) -> Arrays:
        """Return the export's logits. Raises ExportError if the run diverges."""
        actual: list[Tensors] = []

        def force(inputs: Tensors, outputs: Tensors) -> None:
            step = len(actual)
            if step == len(self.inputs) or not _equal(inputs, self.inputs[step]):
                raise ExportError("The saved tokenizer or processor gives the model other inputs.")
            actual.append(_cloned(outputs))
            if self.call.max_length is not None:
                outputs["logits"].copy_(self.outputs[step]["logits"])
            else:
                for name, tensor in _cloned(self.outputs[step]).items():
                    outputs[name] = tensor

        if not _equal(self.call.run_with_hook(pipeline, force), self.result):
            raise ExportError("The saved files turn the same outputs into another result.")
        return self.logits(actual)

    def logits(self, steps: Sequence[Tensors]) -> Arrays:
        """Concatenate the logits of each step. Other models are checked by their test samples."""
        if self.call.max_length is None or not steps:
            return {}
        logits = [step["logits"] for step in steps]
        if self.end_ids:  # nothing reads the predictions for the padding after a text's end
            is_open = np.ones(len(logits[0]), bool)
            for index, inputs in enumerate(self.inputs[1 : len(steps)], 1):
                ids = inputs["decoder_input_ids" if "decoder_input_ids" in inputs else "input_ids"]
                is_open &= ~np.isin(ids[:, -1].numpy(), self.end_ids)
                logits[index] = logits[index][torch.from_numpy(is_open)]
        return {"generated text": torch.cat(logits).numpy()}

    def run_freely(self, pipeline: Pipeline) -> tuple[str, str]:
        """Return the export's own answer, and where a generated one parts from PyTorch's."""
        steps: list[Tensors] = []
        result = self.call.run_with_hook(pipeline, lambda _, y: steps.append(_cloned(y)))
        answer = summarize(result)
        if self.call.max_length is None or answer == self.answer:
            return answer, ""
        ours, theirs = ([step["logits"][0] for step in run] for run in (steps, self.outputs))
        return answer, first_difference(ours, theirs, pipeline.tokenizer.decode)


def first_difference(
    actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], decode: Callable[[int], str]
) -> str:
    """Describe the first step whose top token differs, given the logits of each step."""
    for step, logits in enumerate(zip(actual, expected, strict=False), 1):
        ours, theirs = (x.float().softmax(-1) for x in logits)
        chosen, wanted = int(ours.argmax()), int(theirs.argmax())
        if chosen != wanted:
            return (
                f"At token {step}, PyTorch gives {decode(wanted)!r} {theirs[wanted]:.0%} and "
                f"{decode(chosen)!r} {theirs[chosen]:.0%}. The export gives them "
                f"{ours[wanted]:.0%} and {ours[chosen]:.0%}."
            )
    return "The top tokens are the same, but the generation settings chose others."


class _UnsupportedInputError(Exception):
    """The pipeline calls the model on an input that the graph would not accept."""


class TorchRunner:
    """Runs the PyTorch model behind a graph's interface, and keeps its inputs as samples."""

    def __init__(self, spec: CaptureSpec, outputs: Sequence[str] = ()) -> None:
        self._spec, self._outputs, self.inputs = spec, outputs, spec.ports
        self.samples: list[Sample] = []

    def __call__(self, inputs: Mapping[str, Any], /) -> Arrays:
        spec = self._spec
        with torch.no_grad():  # first, since what the model refuses is no fault of the graph
            outputs = spec.call(spec.module.get(), dict(inputs))
        try:
            arrays = input_checks.conform(inputs, self.inputs, "The call", spec.axis_rules)
        except InputError as error:
            raise _UnsupportedInputError(error.cause.rstrip(".")) from error
        self.samples.append(Sample(_SAMPLE_LABEL, arrays, always_saved=False))
        return {name: tensor.numpy() for name, tensor in only(outputs, self._outputs).items()}


def run_reference(
    selection: Selection,
    spec: CaptureSpec,
    outputs: Sequence[str],
    has_fixed_sizes: bool,
    seed: int,
    flips_ties: bool,
) -> ParityCheck | None:
    """Record a run of the PyTorch pipeline. If there is none to run, a note says why."""
    progress.stage("Running the PyTorch pipeline")
    task, folder = selection.task, selection.family.checkpoint.folder
    source_outputs = _output_names(spec) if outputs else []
    require_outputs(outputs, source_outputs)
    reason = loading.why_no_pipeline(task, folder, source_outputs, outputs)
    if task is not None and reason is None:
        model, max_length = spec.module.get(), None
        if selection.generates_text:
            max_length = context_length(model.config) or UNLIMITED
        try:
            with preserved(model):
                return _record(spec, outputs, task, folder, max_length, seed, flips_ties)
        except _UnsupportedInputError as error:
            if not has_fixed_sizes:
                raise InputError(
                    f"The export would not take what its processor gives: {error}",
                    "Give that size with --shape.",
                ) from error
            reason = f"its sizes are fixed, and the pipeline gives others ({error})"
        except InputError as error:
            raise InputError(
                f"The graph cannot follow the model's own pipeline. {error.cause}",
                "Export the model as FILE.py:FACTORY, with example inputs of your own.",
            ) from error
        except Exception as error:  # pipelines raise errors of any class
            logger.debug("The PyTorch pipeline fails, so transformers' own is tried", exc_info=True)
            with preserved(model):
                upstream = _upstream_error(model, task, folder, max_length, seed)
            if repr(upstream) != repr(error):
                raise ExportError(
                    f"The check through the pipeline could not run: {type(error).__name__}: "
                    f"{first_line(error)}",
                    "transformers' own pipeline does not raise this. Please report it, with -v.",
                ) from error
            reason = f"transformers' own pipeline fails too ({first_line(error, 200)})"
    add_note(f"No input went through a whole pipeline: {reason}.")
    return None


def _output_names(spec: CaptureSpec) -> list[str]:
    with torch.no_grad(), preserved(spec.module.get()):
        return list(spec.call(spec.module.get(), as_tensors(spec.example)))


def _record(
    spec: CaptureSpec,
    kept: Sequence[str],
    task: str,
    folder: Path,
    max_length: int | None,
    seed: int,
    flips_ties: bool,
) -> ParityCheck:
    """Run the pipeline. The inputs of a model that does not generate become test samples."""
    runner, steps = TorchRunner(spec, kept), list[tuple[Tensors, Tensors]]()
    model = loading.proxy_model(runner, task, folder) if max_length is None else spec.module.get()
    pipeline = loading.build_pipeline(model, task, folder)
    call = sample_call(pipeline, task, max_length, seed)
    result = call.run_with_hook(pipeline, lambda x, y: steps.append((x, _cloned(y))))
    others = [sample for sample in spec.dataset.test if sample.label != _SAMPLE_LABEL]
    spec.dataset.test = others + runner.samples
    inputs, outputs = [x for x, _ in steps], [y for _, y in steps]
    has_prompts = task in (TEXT_GENERATION, IMAGE_TEXT_TO_TEXT)
    is_greedy = has_prompts and pipeline.model.generation_config.num_beams in (None, 1)
    ends = pipeline.model.generation_config.eos_token_id if is_greedy else None
    end_ids = [] if ends is None else np.ravel(ends).tolist()
    check = ParityCheck(call, inputs, outputs, result, summarize(result), end_ids)
    if not (flips_ties and max_length and any(map(is_experts_module, model.modules()))):
        return check
    ties = FlipTies()
    with ties.inside(model):
        flipped = check.run_teacher_forced(pipeline)
    return check._replace(with_ties_flipped=flipped if ties.changed else None)


def _upstream_error(
    model: transformers.PreTrainedModel, task: str, folder: Path, max_length: int | None, seed: int
) -> Exception | None:
    """Return the error of transformers' own pipeline on the same model and input, if it has one."""
    parts = loading.pipeline_arguments(task, folder)
    try:
        pipeline = transformers.pipeline(model=model, **parts)
    except Exception as error:  # pipelines raise errors of any class
        return error
    call = sample_call(pipeline, task, max_length, seed)
    arguments = call.arguments(pipeline)
    try:
        pipeline(call.value, **arguments)
    except Exception as error:
        return error
    return None


def _cloned(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _equal(a: object, b: object) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(itertools.starmap(_equal, zip(a, b, strict=True)))
    if isinstance(a, torch.Tensor | np.ndarray | Image.Image):
        return np.array_equal(np.asarray(a), np.asarray(b), equal_nan=True)
    return bool(a == b or (a != a and b != b))


def summarize(result: Any) -> str:
    """Describe the first answer in a pipeline's result, in a few words."""
    while isinstance(result, list) and result and isinstance(result[0], list | dict):
        result = result[0]
    if isinstance(result, list):
        return ", ".join(f"{x:.4f}" for x in result[:4]) + ", ..." if result else "nothing found"
    if "labels" in result:
        result = {"label": result["labels"][0], "score": result["scores"][0]}
    for key in ("generated_text", "text", "label", "entity", "token_str"):
        if key in result:
            score = "" if result.get("score") is None else f" ({result['score']:.4f})"
            return " ".join(str(result[key]).split()) + score
    return ", ".join(result)
