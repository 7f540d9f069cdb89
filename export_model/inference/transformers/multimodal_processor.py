"""Loading a vision-language model's processor, with or without torchvision."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NoReturn

import transformers
from transformers import ProcessorMixin

from export_model import remote_code
from export_model.errors import InputError, first_line
from export_model.folder.layout import read_config
from export_model.inference.transformers import remote_classes

_CONFIGS = ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json")


class NoVideoProcessor:
    """Stands in for a video processor, which needs torchvision. No export takes videos."""

    num_frames = fps = _auto_class = None

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise InputError("An export takes no videos.", "Pass some of the frames as images.")

    fetch_videos = __call__


def without_videos(cls: Any) -> Any:
    """Return a processor's class that takes a `NoVideoProcessor`, and does not save it."""

    def check(self: Any, name: str, part: object) -> object:
        is_ours = isinstance(part, NoVideoProcessor)
        return type(part) if is_ours else cls.check_argument_for_proper_class(self, name, part)

    def to_dict(self: Any) -> dict[str, Any]:
        return {name: x for name, x in cls.to_dict(self).items() if name != "video_processor"}

    members = {"check_argument_for_proper_class": check, "to_dict": to_dict}
    return type(cls.__name__, (cls,), members | {"__module__": cls.__module__})


def load_processor(folder: Path) -> ProcessorMixin:
    """Load the processor that puts a prompt's images among its tokens."""
    try:
        cls, parts = _processor_class(folder), {}
        if "video_processor" in cls.get_attributes():
            cls, parts = without_videos(cls), {"video_processor": NoVideoProcessor()}
        return cls.from_pretrained(folder, trust_remote_code=remote_code.is_trusted(), **parts)
    except (OSError, ValueError, ImportError, TypeError, AttributeError, KeyError) as error:
        needs_torchvision = "torchvision" in str(error).lower()
        if needs_torchvision and not transformers.utils.is_torchvision_available():
            raise InputError(
                "transformers has this model's processor only in a form that needs torchvision.",
                "Install torchvision.",
            ) from error
        raise InputError(
            f"The processor in {folder} does not load: {first_line(error)}",
            "Install what it needs, or save it beside the model with processor.save_pretrained().",
        ) from error


def _processor_class(folder: Path) -> Any:
    """Return the class that the files name, or else the architecture's own."""
    for file in (*_CONFIGS, "config.json"):
        if own := remote_classes.processor(read_config(folder / file), folder):
            return own
    for name in (read_config(folder / file).get("processor_class") for file in _CONFIGS):
        cls = getattr(transformers, str(name), None)
        if isinstance(cls, type) and issubclass(cls, ProcessorMixin):
            return cls
    return transformers.PROCESSOR_MAPPING[type(remote_classes.load_config(folder))]
