"""`--scheduler`: another of diffusers' schedulers, among those that suit the model."""

from __future__ import annotations

import re
from typing import Any

import diffusers

from export_model.errors import InputError, first_line
from export_model.inference.diffusers import generation

_FOR_FLOW = (
    "FlowMatchEulerDiscreteScheduler",
    "FlowMatchHeunDiscreteScheduler",
    "DPMSolverMultistepScheduler",
    "UniPCMultistepScheduler",
)
_DISTILLED = ("LCMScheduler", "TCDScheduler")
_NICKNAMES = {"dpm": "dpmsolver", "dpmpp": "dpmsolver", "eulera": "eulerancestral"}


def _short(name: str) -> str:
    letters = re.sub(r"[^a-z0-9]", "", name.lower())
    short = re.sub("scheduler|discrete|multistep|flowmatch", "", letters)
    return _NICKNAMES.get(short, short)


def use_scheduler(pipeline: Any, name: str) -> None:
    """One that does not suit would not fail: it would draw noise."""
    own, config = type(pipeline.scheduler).__name__, pipeline.scheduler.config
    is_flow = own.startswith("FlowMatch") or config.get("use_flow_sigmas", False)
    alike = [each.__name__ for each in pipeline.scheduler.compatibles]
    suitable = _FOR_FLOW if is_flow else (*alike, *_DISTILLED) if len(alike) > 1 else ()
    choices = {_short(each): each for each in (*suitable, own)}
    if (chosen := choices.get(_short(name))) is None:
        raise InputError(
            f"'{name}' is no scheduler for a model that was saved with {own}.",
            f"Choose from: {', '.join(sorted(choices))}.",
        )
    settings: dict[str, Any] = {}
    if is_flow and chosen != own:
        shift = config.get("shift" if own.startswith("FlowMatch") else "flow_shift")
        for_solver = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
        is_solver = not chosen.startswith("FlowMatch")
        settings = for_solver | {"flow_shift": shift} if is_solver else {"shift": shift}
    try:
        scheduler = getattr(diffusers, chosen).from_config(config, **settings)
    except (ImportError, NotImplementedError, ValueError) as error:
        cause = f"{chosen} cannot be made here: {first_line(error)}"
        raise InputError(cause, "Choose another scheduler.") from error
    needs_scaled_noise = getattr(scheduler, "init_noise_sigma", 1) != 1
    if needs_scaled_noise and chosen != own and "prompt" not in generation.accepted(pipeline):
        raise InputError(
            f"{type(pipeline).__name__} does not scale its first noise, as {chosen} needs.",
            "Choose another, such as ddim or dpm-solver.",
        )
    pipeline.scheduler = scheduler
