"""Giving an export's graphs the interface that transformers.js and optimum expect.

No weight changes, so a quantized or fp16 graph computes what was validated.
"""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import onnx_ir as ir

from export_model.folder.layout import ENCODER, MODEL
from export_model.graph import decoder
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit, redirect, typed_like
from export_model.graph.files import load_graph, save_external_data, serialize
from export_model.graph.fingerprint import record_fingerprint
from export_model.hub import hybrids, merged_decoder, vision_language
from export_model.hub.exports import Export
from export_model.hub.merged_decoder import MASK
from export_model.passes.assertions import PREFIX
from export_model.passes.packed_embeddings import Packing, unpack_embeddings
from export_model.shapes.decoder import ALL_LOGITS, ALL_POSITIONS, LOGITS, DecoderSpec

GQA_INPUTS = 16
"""How many inputs GroupQueryAttention has before onnxruntime 1.32."""
_PAST_KEY, _COS, _SIN, _POSITIONS = 3, 7, 8, 9


def client_graphs(export: Export) -> dict[str, ir.Model]:
    """Return the edited graphs, by file name. Their weights stay in the export's files."""
    model = load_graph(export.folder / MODEL)
    graphs, packing = [model], Packing.of(model) if export.has_vision else None
    if DecoderSpec.of(model.graph) is not None:
        begin_edit(model)
        _give_all_logits(model)
        _drop_token_counts(model)
        if hybrids.derives_position_ids(export):
            _derive_positions(model)
        if packing is not None:
            _limit_positions(model)
            unpack_embeddings(model, packing)
        if export.has_encoder:
            path = export.folder / ENCODER / MODEL
            merged_decoder.merge(model, load_graph(path))
            graphs.insert(0, _without_cache(load_graph(path)))
        _prune(model)
        _rename_batch_axis(model)
        names = hybrids.client_names(export)
        for value in (*model.graph.inputs, *model.graph.outputs):
            value.name = names.get(q.name_of(value), value.name)
    if packing is not None:
        graphs.insert(0, vision_language.embed_tokens(export, packing))
        graphs.insert(0, vision_language.vision_encoder(export, packing))
    return dict(zip(export.graph_files, graphs, strict=True))


def weights_file(graph: Path) -> Path:
    """Return the one name under which the clients download a graph's weights."""
    return graph.with_name(f"{graph.name}_data")


def save(model: ir.Model, path: Path) -> None:
    save_external_data(model, weights_file(path))
    record_fingerprint(model, path.parent)
    path.write_bytes(serialize(model))


def uses_group_query_attention(model: ir.Model) -> bool:
    """Once packaged, that op refuses a batch that adds several tokens at once to a cache."""
    return any(map(decoder.is_group_query_attention, model.graph))


def _give_all_logits(model: ir.Model) -> None:
    """Make `logits` cover every position. The clients cannot set an optional input."""
    graph = model.graph
    switch, last, every = (decoder.port(model, x) for x in (ALL_POSITIONS, LOGITS, ALL_LOGITS))
    ids = decoder.new_tokens(model)
    if switch is None or last is None or every is None or ids is None:
        return
    switch.replace_all_uses_with(Builder.at_start(graph, ALL_POSITIONS).const(np.array(True)))
    graph.inputs.remove(switch)
    graph.outputs.remove(every)
    graph.outputs[graph.outputs.index(last)] = every
    last.name, every.name = Builder.following(last).name(), LOGITS
    typed_like(every, last, [*(q.dims(ids) or [])[:2], (q.dims(last) or [])[2]])


def _derive_positions(model: ir.Model) -> None:
    """Compute position_ids from the mask, as `generate` does, and drop that input."""
    ids, mask, given = (decoder.port(model, x) for x in ("input_ids", MASK, "position_ids"))
    if ids is None or mask is None or given is None:
        return
    b = Builder.at_start(model.graph, "positions")
    given.replace_all_uses_with(typed_like(_usual_positions(b, ids, mask), given))
    model.graph.inputs.remove(given)


