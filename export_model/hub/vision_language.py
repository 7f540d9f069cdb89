"""A vision-language model's graphs, as transformers.js calls them.

It gives its vision encoder all the images at once, and puts their features among the embeddings by
itself. It knows nothing of further embeddings or of token types, so those are packed into these.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from export_model.folder.layout import EMBEDDING, MODEL, VISION
from export_model.graph import query as q
from export_model.graph.builder import Builder, typed_like
from export_model.graph.files import load_graph
from export_model.hub.exports import QWEN_TYPES, Export
from export_model.passes import packed_embeddings
from export_model.passes.packed_embeddings import Packing
from export_model.shapes.vision_language import CAUSAL_TYPE_KEY, FEATURES, GRID, PIXELS

PIXEL_MASK, OLDER_GRID = "pixel_attention_mask", "grid_thw"
_INPUT_RANKS = {
    **{name: {PIXELS: 5, PIXEL_MASK: 4} for name in ("idefics3", "smolvlm")},
    **{name: {PIXELS: 4} for name in ("llava", "gemma3")},
    **{name: {PIXELS: 2, GRID: 2} for name in QWEN_TYPES},
}
"""For each type that can be packaged, what transformers.js gives its vision encoder."""


def obstacles(export: Export) -> Iterator[str]:
    """Yield the reasons why it cannot be packaged."""
    if export.config.get(CAUSAL_TYPE_KEY):
        yield "it passes no token types, without which a prompt's tokens would not see one another"
    if export.model_type not in _INPUT_RANKS:
        yield f"'package' writes a vision encoder only for the types {', '.join(_INPUT_RANKS)}"
    inputs = export.report.components[VISION].inputs
    if {x.name: len(x.shape or ()) for x in inputs} != _INPUT_RANKS[export.model_type]:
        yield f"it does not give a vision encoder {', '.join(x.name for x in inputs)}"


def takes_one_image(export: Export) -> bool:
    """Tell whether the processor of transformers.js takes only one image for a text."""
    return export.model_type in ("llava", *QWEN_TYPES)


def image_token_id(export: Export) -> int:
    key = "image_token_index" if "image_token_index" in export.config else "image_token_id"
    return int(export.config[key])


def input_names(export: Export) -> dict[str, str]:
    """Map each input of the vision graph that has another name once packaged to that name."""
    return {GRID: OLDER_GRID} if export.model_type == "qwen2_vl" else {}


def embed_tokens(export: Export, packing: Packing) -> ir.Model:
    """Return the embedding graph, which is never given image features."""
    model = load_graph(export.folder / EMBEDDING / MODEL)
    packed_embeddings.pack_embeddings(model, packing, image_token_id(export))
    _, features = model.graph.inputs
    none = np.zeros((0, packing.width), np.float32)
    features.replace_all_uses_with(Builder.at_start(model.graph, FEATURES).const(none))
    model.graph.inputs.remove(features)
    return model


def vision_encoder(export: Export, packing: Packing) -> ir.Model:
    """Return the vision graph, which runs on each image, or on each tile that is not padding."""
    model = load_graph(export.folder / VISION / MODEL)
    packed_embeddings.pack_features(model, packing)
    graph, ranks = model.graph, _INPUT_RANKS[export.model_type]
    if GRID in ranks:
        for value in graph.inputs:
            value.name = input_names(export).get(q.name_of(value), value.name)
        return model
    has_tiles = PIXEL_MASK in ranks
    axes = ["batch_size", "tiles"] if has_tiles else ["batch_size"]
    packed_embeddings.take_batches(model, axes, skips_zeros=has_tiles)
    if has_tiles:
        mask = graph.inputs.pop()
        graph.inputs.append(ir.val(mask.name, q.BOOL, q.dims(mask)))
        b = Builder.at_start(graph, PIXEL_MASK)
        mask.replace_all_uses_with(b.cast(graph.inputs[-1], mask.dtype))
    b, stacked = Builder.at_end(graph, FEATURES), graph.outputs.pop()
    stacked.name = b.name()
    graph.outputs.append(b.Flatten(stacked, axis=2))
    typed_like(graph.outputs[0], stacked, ["image_tokens", packing.width]).name = FEATURES
    return model
