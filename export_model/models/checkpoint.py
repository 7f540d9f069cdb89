"""Loading one diffusers or transformers model from safetensors, and refusing a faulty one."""

from __future__ import annotations

import codecs
import contextlib
import glob
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from huggingface_hub.errors import IncompleteSnapshotError

from export_model.errors import InputError, first_line, missing_package, needing_all_packages
from export_model.exporters.mapped_weights import keeping_weights_mapped, weights_checksum
from export_model.exporters.spec import LazyModule, Tensors
from export_model.folder.checksums import checksum
from export_model.folder.layout import portable_json
from export_model.kinds import Request
from export_model.logs import library_warnings
from export_model.models.checkpoints import unused_weights
from export_model.models.checkpoints.hub import (
    Repository,
    check_safetensors,
    open_hub_model,
    open_repository,
    read_json,
    refuse_remote_code,
)
from export_model.report import Adapter, Source
from export_model.report.notes import add_note, collecting_notes

if TYPE_CHECKING:
    from export_model.models.checkpoints.lora import Lora

logger = logging.getLogger(__name__)
_ADAPTER = "adapter_model.safetensors"


@dataclass
class Checkpoint:
    """One model's folder within a repository."""

    repository: Repository
    subfolder: str
    variant: str | None
    component: str = ""
    loras: Sequence[Lora] = ()
    saved: Sequence[str] = ()
    """The names in the weight files, once they are loaded."""
    missing: Sequence[str] = ()
    """Weights that a transformers model has and its file lacks. `load` fills them with NaN."""
    requested_head: str | None = None
    """The task for which the user chose another class than the config names."""
    sha256: str | None = None
    """The hash of the weights that `load` gave, before any LoRA was merged."""
    _hashed_class: object = None
    _load_notes: Sequence[str] = ()

    @property
    def folder(self) -> Path:
        return self.repository.root / self.subfolder

    @property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    @property
    def class_name(self) -> str:
        config = self.config
        return config.get("_class_name") or next(iter(config.get("architectures") or []), "")

    def source(self) -> Source:
        return provenance_of(self.repository, self.subfolder, self.variant, self.loras)

    def require(self, kind: str, classes: Sequence[str]) -> None:
        """Refuse a model that is not of one of the classes that this kind exports."""
        if self.class_name not in classes:
            raise InputError(
                f"{self.repository.name} holds {self.class_name or 'a model of no stated class'}, "
                f"but {kind} takes {' or '.join(classes)}.",
                "Choose the KIND that fits it (see --help), or another --model. "
                "diffusers-pipeline exports any component of a whole pipeline.",
            )

    def on_demand(self, cls: Any) -> LazyModule:
        """Return a module that `load` loads when it is first needed."""
        return LazyModule(lambda: self.load(cls))

    def load(self, cls: Any, mapped: bool = True) -> Any:
        """Load the model in fp32 and eval mode, with its LoRAs merged.

        With `mapped`, its large 16-bit weights stay in their file. Such a model cannot be saved.
        """
        file = self.repository.weights
        with collecting_notes() as self._load_notes:
            with keeping_weights_mapped() if mapped else contextlib.nullcontext():
                model = self._load_single_file(file, cls) if file else self._load_folder(cls)
            if cls is not self._hashed_class:
                self.sha256, self._hashed_class = weights_checksum(model, self.missing), cls
            for lora in self.loras:
                lora.merge_into(model, self.component)
        return model

    def add_load_notes(self) -> None:
        """Add the notes from `load` to the current report. Loading may precede that report."""
        add_note(*self._load_notes)

    def _load_single_file(self, file: Path, cls: Any) -> Any:
        from export_model.models.checkpoints import single_file

        model = single_file.load_component(file, cls, self.repository.root, self.subfolder)
        if model is not None:
            return model
        if self.component in ("unet", "transformer") or not self.subfolder:
            raise InputError(f"{file.name} holds no {cls.__name__}.", "Check KIND and --config.")
        add_note(f"{file.name} has no {self.subfolder}, so the base model's is used.")
        return self._load_folder(cls)

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn what a library raises while it loads, which is of any class, into an InputError."""
        try:
            yield
        except ImportError as error:
            raise missing_package(self.repository.name, error) from error
        except OSError as error:
            config = self.folder / "config.json"
            if config.is_file() and config.read_bytes().startswith(codecs.BOM_UTF8):
                raise InputError(
                    f"{config} starts with a byte-order mark, which its library cannot read.",
                    "Save it as UTF-8 without a byte-order mark.",
                ) from error
            cause = f"{self.repository.name} cannot be read: {first_line(error)}"
            raise InputError(cause, "Check its files, or download it again.") from error
        except MemoryError:
            raise
        except Exception as error:
            raise self._mismatch(first_line(error)) from error

    def _load_folder(self, cls: Any) -> Any:
        from_diffusers = not hasattr(cls, "config_class")
        stem = "diffusion_pytorch_model" if from_diffusers else "model"
        variant, files = self._find_weights(stem)
        logger.debug("Loading %s from %s", cls.__name__, [path.name for path in files])
        saved = {name: x for path in files for name, x in check_safetensors(path).items()}
        self.saved = list(saved)
        unused_weights.refuse_quantized_tensors(self.repository.name, saved)
        has_adapter = not from_diffusers and (self.folder / "adapter_config.json").is_file()
        settings = {
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,
            "torch_dtype" if from_diffusers else "dtype": torch.float32,
        }
        base_missing = self._check_adapter_base(cls, files, settings) if has_adapter else []
        with self.explaining_errors(), library_warnings() as warnings:
            model, loading = cls.from_pretrained(
                self.folder, variant=variant, use_safetensors=True, **settings
            )
        for text in warnings:
            if "will be ignored" in text:  # it builds the model without a setting that is unknown
                add_note(f"diffusers warns: {text.partition(' Please')[0]}")
        unused_weights.refuse_integer_parameters(self.repository.name, saved, model)
        self._check_loading_info(model, loading, allow_missing=not (from_diffusers or has_adapter))
        self.missing = sorted([*loading["missing_keys"], *base_missing])
        for name, tensor in model.state_dict().items():
            if name.replace(".base_layer.", ".") in self.missing and tensor.is_floating_point():
                tensor.fill_(torch.nan)
        return model.eval()

    def _check_adapter_base(
        self, cls: Any, files: Sequence[Path], settings: dict[str, Any]
    ) -> list[str]:
        """Fetch a PEFT adapter, and check the base model's weights. Returns those that it lacks.

        transformers applies an adapter that lies in the folder, and then reports on that alone.
        """
        self.repository.fetch([Path(self.subfolder, _ADAPTER).as_posix()])
        adapter = check_safetensors(self.folder / _ADAPTER)
        unused_weights.refuse_quantized_tensors(self.repository.name, adapter)
        weights = {k: x for path in files for k, x in safetensors.torch.load_file(path).items()}
        with self.explaining_errors():
            config = cls.config_class.from_pretrained(self.folder)
            base, loading = cls.from_pretrained(None, config=config, state_dict=weights, **settings)
        self._check_loading_info(base, loading, allow_missing=True)
        return list(loading["missing_keys"])

    def _check_loading_info(self, model: Any, info: dict[str, Any], allow_missing: bool) -> None:
        """Refuse weights that are mismatched, missing or unexpected, as the library lists them."""
        unused = info["unexpected_keys"]
        if hasattr(model, "config_class"):
            unused = unused_weights.significant_keys(model, unused)
        faults = {
            "has another shape": [key[0] for key in info["mismatched_keys"]],
            "is missing": [] if allow_missing else info["missing_keys"],
            "is not in the model": unused,
        }
        for fault, keys in faults.items():
            if keys:
                more = f" (and {len(keys) - 1} more)" if len(keys) > 1 else ""
                raise self._mismatch(f"'{min(keys)}' {fault}{more}.", has_extra=keys is unused)

    def refuse_missing_weights(self, outputs: Callable[[], Tensors]) -> None:
        """Refuse a missing weight whose NaN reaches an output. Others are for training only."""
        with torch.no_grad():
            if self.missing and any(tensor.isnan().any() for tensor in outputs().values()):
                if self.requested_head is None:
                    raise self._mismatch(f"'{self.missing[0]}' is missing.")
                raise InputError(
                    f"{self.repository.name} has no trained head for {self.requested_head}: "
                    f"'{self.missing[0]}' is missing.",
                    "Leave out --task, or choose a model that was fine-tuned for it.",
                )

    def _mismatch(self, how: str, has_extra: bool = False) -> InputError:
        remedy = "Use the config.json that was saved with these weights."
        if has_extra:
            remedy += " If they belong to a class of your own, load it in FILE.py:FACTORY."
        cause = f"The config.json of {self.repository.name} does not match its weights: {how}"
        return InputError(cause, remedy)

    def _find_weights(self, stem: str) -> tuple[str | None, list[Path]]:
        """Fetch the weight files. Returns their variant and their paths."""
        prefix = f"{self.subfolder}/" if self.subfolder else ""
        unreachable = None
        for variant in [self.variant] if self.variant else [None, "fp16", "bf16"]:
            tag = f".{variant}" if variant else ""
            index, names = self.folder / f"{stem}.safetensors.index{tag}.json", set[str]()
            if index.is_file():
                names = set(map(str, read_json(index).get("weight_map", {}).values()))
            for group in (sorted(names), [f"{stem}{tag}.safetensors"]):
                try:
                    self.repository.fetch([prefix + glob.escape(name) for name in group])
                except InputError as error:  # another variant may be in the cache
                    if not isinstance(error.__cause__, IncompleteSnapshotError):
                        raise
                    logger.debug("%s cannot be fetched: %s", group, error.cause)
                    unreachable = unreachable or error
                    continue
                if any((self.folder / name).is_file() for name in group):
                    return variant, [self.folder / name for name in group]
        if unreachable is not None:
            raise unreachable
        wanted = f"'{self.variant}' " if self.variant else ""
        raise InputError(
            f"{self.repository.name} has no {wanted}safetensors weights in "
            f"{prefix or 'its top folder'}.",
            "Pickled weights (.bin, .ckpt) are never loaded. Save the model with save_pretrained()"
            + (", or choose another --variant." if self.variant else "."),
        )


def provenance_of(
    repository: Repository, subfolder: str | None, variant: str | None, loras: Sequence[Lora]
) -> Source:
    """Describe where a model came from, for its report."""
    adapters = [Adapter(lora.path.name, lora.scale, checksum(lora.path)) for lora in loras]
    commit = repository.root.name if repository.hub_id and repository.weights is None else None
    terms = repository.license()
    return Source(repository.name, commit, subfolder or None, variant, adapters, terms)


def open_requested(request: Request) -> Repository:
    """Open the folder, hub model or single file that --model names."""
    path = Path(request.model).expanduser()
    if not request.hub_only and (path.is_file() or path.suffix.lower() == ".safetensors"):
        with needing_all_packages():  # it imports diffusers, which a transformers model can skip
            from export_model.models.checkpoints import single_file

        return single_file.open_single_file(path, request.config)
    if request.config is not None:
        raise InputError("--config applies to a single .safetensors file.", "Drop it.")
    if request.hub_only:
        return open_hub_model(request.model, request.revision)
    return open_repository(request.model, request.revision)


def open_checkpoint(request: Request, component: str = "") -> Checkpoint:
    """Open the requested model. In a pipeline's folder, that is the subfolder `component`."""
    swapped = {"vae": request.vae, "controlnet": request.controlnet}.get(component)
    if swapped is not None:
        # A standalone VAE file has the architecture of the one that it replaces.
        is_file = component == "vae" and Path(swapped).expanduser().is_file()
        request = Request(
            request.kind, swapped, config=str(open_requested(request).root) if is_file else None
        )
    repository = open_requested(request)
    choices = [request.subfolder.strip("/")] if request.subfolder else [component, ""]
    subfolder = next((s for s in choices if (repository.root / s / "config.json").is_file()), None)
    if subfolder is None:
        models = sorted(path.parent.name for path in repository.root.glob("*/config.json"))
        raise InputError(
            f"{request.model} has no {Path(choices[0], 'config.json')}.",
            f"Choose one of its models with --subfolder: {', '.join(models)}."
            if models
            else "Give --model a hub id, or a folder written by save_pretrained().",
        )
    folder = repository.root / subfolder
    refuse_remote_code(repository.name, folder)
    unused_weights.refuse_quantization_config(
        repository.name, read_json(folder / "config.json"), folder
    )
    named = Path(subfolder).name or repository.name
    if component and re.fullmatch(rf"{component}_\d+", named):
        component = named  # such as text_encoder_2, which has its own part of a LoRA
    loras = loras_of(request, repository)
    if not request.in_pipeline:
        for lora in loras:
            lora.require_match([component or "model"], is_pipeline=False)
    return Checkpoint(repository, subfolder, request.variant, component, loras)


def loras_of(request: Request, repository: Repository) -> list[Lora]:
    if not request.loras:
        return []
    from export_model.models.checkpoints.lora import Lora  # peft takes seconds to import

    paths = (repository.root / name / "config.json" for name in ("unet", "transformer", ""))
    denoiser = next((read_json(path) for path in paths if path.is_file()), {})
    return [Lora(path, scale, denoiser) for path, scale in request.loras]


def config_text(model: Any) -> str:
    """Return a model's whole config as JSON, without local paths."""
    if hasattr(model, "to_json_string"):
        return portable_json(model.to_json_string())
    return portable_json(model.config.to_json_string(use_diff=False))
