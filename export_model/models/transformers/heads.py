"""Which class of transformers a checkpoint is loaded as, and for which task.

There is no table of architectures: the class comes from the config, or from transformers' own table
for the task.
"""

from __future__ import annotations

from typing import Any

import transformers

from export_model.errors import InputError
from export_model.inference.transformers.tasks import TASKS, classes_for
from export_model.models.checkpoint import Checkpoint


def config_of(checkpoint: Checkpoint) -> Any:
    stated = checkpoint.config
    if stated.get("model_type") not in transformers.CONFIG_MAPPING and not _is_timm(stated):
        raise InputError(
            f"{checkpoint.repository.name} holds {checkpoint.class_name or 'a model'}, which "
            "transformers does not know.",
            "Choose the KIND that fits it (see --help), or upgrade transformers.",
        )
    with checkpoint.loading():
        return transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)


def stated_class(checkpoint: Checkpoint, config: Any, has_task: bool) -> Any:
    """The class that the config names. With a task, the architecture's bare model may stand in."""
    cls: Any = getattr(transformers, checkpoint.class_name, None)
    if transformers.PreTrainedModel in getattr(cls, "__mro__", ()):
        return cls
    if _is_timm(checkpoint.config) and checkpoint.config.get("num_classes"):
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


def class_for(task: str, stated: Any, config: Any, name: str) -> Any:
    """The stated class, if that does the task."""
    found = list(classes_for(task, config))
    if task == "text-generation" and config.is_encoder_decoder:
        found = [cls for cls in found if not cls.__name__.endswith("ForCausalLM")]
    if not found:
        possible = [each for each in TASKS if any(classes_for(each, config))]
        raise InputError(
            f"{name} is a {stated.__name__}, and transformers has no head for {task} on it.",
            f"Leave out --task, or choose from: {', '.join(possible)}.",
        )
    return stated if stated in found else found[0]


def _is_timm(config: dict[str, Any]) -> bool:
    return "pretrained_cfg" in config
