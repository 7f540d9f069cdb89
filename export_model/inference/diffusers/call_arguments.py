"""From the options of `generate` to a call that a pipeline's own signature takes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from export_model.errors import InputError, unknown
from export_model.inference.diffusers import generation, loading
from export_model.inference.diffusers.schedulers import use_scheduler
from export_model.options import flag_of

_OURS = {"generator", "output_type", "return_dict"}


def call_for(
    pipeline: Any, options: Mapping[str, Any], usual_size: Mapping[str, int]
) -> tuple[Any, dict[str, Any]]:
    """The pipeline or its sibling, and the arguments. An option that it would ignore is refused."""
    arguments = dict(options)
    scheduler, settings = arguments.pop("scheduler", None), arguments.pop("settings", {})
    pipeline = _sibling(pipeline, arguments)
    name, takes = type(pipeline).__name__, generation.accepted(pipeline)
    if scheduler is not None:
        use_scheduler(pipeline, scheduler)
    _settle_size(arguments, "height" in takes, usual_size)
    if "class_labels" in takes:
        _settle_label(pipeline, arguments, takes["class_labels"].default is inspect.Parameter.empty)
    for flag in map(flag_of, arguments.keys() - takes.keys()):
        raise InputError(f"{name} does not take {flag} here.", f"Leave {flag} out.")
    for key in settings.keys() - (takes.keys() - _OURS):
        raise unknown(f"argument of {name}", key, takes.keys() - _OURS)
    arguments |= settings
    if "prompt" in takes and "prompt" not in arguments:
        raise InputError(f"{name} needs a prompt.", "Add --prompt TEXT.")
    if "true_cfg_scale" in takes:
        _check_guidance(pipeline, arguments, takes["true_cfg_scale"].default)
    if getattr(takes.get("num_inference_steps"), "default", None) == 1000:  # as DDPM's is
        arguments.setdefault("num_inference_steps", 100)
    return pipeline, arguments


def _sibling(pipeline: Any, arguments: dict[str, Any]) -> Any:
    """The one for the task that the given images imply."""
    takes, controlled = generation.accepted(pipeline), "control_image" in arguments
    has_controlnet = "controlnet" in pipeline.components
    if controlled and not has_controlnet and "control_image" not in takes:
        raise InputError(
            "This pipeline has no ControlNet for --control-image.",
            "Export it again with --controlnet.",
        )
    if "mask_image" in arguments and "image" not in arguments:
        raise InputError("--mask needs an image to paint in.", "Add --image.")
    task = "text-to-image"
    if "image" in arguments:
        task = "inpainting" if "mask_image" in arguments else "image-to-image"
    if has_controlnet:
        control = pipeline.controlnet if controlled else None
        pipeline = loading.for_task(pipeline, task, controlnet=control)
    elif any((name in takes) != (name in arguments) for name in ("image", "mask_image")):
        try:
            pipeline = loading.for_task(pipeline, task)
        except InputError as error:
            for name in {"image", "mask_image"} & takes.keys() - arguments.keys():
                cause = f"{type(pipeline).__name__} needs an image."
                raise InputError(cause, f"Add {flag_of(name)}.") from error
            raise
    if controlled and "control_image" not in generation.accepted(pipeline):
        arguments["image"] = arguments.pop("control_image")
    return pipeline


def _settle_size(arguments: dict[str, Any], can_choose: bool, usual: Mapping[str, int]) -> None:
    image, asked = arguments.get("image"), (arguments.get("width"), arguments.get("height"))
    if can_choose:
        own = {"height": image.height // 16 * 16, "width": image.width // 16 * 16} if image else {}
        arguments.update({**usual, **own, **arguments})
    elif all(asked) and (image or asked == (usual.get("width"), usual.get("height"))):
        del arguments["height"], arguments["width"]
        arguments.update({"image": image.resize(asked)} if image else {})


def _settle_label(pipeline: Any, arguments: dict[str, Any], is_needed: bool) -> None:
    """--prompt may name it too."""
    label = arguments.get("class_labels") or arguments.pop("prompt", "0" if is_needed else None)
    if label is None:
        return
    names = getattr(pipeline, "labels", {})
    if not label.isdecimal() and label not in names:
        raise unknown("class", label, names)
    number = int(label) if label.isdecimal() else names[label]
    denoiser = next(filter(None, map(pipeline.components.get, generation.DENOISERS))).config
    count = denoiser.get("num_embeds_ada_norm") or denoiser.get("num_class_embeds")
    if count and number >= count:
        raise InputError(f"There is no class {number}.", f"Give 0 to {count - 1}.")
    arguments["class_labels"] = [number]


def _check_guidance(pipeline: Any, arguments: Mapping[str, Any], usual_scale: float) -> None:
    """Such a pipeline has two kinds: one that was distilled in, and one from a negative prompt."""
    name = type(pipeline).__name__
    if "negative_prompt" in arguments and not arguments.get("true_cfg_scale", usual_scale) > 1:
        raise InputError(
            f"{name} would ignore --negative-prompt.",
            "Leave it out, or add --set true_cfg_scale=4.",
        )
    is_distilled = pipeline.transformer.config.get("guidance_embeds")
    if "guidance_scale" in arguments and usual_scale > 1 and not is_distilled:
        raise InputError(
            f"{name} would ignore --guidance.", "Use --negative-prompt and --set true_cfg_scale=N."
        )
