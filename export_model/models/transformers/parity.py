"""One real input, through a pipeline's processor, model and post-processing.

The export's run is steered by the original's: after each call, the pipeline goes on with what the
original returned. So both write the same text, each step's logits can be compared, and the results
can differ only if the shipped tokenizer, processor or labels do.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from export_model.data import synthetic
from export_model.data.synthetic import SampleContext
from export_model.errors import ExportError
from export_model.inference.transformers.loading import TRANSFORMERS_NAMES, pipeline_parts
from export_model.inference.transformers.tasks import TASKS
from export_model.shapes.arrays import Arrays

_NEW_TOKENS = 24
_LONG_PROMPT = 320
_SENTENCE = "Ada loved her week in {}."
_QUESTION = "What is the capital of France?"
_LABELS = ["travel", "cooking", "a landscape"]
Tensors = dict[str, torch.Tensor]


class Rehearsal:
    """It runs the original's pipeline at once."""

    def __init__(self, pipeline: Any, task: str, most_tokens: int | None, seed: int) -> None:
        """`most_tokens` is the longest text of a model that writes. None for any other model."""
        self._task, self._most_tokens, self._writes = task, most_tokens, most_tokens is not None
        self.description, self._input = _real_input(pipeline, task, most_tokens, seed)
        self._calls: list[tuple[Tensors, Tensors]] = []

        def record(inputs: Tensors, outputs: Any) -> None:
            self._calls.append((inputs, self._compared(outputs)))

        with _watching(pipeline.model, record):
            self._result = self._run(pipeline)
        self.answer = _headline(self._result)
        self.expected = self._joined([outputs for _, outputs in self._calls])

    def _run(self, pipeline: Any) -> Any:
        return pipeline(self._input, **_settings(pipeline, self._task, self._most_tokens))

    def _compared(self, outputs: Any) -> Tensors:
        if self._writes:
            return {"logits": outputs["logits"][:, -1].clone()}
        return {name: tensor.clone() for name, tensor in outputs.items()}

    def _joined(self, calls: list[Tensors]) -> Arrays:
        """Each step's logits. The calls to any other model are among the graph's own samples."""
        steps = [each["logits"] for each in calls if self._writes]
        return {"generated text": torch.cat(steps).numpy()} if steps else {}

    def repeat(self, pipeline: Any) -> Arrays:
        """The counterpart of `expected`. Raises ExportError if the run goes another way."""
        found: list[Tensors] = []

        def steer(inputs: Tensors, outputs: Any) -> None:
            if len(found) == len(self._calls) or not _same(inputs, self._calls[len(found)][0]):
                raise ExportError("The saved tokenizer or processor gives the model other inputs.")
            original = self._calls[len(found)][1]
            found.append(self._compared(outputs))
            for name, tensor in original.items():
                if self._writes:
                    outputs[name][:, -1] = tensor
                else:
                    outputs[name] = tensor.clone()

        with _watching(pipeline.model, steer):
            result = self._run(pipeline)
        if not _same(result, self._result):
            raise ExportError("The saved files turn the same outputs into another result.")
        return self._joined(found)

    def answer_of(self, pipeline: Any) -> str:
        """From a run that nothing steers."""
        return _headline(self._run(pipeline))


def _real_input(pipeline: Any, task: str, most_tokens: int | None, seed: int) -> tuple[str, Any]:
    draw = SampleContext({"batch": 1}, np.random.default_rng(seed), 0, True)
    takes, tokenizer = TASKS[task].takes, pipeline.tokenizer
    if takes == "image":
        pixels = synthetic.images(draw, 1, 3, 360, 500)[0].transpose(1, 2, 0)
        return "a drawn image, 500x360", Image.fromarray(np.uint8(127.5 * pixels + 127.5))
    if takes == "sound":
        rate = pipeline.feature_extractor.sampling_rate
        return "3 seconds of made-up syllables", synthetic.speech(draw, 3 * rate, rate)[0]
    if most_tokens is None:
        text = _SENTENCE.format(tokenizer.mask_token if task == "fill-mask" else "Rome")
        return text, text
    length = min(_LONG_PROMPT, most_tokens // 2)
    tokens = tokenizer(synthetic.prose(draw, length), add_special_tokens=False)["input_ids"]
    prompts = [_QUESTION, tokenizer.decode(tokens[:length])]
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return _QUESTION, chats if tokenizer.chat_template else prompts


def _settings(pipeline: Any, task: str, most_tokens: int | None) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if most_tokens is not None:
        new_tokens = min(_NEW_TOKENS, most_tokens // 4)
        settings = {"max_new_tokens": new_tokens, "do_sample": False, "use_cache": True}
    if task == "text-generation":
        tokenizer = pipeline.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.convert_ids_to_tokens(0)
        settings |= {"batch_size": 2, "return_full_text": False}
    if TASKS[task].takes_labels:
        settings["candidate_labels"] = _LABELS
    return settings


def fails_by_itself(
    model: Any, task: str, folder: Path, most_tokens: int | None, seed: int
) -> Exception | None:
    """The error of transformers' own pipeline, on the untouched model and a rehearsal's input."""
    parts, name = pipeline_parts(task, folder), TRANSFORMERS_NAMES.get(task, task)
    try:
        pipeline = transformers.pipeline(name, model=model, **parts)
    except Exception as error:  # pipelines raise errors of any class
        return error
    _, given = _real_input(pipeline, task, most_tokens, seed)
    settings = _settings(pipeline, task, most_tokens)
    try:
        pipeline(given, **settings)
    except Exception as error:
        return error
    return None


@contextlib.contextmanager
def _watching(model: Any, watch: Callable[[Tensors, Any], None]) -> Iterator[None]:
    def hook(_: Any, args: Any, kwargs: dict[str, Any], outputs: Any) -> None:
        watch({name: x for name, x in kwargs.items() if isinstance(x, torch.Tensor)}, outputs)

    with model.register_forward_hook(hook, with_kwargs=True):
        yield


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(itertools.starmap(_same, zip(a, b, strict=True)))
    if isinstance(a, torch.Tensor | np.ndarray | Image.Image):
        return np.array_equal(np.asarray(a), np.asarray(b), equal_nan=True)
    return bool(a == b or (a != a and b != b))


def _headline(result: Any) -> str:
    """The first answer, in a few words."""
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