def _limit_positions(model: ir.Model) -> None:
    """Let no position of multimodal RoPE exceed the count of earlier tokens, as none rightly does.

    After a prompt with no image, transformers.js adds its length where it should subtract it.
    """
    tokens = decoder.new_tokens(model)
    mask, given = (decoder.port(model, x) for x in (MASK, "position_ids"))
    if tokens is not None and mask is not None and given is not None and q.rank(given) == 3:
        b, uses = Builder.at_start(model.graph, "positions"), list(given.uses())
        redirect(given, typed_like(b.Min(given, _usual_positions(b, tokens, mask)), given), uses)


def _usual_positions(b: Builder, tokens: ir.Value, mask: ir.Value) -> ir.Value:
    start = b.Neg(b.Shape(tokens, start=1, end=2))
    return b.Sub(b.Max(b.Slice(b.CumSum(mask, b.const(1)), start, [2**62], [1]), 1), 1)


def _drop_token_counts(model: ir.Model) -> None:
    """Drop the input that tells GroupQueryAttention how many new tokens each text has.

    All texts have the same number. Without it, the kernel refuses a batch that adds several tokens
    to a cache. Neither client's `generate` does that.
    """
    for node in list(filter(decoder.is_group_query_attention, model.graph.all_nodes())):
        if len(node.inputs) > GQA_INPUTS:
            if q.attr(node, "do_rotary"):
                _unfuse_rotary_embedding(node)
            kept = [index for index, x in enumerate(node.inputs[:GQA_INPUTS]) if x is not None]
            node.resize_inputs(kept[-1] + 1)


def _unfuse_rotary_embedding(node: ir.Node) -> None:
    """Move the rotary embedding out of the kernel again.

    Without those counts, the kernel gives every prompt in a batch the first one's positions.
    """
    b, (query, key, value) = Builder(node), node.inputs[:3]
    if key is None:  # the three are packed into one tensor
        size = int((q.dims(q.operand(node, _PAST_KEY)) or [])[3] or 0)
        heads = [q.attr(node, "num_heads"), *[q.attr(node, "kv_num_heads")] * 2]
        widths = [count * size for count in heads]
        query, key, value = b.node("Split", query, widths, axis=2, outputs=3).outputs
    assert query is not None
    angles = [node.inputs[index] for index in (_POSITIONS, _COS, _SIN)]
    query, key = (b.contrib("RotaryEmbedding", x, *angles, like=x) for x in (query, key))
    changes = {0: query, 1: key, 2: value, _COS: None, _SIN: None, _POSITIONS: None}
    for index, new in changes.items():
        node.replace_input_with(index, new)
    del node.attributes["do_rotary"]


def _without_cache(encoder: ir.Model) -> ir.Model:
    """Leave out the cross-attention's keys and values, which the merged decoder computes."""
    for value in merged_decoder.cross_attention_outputs(encoder):
        encoder.graph.outputs.remove(value)
    _prune(encoder)
    return encoder


def _prune(model: ir.Model) -> None:
    """Drop what nothing reads, except for the assertions that enforce the domain."""
    outputs = model.graph.outputs
    count = len(outputs)
    outputs.extend(x.outputs[0] for x in model.graph if q.name_of(x).startswith(PREFIX))
    end_edit(model)
    while len(outputs) > count:
        outputs.pop()


def with_client_axes(text: str) -> str:
    """Give the batch axis the name that it has in a packaged decoder."""
    return re.sub(r"\bbatch\b", "batch_size", text)


def _rename_batch_axis(model: ir.Model) -> None:
    """transformers.js makes the first, empty cache with a size of 0 for any other name."""

    for value in q.all_values(model):
        if not value.is_initializer() and (dims := q.dims(value)) is not None:
            value.shape = ir.Shape([with_client_axes(x) if isinstance(x, str) else x for x in dims])
    for key, text in model.metadata_props.items():  # the domain names the axes too
        model.metadata_props[key] = with_client_axes(text)
