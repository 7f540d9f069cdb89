"""A saved diffusers pipeline: its components, which of them have a family, and its other files."""

from __future__ import annotations

import dataclasses
import logging
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch

from export_model.data.corpus import Corpus, extract_corpus
from export_model.errors import InputError, unknown
from export_model.exporters.spec import LazyModule
from export_model.folder.layout import portable_json
from export_model.inference.diffusers import proxy_pipeline
from export_model.inference.diffusers.binding import DOWN_RESIDUALS, MID_RESIDUAL, flatten
from export_model.inference.diffusers.generation import SIZE_KEYWORDS
from export_model.inference.diffusers.proxy_pipeline import FILTERS, components_in, library_class
from export_model.kinds import Request
from export_model.models.checkpoint import Checkpoint
from export_model.models.checkpoints import single_file
from export_model.models.checkpoints.hub import Repository, read_json
from export_model.models.checkpoints.own_code import refuse_remote_code
from export_model.models.diffusers import text_encoder, transformer, unet
from export_model.models.diffusers.recording.runs import Call
from export_model.models.opening import loras_of, open_checkpoint, open_requested
from export_model.models.provenance import provenance_of
from export_model.report import Source
from export_model.shapes.arrays import Arrays
from export_model.shapes.limits import check_axis_sizes

logger = logging.getLogger(__name__)
_TEXT = "diffusers-text-encoder", text_encoder.CLASSES, {"input_ids", "attention_mask"}
_DENOISER = {"sample", "timestep", "encoder_hidden_states", "text_embeds", "time_ids"}
_CONTROLNET = _DENOISER | {"controlnet_cond", "conditioning_scale"}
_UNET = _DENOISER | {"timestep_cond", "class_labels", DOWN_RESIDUALS, MID_RESIDUAL}
_TRANSFORMER = {"hidden_states", *transformer.COMMON_AXES}
_FAMILIES = {
    **dict.fromkeys(("text_encoder", "text_encoder_2", "text_encoder_3"), _TEXT),
    "controlnet": ("diffusers-controlnet", ["ControlNetModel"], _CONTROLNET),
    "unet": ("diffusers-unet", unet.CLASSES, _UNET),
    "transformer": ("diffusers-transformer", list(transformer.INPUTS), _TRANSFORMER),
    "vae_decoder": ("diffusers-vae-decoder", ["AutoencoderKL"], {"z"}),
    "vae_encoder": ("diffusers-vae-encoder", ["AutoencoderKL"], {"x"}),
}
"""For each entry point: its family's kind, the classes it knows, and the arguments it takes."""
_PROMPT_REWRITERS = ("pe", "prompt_enhancer", "prompt_enhancer_head")
_NOT_REWRITTEN = "The model that rewrites prompts is not exported, so they are used as they are."
_LEFT_OUT_NOTES = {
    **dict.fromkeys(_PROMPT_REWRITERS, _NOT_REWRITTEN),
    **{name: f"The export has no {name.replace('_', ' ')}." for name in FILTERS},
    "image_encoder": "The image encoder is not exported, so IP-Adapters will not work.",
}


