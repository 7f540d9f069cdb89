"""The `forward` of an exported vision-language model: its vision, embedding and decoder graphs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils import ModelOutput

from export_model.errors import InputError
from export_model.inference.transformers import binding
from export_model.inference.transformers.decoder_step import NO_DEFAULT_POSITIONS, DecoderStep
from export_model.inference.transformers.image_inputs import single_images
from export_model.report import Port
from export_model.runtime.model import Model
from export_model.shapes.decoder import EMBEDS, TOKEN_TYPES
from export_model.shapes.vision_language import CAUSAL_TYPE_KEY, DEEPSTACK, FEATURES, GRID, PIXELS

_OTHER_MEDIA = ("pixel_values_videos", "input_features", "input_values")
_FOR_THE_DECODER = ("use_cache", "return_dict")


@dataclass
class ImageFeatures(ModelOutput):  # type: ignore[misc]
    """The result of `get_image_features`, with an entry for each image or tile."""

    pooler_output: list[torch.Tensor] | None = None
    deepstack_features: list[list[torch.Tensor]] | None = None


class ImageTextStep:
    """Turns a call's ids and images into embeddings, and hands those to a `DecoderStep`."""

    def __init__(self, step: DecoderStep, decoder: Model, embedding: Model, vision: Model) -> None:
        self._step, self._embedding, self._vision = step, embedding, vision
        self._ports = {port.name: port for port in decoder.inputs}

    def image_features(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Handle a call to `get_image_features`."""
        arguments = binding.bind_arguments(method, args, kwargs, self._vision.inputs)
        inputs = binding.bind_inputs(arguments, self._vision.inputs)
        if PIXELS not in inputs:
            raise InputError(f"The call has no {PIXELS}.", "Pass what the processor gives.")
        images = [binding.run(self._vision, image) for image in single_images(inputs)]
        outputs = ImageFeatures()
        outputs.pooler_output = [image[FEATURES] for image in images]
        if images and DEEPSTACK in images[0]:
            layers = zip(*(image[DEEPSTACK].unbind(1) for image in images), strict=True)
            outputs.deepstack_features = list(map(list, layers))
        return outputs.to_tuple() if kwargs.get("return_dict") is False else outputs

    def forward(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelOutput:
        """Handle a call to the model's `forward`."""
        model, inputs = method.__self__, binding.bind_arguments(method, args, kwargs, ())
        encoded = inputs.pop("mm_encoder_outputs", None) or {}
        if inputs.keys() & _OTHER_MEDIA or encoded.get("video") is not None:
            raise InputError("An export takes no video or audio.", "Pass only text and images.")
        if "input_ids" not in inputs or EMBEDS in inputs:
            raise InputError("The call has no ids for the embedding graph.", "Pass input_ids.")
        images = {x.name: inputs.pop(x.name) for x in self._vision.inputs if x.name in inputs}
        features = encoded.get("image")
        if PIXELS in images:
            features = model.base_model.get_image_features(**images)
        ids = inputs.pop("input_ids")
        inputs |= self._embeddings(ids, features, model.config)
        cache = inputs.get("cache", inputs.get("past_key_values"))
        types = {name: inputs.pop(name) for name in TOKEN_TYPES if name in inputs}
        if len(shape := self._ports["position_ids"].shape or []) == 3:
            if "position_ids" not in inputs:
                inputs |= _own_positions(model, ids, inputs, cache, images.get(GRID), types)
            if "position_ids" in inputs and inputs["position_ids"].ndim == 3:
                # `generate` puts the plain positions first, which only packed texts need.
                inputs["position_ids"] = inputs["position_ids"][-int(shape[0] or 0) :]
        for name in self._ports.keys() & TOKEN_TYPES:
            given = types.get(name, ids[:, :0])
            total = ids.shape[1] + (0 if cache is None else cache.get_seq_length())
            causal = getattr(model.config, CAUSAL_TYPE_KEY)
            inputs[name] = torch.nn.functional.pad(given, (0, total - given.shape[1]), value=causal)
        settings = {name: kwargs[name] for name in _FOR_THE_DECODER if name in kwargs}
        return self._step.forward(method, (), inputs | settings)

    def _embeddings(self, ids: torch.Tensor, features: Any, config: Any) -> dict[str, torch.Tensor]:
        inputs = {port.name: _empty(port) for port in self._embedding.inputs[1:]}
        if features is not None:
            inputs[FEATURES] = torch.cat(list(features.pooler_output))
            if DEEPSTACK in inputs:
                layers = [torch.cat(list(layer)) for layer in features.deepstack_features]
                inputs[DEEPSTACK] = torch.stack(layers, 1)
            places = int((ids == config.image_token_id).sum())
            if places != len(inputs[FEATURES]):
                raise InputError(
                    f"The text has {places:,} image tokens, and the images give "
                    f"{len(inputs[FEATURES]):,}.",
                    "Give the processor the text and the images in one call, with no truncation.",
                )
        return binding.run(self._embedding, {"input_ids": ids} | inputs)


def _empty(port: Port) -> torch.Tensor:
    return torch.zeros([size if isinstance(size, int) else 0 for size in port.shape or ()])


def _own_positions(
    model: Any,
    ids: torch.Tensor,
    inputs: dict[str, Any],
    cache: object,
    grid: torch.Tensor | None,
    types: dict[str, torch.Tensor],
) -> dict[str, torch.Tensor]:
    """Compute multimodal RoPE's positions as the model does. Without images, it gives none."""
    if not hasattr(model.base_model, "compute_3d_position_ids"):
        raise InputError(*NO_DEFAULT_POSITIONS)
    positions = model.base_model.compute_3d_position_ids(
        input_ids=ids,
        inputs_embeds=inputs[EMBEDS],
        image_grid_thw=grid,
        video_grid_thw=None,
        attention_mask=inputs.get("attention_mask"),
        cache=cache,
        **types,
    )
    return {} if positions is None else {"position_ids": positions[..., -ids.shape[1] :]}
