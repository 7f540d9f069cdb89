"""Choosing a checkpoint's task, its transformers class, and the families of its graphs.

There is no table of architectures: the class comes from the config, or from transformers' auto
mapping for the task.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import NamedTuple

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from export_model import remote_code
from export_model.errors import InputError
from export_model.exporters.spec import LazyModule
from export_model.inference.transformers import remote_classes
from export_model.inference.transformers.loading import PROCESSOR_FILES, classes_for, has_files
from export_model.kinds import Request
from export_model.models.checkpoint import Checkpoint
from export_model.models.family import Family
from export_model.models.opening import open_checkpoint
from export_model.models.transformers import decoder, decoder_state, encoder, sentence
from export_model.models.transformers.vision_language import families as vision_language
from export_model.models.transformers.vision_language.parts import TEXT_ONLY_REMEDY
from export_model.report.notes import add_note
from export_model.tasks import (
    IMAGE_FEATURES,
    IMAGE_TEXT_TO_TEXT,
    IMAGE_TO_TEXT,
    TASKS,
    TEXT_FEATURES,
    TEXT_GENERATION,
)

logger = logging.getLogger(__name__)
ModelClass = type[PreTrainedModel]
_FEATURE_TASKS = {TEXT_FEATURES: "input_ids", IMAGE_FEATURES: "pixel_values"}
"""The tasks that need no head, each with the input that a model must take for it."""


class Selection(NamedTuple):
    """What is exported from a checkpoint."""

    task: str | None
    family: Family
    """The family of the graph at the top of the folder."""
    encoder: Family | None = None
    """The family of an encoder-decoder model's encoder, which is a separate graph."""
    generates_text: bool = False
    is_sentence_model: bool = False
    before_decoder: Mapping[str, Family] = {}
    """The families of a vision-language model's embedding and vision graphs, by subfolder."""
    settings: Mapping[str, int] = {}
    """Further entries for the export's config.json."""


def select(request: Request) -> Selection:
    """Load the requested checkpoint, and decide what to export from it."""
    checkpoint = open_checkpoint(request)
    config, task = _load_config(checkpoint), request.task or checkpoint.trained_task
    # With the task of another head, the user asks for that head and not for the embedding.
    is_sentence_model = task in (None, TEXT_FEATURES) and sentence.is_sentence_model(checkpoint)
    task = TEXT_FEATURES if is_sentence_model else task
    cls = named = _named_class(checkpoint, config, task is not None)
    if task is None and named.can_generate() and not config.is_encoder_decoder:
        has_processor = has_files(checkpoint.folder, PROCESSOR_FILES)
        takes_images = has_processor and _is_vision_language(named, config)
        task = IMAGE_TEXT_TO_TEXT if takes_images else TEXT_GENERATION
    if task in (IMAGE_TO_TEXT, IMAGE_TEXT_TO_TEXT) and any(classes_for(task, config)):
        task = IMAGE_TO_TEXT if config.is_encoder_decoder else IMAGE_TEXT_TO_TEXT
    # For features, a head is removed. An encoder-decoder model gives them through its encoder.
    has_head = "For" in named.__name__ or (task is not None and _head_tasks(named, config))
    if task is not None and (TASKS[task].heads or (has_head and not _is_seq2seq(named, config))):
        cls = _class_for_task(task, named, config, checkpoint.repository.name)
    checkpoint.requested_head = None if cls is named else request.task
    logger.debug("The config names %s. For the task %s, it is loaded as %s", named, task, cls)
    if task is not None and TASKS[task].can_generate and cls.can_generate():
        if request.static or request.shape:
            raise InputError(
                "Generation needs sizes that grow, and --shape or this target fixes them.",
                "Leave out --shape, or choose another --optimize-for.",
            )
        return _select_generation(checkpoint, cls, config, task)
    # Where there is no class for the encoder alone, sentence-transformers pools the decoder.
    has_encoder_class = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    pools_decoder = _is_seq2seq(cls, config) and not has_encoder_class
    if is_sentence_model and (pools_decoder or encoder.is_dual_encoder(cls)):
        raise sentence.unsupported(checkpoint, f"its transformer is a whole {cls.__name__}")
    if task in _FEATURE_TASKS and encoder.is_dual_encoder(cls):
        return Selection(task, encoder.dual_encoder_half(checkpoint, cls, task))
    module = _single_pass_module(checkpoint, cls, config, task)
    task = _single_pass_task(module.get(), cls, config, task)
    family = encoder.whole_model(checkpoint, module)
    if is_sentence_model:
        family = sentence.with_sentence_embedding(family)
    return Selection(task, family, is_sentence_model=is_sentence_model)


def _load_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    is_timm = "pretrained_cfg" in checkpoint.config
    if checkpoint.config.get("model_type") not in transformers.CONFIG_MAPPING and not (
        is_timm or "AutoConfig" in (checkpoint.config.get("auto_map") or ())
    ):
        raise InputError(
            f"{checkpoint.repository.name} holds {checkpoint.class_name or 'a model'}, which "
            "transformers does not know.",
            "Choose the KIND that fits it (see --help), or upgrade transformers.",
        )
    with checkpoint.explaining_errors():
        return transformers.AutoConfig.from_pretrained(
            checkpoint.folder, trust_remote_code=remote_code.is_trusted()
        )


