"""Families for one step of text generation, with its cache as plain tensors.

The step is the model's own `forward`, and the cache's shapes come from running it once. The same
graph takes the prompt, with an empty past, and each later token.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from export_model.data import augmentation, synthetic
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError, first_line
from export_model.exporters.spec import LazyModule, Tensors
from export_model.exporters.state.preserving import preserved
from export_model.inference.tensors import as_tensors
from export_model.inference.transformers import decoder_step, kv_cache
from export_model.models.checkpoint import Checkpoint
from export_model.models.family import BATCH, Axis, Family, ModelCall
from export_model.models.transformers import encoder, preprocessing
from export_model.models.transformers.decoder_state import (
    NO_CACHE_REMEDY,
    STEP_ERRORS,
    StatelessStep,
)
from export_model.models.transformers.decoder_tokens import DecoderTokenizer, TokenSampler
from export_model.models.transformers.encoder import parameter_names
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import (
    LOGITS,
    PAST,
    PRESENT,
    at_start,
    is_fixed_state,
    is_state,
    usual_positions,
)

logger = logging.getLogger(__name__)
_TOTAL = "past + sequence"
_ENCODER_SEQUENCE = "encoder_sequence"
_ENCODER_MASK = "encoder_attention_mask"


def position_rule(model: PreTrainedModel) -> str:
    """Find the position_ids that a decoder-only model assumes when it gets none.

    Returns a key of `decoder_step.POSITION_RULES`, or "own" if none gives the same logits.
    """
    ids, mask = torch.arange(3, 8)[None], torch.tensor([[0, 0, 1, 1, 1]])

    def logits(**positions: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), preserved(model):
            return model(input_ids=ids, attention_mask=mask, **positions).logits[:, 2:]

    expected = logits()
    for name, rule in decoder_step.POSITION_RULES.items():
        if torch.equal(logits(position_ids=rule(mask)), expected):
            return name
    logger.debug("No known rule gives the model's default position_ids")
    return "own"


def decoder_only(checkpoint: Checkpoint, module: LazyModule, start: int | None = None) -> Family:
    """Return the family of a decoder-only model's step. Any `start` token begins each sample."""
    call = StatelessStep.of(module.get()).call
    return _step_family(checkpoint, module, call, parameter_names(module.get().forward), start)


def _encode(model: PreTrainedModel, inputs: Tensors) -> Tensors:
    """Run the encoder, and compute the cross-attention keys and values, which never change."""
    encoded = model.get_encoder()(**inputs, return_dict=True)
    states, cache = encoded[0], EncoderDecoderCache(DynamicCache(), DynamicCache())
    # Of this step, only what the cache receives is used. The rest is pruned from the graph.
    start = torch.zeros_like(states[:, :1, 0], dtype=torch.int64)
    model(encoder_outputs=encoded, decoder_input_ids=start, cache=cache, use_cache=True)
    cross = kv_cache.flatten(cache.cross_attention_cache, PRESENT, "encoder")
    return {"last_hidden_state": states} | cross


def decoder_and_encoder(checkpoint: Checkpoint, module: LazyModule) -> tuple[Family, Family]:
    """Return the families of an encoder-decoder model's step, and of its encoder."""
    part = module.get().get_encoder()
    encoding = encoder.family_of(checkpoint, module, _encode, part, parameter_names(part.forward))
    encoding.variant, encoding.max_saved_samples = "encoder", 1
    typical = {name: axis.natural for name, axis in encoding.axes.items()}
    probe = encoding.draw(preprocessing.probe_context(typical))
    _, length, width = _run(module, _encode, probe)["last_hidden_state"].shape
    is_text = "input_ids" in probe

    def draw_encoded(context: SampleContext) -> Arrays:
        wanted = context.sizes[_ENCODER_SEQUENCE]
        sizes = typical | {"batch": context.sizes["batch"]}
        if is_text:
            sizes["sequence"] = wanted
        inputs = encoding.draw(dataclasses.replace(context, sizes=sizes))
        cross = _as_past(_run(module, _encode, inputs))
        shapes = {name: (*x.shape[:2], wanted, x.shape[3]) for name, x in cross.items()}
        is_masked = is_text and "attention_mask" in inputs
        mask = {_ENCODER_MASK: inputs["attention_mask"]} if is_masked else {}
        return mask | augmentation.resized(cross, shapes)

    def call(model: PreTrainedModel, inputs: Tensors) -> Tensors:
        cache = kv_cache.fill(DynamicCache(), inputs, PAST, "decoder")
        cross = kv_cache.fill(DynamicCache(), inputs, PAST, "encoder")
        batch, _, positions, _ = cross.layers[0].keys.shape
        # The decoder needs only its shape. If it read the values, the NaN would show.
        states = torch.full((batch, positions, width), torch.nan)
        arguments = {
            "attention_mask" if name == _ENCODER_MASK else f"decoder_{name}": tensor
            for name, tensor in inputs.items()
            if not is_state(name)
        }
        outputs = model(
            **arguments,
            encoder_outputs=BaseModelOutput(states),
            cache=EncoderDecoderCache(cache, cross),
            use_cache=True,
            return_dict=True,
        )
        return {LOGITS: outputs.logits} | kv_cache.flatten(cache, PRESENT, "decoder")

    if is_text:
        axis = dataclasses.replace(encoding.axes["sequence"], natural=min(64, typical["sequence"]))
    elif all(x.traced == x.other for name, x in encoding.axes.items() if name != "batch"):
        axis = Axis(length, length, length)
    else:
        axis = Axis(length, 19, 26)
    names = parameter_names(module.get().forward)
    parameters = [name.removeprefix("decoder_") for name in names if name.startswith("decoder_")]
    start = module.get().generation_config.decoder_start_token_id
    return _step_family(checkpoint, module, call, parameters, start, axis, draw_encoded), encoding


