"""A vision-language model's first two graphs, as transformers.js calls them.

It gives its vision encoder all the tiles at once, and merges their features into the embeddings by
itself. It knows nothing of further embeddings or of token types.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from export_model.folder.layout import EMBEDDING, MODEL, VISION
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit, typed_like
from export_model.graph.files import load_graph
from export_model.hub.exports import Export
from export_model.shapes.decoder import TOKEN_TYPES

PIXELS, PIXEL_MASK, FEATURES = "pixel_values", "pixel_attention_mask", "image_features"


def obstacles(export: Export) -> Iterator[str]:
    """Yield the reasons why it cannot be packaged."""
    report = export.report
    if any(port.name in TOKEN_TYPES for port in report.inputs):
        yield "it passes no token types, without which an image's tokens would not see one another"
    ranks = {port.name: len(port.shape or ()) for port in report.components[VISION].inputs}
    if ranks != {PIXELS: 5, PIXEL_MASK: 4}:
        yield "'package' writes a vision encoder only for tiles with a pixel mask, as in SmolVLM"


def embed_tokens(export: Export) -> ir.Model:
    """Return the embedding graph, which is never given image features."""
    model = load_graph(export.folder / EMBEDDING / MODEL)
    begin_edit(model)
    _, features = model.graph.inputs
    none = np.zeros((0, int((q.dims(features) or [])[1] or 0)), np.float32)
    features.replace_all_uses_with(Builder.at_start(model.graph, FEATURES).const(none))
    model.graph.inputs.remove(features)
    return model


def vision_encoder(export: Export) -> ir.Model:
    """Return the vision graph inside a Scan over [texts, tiles, ...], which skips the padding."""
    model = load_graph(export.folder / VISION / MODEL)
    begin_edit(model)
    end_edit(model)  # that drops the assertions, which are about one tile
    graph = model.graph
    nodes, tiles, (features,) = list(graph), list(graph.inputs), graph.outputs
    b = Builder.at_end(graph, "tiles")
    graph.inputs.clear()
    graph.outputs.clear()
    graph.remove(nodes)
    shapes = [q.dims(tile) or [] for tile in tiles]
    for tile, shape in zip(tiles, shapes, strict=True):
        dtype = q.BOOL if tile.name == PIXEL_MASK else tile.dtype
        graph.inputs.append(ir.val(tile.name, dtype, ["batch_size", "tiles", *shape[2:]]))
        tile.name = b.name()
    flat = [
        b.Reshape(b.cast(whole, tile.dtype), [-1, *shape])
        for whole, tile, shape in zip(graph.inputs, tiles, shapes, strict=True)
    ]
    is_real = b.Greater(b.ReduceMax(b.Abs(b.Flatten(flat[0])), [1], keepdims=0), 0.0)
    real = [b.Compress(x, is_real, axis=0) for x in flat]
    features.name = b.name()
    body = ir.Graph(tiles, [features], nodes=nodes, name=b.name())
    stacked = b.op("Scan", *real, body=body, num_scan_inputs=len(real))
    joined = b.Flatten(stacked, axis=2)
    typed_like(joined, features, ["image_tokens", (q.dims(features) or [])[1]]).name = FEATURES
    graph.outputs.append(joined)
    return model
