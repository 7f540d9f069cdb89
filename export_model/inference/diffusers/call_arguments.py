"""Turning the options of the `generate` command into the arguments of a pipeline's call."""

from __future__ import annotations

import inspect
import logging
import re
from collections.abc import Mapping
from typing import Any

import diffusers
from diffusers import DiffusionPipeline

from export_model.errors import InputError, first_line, unknown
from export_model.inference.diffusers import generation, loading
from export_model.options import flag_of

logger = logging.getLogger(__name__)
_RESERVED = {"generator", "output_type", "return_dict"}
_FLOW_MATCHING = ("FlowMatchEulerDiscreteScheduler", "FlowMatchHeunDiscreteScheduler")
_SOLVERS = ("DPMSolverMultistepScheduler", "UniPCMultistepScheduler")
"""Schedulers that do flow matching too, with `use_flow_sigmas`."""
_DISTILLED = ("LCMScheduler", "TCDScheduler")
_ALIASES = {"dpm": "dpmsolver", "dpmpp": "dpmsolver", "eulera": "eulerancestral"}


def prepare_call(
    pipeline: DiffusionPipeline, options: Mapping[str, Any], default_size: Mapping[str, int]
) -> tuple[DiffusionPipeline, dict[str, Any]]:
    """Return the pipeline for the task, and its arguments. An option that it ignores is refused."""
    arguments = dict(options)
    scheduler, settings = arguments.pop("scheduler", None), arguments.pop("settings", {})
    pipeline = _pipeline_for_images(pipeline, arguments)
    name, parameters = type(pipeline).__name__, generation.parameters_of(pipeline)
    if scheduler is not None:
        _set_scheduler(pipeline, scheduler)
    _set_size(arguments, "height" in parameters, default_size)
    if "class_labels" in parameters:
        is_required = parameters["class_labels"].default is inspect.Parameter.empty
        _set_label(pipeline, arguments, is_required)
    if flags := [flag_of(key) for key in arguments if key not in parameters]:
        raise InputError(f"{name} does not take {flags[0]} here.", f"Leave {flags[0]} out.")
    settable = parameters.keys() - _RESERVED
    if not settings.keys() <= settable:
        raise unknown(f"argument of {name}", min(settings.keys() - settable), settable)
    arguments |= settings
    if "prompt" in parameters and "prompt" not in arguments:
        raise InputError(f"{name} needs a prompt.", "Add --prompt TEXT.")
    if "true_cfg_scale" in parameters:
        _check_guidance(pipeline, arguments, parameters["true_cfg_scale"].default)
    if getattr(parameters.get("num_inference_steps"), "default", None) == 1000:  # as DDPM's is
        arguments.setdefault("num_inference_steps", 100)
    logger.debug("Calling %s with %s", name, arguments)
    return pipeline, arguments


def _pipeline_for_images(
    pipeline: DiffusionPipeline, arguments: dict[str, Any]
) -> DiffusionPipeline:
    """Switch to the task that the given images imply, such as inpainting for a mask."""
    parameters, is_controlled = generation.parameters_of(pipeline), "control_image" in arguments
    has_controlnet = "controlnet" in pipeline.components
    if is_controlled and not has_controlnet and "control_image" not in parameters:
        cause = "This pipeline has no ControlNet for --control-image."
        raise InputError(cause, "Export it again with --controlnet.")
    if "mask_image" in arguments and "image" not in arguments:
        raise InputError("--mask needs an image to inpaint.", "Add --image.")
    task = "text-to-image"
    if "image" in arguments:
        task = "inpainting" if "mask_image" in arguments else "image-to-image"
    taken, passed = ({"image", "mask_image"} & names.keys() for names in (parameters, arguments))
    if has_controlnet:
        controlnet = pipeline.controlnet if is_controlled else None
        pipeline = loading.for_task(pipeline, task, controlnet=controlnet)
    elif taken != passed:
        try:
            pipeline = loading.for_task(pipeline, task)
        except InputError as error:
            if taken <= passed:
                raise
            cause = f"{type(pipeline).__name__} needs an image."
            raise InputError(cause, f"Add {flag_of(min(taken - passed))}.") from error
    if is_controlled and "control_image" not in generation.parameters_of(pipeline):
        arguments["image"] = arguments.pop("control_image")
    return pipeline