def _named_class(checkpoint: Checkpoint, config: PreTrainedConfig, has_task: bool) -> ModelClass:
    """Return the class that the config names, or else the architecture's base model."""
    with checkpoint.explaining_errors():
        cls = remote_classes.named(config) or getattr(transformers, checkpoint.class_name, None)
    if isinstance(cls, type) and issubclass(cls, PreTrainedModel):
        return cls
    if "pretrained_cfg" in checkpoint.config and checkpoint.config.get("num_classes"):  # timm
        return transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    if checkpoint.class_name and not has_task:
        raise InputError(
            f"{checkpoint.repository.name} holds {checkpoint.class_name}, which is not a class of "
            "transformers.",
            "Load it yourself, in FILE.py:FACTORY. If it is an older name for one of transformers' "
            "classes, choose that with --task.",
        )
    if type(config) not in transformers.MODEL_MAPPING:
        raise InputError(
            f"The config.json of {checkpoint.repository.name} names no class of transformers.",
            'Set its "architectures".',
        )
    return transformers.MODEL_MAPPING[type(config)]


def _class_for_task(task: str, named: ModelClass, config: PreTrainedConfig, who: str) -> ModelClass:
    """Return the class for a task. That is the one named in the config, if it can do the task."""
    classes = list(classes_for(task, config))
    if task == TEXT_GENERATION and config.is_encoder_decoder:
        classes = [cls for cls in classes if not cls.__name__.endswith("ForCausalLM")]
    elif task == TEXT_GENERATION and _is_vision_language(named, config):
        return named
    if not classes:
        possible = [other for other in TASKS if any(classes_for(other, config))]
        raise InputError(
            f"{who} is a {named.__name__}, and transformers has no head for {task} on it.",
            f"Leave out --task, or choose from: {', '.join(possible)}.",
        )
    return named if named in classes else classes[0]


def _select_generation(
    checkpoint: Checkpoint, cls: ModelClass, config: PreTrainedConfig, task: str
) -> Selection:
    if task == IMAGE_TEXT_TO_TEXT:
        vision_language.require_parts(checkpoint, cls)
    elif task != TEXT_GENERATION and not config.is_encoder_decoder:
        raise InputError(
            f"{cls.__name__} mixes audio or images into its tokens. Only models with a "
            f"separate encoder can be exported for {task}.",
            TEXT_ONLY_REMEDY,
        )
    decoder_state.require_known_cache(cls, config)
    module = checkpoint.on_demand(cls)
    if config.is_encoder_decoder:
        return Selection(task, *decoder.decoder_and_encoder(checkpoint, module), True)
    if task == IMAGE_TEXT_TO_TEXT:
        step, others, settings = vision_language.families(checkpoint, module)
        return Selection(task, step, generates_text=True, before_decoder=others, settings=settings)
    if {"pixel_values", "input_features"} & set(encoder.parameter_names(cls.forward)):
        add_note(f"Only the text model of {cls.__name__} is exported.")
    return Selection(task, decoder.decoder_only(checkpoint, module), generates_text=True)


def _single_pass_module(
    checkpoint: Checkpoint, cls: ModelClass, config: PreTrainedConfig, task: str | None
) -> LazyModule:
    """Return the whole model, its encoder, or its base model if no head was saved."""
    if _is_seq2seq(cls, config) and task in (None, *_FEATURE_TASKS):
        generating = [name for name in _head_tasks(cls, config) if TASKS[name].can_generate]
        hint = f" Add --task {generating[0]} for the whole model." if generating else ""
        add_note(f"Only the encoder of {cls.__name__} is exported.{hint}")
        return LazyModule(lambda: checkpoint.load(cls).get_encoder())
    module = checkpoint.on_demand(cls)
    if task is None and _was_saved_without_head(checkpoint, module.get()):
        base = type(module.get().base_model)
        add_note(
            f"The config names {cls.__name__}, but the weights are those of {base.__name__}. "
            "That is what is exported."
        )
        return checkpoint.on_demand(base)
    return module


def _single_pass_task(
    model: PreTrainedModel, cls: ModelClass, config: PreTrainedConfig, task: str | None
) -> str | None:
    """Check the requested task against the model's inputs, or infer one if there is none."""
    parameters = encoder.parameter_names(model.forward)
    feature_tasks = [name for name, needed in _FEATURE_TASKS.items() if needed in parameters]
    if task in _FEATURE_TASKS and task not in feature_tasks:
        raise InputError(
            f"{cls.__name__} takes no {TASKS[task].takes}, and so cannot do {task}.",
            "Leave out --task.",
        )
    candidates = _head_tasks(type(model), config)
    if encoder.is_base_model(model) and len(feature_tasks) == 1:
        candidates += feature_tasks
    return task or next(iter(candidates), None)


def _head_tasks(cls: ModelClass, config: PreTrainedConfig) -> list[str]:
    """Return the tasks that need this class's head."""
    return [name for name, task in TASKS.items() if task.heads and cls in classes_for(name, config)]


def _is_vision_language(cls: ModelClass, config: PreTrainedConfig) -> bool:
    return cls in classes_for(IMAGE_TEXT_TO_TEXT, config)


def _is_seq2seq(cls: ModelClass, config: PreTrainedConfig) -> bool:
    return bool(config.is_encoder_decoder and cls.can_generate())


def _was_saved_without_head(checkpoint: Checkpoint, model: PreTrainedModel) -> bool:
    """Detect a base model under the config of a whole one, as sentence-transformers saves it."""
    if encoder.is_base_model(model) or not checkpoint.missing:
        return False
    prefix = f"{model.base_model_prefix}."
    return not any(name.startswith(prefix) for name in (*checkpoint.saved, *checkpoint.missing))
