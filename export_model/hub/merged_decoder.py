"""Turning our decoder of an encoder-decoder model into the clients' `decoder_model_merged`.

    ours:    encoder -> states, keys and values       decoder(keys and values)
    theirs:  encoder -> states                        decoder(states, keys and values, a flag)

The nodes that project the states move from the encoder into an If at the decoder's start:

    keys and values = If(use_cache_branch)  those of the cache  else  the projected states

So both steps run the same decoder, which is the one that was validated, and it is stored once.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from export_model.errors import InputError
from export_model.graph import decoder
from export_model.graph import query as q
from export_model.graph.builder import Builder, begin_edit, end_edit, replace, typed_like
from export_model.shapes.decoder import PAST, PRESENT, is_state

STATES, USE_CACHE = "encoder_hidden_states", "use_cache_branch"
ENCODER_OUTPUT, MASK, ENCODER_MASK = "last_hidden_state", "attention_mask", "encoder_attention_mask"
_CROSS = ".encoder."


def is_cross_attention(name: str) -> bool:
    """Tell whether an input or output is a cross-attention's keys or values."""
    return _CROSS in name


def cross_attention_outputs(encoder: ir.Model) -> list[ir.Value]:
    return [value for value in encoder.graph.outputs if is_cross_attention(q.name_of(value))]


def merge(model: ir.Model, encoder: ir.Model) -> None:
    """Edit the decoder in place. The encoder is used up."""
    graph, b = model.graph, Builder.at_start(model.graph, "merged")
    _compute_mask_and_positions(b, model)
    names = [q.name_of(x).replace(PRESENT, PAST) for x in cross_attention_outputs(encoder)]
    given = [_port(model, name) for name in names]
    batch, _, length, _ = q.dims(given[0]) or []
    encoded = _port(encoder, ENCODER_OUTPUT)
    states = ir.val(STATES, encoded.dtype, [batch, length, (q.dims(encoded) or [])[2]])
    use_cache = ir.val(USE_CACHE, q.BOOL, [1])
    uses = [list(value.uses()) for value in given]

    def cached(b: Builder) -> list[ir.Value]:
        # The clients keep the first step's keys and values, so later steps return none.
        empty = (b.Slice(value, [0], [0], [2]) for value in given)
        return [*map(b.Identity, given), *empty]

    def projected(b: Builder) -> list[ir.Value]:
        results = _move_projections(b, model, encoder, states)
        results = [b.cast(x, value.dtype) for x, value in zip(results, given, strict=True)]
        return [*results, *map(b.Identity, results)]

    results = b.branch(use_cache, cached, projected)
    for index, value in enumerate(given):
        chosen, present = typed_like(results[index], value), results[len(given) + index]
        for node, position in uses[index]:
            node.replace_input_with(position, chosen)
        batch, heads, _, size = q.dims(value) or []
        value.shape = ir.Shape([batch, heads, "cached_encoder_sequence", size])
        typed_like(present, value, [batch, heads, "new_encoder_sequence", size])
        present.name = q.name_of(value).replace(PAST, PRESENT)
        graph.outputs.append(present)
    graph.inputs.extend([states, use_cache])
    for ports in (graph.inputs, graph.outputs):
        ordered = sorted(ports, key=_cache_order)
        ports.clear()
        ports.extend(ordered)


def _port(model: ir.Model, name: str) -> ir.Value:
    value = decoder.port(model, name)
    assert value is not None, name
    return value


def _cache_order(value: ir.Value) -> tuple[int, list[str]]:
    """optimum goes by position: each layer's own key and value, and then its cross-attention's."""
    name = q.name_of(value)
    if not name.startswith((PAST, PRESENT)):
        return -1, []
    _, layer, *rest = name.split(".")
    return int(layer), rest


def _compute_mask_and_positions(b: Builder, model: ir.Model) -> None:
    """Replace two inputs with what they are for a text without padding.

    optimum gives no `position_ids`, and transformers.js gives the encoder's `attention_mask`.
    """
    graph, ids = model.graph, _port(model, "input_ids")
    names = (q.name_of(value) for value in graph.inputs)
    cache = _port(model, next(x for x in names if is_state(x) and not is_cross_attention(x)))
    past = b.Shape(cache, start=2, end=3)
    total = b.Add(past, b.Shape(ids, start=1))
    computed = {
        MASK: b.Expand(np.ones((), np.int64), b.vector(b.Shape(ids, end=1), total)),
        "position_ids": b.Expand(b.Range(b.Squeeze(past), b.Squeeze(total), 1), b.Shape(ids)),
    }
    for name, value in computed.items():
        if (old := decoder.port(model, name)) is not None:
            old.replace_all_uses_with(typed_like(value, old))
            graph.inputs.remove(old)


def _move_projections(
    b: Builder, model: ir.Model, encoder: ir.Model, states: ir.Value
) -> list[ir.Value]:
    """Move what computes the keys and values from the encoder's last states to the end of `b`."""
    own_states, results = _keep_only_projections(encoder)
    graph = encoder.graph
    sources = {own_states: states}
    if (mask := decoder.port(model, ENCODER_MASK)) is not None:
        sources[_port(encoder, MASK)] = mask
    if any(value.uses() for value in graph.inputs if value not in sources):
        raise InputError(
            "transformers.js cannot run this model: its decoder gets only the encoder's last "
            "hidden state, and this graph's cross-attention reads more than that.",
            "If the export is not in fp32, package one that is.",
        )
    named: list[ir.Value | ir.Node] = [*q.all_values(encoder), *graph.all_nodes()]
    for item in named:
        if item.name:  # these names must differ from the decoder's
            item.name = f"encoder/{item.name}"
    for value in q.all_values(encoder):
        if not value.is_initializer():
            value.shape = None  # an axis named "sequence" is another one in the decoder
    for old, new in sources.items():
        old.replace_all_uses_with(new)
    nodes, weights = list(graph), list(graph.initializers.values())
    graph.outputs.clear()
    graph.remove(nodes)
    graph.initializers.clear()
    b.graph.extend(nodes)
    for weight in weights:
        model.graph.register_initializer(weight)
    for domain, version in encoder.opset_imports.items():
        model.opset_imports.setdefault(domain, version)
    return results


def _keep_only_projections(encoder: ir.Model) -> tuple[ir.Value, list[ir.Value]]:
    """Make the encoder's last states an input. Returns that input, and the keys and values."""
    begin_edit(encoder)
    graph, output = encoder.graph, _port(encoder, ENCODER_OUTPUT)
    shapes = [node for node in graph if q.kind(node) == "Shape"]
    b = Builder.at_start(graph, "states")
    states = typed_like(ir.Value(name=b.name()), output)
    graph.inputs.append(states)
    graph.outputs.remove(output)
    b = Builder.following(b.Shape(states))  # it must not add before a node that is then replaced
    # In fp16, the projections read the tensor that the output is cast from.
    for value in dict.fromkeys([output, q.behind(output, "Cast", "Identity")]):
        value.replace_all_uses_with(b.cast(states, value.dtype))
    # The sizes may have been read from any earlier tensor.
    axes = (q.dims(states) or [])[:2]
    for node in shapes:
        dims = q.dims(q.operand(node, 0)) or []
        read = dims[q.attr(node, "start", 0) : q.attr(node, "end")]
        if read and all(isinstance(dim, int) or (dim and dim in axes) for dim in read):
            sizes = [x if isinstance(x, int) else b.size(states, axes.index(x)) for x in read]
            replace(node.outputs[0], b.vector(*sizes))
    end_edit(encoder)
    return states, list(graph.outputs)
