"""A whole diffusers pipeline: its components, which of them have a family, and its small files."""

from __future__ import annotations

import dataclasses
import json
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch

from export_model.data.corpus import Corpus, separate
from export_model.errors import InputError, unknown
from export_model.exporters.spec import LazyModule
from export_model.folder.layout import portable_json
from export_model.inference.diffusers import calls, generation, proxy_pipeline
from export_model.kinds import Request
from export_model.models.checkpoint import (
    Checkpoint,
    loras_of,
    open_checkpoint,
    open_source,
    require_loras_match,
    source_of,
)
from export_model.models.checkpoints import single_file
from export_model.models.checkpoints.hub import read_json
from export_model.models.checkpoints.remote_code import refuse_remote_code
from export_model.models.diffusers import text_encoder, transformer, unet
from export_model.models.diffusers.recording.recorder import Call
from export_model.shapes.arrays import Arrays
from export_model.shapes.limits import check_axes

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
_DENOISER_INPUTS = {"sample", "timestep", "encoder_hidden_states", "text_embeds", "time_ids"}
_FAMILIES = {
    "diffusers-text-encoder": (text_encoder.CLASSES, {"input_ids", "attention_mask"}),
    "diffusers-controlnet": (
        ["ControlNetModel"],
        _DENOISER_INPUTS | {"controlnet_cond", "conditioning_scale"},
    ),
    "diffusers-unet": (
        unet.CLASSES,
        _DENOISER_INPUTS | {"timestep_cond", "class_labels", calls.DOWN, calls.MIDDLE},
    ),
    "diffusers-transformer": (
        list(transformer.INPUTS),
        {"hidden_states", *transformer.COMMON_AXES},
    ),
    "diffusers-vae-decoder": (["AutoencoderKL"], {"z"}),
    "diffusers-vae-encoder": (["AutoencoderKL"], {"x"}),
}
"""For each kind, the classes that its family knows, and the arguments that it has inputs for."""
_REWRITERS = ("pe", "prompt_enhancer", "prompt_enhancer_head")
_REWRITING = "The model that rewrites prompts is not exported, so they are used as they are."
_ADAPTERS = "The image encoder is not exported, so IP-Adapters will not work."


def _owner(component: str) -> str:
    return "vae" if component.startswith("vae_") else component


