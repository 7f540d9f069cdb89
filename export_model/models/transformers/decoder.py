"""One step of a model that writes text, with its cache of keys and values as plain tensors.

The step is the model's own `forward`, and the cache's shapes come from running it once. The same
graph takes the prompt, with an empty past, and each later token.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from export_model.data import augmentation, synthetic
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError, first_line
from export_model.exporters.spec import LazyModule, Tensors
from export_model.exporters.state.preserving import preserved
from export_model.exporters.tensors import as_tensors
from export_model.inference.transformers import decoder_step, kv_cache
from export_model.models.checkpoint import Checkpoint
from export_model.models.family import BATCH, Axis, Family
from export_model.models.transformers import encoder, preprocessing
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import PAST, PRESENT

_TOTAL = "past + sequence"
_ENCODED = "encoder_sequence"
_ENCODER_MASK = "encoder_attention_mask"
_NO_CACHE_REMEDY = "For one pass with no cache, wrap the model in FILE.py:FACTORY."
Call = Callable[[Any, Tensors], Tensors]


def refuse_other_caches(cls: Any, config: Any) -> None:
    """This needs no weights, and so is told at once."""
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    others = kinds - {DynamicLayer, DynamicSlidingWindowLayer}
    if others or "cache" not in encoder.accepted_by(cls.forward):
        state = f"a {min(each.__name__ for each in others)}" if others else "its own form"
        raise InputError(
            f"{cls.__name__} keeps its state in {state}. Only a cache of attention's keys and "
            "values can be exported.",
            _NO_CACHE_REMEDY,
        )


def most_tokens(config: Any) -> int | None:
    """Of the decoder."""
    config = config.get_text_config(decoder=True)
    names = ("max_target_positions", "max_position_embeddings", "max_seq_len")
    return next((x for name in names if (x := getattr(config, name, None) or 0) > 0), None)


def decoder_only(checkpoint: Checkpoint, module: LazyModule) -> Family:
    def call(model: Any, inputs: Tensors) -> Tensors:
        cache = kv_cache.from_inputs(inputs)
        given = {name: x for name, x in inputs.items() if not name.startswith(PAST)}
        logits = model(**given, cache=cache, use_cache=True, return_dict=True).logits
        return {"logits": logits} | kv_cache.flat(cache, PRESENT)

    return _steps(checkpoint, module, call, encoder.accepted_by(module.get().forward), lambda d: {})


def default_positions(model: Any) -> str:
    """The rule by which a decoder-only model numbers its tokens when it gets no position_ids.

    It is a key of `stepping.POSITION_RULES`, or "own" if none of those gives the same logits.
    """
    ids, mask = torch.arange(3, 8)[None], torch.tensor([[0, 0, 1, 1, 1]])

    def logits(**positions: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), preserved(model):
            return model(input_ids=ids, attention_mask=mask, **positions).logits[:, 2:]

    expected = logits()
    for name, rule in decoder_step.POSITION_RULES.items():
        if torch.equal(logits(position_ids=rule(mask)), expected):
            return name
    return "own"


def encoder_and_decoder(checkpoint: Checkpoint, module: LazyModule) -> tuple[Family, Family]:
    """The encoder also gives the decoder's keys and values of its output, which never change."""

    def encode(model: Any, inputs: Tensors) -> Tensors:
        encoded = model.get_encoder()(**inputs, return_dict=True)
        states, cache = encoded[0], EncoderDecoderCache(DynamicCache(), DynamicCache())
        # Of this step, only what the cache receives is used. The rest is pruned from the graph.
        start = torch.zeros_like(states[:, :1, 0], dtype=torch.int64)
        model(encoder_outputs=encoded, decoder_input_ids=start, cache=cache, use_cache=True)
        cross = kv_cache.flat(cache.cross_attention_cache, PRESENT, "encoder")
        return {"last_hidden_state": states} | cross

    part = module.get().get_encoder()
    first = encoder.family(checkpoint, module, encode, encoder.accepted_by(part.forward), part)
    first.variant, first.saved_checks = "encoder", 1
    natural = {name: axis.natural for name, axis in first.axes.items()}
    probe = first.draw(SampleContext(natural, np.random.default_rng(0), 0, False))
    _, length, width = _run(module, encode, probe)["last_hidden_state"].shape
    is_text = "input_ids" in probe

    def context(d: SampleContext) -> Arrays:
        sizes = natural | {"batch": d.sizes["batch"]}
        inputs = first.draw(
            dataclasses.replace(
                d, sizes=sizes | {"sequence": d.sizes[_ENCODED]} if is_text else sizes
            )
        )
        cross = _as_past(_run(module, encode, inputs))
        shapes = {name: (*x.shape[:2], d.sizes[_ENCODED], x.shape[3]) for name, x in cross.items()}
        masked = is_text and "attention_mask" in inputs
        mask = {_ENCODER_MASK: inputs["attention_mask"]} if masked else {}
        return mask | augmentation.resized(cross, shapes)

    def call(model: Any, inputs: Tensors) -> Tensors:
        own, cross = (kv_cache.from_inputs(inputs, side) for side in ("decoder", "encoder"))
        batch, _, places, _ = cross.layers[0].keys.shape
        # The decoder needs only its shape. If it read the values, the NaN would show.
        states = torch.full((batch, places, width), torch.nan)
        given = {
            "attention_mask" if name == _ENCODER_MASK else f"decoder_{name}": tensor
            for name, tensor in inputs.items()
            if not name.startswith(PAST)
        }
        outputs = model(
            **given,
            encoder_outputs=BaseModelOutput(states),
            cache=EncoderDecoderCache(own, cross),
            use_cache=True,
            return_dict=True,
        )
        return {"logits": outputs.logits} | kv_cache.flat(own, PRESENT, "decoder")

    if is_text:
        places = dataclasses.replace(first.axes["sequence"], natural=min(64, natural["sequence"]))
    elif all(axis.traced == axis.other for name, axis in first.axes.items() if name != "batch"):
        places = Axis(length, length, length)
    else:
        places = Axis(length, 19, 26)
    accepted = encoder.accepted_by(module.get().forward)
    own = [name.removeprefix("decoder_") for name in accepted if name.startswith("decoder_")]
    second = _steps(checkpoint, module, call, own, context, {_ENCODED: places})
    second.saved_checks = 1
    return first, second


