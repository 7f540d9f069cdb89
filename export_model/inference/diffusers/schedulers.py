"""`--scheduler`: replacing a pipeline's scheduler with another that suits its model."""

from __future__ import annotations

import re

import diffusers

from export_model.errors import InputError, first_line
from export_model.inference.diffusers import generation

_FLOW_MATCHING = ("FlowMatchEulerDiscreteScheduler", "FlowMatchHeunDiscreteScheduler")
_SOLVERS = ("DPMSolverMultistepScheduler", "UniPCMultistepScheduler")
"""They do flow matching too, if they are told to."""
_DISTILLED = ("LCMScheduler", "TCDScheduler")
_ALIASES = {"dpm": "dpmsolver", "dpmpp": "dpmsolver", "eulera": "eulerancestral"}


def _short_name(name: str) -> str:
    letters = re.sub(r"[^a-z0-9]", "", name.lower())
    short = re.sub("scheduler|discrete|multistep|flowmatch", "", letters)
    return _ALIASES.get(short, short)


def use_scheduler(pipeline: diffusers.DiffusionPipeline, name: str) -> None:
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
