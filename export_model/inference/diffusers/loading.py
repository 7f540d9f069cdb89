"""`load_pipeline`: the ordinary diffusers pipeline, with onnxruntime behind its components."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate.utils import set_module_tensor_to_device
from diffusers import DiffusionPipeline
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
from export_model.inference.diffusers import binding, edits, proxy_pipeline, results, signatures
from export_model.inference.proxy import refuse_edits, submodule_call_error
from export_model.inference.tensors import output_tensors
from export_model.options import choice
from export_model.runtime.model import Model
from export_model.runtime.provider_choice import choose_provider
from export_model.shapes.axes import dynamic_axes
from export_model.shapes.expressions import Expression

logger = logging.getLogger(__name__)
TASKS = {
    "text-to-image": "AutoPipelineForText2Image",
    "image-to-image": "AutoPipelineForImage2Image",
    "inpainting": "AutoPipelineForInpainting",
}
_TEXT_RESULTS = {"text_embeds": CLIPTextModelOutput, "pooler_output": BaseModelOutputWithPooling}


class OnnxBackend:
    """Runs each call to an entry point on its graph. A session opens when it is first needed."""

    def __init__(
        self, folder: Path, open_model: Callable[[Path], Model], keep_sessions: bool = True
    ) -> None:
        self.folder, self._open_model, self._keep_sessions = folder, open_model, keep_sessions
        self._models: dict[str, Model] = {}
        self.recording = signatures.Recording.read(folder)

    def __call__(
        self, entry: str, method: Any, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if entry in self.recording.split_entries:
            return method(*args, **kwargs)
        arguments = signatures.named_arguments(method, args, kwargs)
        if entry in self.recording.graphs:
            result = self._call_recorded(entry, arguments)
        elif (self.folder / entry / layout.MODEL).is_file():
            outputs = self._call_family(entry, method.__self__, arguments)
            result = _family_result(entry, outputs, bool(kwargs.get("output_hidden_states")))
        elif "." in entry:
            raise submodule_call_error(method.__self__)
        else:
            cause = f"That calls {entry}, which the pipeline did not call when it was exported."
            raise InputError(cause, "Leave that option out.")
        return results.apply_return_dict(result, kwargs)

    def _model(self, name: str) -> Model:
        if name not in self._models:
            if not self._keep_sessions and not binding.share_a_loop(name, self._models):
                logger.debug("Closing %s, to make room for %s", list(self._models), name)
                self._models.clear()
            self._models[name] = self._open_model(self.folder / name)
        return self._models[name]

    def _call_recorded(self, entry: str, arguments: dict[str, Any]) -> object:
        """Run the graph whose recorded signature matches the call."""
        runs = []
        for item in signatures.split_batch(arguments, self.recording.graphs[entry].by_item):
            name, inputs = self.recording.match(entry, item)
            runs.append(output_tensors(self._model(name)(inputs)))
        signature = self.recording.graphs[name]
        for key, structure in signature.changes.items():
            mutated, content = arguments[key], results.rebuild(structure, runs)
            mutated.clear()
            (mutated.extend if isinstance(mutated, list) else mutated.update)(content)
        return results.rebuild(signature.result, runs)

    def _call_family(
        self, entry: str, proxy: diffusers.ModelMixin, arguments: dict[str, Any]
    ) -> dict[str, torch.Tensor]:
        """Run the graph of a component that has a family, and so needs no recorded signature."""
        if edited := list(arguments.get(edits.ARGUMENT, ())):
            raise InputError(
                f"'{edited[0]}' was changed in the {entry}, which an export has fixed.",
                "Leave out the option that does this, or export a pipeline that was saved with it.",
            )
        model, inputs = self._model(entry), binding.graph_inputs(entry, arguments)
        guess_mode = entry == "controlnet" and inputs.pop("guess_mode", False)
        names = {port.name for port in model.inputs}
        if binding.MID_RESIDUAL in names - inputs.keys():
            inputs |= _zero_residuals(model, inputs)
        if extra := sorted(inputs.keys() - names):
            raise InputError(
                f"The pipeline passes '{extra[0]}' to the {entry}, whose graph has no such input.",
                "Leave that option out. For a ControlNet or a LoRA, export again with --controlnet "
                "or --lora.",
            )
        outputs = output_tensors(model(inputs))
        if guess_mode and not proxy.config.global_pool_conditions:
            # In guess mode the residuals are weighted from 0.1, the shallowest, to 1.
            for name, weight in zip(outputs, torch.logspace(-1, 0, len(outputs)), strict=True):
                outputs[name] = outputs[name] * weight
        return outputs


def _zero_residuals(model: Model, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return zeros for a UNet that takes a ControlNet's residuals and is run without one."""
    axes = dynamic_axes(model.inputs)
    sizes = {label: inputs[name].shape[axis] for name, axis, label in axes if name in inputs}
    return {
        port.name: torch.zeros([Expression(str(dim)).at(sizes) for dim in port.shape or []])
        for port in model.inputs
        if port.name.startswith((binding.DOWN_RESIDUALS, binding.MID_RESIDUAL))
    }


