"""The modules with which sentence-transformers turns a text's token embeddings into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from export_model.exporters import torch_internals
from export_model.exporters.translations.math.reductions import LONGEST_PLAIN_SUM

TOKENS, SENTENCE, MASK = "token_embeddings", "sentence_embedding", "attention_mask"
Features = dict[str, torch.Tensor]
_Pool = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes [batch, sequence, width] states and their [batch, sequence, 1] places.

A place is 1 for the first real token, 2 for the next, and 0 for a token that is left out.
"""


def _at(states: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """The state of the first token that has the highest score."""
    return states.gather(1, scores.argmax(1, keepdim=True).expand(-1, 1, states.shape[2]))[:, 0]


def _mask(places: torch.Tensor) -> torch.Tensor:
    return places.clamp(max=1)


def _mean(states: torch.Tensor, weights: torch.Tensor, power: float = 1) -> torch.Tensor:
    # A sum that may be longer would take a second pass, to keep its digits.
    torch_internals.assume(states.shape[1] <= LONGEST_PLAIN_SUM)
    total = weights.sum(1).clamp(min=1)
    return (states * weights).sum(1) / (total if power == 1 else total**power)


POOLS: dict[str, tuple[str, _Pool]] = {
    "cls": ("cls_token", lambda x, places: _at(x, _mask(places))),
    "max": ("max_tokens", lambda x, places: x.masked_fill(places == 0, -torch.inf).amax(1)),
    "mean": ("mean_tokens", lambda x, places: _mean(x, _mask(places))),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda x, p: _mean(x, _mask(p), 0.5)),
    "weightedmean": ("weightedmean_tokens", _mean),
    "lasttoken": ("lasttoken", lambda x, places: _at(x * _mask(places), places)),
}
"""By name, each with the name of its flag in older configs. Several are joined in this order."""


class Pooling(torch.nn.Module):
    def __init__(self, modes: Sequence[str], skipped: int) -> None:
        """`skipped` is the number of tokens at the start, a prompt's, that are not pooled."""
        super().__init__()
        self.modes, self.skipped = list(modes), skipped

    def extra_repr(self) -> str:
        return f"{self.modes}, skipped={self.skipped}"

    def forward(self, features: Features) -> Features:
        states, mask = features[TOKENS], features[MASK][..., None]
        places = mask
        if self.skipped or {"weightedmean", "lasttoken"} & set(self.modes):
            places = mask.cumsum(1) * mask
        if self.skipped:
            places = places * (places > self.skipped)
        pooled = [POOLS[mode][1](states, places.to(states.dtype)) for mode in self.modes]
        return features | {SENTENCE: torch.cat(pooled, -1)}


class OnFeature(torch.nn.Module):
    """Applies a layer to one of the features, and stores the result as one."""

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
    def __init__(self, linear: torch.nn.Linear, activation: torch.nn.Module, adds: bool) -> None:
        """With `adds`, the input is added to the result, through a projection if it must be."""
        super().__init__()
        self.linear, self.activation_function = linear, activation
        self.residual: torch.nn.Module | None = torch.nn.Identity() if adds else None
        if adds and linear.in_features != linear.out_features:
            self.residual = torch.nn.Linear(linear.in_features, linear.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.activation_function(self.linear(x))
        return result if self.residual is None else result + self.residual(x)


class SentenceHead(torch.nn.Module):
    def __init__(self, layers: Sequence[torch.nn.Module], width: int | None) -> None:
        """The embedding is cut to `width` values, after any normalization."""
        super().__init__()
        self.layers, self.width = torch.nn.Sequential(*layers), width

    def extra_repr(self) -> str:
        return f"width={self.width}"

    def forward(self, states: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        embedding: torch.Tensor = self.layers({TOKENS: states, MASK: attention_mask})[SENTENCE]
        return embedding if self.width is None else embedding[..., : self.width]
