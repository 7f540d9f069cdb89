"""`load_pipeline`: the ordinary diffusers pipeline, with onnxruntime behind its components."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from accelerate.utils import set_module_tensor_to_device
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.controlnets.controlnet import ControlNetOutput
from diffusers.models.modeling_outputs import AutoencoderKLOutput, Transformer2DModelOutput
from diffusers.models.unets.unet_2d import UNet2DOutput
from safetensors.torch import load_file
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling
from transformers.models.clip.modeling_clip import CLIPTextModelOutput

from export_model.errors import InputError, first_line
from export_model.folder import layout
from export_model.folder.reports import read_report, refuse_failed, require_files
from export_model.graph.analysis.shapes import input_shapes
from export_model.inference import edits
from export_model.inference.diffusers import calls, proxy_pipeline, results, signatures
from export_model.inference.diffusers.replay import replay
from export_model.inference.proxy import inner_call_error, refuse_edits
from export_model.options import choice
from export_model.runtime.model import Model
from export_model.runtime.provider_choice import choose_provider

TASKS = {
    "text-to-image": "AutoPipelineForText2Image",
    "image-to-image": "AutoPipelineForImage2Image",
    "inpainting": "AutoPipelineForInpainting",
}
_TEXT_RESULTS = {"text_embeds": CLIPTextModelOutput, "pooler_output": BaseModelOutputWithPooling}


def graph_inputs(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """A call to a component that has a family, as inputs of its graph."""
    given = calls.flat(arguments)
    if name in calls.VAE_INPUTS:
        return {calls.VAE_INPUTS[name]: next(iter(given.values()))}
    if "timestep" in given:
        steps = torch.as_tensor(given["timestep"]).float().reshape(-1)
        batch = len(next(iter(given.values())))
        given["timestep"] = steps.expand(batch) if name == "transformer" else steps.unique()
    if name == "controlnet":
        given["conditioning_scale"] = (
            torch.as_tensor(given.get("conditioning_scale", 1.0)).float().reshape(1)
        )
    return given


class OnnxBackend:
    """Runs each call on the component's graph. A session is opened when it is first needed."""

    def __init__(
        self, folder: Path, open_model: Callable[[Path], Model], keep_all: bool = True
    ) -> None:
        self._folder, self._open, self._keep_all = folder, open_model, keep_all
        self._models: dict[str, Model] = {}
        self.recording = signatures.Recording.read(folder) or signatures.Recording()

    def __call__(
        self, name: str, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if name in self.recording.opened:
            return method(*args, **kwargs)
        arguments = signatures.named_arguments(method, args, kwargs)
        if name in self.recording.graphs or not (self._folder / name / layout.MODEL).is_file():
            if "." in name and name not in self.recording.graphs:
                raise inner_call_error(method.__self__)
            return results.as_asked(replay(self.recording, self._model, name, arguments), kwargs)
        return self._call_family(name, method, arguments, kwargs)

    def _model(self, name: str) -> Model:
        if name not in self._models:
            if not self._keep_all and not calls.take_turns(name, self._models):
                self._models.clear()
            self._models[name] = self._open(self._folder / name)
        return self._models[name]

    def _call_family(
        self, name: str, method: Any, arguments: dict[str, Any], kwargs: dict[str, Any]
    ) -> Any:
        for path in arguments.get(edits.ARGUMENT, ()):
            raise InputError(
                f"'{path}' was changed in the {name}, which an export has fixed.",
                "Leave out the option that does this, or export a pipeline that was saved with it.",
            )
        model, inputs = self._model(name), graph_inputs(name, arguments)
        guessing = name == "controlnet" and inputs.pop("guess_mode", False)
        ports = {port.name for port in model.inputs}
        if calls.MIDDLE in ports and calls.MIDDLE not in inputs:
            inputs |= _no_residuals(model, inputs)
        if unknown := sorted(set(inputs) - ports):
            raise InputError(
                f"The pipeline passes '{unknown[0]}' to the {name}, whose graph has no such input.",
                "Leave that option out. For a ControlNet or a LoRA, export again with --controlnet "
                "or --lora.",
            )
        outputs = {key: torch.from_numpy(array).float() for key, array in model(inputs).items()}
        if guessing and not method.__self__.config.global_pool_conditions:
            # In guess mode the residuals are weighted from 0.1, the shallowest, to 1.
            weights = torch.logspace(-1, 0, len(outputs))
            outputs = {
                key: tensor * weight
                for (key, tensor), weight in zip(outputs.items(), weights, strict=True)
            }
        return results.as_asked(_result(name, outputs, kwargs), kwargs)


def _no_residuals(model: Model, inputs: dict[str, Any]) -> dict[str, np.ndarray]:
    """Zeros, for a UNet that takes a ControlNet's residuals and is run without one."""
    shapes = input_shapes(
        model.inputs, {}, {name: tuple(tensor.shape) for name, tensor in inputs.items()}
    )
    return {
        name: np.zeros(shape, np.float32)
        for name, shape in shapes.items()
        if name.startswith((calls.DOWN, calls.MIDDLE))
    }


def _result(name: str, outputs: dict[str, torch.Tensor], kwargs: dict[str, Any]) -> Any:
    """The graph's outputs in the class that the PyTorch component returns."""
    tensors = list(outputs.values())
    if name == "vae_encoder":
        return AutoencoderKLOutput(latent_dist=DiagonalGaussianDistribution(tensors[0]))
    if name == "controlnet":
        return ControlNetOutput(
            down_block_res_samples=tensors[:-1], mid_block_res_sample=tensors[-1]
        )
    if not name.startswith("text_encoder"):
        classes = {"vae_decoder": DecoderOutput, "unet": UNet2DOutput}
        return classes.get(name, Transformer2DModelOutput)(sample=tensors[0])
    layers = tuple(outputs.pop(key) for key in list(outputs) if key.startswith("hidden_states."))
    cls = next((_TEXT_RESULTS[key] for key in outputs if key in _TEXT_RESULTS), BaseModelOutput)
    return cls(
        **outputs, hidden_states=layers if kwargs.get("output_hidden_states") and layers else None
    )


def assemble(folder: Path, components: list[str], backend: OnnxBackend, screens: bool) -> Any:
    configs = {
        "vae" if name in calls.VAE_INPUTS else name: json.loads(
            (folder / name / "config.json").read_bytes()
        )
        for name in components
        if name not in backend.recording.graphs
    }
    recorded = backend.recording.configs
    pipeline = proxy_pipeline.assemble(folder, configs | recorded, backend, recorded, screens)
    if (folder / signatures.KEPT).is_file():
        for key, tensor in load_file(folder / signatures.KEPT).items():
            owner, _, path = key.partition(".")
            set_module_tensor_to_device(pipeline.components[owner], path, "cpu", tensor)
    return pipeline


def load_pipeline(
    folder: Path, provider: str | None = None, task: str | None = None, threads: int | None = None
) -> Any:
    report = read_report(folder)
    if not report.components:
        raise InputError(
            f"{folder} holds one model, not a pipeline.",
            "Export with the kind diffusers-pipeline or transformers.",
        )
    refuse_failed(folder, report)
    provider = choose_provider(provider, report.optimize_for, report=report).name
    require_files(folder, report)
    backend = OnnxBackend(folder, lambda path: Model(path, provider, threads=threads))
    pipeline = assemble(folder, list(report.components), backend, screens=True)
    return pipeline if task is None else for_task(pipeline, choice("task", task, list(TASKS)))


def for_task(pipeline: Any, task: str, **components: Any) -> Any:
    """The pipeline's sibling for another task, on the same sessions."""
    try:
        return refuse_edits(getattr(diffusers, TASKS[task]).from_pipe(pipeline, **components))
    except ValueError as error:
        raise InputError(
            f"{type(pipeline).__name__} has no {task} form: {first_line(error)}",
            "Leave out the images.",
        ) from error