def _step_family(
    checkpoint: Checkpoint,
    module: LazyModule,
    call: ModelCall,
    parameters: list[str],
    start_token: int | None,
    encoder_axis: Axis | None = None,
    draw_encoded: Callable[[SampleContext], Arrays] = lambda context: {},
) -> Family:
    """Return a step's family. `draw_encoded` makes the inputs that come from an encoder."""
    tokenizer = preprocessing.saved_tokenizer(checkpoint.folder)
    vocab_size = module.get().config.get_text_config(decoder=True).vocab_size
    tokens = TokenSampler(tokenizer, vocab_size, start_token)
    limit = preprocessing.context_length(module.get().config)
    half = (limit or preprocessing.UNLIMITED) // 2
    axes = {
        "batch": BATCH,
        "sequence": Axis(min(64, half), min(5, half - 1), min(8, half), limit=limit),
        "past": Axis(0, min(7, half - 2), min(14, half - 1), limit=limit and limit - 1),
    }
    if encoder_axis is not None:
        axes[_ENCODER_SEQUENCE] = encoder_axis

    def token_inputs(ids: np.ndarray, mask: np.ndarray, start: int, end: int) -> Arrays:
        inputs = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
        inputs["position_ids"] = usual_positions(mask)[:, start:end]
        return {name: array for name, array in inputs.items() if name in parameters}

    def prefill(inputs: Arrays) -> Arrays:
        # Only the cache is needed, and a long text's logits can take gigabytes.
        last: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        outputs = _run(module, lambda model, tensors: call(model, tensors | last), inputs)
        if len(outputs) == 1 or (np.isnan(outputs[LOGITS]).any() and not checkpoint.missing):
            raise InputError(
                f"{type(module.get()).__name__} does not generate from a cache of keys and values.",
                f"Choose another --task. {NO_CACHE_REMEDY}",
            )
        return _as_past(outputs)

    def draw(context: SampleContext) -> Arrays:
        past, total = context.sizes["past"], context.sizes["past"] + context.sizes["sequence"]
        ids, mask = tokens.draw(context, total, "attention_mask" in parameters)
        encoded = draw_encoded(context)
        if past:
            cache = prefill(token_inputs(ids, mask, 0, past) | encoded)
            cache = {
                name: x if is_fixed_state(name) else x[:, :, :past] for name, x in cache.items()
            }
        else:  # the example, which has a past, gives the shapes
            cache = {x: at_start(x, example[x], len(ids)) for x in filter(is_state, example)}
        return token_inputs(ids, mask, past, ids.shape[1]) | cache | encoded

    example: Arrays = draw(preprocessing.probe_context({x: axes[x].traced for x in axes}))
    input_axes = {name: {0: "batch"} | _sequence_axis(name) for name in example}
    growing = [name for name in example if input_axes[name].get(2) == "past"]
    output_axes = {name.replace(PAST, PRESENT): {0: "batch", 2: _TOTAL} for name in growing}
    output_axes |= {x.replace(PAST, PRESENT): {0: "batch"} for x in filter(is_fixed_state, example)}
    family = Family(checkpoint, module, call, axes, input_axes, draw, output_axes, variant="step")
    family.max_saved_samples = 2 if encoder_axis is None else 1
    family.corpus_for = synthetic.paragraphs_for
    if tokenizer is not None and encoder_axis is None:
        family.tokenizer = DecoderTokenizer(tokenizer, vocab_size, start_token)
    family.conditions = [f"{_TOTAL} <= {limit}"] if limit else []
    family.test_sizes = [
        {"batch": 1, "sequence": min(12, half), "past": 0},
        {"batch": 2 if encoder_axis is None else 1, "sequence": 1, "past": min(20, half)},
        {"batch": 3, "sequence": min(9, half), "past": 0},
        {"batch": 2, "sequence": 1, "past": min(300, half)},
    ]
    return family


def _sequence_axis(input_name: str) -> dict[int, str]:
    if is_fixed_state(input_name):
        return {}
    if is_state(input_name):
        return {2: _ENCODER_SEQUENCE if ".encoder." in input_name else "past"}
    masks = {"attention_mask": _TOTAL, _ENCODER_MASK: _ENCODER_SEQUENCE}
    return {1: masks.get(input_name, "sequence")}


def _as_past(outputs: Arrays) -> Arrays:
    return {name.replace(PRESENT, PAST): x for name, x in outputs.items() if PRESENT in name}


def _run(module: LazyModule, call: ModelCall, inputs: Arrays) -> Arrays:
    model = module.get()
    try:
        with torch.no_grad(), preserved(model):
            return {name: x.numpy() for name, x in call(model, as_tensors(inputs)).items()}
    except STEP_ERRORS as error:
        raise InputError(
            f"{type(model).__name__} cannot run a decoding step on {', '.join(list(inputs)[:3])}: "
            f"{first_line(error)}",
            NO_CACHE_REMEDY,
        ) from error
