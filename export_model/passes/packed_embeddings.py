"""A vision-language model's graphs, for a client that passes one tensor from each to the next.

onnxruntime-genai and transformers.js know only `image_features` and `inputs_embeds`, but take them
at any width. So whatever else a token has goes into further channels:

    [ embedding | per-layer or deepstack embeddings, flattened | 1 if it is an image token ]

The edits only join, slice and reshape tensors at a graph's ends. No weight changes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit, typed_like
from export_model.passes.assertions import add_assertion
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import EMBEDS, TOKEN_TYPES, is_state
from export_model.shapes.vision_language import FEATURES


@dataclass(frozen=True)
class Packing:
    """What a decoder takes for each token, in the order of the channels."""

    shapes: Mapping[str, tuple[int, ...]]
    """Each embedding's shape, without [batch, sequence]."""
    token_types: str | None
    """The name of that input, if there is one. It must be 1 for an image's tokens, and else 0."""

    @classmethod
    def of(cls, decoder: ir.Model) -> Packing:
        inputs = {q.name_of(x): x for x in decoder.graph.inputs if not is_state(q.name_of(x))}
        floats = (name for name, x in inputs.items() if x.dtype and x.dtype.is_floating_point())
        names = sorted(floats, key=lambda name: name != EMBEDS)
        shapes = {name: _trailing(inputs[name], 2) for name in names}
        return cls(shapes, next((name for name in TOKEN_TYPES if name in inputs), None))

    @property
    def width(self) -> int:
        return sum(map(math.prod, self.shapes.values())) + (self.token_types is not None)

    def embeddings(self, inputs: Arrays) -> np.ndarray:
        """Pack the inputs of the export's own decoder, for one that takes packed embeddings."""
        parts = [inputs[name] for name in self.shapes]
        if self.token_types is not None:
            parts.append(inputs[self.token_types][:, -parts[0].shape[1] :])
        return join_channels(parts, 2)


def join_channels(arrays: Iterable[np.ndarray], leading: int) -> np.ndarray:
    """Flatten each array after its `leading` axes, and join them in fp32."""
    rows = [x.reshape(*x.shape[:leading], math.prod(x.shape[leading:])) for x in arrays]
    return np.concatenate(rows, -1, dtype=np.float32)


def pack_features(vision: ir.Model, packing: Packing) -> None:
    """Give the vision graph one fp32 output. The channels that it has no values for are 1."""
    begin_edit(vision)
    b, outputs = Builder.at_end(vision.graph, FEATURES), list(vision.graph.outputs)
    joined = _joined(b, outputs, 1)
    if missing := packing.width - sum(math.prod(_trailing(x, 1)) for x in outputs):
        joined = b.Pad(joined, [0, 0, 0, missing], 1.0)
    _set_output(b, joined, FEATURES, ["image_tokens", packing.width])


def pack_embeddings(
    embedding: ir.Model, packing: Packing, image_token_id: int, any_rank: bool = False
) -> None:
    """Have the embedding graph take packed features, and give packed embeddings.

    The features are [tokens, width]. With `any_rank`, they may be [images, tokens, width] too.
    """
    begin_edit(embedding)
    graph = embedding.graph
    ids, *features = graph.inputs
    b = Builder.at_start(graph, FEATURES)
    packed = ir.val(FEATURES, q.FLOAT, None if any_rank else ["image_tokens", packing.width])
    _replace_inputs(b, features, packed, b.Reshape(packed, [-1, packing.width]), 1)
    b, outputs = Builder.at_end(graph, EMBEDS), {q.name_of(x): x for x in graph.outputs}
    joined = _joined(b, [outputs[name] for name in packing.shapes], 2)
    if packing.token_types is not None:
        is_image = b.Unsqueeze(b.cast(b.Equal(ids, image_token_id), q.FLOAT), [2])
        joined = b.Concat(joined, is_image, axis=2)
    _set_output(b, joined, EMBEDS, [*(q.dims(ids) or []), packing.width])


def require_features(embedding: ir.Model, packing: Packing, image_token_id: int, text: str) -> None:
    """Make a packed embedding graph fail on image tokens that it has no features for.

    A step of one token is exempt, since the model may generate that token.
    """
    begin_edit(embedding)
    ids, features = embedding.graph.inputs
    b = Builder.at_start(embedding.graph, "features_given")
    count = b.ReduceSum(b.cast(b.Equal(ids, image_token_id), q.INT64), keepdims=0)
    has_features = b.LessOrEqual(b.Mul(count, packing.width), b.Size(features))
    add_assertion(b, b.Or(has_features, b.Equal(b.Shape(ids, start=1), 1)), text)