@dataclasses.dataclass
class PipelineCheckpoint:
    """A pipeline's files, as `open_pipeline_checkpoint` found them. No weights are loaded yet."""

    request: Request
    repository: Repository
    provenance: Source
    corpus: Corpus
    index: dict[str, Any]
    """The model_index.json of the export."""
    left_out: Collection[str]
    checkpoints: dict[str, Checkpoint]
    models: dict[str, LazyModule]

    @property
    def notes(self) -> list[str]:
        """What the user should know of the components that get no graph."""
        kept = [name.replace("_", " ") for name in FILTERS if name in components_in(self.index)]
        return [note for name, note in _LEFT_OUT_NOTES.items() if name in self.left_out] + [
            f"The {name} is kept as a PyTorch model. load_pipeline and generate apply it."
            for name in kept
        ]

    def has_family(self, entry: str) -> bool:
        """Return whether a `Family` exports this entry point. Others need recorded calls."""
        component = components_in(self.index).get(_owner(entry))
        return entry in _FAMILIES and component is not None and component[1] in _FAMILIES[entry][1]

    def has_any_family(self, owner: str) -> bool:
        return any(self.has_family(entry) for entry in _FAMILIES if _owner(entry) == owner)

    def family_entries(self, calls: Sequence[Call]) -> set[str]:
        """Return the entry points that have a family, and get only the arguments that it takes."""
        entries = {call.entry for call in calls if self.has_family(call.entry)}
        for call in calls:
            if call.entry in entries:
                passed = {name.partition(".")[0] for name in flatten(call.arguments)}
                if extra := passed - _FAMILIES[call.entry][2]:
                    logger.debug("Recording %s, since its family lacks %s", call.entry, extra)
                    entries.remove(call.entry)
        return entries

    def request_for(self, entry: str, calibration: list[Arrays], test: list[Arrays]) -> Request:
        """Return the request that exports one graph by its family, on the runs' tensors."""
        kind, frozen = _FAMILIES[entry][0], set(self.request.shape)
        takes_images = entry == ("vae_encoder" if "vae" in self.models else "unet")
        corpus = Corpus(
            self.corpus.texts if kind == "diffusers-text-encoder" else (),
            self.corpus.images if takes_images else (),
        )
        return dataclasses.replace(
            _component_request(self.request, self.repository, _owner(entry)),
            kind=kind,
            samples=[*test, corpus],
            calibration=calibration,
            frozen=frozen | {"tokens"} if {"height", "width"} <= frozen else frozen,
            residuals="controlnet" in self.models,
        )

    def write_shared_files(self, folder: Path) -> None:
        """Write model_index.json, the scheduler, the tokenizers, and any safety checker."""
        root = self.repository.root / (self.request.subfolder or "")
        _write_config(folder / "model_index.json", self.index)
        for name in components_in(self.index).keys() - self.models.keys():
            if name in FILTERS:
                self._write_filter(name, folder / name)
                continue
            files = [path for path in (root / name).glob("*") if path.is_file()]
            files = files or list(root.glob(f"{name}_config.json"))
            if not files:
                cause = f"{self.repository.name} lacks its {name} folder."
                raise InputError(cause, "Download it again.")
            (folder / name).mkdir()
            for path in files:
                if path.name.endswith("_config.json"):
                    _write_config(folder / name / path.name, read_json(path))
                else:
                    shutil.copyfile(path, folder / name / path.name)
            _add_vocabulary(folder / name)

    def _write_filter(self, name: str, folder: Path) -> None:
        """Save the safety checker or the watermarker, after the checks that any component gets."""
        request = _component_request(self.request, self.repository, name)
        try:
            cls = library_class(*self.index[name])
            checkpoint = open_checkpoint(dataclasses.replace(request, loras=(), variant=None), name)
            model = checkpoint.load(cls, mapped=False)
            if checkpoint.missing:
                raise InputError(f"'{checkpoint.missing[0]}' is missing.")
        except InputError as error:
            raise InputError(
                f"The {name.replace('_', ' ')} of {self.repository.name} cannot be kept. "
                f"{error.cause}",
                "Fix that, or add --no-safety-checker to export the pipeline without it.",
            ) from error
        model.save_pretrained(folder)
        _write_config(folder / "config.json", read_json(folder / "config.json"))


def open_pipeline_checkpoint(request: Request) -> PipelineCheckpoint:
    """Find or download the pipeline, and check that the request fits it."""
    for axis in request.shape:
        if axis not in ("batch", *SIZE_KEYWORDS):
            raise unknown("axis of a pipeline", axis, ["batch", *SIZE_KEYWORDS])
    check_axis_sizes(request.shape)
    tensors, corpus = extract_corpus(request.samples)
    if tensors:
        remedy = "Drop --inputs, or give it a file of prompts or a folder of images."
        raise InputError("A pipeline makes its own samples, by a short run.", remedy)
    if corpus.sounds:
        raise InputError("--inputs has sounds, which a pipeline's run does not take.", "Drop them.")
    repository = open_requested(request)
    loras = loras_of(request, repository)
    provenance = provenance_of(repository, request.subfolder, request.variant, loras)
    root = repository.root / (request.subfolder or "")
    index = _read_index(request, repository, root)
    left_out = _drop_optional(index, request, repository)
    if repository.weights is not None:
        scheduler = root / "scheduler" / "scheduler_config.json"
        single_file.check_v_prediction(repository.weights, scheduler)
    components = components_in(index)
    if corpus.texts and not any("token" in name or "text" in name for name in components):
        cause = f"--inputs has sentences, but {repository.name} takes no text."
        raise InputError(cause, "Drop them.")
    checkpoints, models = {}, {}
    for name in components:
        refuse_remote_code(f"The {name} of {repository.name}", root / name)
        if name not in FILTERS and issubclass(library_class(*index[name]), torch.nn.Module):
            checkpoints[name] = open_checkpoint(_component_request(request, repository, name), name)
            if name == "vae" and request.vae and checkpoints[name].class_name:
                index[name] = ["diffusers", checkpoints[name].class_name]
            models[name] = checkpoints[name].on_demand(library_class(*index[name]))
    for lora in loras:
        lora.require_match(list(models), is_pipeline=True)
    return PipelineCheckpoint(
        request, repository, provenance, corpus, index, left_out, checkpoints, models
    )


