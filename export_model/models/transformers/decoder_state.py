"""What a decoder keeps from one step to the next, as found by running it.

Besides keys and values, a layer may keep the last inputs of a convolution, or a recurrent state.
The graph always continues from such a state, which is zeros at the start of a text. PyTorch has a
path of its own for that start, and the reference takes it, so that validation compares the two.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers import cache_utils as caches

from export_model.errors import InputError, first_line
from export_model.exporters.spec import Tensors
from export_model.exporters.state.preserving import preserved
from export_model.inference.transformers import kv_cache
from export_model.models.transformers.encoder import parameter_names
from export_model.shapes.decoder import CONV, LOGITS, PAST, PRESENT, is_state, token_input

logger = logging.getLogger(__name__)
NO_CACHE_REMEDY = "For one pass with no cache, wrap the model in FILE.py:FACTORY."
STEP_ERRORS = (TypeError, ValueError, IndexError, RuntimeError, AttributeError)
_ATTENTION_LAYERS = {caches.DynamicLayer, caches.DynamicSlidingWindowLayer, caches.DummyLayer}
_STATE_LAYERS = {
    caches.LinearAttentionLayer,
    caches.LinearAttentionAndFullAttentionLayer,
    caches.LinearAttentionAndSlidingWindowAttentionLayer,
}
_PROBE_PROMPT, _PROBE_TOKEN = range(5), range(5, 6)


def require_known_cache(cls: type[PreTrainedModel], config: PreTrainedConfig) -> None:
    """Refuse a model with any other kind of state. This needs no weights."""
    names, is_remote = parameter_names(cls.forward), not cls.__module__.startswith("transformers.")
    if is_remote and "past_key_values" in names and "cache" not in names:
        raise InputError(
            f"{cls.__name__} was written for an older transformers: its forward takes "
            "past_key_values, and no cache.",
            f"Use a version of its code for the installed transformers. {NO_CACHE_REMEDY}",
        )
    has_cache = "cache" in names and cls._supports_default_dynamic_cache()
    known = _ATTENTION_LAYERS | (set() if config.is_encoder_decoder else _STATE_LAYERS)
    others = _layer_types(config) - known if has_cache else set()
    if others or not has_cache:
        state = f"a {min(other.__name__ for other in others)}" if others else "its own format"
        raise InputError(
            f"{cls.__name__} keeps its state in {state}. Only keys and values, and convolution and "
            "recurrent states, can be exported, and only from transformers' common cache.",
            NO_CACHE_REMEDY,
        )


def _layer_types(config: PreTrainedConfig) -> set[type]:
    return {type(layer) for layer in DynamicCache(config=config).layers}


@dataclass(frozen=True)
class StatelessStep:
    """Runs a decoder-only model's step, with its cache as plain tensors."""

    config: PreTrainedConfig
    conv_widths: Mapping[str, int] = field(default_factory=dict)
    """For each such output, how many of a convolution's last inputs it keeps."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> StatelessStep:
        """Find the `conv_widths` with which the model continues a text as with its own cache.

        transformers mostly keeps one input more than a convolution reads. Runtimes keep no more.
        """
        whole = cls(model.config)
        if not _layer_types(model.config) & _STATE_LAYERS:
            return whole
        try:
            with torch.no_grad(), preserved(model):
                cache = whole._empty_cache()
                _probe_step(model, cache, _PROBE_PROMPT)
                state = {name: x.clone() for name, x in whole._outputs(cache).items()}
                expected = _probe_step(model, cache, _PROBE_TOKEN)
        except STEP_ERRORS as error:
            cause = f"{type(model).__name__} cannot run a decoding step: {first_line(error)}"
            raise InputError(cause, NO_CACHE_REMEDY) from error
        widths = {name: max(1, x.shape[-1] - 1) for name, x in state.items() if CONV in name}
        for step in (cls(model.config, widths), whole):
            if step._continues(model, state, expected):
                return step
        raise InputError(
            f"{type(model).__name__} keeps part of its state outside its cache, so a graph could "
            "not pass that from one step to the next.",
            NO_CACHE_REMEDY,
        )

    def _continues(self, model: PreTrainedModel, state: Tensors, expected: torch.Tensor) -> bool:
        past = {name.replace(PRESENT, PAST): x for name, x in self._trimmed(state).items()}
        cache = kv_cache.fill(DynamicCache(), past, PAST, length=len(_PROBE_PROMPT))
        try:
            with torch.no_grad(), preserved(model):
                actual = _probe_step(model, cache, _PROBE_TOKEN)
        except STEP_ERRORS:
            logger.debug("The model cannot continue with %s", self.conv_widths, exc_info=True)
            return False
        actual, expected = actual.nan_to_num(), expected.nan_to_num()  # weights may be missing
        return bool((actual - expected).norm() <= 1e-4 * expected.norm())

    def call(self, model: PreTrainedModel, inputs: Tensors) -> Tensors:
        """Run a step on a graph's inputs, and return its outputs."""
        cache = self._cache(inputs)
        arguments = {name: tensor for name, tensor in inputs.items() if not is_state(name)}
        return {LOGITS: _logits(model, cache, arguments)} | self._outputs(cache)

    def _cache(self, inputs: Tensors) -> Cache:
        if not _layer_types(self.config) & _STATE_LAYERS:
            return kv_cache.fill(DynamicCache(), inputs, PAST)
        length = inputs["attention_mask"].shape[1] - inputs[token_input(inputs)].shape[1]
        states = (tensor for name, tensor in inputs.items() if is_state(name))
        if torch.compiler.is_compiling() or length or any(state.any() for state in states):
            return kv_cache.fill(DynamicCache(), inputs, PAST, length=length)
        return self._empty_cache()

    def _empty_cache(self) -> Cache:
        cache = DynamicCache(config=self.config)
        cache.layers = list(map(_without_window, cache.layers))
        return cache

    def _outputs(self, cache: Cache) -> Tensors:
        return self._trimmed(kv_cache.flatten(cache, PRESENT))

    def _trimmed(self, state: Tensors) -> Tensors:
        too_wide = {x: width for x, width in self.conv_widths.items() if state[x].shape[-1] > width}
        return {**state, **{name: state[name][..., -width:] for name, width in too_wide.items()}}


def _probe_step(model: PreTrainedModel, cache: Cache, positions: range) -> torch.Tensor:
    inputs = {"position_ids": torch.tensor([positions])}
    inputs["attention_mask"] = torch.ones(1, positions.stop, dtype=torch.int64)
    inputs["input_ids"] = inputs["position_ids"] + 3
    taken = {name: x for name, x in inputs.items() if name in parameter_names(model.forward)}
    return _logits(model, cache, taken)


def _logits(model: PreTrainedModel, cache: Cache, arguments: Tensors) -> torch.Tensor:
    has_keys = any(isinstance(layer, caches.DynamicLayer) for layer in cache.layers)
    if cache.layers and not has_keys:  # nothing reads the mask of the past, and Mamba refuses it
        length = arguments[token_input(arguments)].shape[1]
        arguments = {**arguments, "attention_mask": arguments["attention_mask"][:, -length:]}
    return model(**arguments, cache=cache, use_cache=True, return_dict=True).logits


def _without_window(layer: object) -> object:
    """Return an empty layer that keeps every position, as a graph's cache does."""
    if isinstance(layer, caches.LinearAttentionAndSlidingWindowAttentionLayer):
        return caches.LinearAttentionAndFullAttentionLayer(layer.number_of_states)
    return caches.DynamicLayer() if isinstance(layer, caches.DynamicSlidingWindowLayer) else layer
