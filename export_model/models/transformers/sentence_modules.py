"""The modules with which sentence-transformers turns a text's token embeddings into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from export_model.exporters import torch_internals
from export_model.exporters.translations.math.reductions import LONGEST_PLAIN_SUM
from export_model.tasks import SENTENCE_EMBEDDING

TOKENS, SENTENCE, MASK = "token_embeddings", SENTENCE_EMBEDDING, "attention_mask"
Features = dict[str, torch.Tensor]
_Pool = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes [batch, sequence, width] states and their [batch, sequence, 1] positions.

A position is 1 for the first real token, 2 for the next, and 0 for a token that is left out.
"""


def _at_argmax(states: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Return the state of the first token that has the highest score."""
    return states.gather(1, scores.argmax(1, keepdim=True).expand(-1, 1, states.shape[2]))[:, 0]


def _mask(positions: torch.Tensor) -> torch.Tensor:
    return positions.clamp(max=1)


def _mean(states: torch.Tensor, weights: torch.Tensor, power: float = 1) -> torch.Tensor:
    # A sum that may be longer would be exported in two passes, to keep its precision.
    torch_internals.assume(states.shape[1] <= LONGEST_PLAIN_SUM)
    total = weights.sum(1).clamp(min=1)
    return (states * weights).sum(1) / (total if power == 1 else total**power)


POOLING_MODES: dict[str, tuple[str, _Pool]] = {
    "cls": ("cls_token", lambda x, p: _at_argmax(x, _mask(p))),
    "max": ("max_tokens", lambda x, p: x.masked_fill(p == 0, -torch.inf).amax(1)),
    "mean": ("mean_tokens", lambda x, p: _mean(x, _mask(p))),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, p: _mean(x, _mask(p), 0.5)),
    "weightedmean": ("weightedmean_tokens", _mean),
    "lasttoken": ("lasttoken", lambda x, p: _at_argmax(x * _mask(p), p)),
}
"""Each mode's flag in older configs, and its function. Several are concatenated in this order."""


class Pooling(torch.nn.Module):
    """Pools token embeddings, without the first `skipped` tokens, which are a prompt's."""

    def __init__(self, modes: Sequence[str], skipped: int) -> None:
        super().__init__()
        self.modes, self.skipped = list(modes), skipped

    def extra_repr(self) -> str:
        return f"{self.modes}, skipped={self.skipped}"

    def forward(self, features: Features) -> Features:
        states, mask = features[TOKENS], features[MASK][..., None]
        positions = mask
        if self.skipped or {"weightedmean", "lasttoken"} & set(self.modes):
            positions = mask.cumsum(1) * mask
        if self.skipped:
            positions = positions * (positions > self.skipped)
        pooled = [POOLING_MODES[mode][1](states, positions.to(states.dtype)) for mode in self.modes]
        return features | {SENTENCE: torch.cat(pooled, -1)}


class OnFeature(torch.nn.Module):
    """Applies a layer to the feature `source`, and stores the result as `target`."""

    def __init__(self, layer: torch.nn.Module, source: str, target: str) -> None:
        super().__init__()
        self.layer, self.source, self.target = layer, source, target

    def extra_repr(self) -> str:
        return f"{self.source} to {self.target}"

    def forward(self, features: Features) -> Features:
        return features | {self.target: self.layer(features[self.source])}


class Normalize(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(x, dim=-1)


class Dense(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear, activation: torch.nn.Module, skip: bool) -> None:
        """Build the layer. With `skip`, it adds its input, through a projection if need be."""
        super().__init__()
        self.linear, self.activation_function = linear, activation
        self.residual: torch.nn.Module | None = torch.nn.Identity() if skip else None
        if skip and linear.in_features != linear.out_features:
            self.residual = torch.nn.Linear(linear.in_features, linear.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.activation_function(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class SentenceHead(torch.nn.Module):
    """Runs the modules after the transformer, and truncates the embedding to `width` values."""

    def __init__(self, layers: Sequence[torch.nn.Module], width: int | None) -> None:
        super().__init__()
        self.layers, self.width = torch.nn.Sequential(*layers), width

    def extra_repr(self) -> str:
        return f"width={self.width}"

    def forward(self, states: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        embedding: torch.Tensor = self.layers({TOKENS: states, MASK: attention_mask})[SENTENCE]
        return embedding if self.width is None else embedding[..., : self.width]
