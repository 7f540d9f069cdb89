"""Samples for an ONNX file, from its inputs' names, types and shapes."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from export_model import realistic
from export_model.analysis.shapes import Shapes, axis_role, input_shapes, ports
from export_model.errors import InputError
from export_model.graph import ops
from export_model.graph import query as q
from export_model.realistic import Draw
from export_model.samples import Arrays, Sample, describe


def guess_samples(
    model: ir.Model, natural: Shapes, folder: Path
) -> tuple[list[Sample], list[Sample], str]:
    """Samples for validation, others for calibration, and a note that says they were guessed."""
    inputs, tokenizer = ports(model.graph.inputs), _tokenizer(folder)
    roles = {
        axis_role(dim) for port in inputs for dim in port.shape or [] if not isinstance(dim, int)
    }
    other = input_shapes(
        inputs, {k: v for k, v in {"batch": 2, "sequence": 24}.items() if k in roles}, natural
    )

    def sample(shapes: Shapes, noise: float, seed: int) -> Sample:
        draw = Draw({}, np.random.default_rng(seed), noise, held_out=seed < 2)
        label = "guessed " + ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        return Sample(label, _draw(model, shapes, draw, tokenizer))

    found = [
        sample(*each, seed)
        for seed, each in enumerate([(natural, 0.98), (other, 0.02), (natural, 0), (other, 1)])
    ]
    source = "the inputs' names" + ", and the tokenizer beside the model" * (tokenizer is not None)
    return (
        found[:2],
        found[2:],
        f"The samples were guessed from {source}. Real ones, given with --inputs, prove more.",
    )


def _tokenizer(folder: Path) -> Any:
    for path in (folder / "tokenizer.json", folder.parent / "tokenizer.json"):
        with contextlib.suppress(
            Exception
        ):  # absent, unreadable, or no tokenizers package: the note says so
            import tokenizers

            return tokenizers.Tokenizer.from_file(str(path))
    return None


def _draw(model: ir.Model, shapes: Shapes, d: Draw, tokenizer: Any) -> Arrays:
    arrays: Arrays = {}
    for value, port in zip(model.graph.inputs, ports(model.graph.inputs), strict=True):
        shape, name, kind = tuple(shapes[port.name]), port.name.lower(), np.dtype(port.dtype).kind
        guess: Any = None
        if port.shape is None or kind not in "fiub":
            pass
        elif "timestep" in name:
            guess = np.full(shape, round(999 * d.noise))
        elif "mask" in name and shape:
            guess = (
                _tokens(shape, Draw({}, np.random.default_rng(0), 0, d.held_out), tokenizer, 9)[1]
                if len(shape) == 2
                else np.ones(shape)
            )
        elif kind == "f":
            guess = (
                realistic.noised(d, realistic.pictures(d, *shape))
                if len(shape) == 4
                else d.normal(*shape)
            )
        elif "token_type" in name or "segment" in name:
            guess = np.zeros(shape)
        elif "position" in name and shape:
            guess = np.broadcast_to(np.arange(shape[-1]), shape)
        elif len(shape) == 2 and (rows := _table_rows(value)) is not None:
            guess = _tokens(
                shape, Draw({}, np.random.default_rng(0), 0, d.held_out), tokenizer, rows
            )[0]
        if guess is None:
            raise InputError(
                f"Values for input '{port.name}', {describe(port)}, cannot be guessed.",
                "Give a real sample with --inputs FILE.npz, or pass --no-validate.",
            )
        arrays[port.name] = np.array(guess, port.dtype, order="C")
    return arrays


def _tokens(
    shape: tuple[int, ...], d: Draw, tokenizer: Any, vocabulary: int
) -> tuple[np.ndarray, np.ndarray]:
    """Padded ids and their mask, which agree for equal draws."""
    batch, length = shape
    if tokenizer is None:
        mask = np.arange(length) < np.maximum(length - 3 * np.arange(batch), 1)[:, None]
        return np.random.default_rng(int(d.held_out)).integers(vocabulary, size=shape) * mask, mask
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=(tokenizer.padding or {}).get("pad_id", 0))
    encoded = tokenizer.encode_batch(
        realistic.sentences(Draw({"batch": batch}, d.rng, 0, d.held_out))
    )
    return np.array([each.ids for each in encoded]) % vocabulary, np.array(
        [each.attention_mask for each in encoded]
    )


def _table_rows(ids: ir.Value) -> int | None:
    """The length of the table that these integers index."""
    for node, index in ids.uses():
        table = q.static_shape(q.operand(node, 0))
        if q.kind(node) == "Gather" and index == 1 and table:
            return table[q.attr(node, "axis", 0)]
        if (
            q.kind(node) in ops.VIEWS | {"Cast", "Identity"}
            and index == 0
            and (rows := _table_rows(node.outputs[0]))
        ):
            return rows
    return None
