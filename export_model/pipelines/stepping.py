"""The `forward` of a model that writes text, on its graphs. transformers' `generate` calls it."""

from __future__ import annotations

from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from export_model.errors import InputError
from export_model.kinds import PAST, PRESENT
from export_model.pipelines import feeding, kv_cache
from export_model.pipelines.feeding import Graph
from export_model.runtime.model import Model

_OF_THE_DECODER = ("input_ids", "attention_mask", "position_ids")


class Stepper:
    def __init__(self, decoder: Model, encoder: Graph | None) -> None:
        self._decoder, self._encoder = decoder, encoder
        self._ports = {port.name: port for port in decoder.inputs}
        self._side = "" if encoder is None else "decoder"

    def forward(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = feeding.arguments(method, args, kwargs)
        cache, keep = given.pop("cache", None), given.pop("logits_to_keep", 0)
        cache = given.pop("past_key_values", cache)
        if self._encoder is None:
            own = cache = DynamicCache() if cache is None else cache
        else:
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache()) if cache is None else cache
            own, given = cache.self_attention_cache, self._for_decoder(given, cache)
        logits = self._step(given, own, isinstance(keep, int) and keep == 1)
        outputs = {"logits": logits[:, slice(-keep, None) if isinstance(keep, int) else keep]}
        if kwargs.get("use_cache") is not False:
            outputs["cache"] = cache
        return feeding.result(outputs, kwargs)

    def encode(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._encoded(feeding.arguments(method, args, kwargs))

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
        outputs = feeding.run(self._encoder, given)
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
        unknown = {x: given[x] for x in given if x.startswith("decoder_") or x == "labels"}
        return found | kv_cache.flat(cross, PAST, "encoder") | unknown

    def _step(self, given: dict[str, Any], cache: Any, last_only: bool) -> torch.Tensor:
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
            positions = given.get("position_ids", torch.arange(past, past + length))
            given["position_ids"] = positions.expand(batch, length)
        # With padding on the right, the last token is not at the last position.
        padded = "attention_mask" in given and not given["attention_mask"][:, -1].all()
        call = self._decoder.step if last_only and not padded else self._decoder
        outputs = feeding.as_tensors(call(feeding.feeds(given, self._decoder.inputs)))
        kv_cache.fill(cache, outputs, PRESENT, self._side)
        return outputs["logits"]
