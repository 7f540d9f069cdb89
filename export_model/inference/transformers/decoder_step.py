"""The `forward` of a model that writes text, on its graphs. transformers' `generate` calls it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from export_model.errors import InputError
from export_model.inference.transformers import binding, kv_cache
from export_model.inference.transformers.binding import Graph
from export_model.runtime.model import Model
from export_model.shapes.decoder import PAST, PRESENT

POSITIONS = "default_position_ids"
"""In an export's config.json, the model's rule for them, if that is not "index"."""
POSITION_RULES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "index": lambda mask: torch.arange(mask.shape[1]).expand(mask.shape),
    "mask": lambda mask: (mask.long().cumsum(1) - 1).clamp(min=0),
}
"""From the attention mask to the positions. OPT does not count padding, and most others do."""
_OF_THE_DECODER = ("input_ids", "attention_mask", "position_ids")
_OF_THE_ENCODER = (
    *("input_ids", "inputs_embeds", "attention_mask", "token_type_ids"),
    *("input_features", "input_values", "pixel_values", "pixel_mask"),
)


def _refuse_packed(given: dict[str, Any], prefix: str) -> None:
    """With no mask and no cache, transformers takes a jump in the positions to start a new text."""
    positions = given.get(f"{prefix}position_ids")
    if positions is None or f"{prefix}attention_mask" in given:
        return
    if (torch.as_tensor(positions).diff() != 1).any():
        raise InputError(
            "These position_ids pack several texts into one row, which the graph would not keep "
            "apart.",
            "Give each text a row of its own, with an attention_mask.",
        )


class Stepper:
    def __init__(self, decoder: Model, encoder: Graph | None) -> None:
        self._decoder, self._encoder = decoder, encoder
        self._ports = {port.name: port for port in decoder.inputs}
        self._side = "" if encoder is None else "decoder"

    def forward(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = binding.arguments(method, args, kwargs, self._decoder.inputs)
        cache, keep = given.pop("cache", None), given.pop("logits_to_keep", 0)
        cache = given.pop("past_key_values", cache)
        uses_cache = kwargs.get("use_cache")
        if uses_cache is None:
            config = method.__self__.config.get_text_config(decoder=True)
            uses_cache = getattr(config, "use_cache", True)
        if cache is None and not uses_cache:
            _refuse_packed(given, "" if self._encoder is None else "decoder_")
        if self._encoder is None:
            own = cache = DynamicCache() if cache is None else cache
        else:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if cache is None else cache
            own, given = cache.self_attention_cache, self._for_decoder(given, cache)
        rule = getattr(method.__self__.config, POSITIONS, "index")
        logits = self._step(given, own, isinstance(keep, int) and keep == 1, rule)
        outputs = {"logits": logits[:, slice(-keep, None) if isinstance(keep, int) else keep]}
        if kwargs.get("use_cache") is not False:
            outputs["cache"] = cache
        return binding.result(outputs, kwargs)

    def encode(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._encoder is not None
        return self._encoded(binding.arguments(method, args, kwargs, self._encoder.inputs))

    def _encoded(self, given: dict[str, Any]) -> Any:
        """Its keys and values go along as further entries, which `generate` repeats for beams."""
        assert self._encoder is not None
        if "encoder_attention_mask" not in self._ports:
            # An encoder of one fixed length, such as Whisper's, takes its padding as silence.
            mask, cross = given.pop("attention_mask", None), self._ports[f"{PAST}.0.encoder.key"]
            if mask is not None and not mask.all() and not isinstance((cross.shape or [])[2], int):
                raise InputError(
                    "This export's decoder cannot be told of padding in the encoder's input.",
                    "Pass inputs of different lengths one at a time.",
                )
        outputs = binding.run(self._encoder, given)
        encoded = BaseModelOutput(outputs.pop("last_hidden_state"))
        for name, tensor in outputs.items():
            encoded[name] = tensor
        return encoded

    def _for_decoder(self, given: dict[str, Any], cache: Any) -> dict[str, Any]:
        found = {x: given.pop(f"decoder_{x}") for x in _OF_THE_DECODER if f"decoder_{x}" in given}
        if (encoded := given.pop("encoder_outputs", None)) is None:
            encoded = self._encoded(dict(given))
        if not isinstance(encoded, dict) or f"{PRESENT}.0.encoder.key" not in encoded:
            raise InputError(
                "encoder_outputs did not come from this export's encoder.",
                "Pass what model.get_encoder() returns, whole, or pass the encoder's inputs.",
            )
        cross = kv_cache.fill(cache.cross_attention_cache, encoded, PRESENT, "encoder")
        if "encoder_attention_mask" in self._ports:
            everything = torch.ones(encoded["last_hidden_state"].shape[:2])
            found["encoder_attention_mask"] = given.get("attention_mask", everything)
        unknown = {x: given[x] for x in given if x not in _OF_THE_ENCODER}
        return found | kv_cache.flat(cross, PAST, "encoder") | unknown

    def _step(self, given: dict[str, Any], cache: Any, last_only: bool, rule: str) -> torch.Tensor:
        if not isinstance(cache, DynamicCache):
            raise InputError(
                f"An export cannot use a {type(cache).__name__}.", "Leave out cache_implementation."
            )
        if "input_ids" not in given:
            raise InputError("The call has no tokens for the decoder.", "Pass their ids.")
        (batch, length), past = given["input_ids"].shape, cache.get_seq_length()
        if past:
            given |= kv_cache.flat(cache, PAST, self._side)
        for name, port in self._ports.items():
            if name.startswith(PAST) and name not in given:
                heads, size = (x for x in port.shape or () if isinstance(x, int))
                given[name] = torch.zeros(batch, heads, 0, size)
        if "attention_mask" in self._ports:
            given.setdefault("attention_mask", torch.ones(batch, past + length, dtype=torch.int64))
        if "position_ids" in self._ports:
            if "position_ids" not in given:
                if rule not in POSITION_RULES:
                    raise InputError(
                        "This model numbers its tokens in its own way, which the graph does not.",
                        "Pass position_ids, as generate() does.",
                    )
                mask = given.get("attention_mask", torch.ones(batch, past + length))
                given["position_ids"] = POSITION_RULES[rule](mask)[:, past:]
            given["position_ids"] = given["position_ids"].expand(batch, length)
        # With padding on the right, the last token is not at the last position.
        padded = "attention_mask" in given and not given["attention_mask"][:, -1].all()
        call = self._decoder.step if last_only and not padded else self._decoder
        outputs = binding.as_tensors(call(binding.feeds(given, self._decoder.inputs)))
        kv_cache.fill(cache, outputs, PRESENT, self._side)
        return outputs["logits"]
