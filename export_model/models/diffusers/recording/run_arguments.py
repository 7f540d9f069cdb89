"""The arguments of a pipeline's short runs: its prompts, images, sizes and steps."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from diffusers import DiffusionPipeline

from export_model.data import sample_media, synthetic
from export_model.data.corpus import Corpus, Split
from export_model.errors import InputError
from export_model.inference.diffusers import generation
from export_model.models.diffusers.recording.runs import BASE, MAIN

_PROMPTS = (
    "a photograph of an astronaut riding a horse, highly detailed",
    "an oil painting of a lighthouse in a storm",
)
_IMAGES = ("image", "mask_image", "control_image")
_VIDEOS = ("video", "control_video", "conditioning_frames")
_VAE_FACTORS = ("vae_scale_factor_{}", "vae_{}_compression_ratio", "vae_{}_scale_factor")
_SPATIAL_FACTORS = [*(name.format("spatial") for name in _VAE_FACTORS), "vae_scale_factor"]
_TEMPORAL_FACTORS = [name.format("temporal") for name in _VAE_FACTORS]
_SIDES = {BASE: (7, 9), "height": (11, 9), "width": (7, 13), MAIN: (16, 16)}
"""Each run's height and width, in `unit`s. All areas differ, so no formula fits by chance."""
_SIDES_FOR_LARGE_UNIT = {BASE: (2, 3), "height": (5, 3), "width": (2, 7), MAIN: (3, 4)}
"""Smaller ones, for a unit that spans more than two latents, where `_SIDES` would be slow."""


def fixed_size(shape: Mapping[str, int]) -> dict[str, int]:
    """Return the sizes of --shape under the pipeline's keywords."""
    return {key: shape[axis] for axis, key in generation.SIZE_KEYWORDS.items() if axis in shape}


