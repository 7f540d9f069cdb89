"""Cutting a vision-language model's own `forward` into three parts.

    vision     get_image_features(pixels)
    embedding  forward(ids, features), as far as what it calls its language model with
    decoder    forward(mask, positions, cache), whose language model is given those embeddings

So the decoder has the masks that the whole model makes, such as Gemma 3's among image tokens.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils import ModelOutput

from export_model.exporters.patches import images
from export_model.exporters.patches.builtin_functions import patched
from export_model.exporters.spec import Tensors
from export_model.shapes.decoder import EMBEDS
from export_model.shapes.vision_language import DEEPSTACK, FEATURES, GRID, PIXELS

TEXT_ONLY_REMEDY = "Use --task text-generation for its text model alone."
DEEPSTACK_EMBEDS, _DEEPSTACK_MASK = "deepstack_visual_embeds", "visual_pos_masks"
"""What a language model adds to the image tokens after its first layers, and where those are."""


def language_model_arguments(model: PreTrainedModel, run: Callable[[], object]) -> dict[str, Any]:
    """Run the model without its language model, and return what that one is called with."""
    arguments: dict[str, Any] = {}

    def skip(*_: object, **kwargs: Any) -> ModelOutput:
        arguments.update(kwargs)
        # This class has the fields of a dense model's result too.
        return MoeModelOutputWithPast(last_hidden_state=kwargs[EMBEDS][:, :1])

    with patched([(vars(model.get_decoder()), "forward", skip)]):
        run()
    return arguments


def image_features(model: PreTrainedModel, inputs: Tensors) -> Tensors:
    """Run the vision tower and its projection on one image."""
    with images.one_image(
        model.get_encoder("image"), inputs[PIXELS], inputs.get(GRID)
    ) as precomputed:
        outputs = model.base_model.get_image_features(**inputs, **precomputed, return_dict=True)
    features = {FEATURES: _tokens(outputs.pooler_output)}
    if layers := outputs.get(DEEPSTACK):
        features[DEEPSTACK] = torch.stack([_tokens(layer) for layer in layers], 1)
    return features


def _tokens(features: Any) -> torch.Tensor:
    """Join a tensor's or a list's features as [tokens, width]."""
    parts = [features] if isinstance(features, torch.Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])


def embed(model: PreTrainedModel, inputs: Tensors, takes_list: bool) -> Tensors:
    """Return the language model's inputs for each token. `takes_list` is the features' form."""
    ids, features, encoded = inputs["input_ids"], inputs[FEATURES], {}
    if images.is_traced(ids) or len(features):
        outputs: dict[str, object] = {"pooler_output": [features] if takes_list else features[None]}
        if DEEPSTACK in inputs:
            outputs[DEEPSTACK] = [[layer] for layer in inputs[DEEPSTACK].unbind(1)]
        encoded = {"image": ModelOutput(**outputs)}
    with images.any_number_of_features(model, ids):
        arguments = language_model_arguments(
            model, lambda: model(input_ids=ids, mm_encoder_outputs=encoded, use_cache=False)
        )
        return embeddings_in(arguments, inputs[DEEPSTACK].shape[1] if DEEPSTACK in inputs else 0)


def embeddings_in(arguments: Mapping[str, Any], deepstack_layers: int) -> Tensors:
    """Pick the embeddings among a language model's arguments, each as [batch, sequence, ...]."""
    embeddings = {EMBEDS: arguments[EMBEDS]} | {
        name: x
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor) and x.is_floating_point() and name != "attention_mask"
    }
    if deepstack_layers:
        zeros = torch.zeros_like(arguments[EMBEDS])
        layers = [
            zeros.masked_scatter(arguments[_DEEPSTACK_MASK][..., None], features)
            for features in arguments.get(DEEPSTACK_EMBEDS) or ()
        ]
        embeddings[DEEPSTACK_EMBEDS] = torch.stack(layers or [zeros] * deepstack_layers, 2)
    return embeddings


def given_embeddings(
    model: PreTrainedModel, embeddings: Tensors
) -> contextlib.AbstractContextManager[object]:
    """Give the language model these embeddings, in place of those that the model computes."""
    replaced: dict[str, Any] = dict(embeddings)
    if DEEPSTACK_EMBEDS in embeddings:  # they are zero for text, so all tokens can have them added
        layers = embeddings[DEEPSTACK_EMBEDS]
        replaced[DEEPSTACK_EMBEDS] = layers.flatten(0, 1).unbind(1)
        replaced[_DEEPSTACK_MASK] = torch.ones(layers.shape[:2], dtype=torch.bool)
    return model.get_decoder().register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | replaced), with_kwargs=True
    )


def as_first_step(model: PreTrainedModel) -> contextlib.AbstractContextManager[object]:
    """Make the cache look unused, since PaliGemma reads its token types only then.

    The graph has no first step of its own. Later ones are given types that have no effect.
    """

    def edit(_: object, args: object, kwargs: dict[str, Any]) -> None:
        cls = type(kwargs["cache"])
        kwargs["cache"].__class__ = type(cls.__name__, (cls,), {"is_initialized": False})

    return model.register_forward_pre_hook(edit, with_kwargs=True)