def _set_size(arguments: dict[str, Any], takes_size: bool, default: Mapping[str, int]) -> None:
    """Fill in the height and width. If the pipeline takes neither, resize its image instead."""
    image, size = arguments.get("image"), (arguments.get("width"), arguments.get("height"))
    if takes_size:
        sides = {side: getattr(image, side) // 16 * 16 for side in ("height", "width") if image}
        arguments.update({**default, **sides, **arguments})
    elif all(size) and (image or size == (default.get("width"), default.get("height"))):
        del arguments["height"], arguments["width"]
        if image:
            arguments["image"] = image.resize(size)


def _set_label(pipeline: DiffusionPipeline, arguments: dict[str, Any], is_required: bool) -> None:
    """Turn the class name or number from --label, or else --prompt, into `class_labels`."""
    label = arguments.get("class_labels") or arguments.pop("prompt", "0" if is_required else None)
    if label is None:
        return
    names = getattr(pipeline, "labels", {})
    if not label.isdecimal() and label not in names:
        raise unknown("class", label, names)
    number = int(label) if label.isdecimal() else names[label]
    config = next(filter(None, map(pipeline.components.get, generation.DENOISERS))).config
    count = config.get("num_embeds_ada_norm") or config.get("num_class_embeds")
    if count and number >= count:
        raise InputError(f"There is no class {number}.", f"Give 0 to {count - 1}.")
    arguments["class_labels"] = [number]


def _check_guidance(
    pipeline: DiffusionPipeline, arguments: Mapping[str, Any], default_scale: float
) -> None:
    """Refuse what is ignored by a pipeline with both distilled and classifier-free guidance."""
    name = type(pipeline).__name__
    if "negative_prompt" in arguments and not arguments.get("true_cfg_scale", default_scale) > 1:
        remedy = "Leave it out, or add --set true_cfg_scale=4."
        raise InputError(f"{name} would ignore --negative-prompt.", remedy)
    is_distilled = pipeline.transformer.config.get("guidance_embeds")
    if "guidance_scale" in arguments and default_scale > 1 and not is_distilled:
        remedy = "Use --negative-prompt and --set true_cfg_scale=N."
        raise InputError(f"{name} would ignore --guidance.", remedy)


def _short_name(name: str) -> str:
    letters = re.sub(r"[^a-z0-9]", "", name.lower())
    short = re.sub("scheduler|discrete|multistep|flowmatch", "", letters)
    return _ALIASES.get(short, short)


def _set_scheduler(pipeline: DiffusionPipeline, name: str) -> None:
    """Replace the scheduler. An unsuitable one is refused, since it would silently give noise."""
    saved, config = type(pipeline.scheduler).__name__, pipeline.scheduler.config
    is_flow = saved.startswith("FlowMatch") or config.get("use_flow_sigmas", False)
    compatible = [cls.__name__ for cls in pipeline.scheduler.compatibles]
    suitable = (*compatible, *_DISTILLED) if len(compatible) > 1 else ()
    if is_flow:
        suitable = _FLOW_MATCHING + _SOLVERS
    choices = {_short_name(class_name): class_name for class_name in (*suitable, saved)}
    chosen = choices.get(_short_name(name))
    if chosen is None:
        cause = f"'{name}' is no scheduler for a model that was saved with {saved}."
        raise InputError(cause, f"Choose from: {', '.join(sorted(choices))}.")
    settings: dict[str, object] = {}
    if is_flow and chosen != saved:
        shift = config.get("shift" if saved.startswith("FlowMatch") else "flow_shift")
        as_flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
        settings = as_flow | {"flow_shift": shift} if chosen in _SOLVERS else {"shift": shift}
    try:
        scheduler = getattr(diffusers, chosen).from_config(config, **settings)
    except (ImportError, NotImplementedError, ValueError) as error:
        cause = f"{chosen} cannot be made here: {first_line(error)}"
        raise InputError(cause, "Choose another scheduler.") from error
    scales_noise = getattr(scheduler, "init_noise_sigma", 1) != 1
    if scales_noise and chosen != saved and "prompt" not in generation.parameters_of(pipeline):
        cause = f"{type(pipeline).__name__} does not scale its first noise, as {chosen} needs."
        raise InputError(cause, "Choose another, such as ddim or dpm-solver.")
    pipeline.scheduler = scheduler