@dataclass
class RunArguments:
    """One way to call a pipeline. Its signature leaves some choices open: see `candidates`."""

    pipeline: DiffusionPipeline
    corpus: Corpus
    shape: Mapping[str, int]
    with_optional_media: bool = True
    with_num_frames: bool = True
    """Some denoisers take only the pipeline's default number."""
    with_negative_prompt: bool = False
    """Some pipelines fail without one."""
    unit: int = 8
    """The number of pixels that the height and the width must be multiples of."""

    @functools.cached_property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        return generation.parameters_of(self.pipeline)

    @property
    def _media(self) -> list[str]:
        return sorted({*_IMAGES, *_VIDEOS} & self._parameters.keys())

    def require_sizes_accepted(self) -> None:
        if fixed_size(self.shape).keys() - self._settable(self._media):
            cause = f"{type(self.pipeline).__name__} does not let that size be chosen."
            raise InputError(cause, "Drop --shape height, width and frames.")

    def candidates(self) -> Iterator[RunArguments]:
        """Yield each way to call the pipeline. Only trying them shows which it takes."""
        has_optional_media = any(self._default(name) is None for name in self._media)
        has_free_frames = "num_frames" in self._parameters and "frames" not in self.shape
        for negative, frames, media, power in itertools.product(
            (False, True) if "negative_prompt" in self._parameters else (False,),
            (True, False) if has_free_frames else (True,),
            (False, True) if has_optional_media else (True,),
            range(5),
        ):
            choices = media, frames, negative, self._scale_factor() << power
            yield RunArguments(self.pipeline, self.corpus, self.shape, *choices)

    def make(self, held_out: bool, **overrides: Any) -> dict[str, Any]:
        """Return the arguments of a test run if `held_out`, and else of a calibration run."""
        split = Split.TEST if held_out else Split.CALIBRATION
        corpus = self.corpus.for_split(split)
        is_conditioned = "prompt" in self._parameters or self._media
        arguments = {
            "prompt": corpus.texts[0] if corpus.texts else _PROMPTS[held_out],
            "class_labels": [int(held_out)],
            "num_inference_steps": self._steps(4 if is_conditioned else 20),
            "_auto_resize": False,  # the image is made at the size that is wanted
            **fixed_size(self.shape),
            **overrides,
        }
        if self.with_negative_prompt:
            prompt = arguments["prompt"]
            is_batch = isinstance(prompt, list)
            arguments["negative_prompt"] = ["dull"] * len(prompt) if is_batch else "dull"
        if "max_area" in self._parameters:  # it is derived from the size, which must be given
            arguments = dict.fromkeys(("height", "width"), self._default_side()) | arguments
        rng = np.random.default_rng(int(held_out))
        context = synthetic.SampleContext({}, rng, 0, split, corpus)
        for name in self._passed_media():
            size = [arguments.get(side) or self._default_side() for side in ("height", "width")]
            count = arguments.get("num_frames", self._frames(2)) if name in _VIDEOS else 1
            arrays = sample_media.images(context, count, 3, *size).transpose(0, 2, 3, 1)
            images = [generation.to_image(array / 2 + 0.5) for array in arrays]
            arguments[name] = images if name in _VIDEOS else images[0]
        return {name: value for name, value in arguments.items() if name in self._parameters}

    def size(self, run: str, frame_groups: int = 2) -> dict[str, int]:
        """Return a small size for that run, except where --shape fixes it."""
        sides = _SIDES if self.unit <= 2 * self._scale_factor() else _SIDES_FOR_LARGE_UNIT
        height, width = sides[run]
        size = {"height": height * self.unit, "width": width * self.unit}
        if self.with_num_frames:
            size["num_frames"] = self._frames(frame_groups)
        return size | fixed_size(self.shape)

    def probe_runs(self) -> list[tuple[str, int, dict[str, Any]]]:
        """Return the name, the number of seeds and the arguments of each probe run."""
        base = self.size(BASE)
        if "strength" not in self._parameters:  # strength may reduce three steps to none
            base["num_inference_steps"] = self._steps(3)
        longer = f'{_PROMPTS[0]}, "Go"'  # some have a text encoder for quoted words alone
        changes: dict[str, dict[str, Any]] = {
            BASE: {},
            "height": self.size("height"),
            "width": self.size("width"),
            "frames": self.size(BASE, frame_groups=3),
            "sequence": {"prompt": longer},
        }
        if max_length := self._default("max_sequence_length"):
            changes["sequence"]["max_sequence_length"] = max_length - 3
        settable, runs = self._settable(self._passed_media()), []
        for name, change in changes.items():
            changed = {key for key in change if change[key] != base.get(key)}
            if name == BASE or changed & settable:
                runs.append((name, self.shape.get("batch", 1), self.make(True, **base | change)))
        if "batch" not in self.shape:
            batch = self.make(True, **base, prompt=[longer, "a cat", _PROMPTS[1]])
            batch |= {name: [batch[name]] * 3 for name in _IMAGES if name in batch}
            runs.append(("batch", 3, batch))
        return runs

    def _passed_media(self) -> list[str]:
        required = [name for name in self._media if self._default(name) is inspect.Parameter.empty]
        return self._media if self.with_optional_media else required

    def _settable(self, media: Collection[str]) -> set[str]:
        """Return the pipeline's parameters, and the sizes that it takes from these media."""
        names = set(self._parameters)
        if media:
            names |= {"height", "width"}
        return names if set(media).isdisjoint(_VIDEOS) else names | {"num_frames"}

    def _default(self, parameter: str) -> Any:
        return getattr(self._parameters.get(parameter), "default", None)

    def _steps(self, wanted: int) -> int:
        # A distilled model may take no more than its default.
        return min(wanted, self._default("num_inference_steps") or wanted)

    def _default_side(self) -> int:
        unet = self.pipeline.components.get("unet")
        latent = getattr(self.pipeline, "default_sample_size", None)
        latent = latent or (unet and unet.config.sample_size)
        # The upscaler's image is as large as its latent.
        factor = 1 if "noise_level" in self._parameters else self._scale_factor()
        return int(latent * factor) if latent else _SIDES[MAIN][0] * self.unit

    def _scale_factor(self) -> int:
        return self._factor(_SPATIAL_FACTORS, 8)

    def _frames(self, groups: int) -> int:
        # A video VAE makes one latent of the first frame, and one of each group after it.
        return 1 + groups * max(self._factor(_TEMPORAL_FACTORS, 4), 4)

    def _factor(self, names: list[str], default: int) -> int:
        factors = (getattr(self.pipeline, name, None) for name in names)
        return int(next(filter(None, factors), default))