class PipelineSource:
    def __init__(self, request: Request) -> None:
        for name in request.shape:
            if name not in ("batch", *generation.SIZE_KEYWORDS):
                raise unknown("axis of a pipeline", name, ["batch", *generation.SIZE_KEYWORDS])
        check_axes(request.shape)
        tensors, self.corpus = separate(request.samples)
        if tensors:
            raise InputError(
                "A pipeline makes its own samples, by a short run.",
                "Drop --inputs, or give it a .txt file of prompts or a folder of images.",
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
        self.notes = self._leave_out_extras()
        if self._repository.weights is not None:
            scheduler = self._root / "scheduler" / "scheduler_config.json"
            single_file.refuse_other_prediction(self._repository.weights, scheduler)
        parts = proxy_pipeline.parts_of(self._index)
        if self.corpus.texts and not any("token" in name or "text" in name for name in parts):
            raise InputError(
                f"--inputs has sentences, but {self.name} takes no text.", "Drop them."
            )
        self.checkpoints: dict[str, Checkpoint] = {}
        self.models: dict[str, LazyModule] = {}
        for name, entry in parts.items():
            refuse_remote_code(f"The {name} of {self.name}", self._root / name)
            if name in proxy_pipeline.SCREENS:
                continue
            if issubclass(cls := proxy_pipeline.library_class(*entry), torch.nn.Module):
                checkpoint = self.checkpoints[name] = open_checkpoint(
                    self._part_request(name), name
                )
                if name == "vae" and request.vae and checkpoint.class_name:
                    self._index[name] = ["diffusers", checkpoint.class_name]
                    cls = proxy_pipeline.library_class(*self._index[name])
                self.models[name] = checkpoint.on_demand(cls)
        self.configs = {name: checkpoint.config for name, checkpoint in self.checkpoints.items()}
        require_loras_match(request, self._repository, list(self.models))

    def _read_index(self) -> dict[str, Any]:
        saved = read_json(self._root / "model_index.json")
        index = {k: v for k, v in saved.items() if k == "_class_name" or k[0] != "_"}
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
        proxy_pipeline.library_class("diffusers", str(index.get("_class_name")))
        return index

    def _leave_out_extras(self) -> list[str]:
        """Those parts that the pipeline draws without. Returns notes for the user."""
        cls, parts = (
            proxy_pipeline.library_class("diffusers", self._index["_class_name"]),
            proxy_pipeline.parts_of(self._index),
        )
        extras = dict.fromkeys(_REWRITERS, _REWRITING) | {"pe_tokenizer": ""}
        screens = {name: name.replace("_", " ") for name in proxy_pipeline.SCREENS if name in parts}
        if self._request.no_safety_checker and not screens:
            raise InputError(f"{self.name} has no safety checker.", "Drop --no-safety-checker.")
        # As in diffusers, a single file has none, whatever its base model has.
        keeps = not self._request.no_safety_checker and self._repository.weights is None
        if not keeps:
            extras |= {name: f"The export has no {title}." for name, title in screens.items()}
        is_checked = keeps and "safety_checker" in parts
        if hasattr(cls, "load_ip_adapter") or "image_encoder" not in parts:
            extras |= {"image_encoder": _ADAPTERS} | (
                {} if is_checked else {"feature_extractor": ""}
            )
        self._index |= {name: [None, None] for name in extras if name in self._index}
        if not is_checked and "requires_safety_checker" in self._index:
            self._index["requires_safety_checker"] = False
        kept = [
            f"The {title} is kept as a PyTorch model. load_pipeline and generate apply it."
            for title in screens.values()
        ]
        return [note for name, note in extras.items() if note and name in parts] + kept * keeps

    def _open_screen(self, name: str) -> Any:
        """The safety checker or the watermarker, loaded through the checks of any component."""
        try:
            cls = proxy_pipeline.library_class(*self._index[name])
            request = dataclasses.replace(self._part_request(name), loras=(), variant=None)
            checkpoint = open_checkpoint(request, name)
            model = checkpoint.load(cls)
            if checkpoint.missing:
                raise InputError(f"'{checkpoint.missing[0]}' is missing.")
        except InputError as error:
            raise InputError(
                f"The {name.replace('_', ' ')} of {self.name} cannot be kept. {error.cause}",
                "Mend that, or add --no-safety-checker to export the pipeline without it.",
            ) from error
        return model

    def has_family(self, entry: str) -> bool:
        """As far as its name and class tell."""
        part = proxy_pipeline.parts_of(self._index).get(_owner(entry))
        return entry in _KINDS and part is not None and part[1] in _FAMILIES[_KINDS[entry]][0]

    def has_any_family(self, owner: str) -> bool:
        return any(self.has_family(entry) for entry in _KINDS if _owner(entry) == owner)

    def entries_with_a_family(self, seen: Sequence[Call]) -> set[str]:
        """Those that are also called as their family expects."""
        found = {call.entry for call in seen if self.has_family(call.entry)}
        for call in (call for call in seen if call.entry in found.copy()):
            given = {name.partition(".")[0] for name in calls.flat(call.arguments)}
            if not given <= _FAMILIES[_KINDS[call.entry]][1]:
                found.discard(call.entry)
        return found

    def in_order(self, entries: Collection[str]) -> list[str]:
        return [x for x in _KINDS if x in entries] + [x for x in entries if x not in _KINDS]

    def portable_config(self, name: str) -> dict[str, Any]:
        return json.loads(portable_json(json.dumps(self.configs[name])))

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

    def request_for(
        self, component: str, calibration: list[Arrays], validation: list[Arrays]
    ) -> Request:
        """What exports one component, on the tensors that the runs gave it."""
        fixed = set(self._request.shape)
        sees_pictures = component == ("vae_encoder" if "vae" in self.models else "unet")
        corpus = Corpus(
            self.corpus.texts if _KINDS[component] == "diffusers-text-encoder" else (),
            self.corpus.images if sees_pictures else (),
        )
        return dataclasses.replace(
            self._part_request(_owner(component)),
            kind=_KINDS[component],
            samples=[*validation, corpus],
            calibration=calibration,
            frozen=fixed | ({"tokens"} if {"height", "width"} <= fixed else set()),
            residuals="controlnet" in self.models,
        )

    def write_small_files(self, folder: Path) -> None:
        """model_index.json, the scheduler, the tokenizers, and any safety checker."""
        _write_config(folder / "model_index.json", self._index)
        for name in proxy_pipeline.parts_of(self._index).keys() - self.models.keys():
            if name in proxy_pipeline.SCREENS:
                self._open_screen(name).save_pretrained(folder / name)
                _write_config(
                    folder / name / "config.json", read_json(folder / name / "config.json")
                )
                continue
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


def _write_config(path: Path, config: dict[str, Any]) -> None:
    path.write_text(portable_json(json.dumps(config)), encoding="utf-8")


def _add_vocabulary(folder: Path) -> None:
    """transformers 5 saves only tokenizer.json. optimum's transformers 4 needs the older files."""
    if (folder / "tokenizer.json").is_file() and not (folder / "vocab.json").exists():
        model = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model
        if isinstance(model, tokenizers.models.BPE):
            model.save(str(folder))
