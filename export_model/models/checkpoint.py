"""Loading one diffusers or transformers model from safetensors, and refusing a faulty one."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch

from export_model.errors import InputError, first_line
from export_model.exporters.spec import OnDemand, Tensors
from export_model.graph.files import refuse_lfs_pointer
from export_model.kinds import Request
from export_model.models.hub import Repository, open_repository, read_json


@dataclass
class Checkpoint:
    """One model's folder within a repository."""

    repository: Repository
    subfolder: str
    variant: str | None
    missing: Sequence[str] = ()
    """Weights that a transformers model has and its file lacks. `load` fills them with NaN."""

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

    def require(self, kind: str, classes: Sequence[str]) -> None:
        if self.class_name not in classes:
            raise InputError(
                f"{self.repository.name} holds {self.class_name or 'a model of no stated class'}, "
                f"but {kind} takes {' or '.join(classes)}.",
                "Choose the KIND that fits it (see --help), or another --model.",
            )

    def on_demand(self, cls: Any, **options: Any) -> OnDemand[Any]:
        return OnDemand(lambda: self.load(cls, **options))

    def load(self, cls: Any, **options: Any) -> Any:
        """The model in fp32 and eval mode."""
        from_diffusers = cls.__module__.startswith("diffusers")
        variant = self._find_weights("diffusion_pytorch_model" if from_diffusers else "model")
        mismatch = f"The config.json of {self.repository.name} does not match its weights"
        remedy = "Use the config.json that was saved with these weights."
        try:
            model, loading = cls.from_pretrained(
                self.folder,
                variant=variant,
                use_safetensors=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **{"torch_dtype" if from_diffusers else "dtype": torch.float32},
                **options,
            )
        except (ValueError, RuntimeError, TypeError, KeyError, NotImplementedError) as error:
            raise InputError(f"{mismatch}: {first_line(error)}", remedy) from error
        faults = {
            "has another shape": [key[0] for key in loading["mismatched_keys"]],
            "is missing": loading["missing_keys"] if from_diffusers else [],
            # A transformers checkpoint often carries heads that its class does not use.
            "is not in the model": [
                k for k in loading["unexpected_keys"] if from_diffusers or _is_extra_layer(model, k)
            ],
        }
        for fault, keys in faults.items():
            if keys:
                more = f" (and {len(keys) - 1} more)" * (len(keys) > 1)
                raise InputError(f"{mismatch}: '{min(keys)}' {fault}{more}.", remedy)
        self.missing = sorted(loading["missing_keys"])
        for name, tensor in model.state_dict().items():
            if name in self.missing and tensor.is_floating_point():
                tensor.fill_(torch.nan)
        return model.eval()

    def refuse_missing_weights(self, outputs: Callable[[], Tensors]) -> None:
        """Some weights serve only in training, so refuse only if a missing one reaches an output."""
        with torch.no_grad():
            if self.missing and any(tensor.isnan().any() for tensor in outputs().values()):
                raise InputError(
                    f"The config.json of {self.repository.name} does not match its weights: '{self.missing[0]}' is missing.",
                    "Use the config.json that was saved with these weights.",
                )

    def _find_weights(self, stem: str) -> str | None:
        """Fetch and check the weight files. Returns their variant."""
        prefix = f"{self.subfolder}/" if self.subfolder else ""
        for variant in [self.variant] if self.variant else [None, "fp16", "bf16"]:
            tag = f".{variant}" if variant else ""
            patterns = [f"{stem}{tag}.safetensors", f"{stem}{tag}-*-of-?????.safetensors"]
            self.repository.fetch([prefix + pattern for pattern in patterns])
            files = [path for pattern in patterns for path in self.folder.glob(pattern)]
            index = self.folder / f"{stem}.safetensors.index{tag}.json"
            if files and index.is_file():
                files = [
                    self.folder / name
                    for name in set(read_json(index).get("weight_map", {}).values())
                ]
            for path in files:
                check_safetensors(path)
            if files:
                return variant
        wanted = f"'{self.variant}' " if self.variant else ""
        raise InputError(
            f"{self.repository.name} has no {wanted}safetensors weights in {prefix or 'its top folder'}.",
            "Pickled weights (.bin, .ckpt) are never loaded. Save the model with save_pretrained()"
            + (", or choose another --variant." if self.variant else "."),
        )


def _is_extra_layer(model: torch.nn.Module, key: str) -> bool:
    """Whether the weight belongs to a layer past the end of one of the model's lists."""
    match = re.match(r"(.+?)\.(\d+)\.", key)
    layers = dict(model.named_modules()).get(match[1]) if match else None
    return (
        match is not None
        and isinstance(layers, torch.nn.ModuleList)
        and int(match[2]) >= len(layers)
    )


def check_safetensors(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"There is no file {path}.", "Check the path, or download it again.")
    refuse_lfs_pointer(path)
    try:
        with safetensors.safe_open(path, "pt"):
            pass
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is truncated, or is not a safetensors file ({first_line(error)}).",
            "Download it again. Pickled weights are never loaded.",
        ) from error


def open_checkpoint(request: Request, component: str = "") -> Checkpoint:
    """The requested model. In a pipeline's folder, that is the subfolder `component`."""
    repository = open_repository(request.model, request.revision)
    for subfolder in [request.subfolder.strip("/")] if request.subfolder else [component, ""]:
        if (repository.root / subfolder / "config.json").is_file():
            return Checkpoint(repository, subfolder, request.variant)
    found = sorted(path.parent.name for path in repository.root.glob("*/config.json"))
    where = request.subfolder or component
    raise InputError(
        f"{request.model} has no {where + '/' if where else ''}config.json.",
        f"Choose one of its models with --subfolder: {', '.join(found)}."
        if found
        else "Give --model a hub id, or a folder written by save_pretrained().",
    )


def config_text(model: Any) -> str:
    """The model's whole config, without the path that it was loaded from."""
    holder = model if hasattr(model, "to_json_string") else model.config
    options = {} if holder is model else {"use_diff": False}

    def without_paths(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if not key.endswith("name_or_path")}

    config = json.loads(holder.to_json_string(**options), object_hook=without_paths)
    return json.dumps(config, indent=2, sort_keys=True) + "\n"
