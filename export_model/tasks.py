"""The one table of Hugging Face tasks that a transformers model can be exported for."""

from __future__ import annotations

from typing import Literal, NamedTuple

from export_model.options import choice


class Task(NamedTuple):
    """What a task's pipeline is called with, and which model heads can do the task."""

    takes: Literal["text", "image", "audio"]
    heads: tuple[str, ...] = ()
    """As in transformers' MODEL_FOR_<head>_MAPPING. A task with none uses the base model."""
    takes_labels: bool = False
    can_generate: bool = False

    @property
    def needs_tokenizer(self) -> bool:
        return self.takes == "text" or self.takes_labels or self.can_generate


TEXT_GENERATION = "text-generation"
IMAGE_TO_TEXT, IMAGE_TEXT_TO_TEXT = "image-to-text", "image-text-to-text"
"""Either name chooses the first for an encoder-decoder model, and the second for any other."""
TEXT_FEATURES, IMAGE_FEATURES = "feature-extraction", "image-feature-extraction"
SENTENCE_EMBEDDING = "sentence_embedding"
"""The output that a sentence-transformers model adds to those of `TEXT_FEATURES`."""
TASKS = {
    "text-classification": Task("text", ("SEQUENCE_CLASSIFICATION",)),
    "token-classification": Task("text", ("TOKEN_CLASSIFICATION",)),
    "question-answering": Task("text", ("QUESTION_ANSWERING",)),
    "automatic-speech-recognition": Task("audio", ("CTC", "SPEECH_SEQ_2_SEQ"), can_generate=True),
    TEXT_GENERATION: Task("text", ("SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM"), can_generate=True),
    "fill-mask": Task("text", ("MASKED_LM",)),
    "image-classification": Task("image", ("IMAGE_CLASSIFICATION",)),
    "object-detection": Task("image", ("OBJECT_DETECTION",)),
    "image-segmentation": Task(
        "image", ("IMAGE_SEGMENTATION", "SEMANTIC_SEGMENTATION", "UNIVERSAL_SEGMENTATION")
    ),
    "depth-estimation": Task("image", ("DEPTH_ESTIMATION",)),
    IMAGE_TO_TEXT: Task("image", ("IMAGE_TEXT_TO_TEXT",), can_generate=True),
    IMAGE_TEXT_TO_TEXT: Task("image", ("IMAGE_TEXT_TO_TEXT",), can_generate=True),
    "audio-classification": Task("audio", ("AUDIO_CLASSIFICATION",)),
    "zero-shot-classification": Task("text", ("SEQUENCE_CLASSIFICATION",), True),
    "zero-shot-image-classification": Task("image", ("ZERO_SHOT_IMAGE_CLASSIFICATION",), True),
    TEXT_FEATURES: Task("text"),
    IMAGE_FEATURES: Task("image"),
}
"""Where a class can do several tasks, the first is its default."""
_ALIASES = {
    "ner": "token-classification",
    "sentence-similarity": TEXT_FEATURES,
    "sentiment-analysis": "text-classification",
    "summarization": TEXT_GENERATION,
    "text-ranking": "text-classification",
    "text2text-generation": TEXT_GENERATION,
    "translation": TEXT_GENERATION,
}


def task_named(name: str) -> str:
    """Return the key of `TASKS` for a name or an alias, which may end in optimum's -with-past."""
    name = name.strip().lower().removesuffix("-with-past")
    return choice("task", _ALIASES.get(name, name), sorted(TASKS))
