"""Loading one diffusers or transformers model from its files."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from export_model.errors import InputError, needing_all_packages
from export_model.exporters.mapped_weights import keeping_weights_mapped, weights_checksum
from export_model.exporters.spec import LazyModule, Tensors
from export_model.folder.checksums import checksum
from export_model.folder.layout import portable_json
from export_model.graph.analysis.prequantized import QuantizedMatrix
from export_model.logs import library_warnings
from export_model.models.checkpoints import load_errors, overlay, unused_weights, weight_files
from export_model.models.checkpoints.adapter import PeftAdapter
from export_model.models.checkpoints.hub import Repository, read_json
from export_model.models.checkpoints.quantized import reading
from export_model.models.checkpoints.quantized.base import CheckpointFormat
from export_model.models.checkpoints.weight_files import check_safetensors
from export_model.models.provenance import joined_licenses, provenance_of
from export_model.report import Source
from export_model.report.notes import add_note, collecting_notes
from export_model.tasks import TEXT_GENERATION

if TYPE_CHECKING:
    from export_model.models.checkpoints.lora import Lora

logger = logging.getLogger(__name__)


@dataclass
class Checkpoint:
    """One model's folder within a repository."""

    repository: Repository
    subfolder: str
    variant: str | None
    component: str = ""
    loras: Sequence[Lora] = ()
    own_adapter: PeftAdapter | None = None
    """The adapter that --model names. `repository` then has its base model."""
    added_adapters: Sequence[PeftAdapter] = ()
    """Those of --lora, for a transformers model."""
    quantization: CheckpointFormat | None = None
    has_remote_code: bool = False
    saved: Sequence[str] = ()
    """The names in the weight files, once they are loaded."""
    quantized_matrices: Sequence[QuantizedMatrix] = ()
    missing: Sequence[str] = ()
    """Weights that a transformers model has and its file lacks. `load` fills them with NaN."""
    requested_head: str | None = None
    """The task for which the user chose another class than the config names."""
    sha256: str | None = None
    """The hash of the weights that `load` gave, before any LoRA was merged."""
    _hashed_class: object = None
    _load_notes: Sequence[str] = ()
    _overlay: Path | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        return (self.own_adapter or self).repository.name

    @property
    def adapters(self) -> list[PeftAdapter]:
        return [*filter(None, [self.own_adapter]), *self.added_adapters]

    @property
    def parts(self) -> list[Checkpoint | PeftAdapter]:
        """All that has files, with the base model first."""
        return [self, *self.adapters]

    @property
    def trained_task(self) -> str | None:
        """The task that an adapter was trained for, where the base model's config may not say."""
        is_seq2seq = any(x.settings.get("task_type") == "SEQ_2_SEQ_LM" for x in self.adapters)
        takes_text = not any(self.folder.glob("*processor_config.json"))
        default = TEXT_GENERATION if is_seq2seq and takes_text else None
        return next((x.task for x in reversed(self.adapters) if x.task), default)

    @property
    def weights_folder(self) -> Path:
        return self.repository.root / self.subfolder

    @property
    def folder(self) -> Path:
        """Where the configs, the tokenizer and the processor are."""
        return self._overlay or self.weights_folder

    def make_overlay(self) -> None:
        """Make `folder` a temporary one, which describes the adapted and dequantized model."""
        folder = Path(tempfile.mkdtemp(prefix="export-model-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        overlay.copy_small_files([self.weights_folder, *(x.folder for x in self.adapters)], folder)
        config = reading.without_quantization(read_json(folder / "config.json"))
        for each in self.adapters:
            config = each.adapted_config(config)
        if any(each.task == "text-classification" for each in self.adapters):
            config = overlay.with_padding_token(config, folder)
        (folder / "config.json").write_text(json.dumps(config), "utf-8")
        self._overlay = folder

    def fetch(self, name: str) -> Path | None:
        """Fetch a further file of the model. An adapter's replaces that of the base model."""
        for part in reversed(self.parts):
            relative = Path(part.subfolder, name)
            part.repository.fetch([relative.as_posix()])
            if (part.repository.root / relative).is_file():
                return part.repository.root / relative
        return None

    @property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    @property
    def class_name(self) -> str:
        config = self.config
        return config.get("_class_name") or next(iter(config.get("architectures") or []), "")

    def source(self) -> Source:
        named, loras = self.own_adapter or self, self.loras or self.added_adapters
        source = provenance_of(named.repository, named.subfolder, self.variant, loras)
        source.has_remote_code = self.has_remote_code
        if named.repository is not self.repository:
            base = provenance_of(self.repository, None, None, ())
            source.base_model = "@".join(filter(None, [base.name, base.revision]))
        if self.adapters:
            source.license = joined_licenses([part.repository.license() for part in self.parts])
        return source

    def license_files(self) -> dict[str, bytes]:
        """Return the base model's licence and notices, and those of each adapter that differ."""
        files = self.repository.license_files()
        for number, each in enumerate(self.adapters, 1):
            own = each.repository.license_files().items()
            files |= {f"adapter-{number}-{x}": text for x, text in own if files.get(x) != text}
        return files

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
                if self.own_adapter is not None:  # how a merge rounds depends on the machine
                    both = self.sha256 + checksum(self.own_adapter.path)
                    self.sha256 = hashlib.sha256(both.encode()).hexdigest()
            for lora in self.loras:
                lora.merge_into(model, self.component)
            self._merge_adapters(model)
        return model

    def _merge_adapters(self, model: Any) -> None:
        if not self.adapters:
            return
        with needing_all_packages():  # peft takes seconds to import
            from export_model.models.checkpoints.adapter_merging import merge_adapter

        for each in self.adapters:
            merge_adapter(each, model)
        state = model.state_dict()
        self.missing = [name for name in self.missing if state[name].isnan().any()]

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

    def explaining_errors(self) -> contextlib.AbstractContextManager[None]:
        return load_errors.explaining(self.repository.name, self.folder)

    def _load_folder(self, cls: Any) -> Any:
        who, from_diffusers = self.repository.name, not hasattr(cls, "config_class")
        files = self._find_weights(from_diffusers)
        logger.debug("Loading %s from %s", cls.__name__, [path.name for path in files.paths])
        settings = {
            "output_loading_info": True,
            "ignore_mismatched_sizes": True,
            "torch_dtype" if from_diffusers else "dtype": torch.float32,
        }
        if self._overlay is not None:
            model, loading, saved = self._load_with_overlay(cls, files.read(), settings)
        else:
            if files.is_pickled:
                saved = weight_files.type_names(files.read())
            else:
                saved = {k: x for path in files.paths for k, x in check_safetensors(path).items()}
            unused_weights.refuse_quantized_tensors(who, saved)
            settings |= {"variant": files.variant, "use_safetensors": not files.is_pickled}
            if not from_diffusers:
                settings["config"] = self._transformers_config(cls)
            with self.explaining_errors(), library_warnings() as warnings:
                model, loading = cls.from_pretrained(self.folder, **settings)
            for text in warnings:
                if "will be ignored" in text:  # it builds the model without an unknown setting
                    add_note(f"diffusers warns: {text.partition(' Please')[0]}")
        self.saved = list(saved)
        unused_weights.refuse_integer_parameters(who, saved, model)
        load_errors.check_loading_info(who, model, loading, allow_missing=not from_diffusers)
        self.missing = sorted(loading["missing_keys"])
        for name, tensor in model.state_dict().items():
            if name in self.missing and tensor.is_floating_point():
                tensor.fill_(torch.nan)
        return model.eval()

    def _transformers_config(self, cls: Any) -> Any:
        from export_model.inference.transformers.remote_classes import without_hub_kernels

        with self.explaining_errors():
            config = without_hub_kernels(cls.config_class.from_pretrained(self.folder))
        text = config.get_text_config(decoder=True)
        if cls.can_generate() and getattr(text, "output_router_logits", False):
            text.output_router_logits = False  # they are for a loss in training
        return config

    def _load_with_overlay(
        self, cls: Any, tensors: Tensors, settings: dict[str, Any]
    ) -> tuple[Any, dict[str, Any], dict[str, str]]:
        """Return a transformers model, what it says of its loading, and the tensors' types.

        Given the weights' own folder, transformers would apply an adapter there without merging it,
        or ask for the library that quantized them.
        """
        who, dequantized, config = self.repository.name, None, self._transformers_config(cls)
        with self.explaining_errors():
            if cls.can_generate():
                settings = settings | {"generation_config": _generation_config(self.folder)}
            transposed = reading.transposed_weights(cls, config) if self.quantization else []
        if self.quantization is not None:
            dequantized = reading.dequantize(who, self.quantization, tensors, transposed)
            tensors, self.quantized_matrices = dequantized.tensors, dequantized.matrices
        saved = weight_files.type_names(tensors)
        unused_weights.refuse_quantized_tensors(who, saved)
        with self.explaining_errors():
            model, loading = cls.from_pretrained(
                None, config=config, state_dict=tensors, **settings
            )
        model.config.name_or_path = self.folder
        if dequantized is not None:
            unused = loading["unexpected_keys"]
            loading["unexpected_keys"] = [x for x in unused if not dequantized.is_zero_bias(x)]
        # An adapter may replace a head or an embedding by one with more labels or tokens.
        replaced = {x.replace(".base_layer.", ".") for y in self.adapters for x in y.tensors()}
        resized = [key for key in loading["mismatched_keys"] if key[0] in replaced]
        loading["missing_keys"] = [*loading["missing_keys"], *(key[0] for key in resized)]
        loading["mismatched_keys"] = [x for x in loading["mismatched_keys"] if x not in resized]
        return model, loading, saved

    def refuse_missing_weights(self, outputs: Callable[[], Tensors]) -> None:
        """Refuse a missing weight whose NaN reaches an output. Others are for training only."""
        with torch.no_grad():
            if self.missing and any(tensor.isnan().any() for tensor in outputs().values()):
                if self.requested_head is None and self.adapters:
                    raise InputError(
                        f"Neither {self.repository.name} nor its adapter has '{self.missing[0]}'.",
                        "If it was trained, add its module to peft's modules_to_save. Otherwise "
                        "save the whole model after merge_and_unload().",
                    )
                if self.requested_head is None:
                    how = f"'{self.missing[0]}' is missing."
                    raise load_errors.mismatch(self.repository.name, how)
                raise InputError(
                    f"{self.repository.name} has no trained head for {self.requested_head}: "
                    f"'{self.missing[0]}' is missing.",
                    "Leave out --task, or choose a model that was fine-tuned for it.",
                )

    def _find_weights(self, from_diffusers: bool) -> weight_files.WeightFiles:
        usual = weight_files.DIFFUSERS_FILES if from_diffusers else weight_files.TRANSFORMERS_FILES
        names = [
            *usual,
            *(reading.own_file_names(self.weights_folder) if self.quantization else ()),
        ]
        files = weight_files.find_weights(self.repository, self.subfolder, self.variant, names)
        if files is not None:
            return files
        wanted = f"'{self.variant}' " if self.variant else ""
        raise InputError(
            f"{self.repository.name} has no {wanted}weights in "
            f"{f'{self.subfolder}/' if self.subfolder else 'its top folder'}: neither "
            f"{' nor '.join(names)}.",
            "Save the model with save_pretrained()"
            + (", or choose another --variant." if self.variant else "."),
        )


def _generation_config(folder: Path) -> Any:
    """Read the settings for generating. An older checkpoint has them in its config.json."""
    from transformers import GenerationConfig

    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(read_json(folder / "config.json"))


def config_text(model: Any) -> str:
    """Return a model's whole config as JSON, without local paths."""
    if hasattr(model, "to_json_string"):
        return portable_json(model.to_json_string())
    return portable_json(model.config.to_json_string(use_diff=False))
