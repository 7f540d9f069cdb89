"""The layers with which sentence-transformers turns a text's tokens into one embedding."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from export_model.errors import InputError, first_line
from export_model.models.checkpoint import Checkpoint
from export_model.models.hub import check_safetensors, read_json

_Pool = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes [batch, sequence, width] states and their [batch, sequence, 1] mask."""


def _at(states: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """The state of the token that has the highest score."""
    return states.gather(1, scores.argmax(1, keepdim=True).expand(-1, 1, states.shape[2]))[:, 0]


def _places(mask: torch.Tensor) -> torch.Tensor:
    """1 for the first real token, 2 for the next, and 0 for padding."""
    return mask.cumsum(1) * mask


def _mean(states: torch.Tensor, weights: torch.Tensor, power: float = 1) -> torch.Tensor:
    total = weights.sum(1).clamp(min=1)
    return (states * weights).sum(1) / (total if power == 1 else total**power)


_POOLS: dict[str, tuple[str, _Pool]] = {
    "cls": ("cls_token", _at),
    "max": ("max_tokens", lambda x, mask: x.masked_fill(mask == 0, -torch.inf).amax(1)),
    "mean": ("mean_tokens", _mean),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, mask: _mean(x, mask, 0.5)),
    "weightedmean": ("weightedmean_tokens", lambda x, mask: _mean(x, _places(mask))),
    "lasttoken": ("lasttoken", lambda x, mask: _at(x * mask, _places(mask))),
}
"""By name, each with the name of its flag in older configs. Several are joined in this order."""


class Unsupported(Exception):
    """The checkpoint has a step that cannot go into the graph."""


class _Normalize(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(x, dim=-1)


class SentenceHead(torch.nn.Module):
    def __init__(self, modes: list[str], layers: list[torch.nn.Module]) -> None:
        super().__init__()
        self.modes, self.layers = modes, torch.nn.Sequential(*layers)

    def extra_repr(self) -> str:
        return ", ".join(self.modes)

    def forward(self, states: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        mask = attention_mask[..., None].to(states.dtype)
        return self.layers(torch.cat([_POOLS[mode][1](states, mask) for mode in self.modes], -1))


def is_sentence_model(checkpoint: Checkpoint) -> bool:
    return any(kind == "Pooling" for kind, _ in _steps(checkpoint))


def _steps(checkpoint: Checkpoint) -> list[tuple[str, Path]]:
    """Each one's class and folder."""
    path = checkpoint.folder / "modules.json"
    if not path.is_file():
        return []
    try:
        steps = [(x["type"], Path(x["path"])) for x in json.loads(path.read_bytes())]
        return [(kind.rpartition(".")[2], checkpoint.folder / place.name) for kind, place in steps]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not a list of sentence-transformers' modules.", "Download it again."
        ) from error


def load_head(checkpoint: Checkpoint) -> SentenceHead:
    (first, _), (second, pooling), *others = [*_steps(checkpoint), ("Dropout", Path())]
    if (first, second) != ("Transformer", "Pooling"):
        raise Unsupported(f"it starts with {first} and {second}")
    layers = [x for kind, folder in others for x in _layers(checkpoint, kind, folder)]
    return SentenceHead(_modes(_config(pooling)), layers).eval()


def _config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise Unsupported(f"{folder.name}/config.json is missing")
    return read_json(folder / "config.json")


def _modes(config: dict[str, Any]) -> list[str]:
    flagged = [name for name, (flag, _) in _POOLS.items() if config.get(f"pooling_mode_{flag}")]
    stated = config.get("pooling_mode") or flagged
    modes = [stated] if isinstance(stated, str) else list(stated)
    if not modes or not set(modes) <= _POOLS.keys():
        raise Unsupported(f"its pooling, {modes}, is unknown")
    if not config.get("include_prompt", True):
        raise Unsupported("its pooling leaves out the prompt, whose length a graph is not told")
    return modes


def _layers(checkpoint: Checkpoint, kind: str, folder: Path) -> list[torch.nn.Module]:
    if kind == "Dropout":
        return []
    if kind == "Normalize":
        return [_Normalize()]
    if kind == "LayerNorm":
        norm = torch.nn.LayerNorm(_config(folder)["dimension"])
        return [_loaded(checkpoint, folder, "norm", norm)]
    if kind != "Dense":
        raise Unsupported(f"its {kind} module is unknown")
    config = _config(folder)
    path, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    ends = {config.get(f"module_{end}_name") for end in ("input", "output")}
    is_plain = not config.get("use_residual") and ends <= {None, "sentence_embedding"}
    if not (is_plain and path.startswith("torch.nn") and hasattr(torch.nn, name)):
        raise Unsupported(f"{folder.name} is not a plain dense layer")
    sizes = config["in_features"], config["out_features"]
    linear = torch.nn.Linear(*sizes, config.get("bias", True))
    return [_loaded(checkpoint, folder, "linear", linear), getattr(torch.nn, name)()]


def _loaded(
    checkpoint: Checkpoint, folder: Path, name: str, layer: torch.nn.Module
) -> torch.nn.Module:
    path = folder / "model.safetensors"
    checkpoint.repository.fetch([path.relative_to(checkpoint.repository.root).as_posix()])
    if not path.is_file():
        raise Unsupported(f"{folder.name} has no safetensors file, and pickles are never loaded")
    check_safetensors(path)
    try:
        torch.nn.ModuleDict({name: layer}).load_state_dict(safetensors.torch.load_file(path))
    except RuntimeError as error:
        raise InputError(
            f"{path} does not match its config: {first_line(error)}", "Download it again."
        ) from error
    return layer


def text_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """How sentence-transformers prepares a text: `max_seq_length`, `do_lower_case`, `prompts`."""
    paths = (
        checkpoint.folder / name
        for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    return {key: x for path in paths if path.is_file() for key, x in read_json(path).items()}