def unpack_embeddings(decoder: ir.Model, packing: Packing) -> None:
    """Have the decoder take packed embeddings. Earlier steps' tokens count as text."""
    begin_edit(decoder)
    inputs = {q.name_of(x): x for x in decoder.graph.inputs}
    packed = ir.val(EMBEDS, q.FLOAT, [*(q.dims(inputs[EMBEDS]) or [])[:2], packing.width])
    b = Builder.at_start(decoder.graph, EMBEDS)
    _replace_inputs(b, [inputs[name] for name in packing.shapes], packed, packed, 2)
    if packing.token_types is not None:
        types = inputs[packing.token_types]
        new = b.cast(b.Gather(packed, b.const(packing.width - 1), axis=2), types.dtype)
        past = b.Sub(b.Shape(inputs["attention_mask"], start=1), b.Shape(new, start=1))
        types.replace_all_uses_with(typed_like(b.Pad(new, b.vector(0, past, 0, 0)), types))
        decoder.graph.inputs.remove(types)


def take_batches(vision: ir.Model, axes: Sequence[str], skips_zeros: bool = False) -> None:
    """Put a vision graph in a Scan, so that the first axes of its inputs take any size.

    Its output becomes [images, tokens, width]. With `skips_zeros`, an all-zero image is padding.
    """
    begin_edit(vision)
    end_edit(vision)  # that drops the assertions, which are about one image
    graph = vision.graph
    nodes, images, (features,) = list(graph), list(graph.inputs), graph.outputs
    b = Builder.at_end(graph, "images")
    graph.inputs.clear()
    graph.outputs.clear()
    graph.remove(nodes)
    stacks = []
    for image in images:
        shape = q.dims(image) or []
        graph.inputs.append(ir.val(image.name, image.dtype, [*axes, *shape[len(axes) :]]))
        stacks.append(b.Reshape(graph.inputs[-1], [-1, *shape]))
        image.name = b.name()
    if skips_zeros:
        is_real = b.Greater(b.ReduceMax(b.Abs(b.Flatten(stacks[0])), [1], keepdims=0), 0.0)
        stacks = [b.Compress(x, is_real, axis=0) for x in stacks]
    features.name = b.name()
    body = ir.Graph(images, [features], nodes=nodes, name=b.name())
    stacked = b.op("Scan", *stacks, body=body, num_scan_inputs=len(stacks))
    typed_like(stacked, features, ["images", "tokens_per_image", *_trailing(features, 1)])
    stacked.name = FEATURES
    graph.outputs.append(stacked)


def _trailing(value: ir.Value, leading: int) -> tuple[int, ...]:
    return tuple(int(size or 0) for size in (q.dims(value) or [])[leading:])


def _joined(b: Builder, values: Sequence[ir.Value], leading: int) -> ir.Value:
    parts = [b.Reshape(x, [*[0] * leading, math.prod(_trailing(x, leading))]) for x in values]
    return b.Concat(*(b.cast(part, q.FLOAT) for part in parts), axis=leading)


def _set_output(b: Builder, value: ir.Value, name: str, shape: Sequence[q.Dim]) -> None:
    for old in b.graph.outputs:
        old.name = b.name()
    b.graph.outputs.clear()
    typed_like(value, value, shape).name = name
    b.graph.outputs.append(value)


def _replace_inputs(
    b: Builder, inputs: Sequence[ir.Value], packed: ir.Value, rows: ir.Value, leading: int
) -> None:
    """Compute the inputs from the first channels of `rows`, which has the new input `packed`."""
    position, start = b.graph.inputs.index(inputs[0]), 0
    for old in inputs:
        shape = _trailing(old, leading)
        part = b.Slice(rows, [start], [start + math.prod(shape)], [leading])
        start += math.prod(shape)
        part = b.cast(b.Reshape(part, [*[0] * leading, *shape]), old.dtype)
        old.replace_all_uses_with(typed_like(part, old))
        b.graph.inputs.remove(old)
    b.graph.inputs.insert(position, packed)