def _steps(
    checkpoint: Checkpoint,
    module: LazyModule,
    call: Call,
    accepted: list[str],
    context: Callable[[SampleContext], Arrays],
    further_axes: dict[str, Axis] | None = None,
) -> Family:
    """`context` draws the inputs that stay the same from step to step."""
    model = module.get()
    limit, start = most_tokens(model.config), model.generation_config.decoder_start_token_id
    start, writer = (start, None) if further_axes else (None, module)
    tokens = preprocessing.RunningText(checkpoint.folder, model.config, start, writer)
    room = (limit or 1 << 20) // 2
    axes = {
        "batch": BATCH,
        "sequence": Axis(min(64, room), min(5, room - 1), min(8, room), limit=limit),
        "past": Axis(0, min(7, room), min(14, room - 1), limit=limit and limit - 1),
    } | (further_axes or {})

    def own_inputs(ids: np.ndarray, mask: np.ndarray, start: int, end: int) -> Arrays:
        positions = (mask.cumsum(1) - 1).clip(0)[:, start:end]
        found = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
        return {k: x for k, x in (found | {"position_ids": positions}).items() if k in accepted}

    def draw(d: SampleContext) -> Arrays:
        past, total = d.sizes["past"], d.sizes["past"] + d.sizes["sequence"]
        (ids, mask), fixed = tokens.draw(d, total, "attention_mask" in accepted), context(d)
        before = _run(module, call, own_inputs(ids, mask, 0, max(past, 1)) | fixed)
        if len(before) == 1 or (np.isnan(before["logits"]).any() and not checkpoint.missing):
            raise InputError(
                f"{type(module.get()).__name__} does not generate from a cache of keys and values.",
                f"Choose another --task. {_NO_CACHE_REMEDY}",
            )
        held = {name: array[:, :, :past] for name, array in _as_past(before).items()}
        return own_inputs(ids, mask, past, total) | held | fixed

    sizes = {name: axis.traced for name, axis in axes.items()}
    example = draw(SampleContext(sizes, np.random.default_rng(0), 0, False))
    input_axes = {name: {0: "batch"} | _axes_of(name) for name in example}
    output_axes = {
        name.replace(PAST, PRESENT): {0: "batch", 2: _TOTAL}
        for name in example
        if input_axes[name].get(2) == "past"
    }
    family = Family(checkpoint, module, call, axes, input_axes, draw, output_axes, tokens.notes)
    family.variant, family.saved_checks = "step", 2
    family.corpus_for = synthetic.paragraphs_for
    family.conditions = [f"{_TOTAL} <= {limit}"] if limit else []
    family.first_checks = [
        {"batch": 1, "sequence": min(12, room), "past": 0},
        {"batch": 1 if further_axes else 2, "sequence": 1, "past": min(20, room)},
        {"batch": 3, "sequence": min(9, room), "past": 0},
        {"batch": 2, "sequence": 1, "past": min(300, room)},
    ]
    return family


def _axes_of(name: str) -> dict[int, str]:
    if name.startswith(PAST):
        return {2: _ENCODED if ".encoder." in name else "past"}
    return {1: {"attention_mask": _TOTAL, _ENCODER_MASK: _ENCODED}.get(name, "sequence")}


def _as_past(outputs: Arrays) -> Arrays:
    return {name.replace(PRESENT, PAST): x for name, x in outputs.items() if PRESENT in name}


def _run(module: LazyModule, call: Call, inputs: Arrays) -> Arrays:
    model = module.get()
    try:
        with torch.no_grad(), preserved(model):
            return {name: x.numpy() for name, x in call(model, as_tensors(inputs)).items()}
    except (TypeError, ValueError, IndexError, RuntimeError, AttributeError) as error:
        raise InputError(
            f"{type(model).__name__} cannot take a step from {', '.join(list(inputs)[:3])}: "
            f"{first_line(error)}",
            _NO_CACHE_REMEDY,
        ) from error
