"""The short runs of a pipeline: what to pass it, from what its signature takes."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from export_model.data import synthetic
from export_model.data.corpus import Corpus, Split
from export_model.errors import InputError
from export_model.inference.diffusers import generation
from export_model.models.diffusers.recording.call_axes import BASE

_PROMPTS = (
    "a photograph of an astronaut riding a horse, highly detailed",
    "an oil painting of a lighthouse in a storm",
)
_PICTURES = ("image", "mask_image", "control_image")
_VIDEOS = ("video", "control_video", "conditioning_frames")
_SPATIAL_FACTORS = (
    "vae_scale_factor_spatial",
    "vae_spatial_compression_ratio",
    "vae_spatial_scale_factor",
    "vae_scale_factor",
)
_TEMPORAL_FACTORS = (
    "vae_scale_factor_temporal",
    "vae_temporal_compression_ratio",
    "vae_temporal_scale_factor",
)
_SIDES = {"base": (7, 9), "height": (11, 9), "width": (7, 13), "main": (16, 16)}
"""Height and width, in units. No two runs share a product, so a formula cannot fit by chance."""
_COARSE_SIDES = {"base": (2, 3), "height": (5, 3), "width": (2, 7), "main": (3, 4)}
"""For a unit of many latents, where those would take long."""


def _sizes_of(media: Collection[str]) -> set[str]:
    """Those that a pipeline learns from these arguments."""
    frames = {"num_frames"} if {*media} & {*_VIDEOS} else set()
    return {"height", "width", *frames} if media else set()


@dataclass
class Prober:
    pipeline: Any
    corpus: Corpus
    fixed: Mapping[str, int]
    """What --shape says."""
    size: dict[str, int] = field(default_factory=dict)
    """Where the pipeline's own default is not used."""
    with_pictures: bool = True
    chooses_frames: bool = True
    """Some denoisers take only the pipeline's default number."""
    with_negative: bool = False
    """Some fail without a negative prompt."""
    unit: int = 8
    """A multiple of this is a height or width that the pipeline takes."""

    def __post_init__(self) -> None:
        self._takes = generation.accepted(self.pipeline)
        self._media = sorted({*_PICTURES, *_VIDEOS} & self._takes.keys())
        self.size = {
            keyword: self.fixed[name]
            for name, keyword in generation.SIZE_KEYWORDS.items()
            if name in self.fixed
        }
        if self.size.keys() - self._takes.keys() - _sizes_of(self._media):
            raise InputError(
                f"{type(self.pipeline).__name__} does not let that size be chosen.",
                "Drop --shape height, width and frames.",
            )

    def arguments(self, held_out: bool, **changed: Any) -> dict[str, Any]:
        """For a run that validates if `held_out`, and else for one that calibrates."""
        own = self.corpus.share(Split.TEST if held_out else Split.CALIBRATION)
        wanted = {
            "prompt": own.texts[0] if own.texts else _PROMPTS[held_out],
            "class_labels": [int(held_out)],
            "num_inference_steps": self._steps(4 if "prompt" in self._takes or self._media else 20),
            "_auto_resize": False,  # the image is made at the size that is wanted
            **self.size,
            **changed,
        }
        if self.with_negative:
            is_batch = isinstance(wanted["prompt"], list)
            wanted["negative_prompt"] = ["dull"] * len(wanted["prompt"]) if is_batch else "dull"
        if "max_area" in self._takes:  # it follows the size, so that has to be given
            wanted = dict.fromkeys(("height", "width"), self._usual_size()) | wanted
        draw = synthetic.SampleContext({}, np.random.default_rng(int(held_out)), 0, held_out, own)
        for name in self._media:
            if self.with_pictures or self._takes[name].default is inspect.Parameter.empty:
                size = [wanted.get(side) or self._usual_size() for side in ("height", "width")]
                count = wanted.get("num_frames", self._frames(2)) if name in _VIDEOS else 1
                drawn = synthetic.images(draw, count, 3, *size).transpose(0, 2, 3, 1)
                images = [generation.to_image(picture / 2 + 0.5) for picture in drawn]
                wanted[name] = images if name in _VIDEOS else images[0]
        return {name: value for name, value in wanted.items() if name in self._takes}

    def _steps(self, most: int) -> int:
        """A distilled model may take no more than its default."""
        return min(most, getattr(self._takes.get("num_inference_steps"), "default", None) or most)

    def _usual_size(self) -> int:
        unet = self.pipeline.components.get("unet")
        latent = getattr(self.pipeline, "default_sample_size", None) or (
            unet and unet.config.sample_size
        )
        # The upscaler's image is as large as its latent.
        factor = 1 if "noise_level" in self._takes else self._scale_factor()
        return int(latent * factor) if latent else _SIDES["main"][0] * self.unit

    def _scale_factor(self) -> int:
        return self._factor(_SPATIAL_FACTORS, 8)

    def _factor(self, names: tuple[str, ...], usual: int) -> int:
        return int(next(filter(None, (getattr(self.pipeline, x, None) for x in names)), usual))

    def _frames(self, groups: int) -> int:
        """A video VAE makes one latent of the first frame, and one of each group after it."""
        return 1 + groups * max(self._factor(_TEMPORAL_FACTORS, 4), 4)

    def guesses(self) -> Iterator[Prober]:
        """Each way to call the pipeline. Only trying shows which it takes."""
        may_lack_pictures = any(self._takes[name].default is None for name in self._media)
        may_lack_frames = "num_frames" in self._takes and "frames" not in self.fixed
        for negative, frames, pictures, power in itertools.product(
            (False, True) if "negative_prompt" in self._takes else (False,),
            (True, False) if may_lack_frames else (True,),
            (False, True) if may_lack_pictures else (True,),
            range(5),
        ):
            unit = self._scale_factor() << power
            yield replace(
                self,
                with_pictures=pictures,
                chooses_frames=frames,
                with_negative=negative,
                unit=unit,
            )

    def _size(self, run: str, groups: int = 2) -> dict[str, int]:
        height, width = (_SIDES if self.unit <= 2 * self._scale_factor() else _COARSE_SIDES)[run]
        size = {"height": height * self.unit, "width": width * self.unit}
        size |= {"num_frames": self._frames(groups)} if self.chooses_frames else {}
        return size | {
            k: self.fixed[x] for x, k in generation.SIZE_KEYWORDS.items() if x in self.fixed
        }

    def use_modest_size(self) -> None:
        """A default such as 81 frames of 480x832 is more than a CPU can check."""
        self.size = self._size("main")

    def probes(self) -> list[tuple[str, int, dict[str, Any]]]:
        """Small runs that each differ from the first in one thing: a name, a count, arguments."""
        count, usual = self.fixed.get("batch", 1), self._size(BASE)
        if "strength" not in self._takes:  # which may leave none of three steps
            usual["num_inference_steps"] = self._steps(3)
        longer = f'{_PROMPTS[0]}, "Go"'  # some have a text encoder for quoted words alone
        length = getattr(self._takes.get("max_sequence_length"), "default", None)
        changes: dict[str, dict[str, Any]] = {
            BASE: {},
            "height": self._size("height"),
            "width": self._size("width"),
            "frames": self._size(BASE, groups=3),
            "sequence": {"prompt": longer}
            | ({"max_sequence_length": length - 3} if length else {}),
        }
        found = {
            name: (count, self.arguments(True, **usual | change))
            for name, change in changes.items()
            if name == BASE or self._notices({k for k in change if change[k] != usual.get(k)})
        }
        if "batch" not in self.fixed:
            found["batch"] = 3, self.arguments(True, **usual, prompt=[longer, "a cat", _PROMPTS[1]])
            for name in {*_PICTURES} & found["batch"][1].keys():
                found["batch"][1][name] = [found["batch"][1][name]] * 3
        return [(name, *run) for name, run in found.items()]

    def _notices(self, changed: set[str]) -> bool:
        media = self.arguments(True, **self._size(BASE)).keys() & self._media
        return bool(changed & (self._takes.keys() | _sizes_of(media)))
