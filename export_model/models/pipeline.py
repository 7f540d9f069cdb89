"""A whole diffusers pipeline: its components, its small files, and a short run in PyTorch."""

from __future__ import annotations

import dataclasses
import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch

from export_model.errors import InputError, unknown
from export_model.exporters.spec import OnDemand
from export_model.folder.layout import portable_json
from export_model.kinds import Request
from export_model.models.checkpoint import (
    loras_of,
    open_checkpoint,
    open_source,
    require_loras_match,
    source_of,
)
from export_model.models.hub import read_json
from export_model.pipelines import calls, drawing, shells
from export_model.pipelines.onnx_backend import graph_inputs
from export_model.samples import realistic
from export_model.samples.arrays import Arrays
from export_model.samples.limits import check_axes
from export_model.samples.material import Material, Purpose, separate

_KINDS = {
    "text_encoder": "diffusers-text-encoder",
    "text_encoder_2": "diffusers-text-encoder",
    "text_encoder_3": "diffusers-text-encoder",
    "controlnet": "diffusers-controlnet",
    "unet": "diffusers-unet",
    "transformer": "diffusers-transformer",
    "vae_decoder": "diffusers-vae-decoder",
    "vae_encoder": "diffusers-vae-encoder",
}
_LEFT_OUT = {
    "safety_checker": "The safety checker is not exported, so the pictures are not screened.",
    "image_encoder": "The image encoder is not exported, so IP-Adapters will not work.",
    "feature_extractor": "",
}
_PROMPTS = (
    "a photograph of an astronaut riding a horse, highly detailed",
    "an oil painting of a lighthouse in a storm",
)
Calls = dict[str, list[Arrays]]


def _owner(component: str) -> str:
    return "vae" if component in shells.VAE_METHODS else component


def _reads_text(component: str) -> bool:
    return _KINDS[component] == "diffusers-text-encoder"


class PipelineSource:
    def __init__(self, request: Request) -> None:
        for name in request.shape:
            if name not in ("batch", "height", "width"):
                raise unknown("axis of a pipeline", name, ["batch", "height", "width"])
        check_axes(request.shape)
        tensors, self._material = separate(request.samples)
        if tensors:
            raise InputError(
                "A pipeline makes its own samples, by a short run.",
                "Drop --inputs, or give it a .txt file of prompts or a folder of pictures.",
            )
        self._request, self._repository = request, open_source(request)
        self.name = self._repository.name
        self.source = source_of(
            self._repository,
            request.subfolder,
            request.variant,
            loras_of(request, self._repository),
        )
        self._root = self._repository.root / (request.subfolder or "")
        if not (self._root / "model_index.json").is_file():
            raise InputError(
                f"{request.model} has no model_index.json, so it is not a pipeline.",
                "Choose the KIND that fits it.",
            )
        self._index = self._read_index()
        self.notes = [
            note
            for name, note in _LEFT_OUT.items()
            if note and name in shells.parts_of(self._index)
        ]
        self._index |= {name: [None, None] for name in _LEFT_OUT if name in self._index}
        self._index |= {name: False for name in ("requires_safety_checker",) if name in self._index}
        parts = shells.parts_of(self._index)
        self.components = [name for name in _KINDS if _owner(name) in parts]
        if self._material.texts and not any(map(_reads_text, self.components)):
            raise InputError(
                f"--inputs has sentences, but {self.name} takes no text.", "Drop them."
            )
        self._models: dict[str, OnDemand] = {}
        self._configs: dict[str, dict[str, Any]] = {}
        self.weight_bytes = 0
        for name, entry in parts.items():
            cls = shells.library_class(*entry)
            if not issubclass(cls, torch.nn.Module):
                continue
            if name not in map(_owner, self.components):
                raise InputError(
                    f"The pipeline's {name}, a {entry[1]}, is not supported.",
                    "Export the other components one by one.",
                )
            checkpoint = open_checkpoint(self._part_request(name), name)
            self._models[name], self._configs[name] = checkpoint.on_demand(cls), checkpoint.config
        require_loras_match(request, self._repository, list(self._models))

    def _read_index(self) -> dict[str, Any]:
        index = {
            k: v
            for k, v in read_json(self._root / "model_index.json").items()
            if k == "_class_name" or k[0] != "_"
        }
        if self._request.controlnet and "controlnet" not in index:
            index["_class_name"], known = re.subn(
                r"^StableDiffusion(XL)?(?!3)", r"\g<0>ControlNet", str(index.get("_class_name"))
            )
            if not known:
                raise InputError(
                    "--controlnet works with Stable Diffusion 1.x, 2.x and XL.", "Drop it."
                )
            index["controlnet"] = ["diffusers", "ControlNetModel"]
        if self._request.vae and "vae" not in index:
            raise InputError(f"{self.name} has no VAE to swap.", "Drop --vae.")
        shells.library_class("diffusers", str(index.get("_class_name")))
        return index

    def _part_request(self, owner: str) -> Request:
        folder = f"{self._request.subfolder or ''}/{owner}".strip("/")
        # The first DDPMs were saved with their UNet in the top folder.
        flat = owner == "unet" and not (self._repository.root / folder).is_dir()
        return dataclasses.replace(
            self._request,
            subfolder=self._request.subfolder if flat else folder,
            shape={},
            in_pipeline=True,
        )

    def request_for(self, component: str, calibration: Calls, validation: Calls) -> Request:
        """What exports one component, on the tensors that the runs gave it."""
        fixed = set(self._request.shape)
        sees_pictures = component == ("vae_encoder" if "vae" in self._models else "unet")
        material = Material(
            self._material.texts if _reads_text(component) else (),
            self._material.pictures if sees_pictures else (),
        )
        return dataclasses.replace(
            self._part_request(_owner(component)),
            kind=_KINDS[component],
            samples=[*validation[component], material],
            calibration=calibration[component],
            frozen=fixed | ({"tokens"} if {"height", "width"} <= fixed else set()),
            residuals="controlnet" in self.components,
        )

    def write_small_files(self, folder: Path) -> None:
        """model_index.json, the scheduler and the tokenizers."""
        _write_config(folder / "model_index.json", self._index)
        for name in shells.parts_of(self._index).keys() - self._models.keys():
            files = [path for path in (self._root / name).glob("*") if path.is_file()]
            files = files or list(self._root.glob(f"{name}_config.json"))
            if not files:
                raise InputError(f"{self.name} lacks its {name} folder.", "Download it again.")
            (folder / name).mkdir()
            for path in files:
                if path.name.endswith("_config.json"):
                    _write_config(folder / name / path.name, read_json(path))
                else:
                    shutil.copyfile(path, folder / name / path.name)
            _add_vocabulary(folder / name)

    def open_in_pytorch(self, folder: Path) -> TorchRun:
        run = TorchRun(folder, self._configs, self._models)
        parts = (
            part for part in run.pipeline.components.values() if isinstance(part, torch.nn.Module)
        )
        self.weight_bytes = sum(
            4 * tensor.numel() for part in parts for tensor in part.parameters()
        )
        return run

    def arguments(self, pipeline: Any, held_out: bool) -> dict[str, Any]:
        """For a short run: one that validates if `held_out`, and else one that calibrates."""
        takes, shape = drawing.accepted(pipeline), self._request.shape
        size = {name: shape[name] for name in ("height", "width") if name in shape}
        if "prompt" not in takes:
            if size:
                raise InputError(
                    f"{type(pipeline).__name__} draws at one size only.",
                    "Drop --shape height and width.",
                )
            return {"num_inference_steps": 20}
        own = self._material.share(Purpose.JUDGING if held_out else Purpose.CALIBRATING)
        prompt = own.texts[0] if own.texts else _PROMPTS[held_out]
        arguments: dict[str, Any] = {"prompt": prompt, "num_inference_steps": 4}
        arguments |= {name: value for name, value in size.items() if name in takes}
        for name in sorted({"image", "mask_image", "control_image"} & takes):
            usual = pipeline.vae_scale_factor * (
                getattr(pipeline, "default_sample_size", None) or pipeline.unet.config.sample_size
            )
            draw = realistic.Draw({}, np.random.default_rng(int(held_out)), 0, held_out, own)
            picture = realistic.pictures(
                draw, 1, 3, size.get("height", usual), size.get("width", usual)
            )
            arguments[name] = drawing.to_image(picture[0].transpose(1, 2, 0) / 2 + 0.5)
        return arguments


