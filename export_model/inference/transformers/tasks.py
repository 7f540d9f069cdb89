"""Hugging Face's tasks: which head does each one, and what its pipeline is called with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import transformers

Medium = Literal["text", "image", "sound"]


class Task(NamedTuple):
    takes: Medium
    heads: tuple[str, ...] = ()
    """As in transformers' MODEL_FOR_<head>_MAPPING. Without any, it takes the bare model."""
    takes_labels: bool = False
    can_write: bool = False

    @property
    def needs_tokenizer(self) -> bool:
        return self.takes == "text" or self.takes_labels or self.can_write


TASKS = {
    "text-classification": Task("text", ("SEQUENCE_CLASSIFICATION",)),
    "token-classification": Task("text", ("TOKEN_CLASSIFICATION",)),
    "question-answering": Task("text", ("QUESTION_ANSWERING",)),
    "automatic-speech-recognition": Task("sound", ("CTC", "SPEECH_SEQ_2_SEQ"), can_write=True),
    "text-generation": Task("text", ("SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM"), can_write=True),
    "fill-mask": Task("text", ("MASKED_LM",)),
    "image-classification": Task("image", ("IMAGE_CLASSIFICATION",)),
    "object-detection": Task("image", ("OBJECT_DETECTION",)),
    "image-segmentation": Task(
        "image", ("IMAGE_SEGMENTATION", "SEMANTIC_SEGMENTATION", "UNIVERSAL_SEGMENTATION")
    ),
    "depth-estimation": Task("image", ("DEPTH_ESTIMATION",)),
    "image-to-text": Task("image", ("IMAGE_TEXT_TO_TEXT",), can_write=True),
    "audio-classification": Task("sound", ("AUDIO_CLASSIFICATION",)),
    "zero-shot-classification": Task("text", ("SEQUENCE_CLASSIFICATION",), True),
    "zero-shot-image-classification": Task("image", ("ZERO_SHOT_IMAGE_CLASSIFICATION",), True),
    "feature-extraction": Task("text"),
    "image-feature-extraction": Task("image"),
}
"""Where a class does several, the first is its default."""


def classes_for(task: str, config: Any) -> Iterator[Any]:
    """Those that do this task for this architecture."""
    tables = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in TASKS[task].heads]
    for table in tables or [transformers.MODEL_MAPPING]:
        found = table.get(type(config), ())
        yield from found if isinstance(found, tuple) else [found]


def tasks_of(cls: Any, config: Any) -> list[str]:
    """Those that need this class's head."""
    return [name for name, task in TASKS.items() if task.heads and cls in classes_for(name, config)]