def _family_result(entry: str, outputs: dict[str, torch.Tensor], hidden_states: bool) -> object:
    """Return the graph's outputs in the class that the PyTorch component returns."""
    tensors = list(outputs.values())
    if entry == "vae_encoder":
        return AutoencoderKLOutput(latent_dist=DiagonalGaussianDistribution(tensors[0]))
    if entry == "controlnet":
        *down, mid = tensors
        return ControlNetOutput(down_block_res_samples=down, mid_block_res_sample=mid)
    if not entry.startswith("text_encoder"):
        classes = {"vae_decoder": DecoderOutput, "unet": UNet2DOutput}
        return classes.get(entry, Transformer2DModelOutput)(sample=tensors[0])
    layers = tuple(outputs.pop(key) for key in list(outputs) if key.startswith("hidden_states."))
    cls = next((_TEXT_RESULTS[key] for key in outputs if key in _TEXT_RESULTS), BaseModelOutput)
    return cls(**outputs, hidden_states=layers if hidden_states and layers else None)


def assemble(backend: OnnxBackend, graphs: Collection[str], filters: bool) -> DiffusionPipeline:
    """Build the pipeline in the backend's folder. `graphs` names the subfolders with a graph."""
    folder, recording, configs = backend.folder, backend.recording, {}
    for name in graphs:
        if name not in recording.graphs:
            config = json.loads((folder / name / "config.json").read_bytes())
            configs["vae" if name in binding.VAE_INPUTS else name] = config
    configs |= recording.configs
    pipeline = proxy_pipeline.assemble(folder, configs, backend, recording.configs, filters)
    if (folder / signatures.KEPT_TENSORS).is_file():
        for key, tensor in load_file(folder / signatures.KEPT_TENSORS).items():
            owner, _, path = key.partition(".")
            set_module_tensor_to_device(pipeline.components[owner], path, "cpu", tensor)
    return pipeline


def load_pipeline(
    folder: Path, provider: str | None = None, task: str | None = None, threads: int | None = None
) -> DiffusionPipeline:
    report = read_report(folder)
    if not report.components:
        cause = f"{folder} holds one model, not a pipeline."
        raise InputError(cause, "Export with the kind diffusers-pipeline or transformers.")
    refuse_failed(folder, report)
    provider = choose_provider(provider, report.optimize_for, report=report).name
    require_files(folder, report)
    backend = OnnxBackend(folder, lambda path: Model(path, provider, threads=threads))
    pipeline = assemble(backend, report.components, filters=True)
    return pipeline if task is None else for_task(pipeline, choice("task", task, list(TASKS)))


def for_task(pipeline: DiffusionPipeline, task: str, **components: object) -> DiffusionPipeline:
    """Return diffusers' pipeline for another task, on the same sessions."""
    try:
        return refuse_edits(getattr(diffusers, TASKS[task]).from_pipe(pipeline, **components))
    except ValueError as error:
        cause = f"{type(pipeline).__name__} has no {task} form: {first_line(error)}"
        raise InputError(cause, "Leave out the images.") from error