def _write_config(path: Path, config: dict[str, Any]) -> None:
    path.write_text(portable_json(json.dumps(config)), encoding="utf-8")


def _add_vocabulary(folder: Path) -> None:
    """transformers 5 saves only tokenizer.json. optimum's transformers 4 needs the older files."""
    if (folder / "tokenizer.json").is_file() and not (folder / "vocab.json").exists():
        model = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model
        if isinstance(model, tokenizers.models.BPE):
            model.save(str(folder))


class TorchRun:
    """The pipeline on its untouched PyTorch models, each loaded only while it is being called."""

    def __init__(
        self, folder: Path, configs: dict[str, dict[str, Any]], models: dict[str, OnDemand]
    ) -> None:
        self._models, self._calls = models, Calls()
        self.pipeline = shells.assemble(folder, configs, self._call)
        self.pipeline.set_progress_bar_config(disable=True)

    def _call(self, name: str, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name not in self._calls:
            for other, model in self._models.items():
                if other != _owner(name) and not calls.take_turns(name, [other]):
                    model.release()
        inputs = graph_inputs(name, method, args, kwargs)
        self._calls.setdefault(name, []).append(
            {key: np.array(torch.as_tensor(x).numpy()) for key, x in inputs.items()}
        )
        model = self._models[_owner(name)].get()
        return getattr(model, shells.VAE_METHODS.get(name, "__call__"))(*args, **kwargs)

    def record(self, seeds: list[int], arguments: dict[str, Any]) -> tuple[np.ndarray, Calls]:
        """The pictures, and each component's first, middle and last call."""
        self._calls = {}
        pictures = drawing.draw(self.pipeline, seeds, arguments)
        for model in self._models.values():
            model.release()
        if not np.isfinite(pictures).all():
            raise InputError("The PyTorch pipeline itself gives NaN.", "Check its weights.")
        if "vae_decoder" in self._calls:
            self._calls.setdefault(
                "vae_encoder", [{"sample": pictures.transpose(0, 3, 1, 2) * 2 - 1}]
            )
        return pictures, {
            name: [seen[i] for i in sorted({0, len(seen) // 2, len(seen) - 1})]
            for name, seen in self._calls.items()
        }
