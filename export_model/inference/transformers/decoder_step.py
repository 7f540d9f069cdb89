"""The `forward` of an exported text generation model, which transformers' `generate` calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import threadpoolctl
import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from export_model.errors import InputError
from export_model.inference.transformers import binding, kv_cache
from export_model.providers.lookup import provider_named
from export_model.runtime.decoder import CANNOT_CROP, Decoder
from export_model.runtime.model import Model
from export_model.shapes.decoder import CONV, PAST, PRESENT, shape_at_start, token_input

POSITION_RULE_KEY = "default_position_ids"
"""The key in an export's config.json that names the model's rule, unless that is "index"."""
POSITION_RULES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "index": lambda mask: torch.arange(mask.shape[1]).expand(mask.shape),
    "mask": lambda mask: (mask.long().cumsum(1) - 1).clamp(min=0),
}
"""Ways to derive position_ids from the attention mask. Most models count padding; OPT does not."""
_DECODER_INPUTS = ("input_ids", "attention_mask", "position_ids")
_ENCODER_INPUTS = (
    *("input_ids", "inputs_embeds", "attention_mask", "token_type_ids"),
    *("input_features", "input_values", "pixel_values", "pixel_mask"),
)
NO_DEFAULT_POSITIONS = (
    "This model has its own default for position_ids, which the graph lacks.",
    "Pass position_ids, as generate() does.",
)


class DecoderStep:
    """Runs one decoding step on the graphs, and hands its state to transformers' own cache."""

    def __init__(self, decoder: Model, encoder: Model | None) -> None:
        self._decoder, self._encoder = Decoder(decoder), encoder
        self._ports = {port.name: port for port in decoder.inputs}
        self._side = "" if encoder is None else "decoder"

    def forward(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
        """Handle a call to the model's `forward`."""
        config = method.__self__.config
        inputs = binding.bind_arguments(method, args, kwargs, self._decoder.step_inputs)
        cache, keep = inputs.pop("cache", None), inputs.pop("logits_to_keep", 0)
        cache = inputs.pop("past_key_values", cache)
        uses_cache = kwargs.get("use_cache")
        if uses_cache is None:
            uses_cache = getattr(config.get_text_config(decoder=True), "use_cache", True)
        if cache is None and not uses_cache:
            _refuse_packed_sequences(inputs, "" if self._encoder is None else "decoder_")
        if self._encoder is None:
            self_cache = cache = DynamicCache() if cache is None else cache
        else:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if cache is None else cache
            self_cache, inputs = cache.self_attention_cache, self._decoder_inputs(inputs, cache)
        self._add_missing_inputs(inputs, self_cache, getattr(config, POSITION_RULE_KEY, "index"))
        resident = kv_cache.resident_of(self_cache, self._side)
        ports = self._decoder.step_inputs
        if resident is None:
            inputs |= self._past(self_cache, len(inputs[token_input(self._ports)]))
            ports = self._decoder.model.inputs
        # With padding on the right, the last token is not at the last position.
        is_padded = "attention_mask" in inputs and not inputs["attention_mask"][:, -1].all()
        last_only = isinstance(keep, int) and keep == 1 and not is_padded
        inputs = binding.bind_inputs(inputs, ports)
        logits, resident = self._decoder.step(inputs, resident, all_positions=not last_only)
        kv_cache.attach(self_cache, resident, self._side)
        kept = slice(-keep, None) if isinstance(keep, int) else keep
        outputs = {"logits": torch.from_numpy(logits)[:, kept].float()}
        if kwargs.get("use_cache") is not False:
            outputs["cache"] = cache
        return binding.model_output(outputs, kwargs)

    def generate(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Handle a call to `generate`, with this thread's PyTorch ops on one thread.

        After each small op on the logits, PyTorch's threads spin on the cores that the graph needs.
        """
        assistant = kwargs.get("assistant_model")
        if provider_named(self._decoder.model.provider).device or assistant is not None:
            return method(*args, **kwargs)
        torch.get_num_threads()  # a thread's first call would undo the limit
        with _openmp().limit(limits=1):
            return method(*args, **kwargs)

    def encode(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
        """Handle a call to the encoder's `forward`."""
        assert self._encoder is not None
        return self._run_encoder(binding.bind_arguments(method, args, kwargs, self._encoder.inputs))

    def _run_encoder(self, inputs: dict[str, Any]) -> ModelOutput:
        """Return the states and the cross-attention cache. `generate` repeats both for beams."""
        assert self._encoder is not None
        if "encoder_attention_mask" not in self._ports:
            # An encoder of one fixed length, such as Whisper's, takes its padding as silence.
            mask, cross = inputs.pop("attention_mask", None), self._ports[f"{PAST}.0.encoder.key"]
            if mask is not None and not mask.all() and not isinstance((cross.shape or [])[2], int):
                raise InputError(
                    "This export's decoder takes no mask for padding in the encoder's input.",
                    "Pass inputs of different lengths one at a time.",
                )
        outputs = binding.run(self._encoder, inputs)
        encoded = BaseModelOutput(outputs.pop("last_hidden_state"))
        for name, tensor in outputs.items():
            encoded[name] = tensor
        return encoded

    def _decoder_inputs(self, arguments: dict[str, Any], cache: Cache) -> dict[str, Any]:
        """Translate an encoder-decoder model's arguments, and run the encoder if that is needed."""
        passed = [name for name in _DECODER_INPUTS if f"decoder_{name}" in arguments]
        inputs = {name: arguments.pop(f"decoder_{name}") for name in passed}
        encoded = arguments.pop("encoder_outputs", None)
        if encoded is None:
            encoded = self._run_encoder(dict(arguments))
        if not isinstance(encoded, dict) or f"{PRESENT}.0.encoder.key" not in encoded:
            raise InputError(
                "encoder_outputs did not come from this export's encoder.",
                "Pass what model.get_encoder() returns, whole, or pass the encoder's inputs.",
            )
        cross = kv_cache.fill(cache.cross_attention_cache, encoded, PRESENT, "encoder")
        if "encoder_attention_mask" in self._ports:
            no_padding = torch.ones(encoded["last_hidden_state"].shape[:2], dtype=torch.int64)
            inputs["encoder_attention_mask"] = arguments.get("attention_mask", no_padding)
        unknown = {name: arguments[name] for name in arguments if name not in _ENCODER_INPUTS}
        return inputs | kv_cache.flatten(cross, PAST, "encoder") | unknown

    def _add_missing_inputs(self, inputs: dict[str, Any], cache: Cache, position_rule: str) -> None:
        """Add the mask and positions that the model would assume."""
        if not isinstance(cache, DynamicCache):
            raise InputError(
                f"An export cannot use a {type(cache).__name__}.", "Leave out cache_implementation."
            )
        if self._decoder.spec.fixed and any(map(cache.is_recording_past, range(len(cache)))):
            raise InputError(*CANNOT_CROP)
        if (new := token_input(self._ports)) not in inputs:
            raise InputError("The call has no tokens for the decoder.", "Pass their ids.")
        (batch, length), past = inputs[new].shape[:2], int(cache.get_seq_length())
        mask = inputs.get("attention_mask", torch.ones(batch, past + length, dtype=torch.int64))
        if not self._decoder.spec.growing:  # Mamba's mask may cover only the new tokens
            mask = torch.nn.functional.pad(mask, (past + length - mask.shape[1], 0), value=1)
        if "attention_mask" in self._ports:
            inputs["attention_mask"] = mask
        if "position_ids" in self._ports:
            if "position_ids" not in inputs:
                if position_rule not in POSITION_RULES:
                    raise InputError(*NO_DEFAULT_POSITIONS)
                inputs["position_ids"] = POSITION_RULES[position_rule](mask)[:, past:]
            axes = (self._ports["position_ids"].shape or [])[:-2]  # multimodal RoPE has several
            if not axes and inputs["position_ids"].ndim == 3:
                inputs["position_ids"] = _text_positions(inputs["position_ids"])
            inputs["position_ids"] = inputs["position_ids"].expand(*axes, batch, length)

    def _past(self, cache: Cache, batch: int) -> dict[str, torch.Tensor]:
        """Return the tensors of a cache that is on the host, or empty ones to start a text."""
        shapes = {
            name: shape_at_start(name, self._ports[name].shape or (), batch)
            for name in self._decoder.spec.state
        }
        if not cache.get_seq_length():
            return {name: torch.zeros(shape) for name, shape in shapes.items()}
        past = kv_cache.flatten(cache, PAST, self._side)
        for name in past.keys() & shapes.keys():
            if CONV in name:  # PyTorch keeps an older input too, which nothing reads
                past[name] = past[name][..., -shapes[name][-1] :]
        return past


@functools.cache
def _openmp() -> threadpoolctl.ThreadpoolController:
    """Return OpenMP's controller. Unlike `torch.set_num_threads`, it limits only this thread."""
    return threadpoolctl.ThreadpoolController().select(user_api="openmp")


def _text_positions(positions: torch.Tensor) -> torch.Tensor:
    """Reduce multimodal RoPE's positions to one axis. Without images, its three are equal."""
    if not (positions[-3:] == positions[-1]).all():
        raise InputError(
            "These position_ids differ between their axes, and this export has only a text model.",
            "Export with --task image-text-to-text.",
        )
    return positions[-1]


def _refuse_packed_sequences(inputs: dict[str, Any], prefix: str) -> None:
    """Refuse a jump in positions, which starts a new text if there is no mask and no cache."""
    positions = inputs.get(f"{prefix}position_ids")
    if positions is None or f"{prefix}attention_mask" in inputs:
        return
    if (torch.as_tensor(positions).diff() != 1).any():
        raise InputError(
            "These position_ids pack several texts into one row, which the graph would not keep "
            "apart.",
            "Give each text a row of its own, with an attention_mask.",
        )