def in_export_order(entries: Collection[str]) -> list[str]:
    """Sort entry points: first those that a family may know, from text encoder to VAE."""
    return [entry for entry in dict.fromkeys([*_FAMILIES, *entries]) if entry in entries]


def _owner(entry: str) -> str:
    return "vae" if entry.startswith("vae_") else entry


def _read_index(request: Request, repository: Repository, root: Path) -> dict[str, Any]:
    if not (root / "model_index.json").is_file():
        cause = f"{request.model} has no model_index.json, so it is not a pipeline."
        raise InputError(cause, "Choose the KIND that fits it.")
    saved = read_json(root / "model_index.json")
    index = {key: saved[key] for key in saved if key == "_class_name" or key[0] != "_"}
    if request.controlnet and "controlnet" not in index:
        index["_class_name"], is_known = re.subn(
            r"^StableDiffusion(XL)?(?!3)", r"\g<0>ControlNet", str(index.get("_class_name"))
        )
        if not is_known:
            cause = "--controlnet works with Stable Diffusion 1.x, 2.x and XL."
            raise InputError(cause, "Drop it.")
        index["controlnet"] = ["diffusers", "ControlNetModel"]
    if request.vae and "vae" not in index:
        raise InputError(f"{repository.name} has no VAE to swap.", "Drop --vae.")
    return index


def _drop_optional(index: dict[str, Any], request: Request, repository: Repository) -> set[str]:
    """Remove from `index` the components that generation does not need, and return their names."""
    cls = library_class("diffusers", str(index.get("_class_name")))
    components = components_in(index)
    filters = components.keys() & FILTERS
    if request.no_safety_checker and not filters:
        raise InputError(f"{repository.name} has no safety checker.", "Drop --no-safety-checker.")
    optional = {*_PROMPT_REWRITERS, "pe_tokenizer"}
    # As in diffusers, a single file has no filters, whatever its base model has.
    if request.no_safety_checker or repository.weights is not None:
        optional |= filters
    is_checked = "safety_checker" in filters - optional
    if hasattr(cls, "load_ip_adapter") or "image_encoder" not in components:
        optional |= {"image_encoder"} if is_checked else {"image_encoder", "feature_extractor"}
    index |= dict.fromkeys(optional & index.keys(), proxy_pipeline.ABSENT)
    if not is_checked and "requires_safety_checker" in index:
        index["requires_safety_checker"] = False
    return optional & components.keys()


def _component_request(request: Request, repository: Repository, name: str) -> Request:
    folder: str | None = f"{request.subfolder or ''}/{name}".strip("/")
    if name == "unet" and not (repository.root / str(folder)).is_dir():
        folder = request.subfolder  # the first DDPMs were saved with their UNet in the top folder
    return dataclasses.replace(request, subfolder=folder, shape={}, in_pipeline=True)


def _write_config(path: Path, config: dict[str, Any]) -> None:
    path.write_text(portable_json(config), encoding="utf-8")


def _add_vocabulary(folder: Path) -> None:
    """Add vocab.json and merges.txt for optimum's transformers 4. Version 5 does not save them."""
    if (folder / "tokenizer.json").is_file() and not (folder / "vocab.json").exists():
        model = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model
        if isinstance(model, tokenizers.models.BPE):
            model.save(str(folder))
