"""Finding a model's weight files, and reading safetensors or a pickle that holds only tensors."""

from __future__ import annotations

import glob
import logging
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from huggingface_hub.errors import IncompleteSnapshotError

from export_model.errors import InputError, first_line, refuse_lfs_pointer
from export_model.models.checkpoints.hub import Repository, read_json

logger = logging.getLogger(__name__)
TRANSFORMERS_FILES = ("model.safetensors", "pytorch_model.bin")
DIFFUSERS_FILES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
_RESAVE = "If you trust it, load it yourself and save it again with save_pretrained()."


class WeightFiles(NamedTuple):
    variant: str | None
    paths: list[Path]
    is_pickled: bool

    def read(self) -> dict[str, torch.Tensor]:
        return {name: x for path in self.paths for name, x in read_tensors(path).items()}


def find_weights(
    repository: Repository, subfolder: str, variant: str | None, names: Sequence[str]
) -> WeightFiles | None:
    """Fetch the first of the files `names` that there is, or its shards."""
    folder, unreachable = repository.root / subfolder, None
    prefix = f"{subfolder}/" if subfolder else ""
    for name in names:
        stem, _, suffix = name.rpartition(".")
        for choice in [variant] if variant else [None, "fp16", "bf16"]:
            tag = f".{choice}" if choice else ""
            index, shards = folder / f"{name}.index{tag}.json", set[str]()
            if index.is_file():
                shards = set(map(str, read_json(index).get("weight_map", {}).values()))
            for group in (sorted(shards), [f"{stem}{tag}.{suffix}"]):
                try:
                    repository.fetch([prefix + glob.escape(file) for file in group])
                except InputError as error:  # another variant may be in the cache
                    if not isinstance(error.__cause__, IncompleteSnapshotError):
                        raise
                    logger.debug("%s cannot be fetched: %s", group, error.cause)
                    unreachable = unreachable or error
                    continue
                if any((folder / file).is_file() for file in group):
                    return WeightFiles(choice, [folder / file for file in group], suffix == "bin")
    if unreachable is not None:
        raise unreachable
    return None


def check_safetensors(path: Path) -> dict[str, str]:
    """Refuse a damaged file, and return the type of each tensor, such as "F32"."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.", "Check the path, or download it again.")
    refuse_lfs_pointer(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_slice(name).get_dtype() for name in names}
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is truncated, or is not a safetensors file ({first_line(error)}).",
            "Download it again.",
        ) from error


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Map a file's tensors into memory. Only PyTorch's oldest format is read whole."""
    if path.suffix == ".safetensors" or not path.is_file():
        check_safetensors(path)
        return safetensors.torch.load_file(path)
    refuse_lfs_pointer(path)
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle raises any class
        needed = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed:
            raise InputError(
                f"{path} is a pickle that needs {needed[1]}. Loading more than tensors could run "
                "code, so that is never done.",
                _RESAVE,
            ) from error
        logger.debug("%s cannot be loaded: %s", path, first_line(error))
        raise InputError(
            f"{path} is truncated, or is not a file of plain tensors from torch.save.",
            f"Download it again. {_RESAVE}",
        ) from error
    is_flat = isinstance(tensors, Mapping) and all(
        isinstance(name, str) and isinstance(x, torch.Tensor) for name, x in tensors.items()
    )
    if not is_flat:
        raise InputError(
            f"{path} holds something other than tensors by name, such as a trainer's state.",
            "Save the model with save_pretrained().",
        )
    return {name: x.detach() for name, x in tensors.items()}


def type_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Name each tensor's type as safetensors does, such as "F32" or "I8"."""

    def name_of(dtype: torch.dtype) -> str:
        if dtype == torch.bool:
            return "BOOL"
        is_float = dtype.is_floating_point or dtype.is_complex
        return f"{'F' if is_float else 'I' if dtype.is_signed else 'U'}{8 * dtype.itemsize}"

    return {name: name_of(tensor.dtype) for name, tensor in tensors.items()}
