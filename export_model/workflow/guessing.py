"""Samples for an ONNX file, from its inputs' names, types and shapes."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from export_model.analysis.shapes import axis_role, input_shapes, ports
from export_model.errors import InputError
from export_model.graph import ops
from export_model.graph import query as q
from export_model.samples import realistic
from export_model.samples.arrays import Arrays, Sample
from export_model.samples.axes import Shapes
from export_model.samples.limits import check_values
from export_model.samples.realistic import Draw


def guess_samples(
    model: ir.Model, natural: Shapes, folder: Path
) -> tuple[list[Sample], list[Sample], str]:
    """Samples for validation, others for calibration, and a note that says they were guessed."""
    inputs, tokenizer = ports(model.graph.inputs), _tokenizer(folder)
    roles = {
        axis_role(dim) for port in inputs for dim in port.shape or [] if not isinstance(dim, int)
    }
    check_values(natural.values(), "The inputs")
    other = input_shapes(
        inputs, {k: v for k, v in {"batch": 2, "sequence": 24}.items() if k in roles}, natural
    )

    def sample(shapes: Shapes, noise: float, seed: int) -> Sample:
        draw = Draw({}, np.random.default_rng(seed), noise, held_out=seed < 2)
        return Sample(_label(shapes), _draw(model, shapes, draw, tokenizer), draw.held_out)

    found = [
        sample(*each, seed)
        for seed, each in enumerate([(natural, 0.98), (other, 0.02), (natural, 0), (other, 1)])
    ]
    source = "the inputs' names"
    if tokenizer is not None:
        source += ", and the tokenizer beside the model"
    return (
        found[:2],
        found[2:],
        f"The samples were guessed from {source}. Real ones, given with --inputs, prove more.",
    )


def guess_sample(model: ir.Model, shapes: Shapes, folder: Path, seed: int) -> Sample:
    """One more for validation."""
    rng = np.random.default_rng(seed)
    draw = Draw({}, rng, float(rng.uniform()), held_out=True)
    return Sample(_label(shapes), _draw(model, shapes, draw, _tokenizer(folder)))


def _label(shapes: Shapes) -> str:
    return "guessed " + ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())


def _tokenizer(folder: Path) -> Any:
    for path in (folder / "tokenizer.json", folder.parent / "tokenizer.json"):
        # It may be absent or unreadable, and so may the package. The note says if it was used.
        with contextlib.suppress(Exception):
            import tokenizers

            return tokenizers.Tokenizer.from_file(str(path))
    return None


def _draw(model: ir.Model, shapes: Shapes, d: Draw, tokenizer: Any) -> Arrays:
    arrays: Arrays = {}
    for value, port in zip(model.graph.inputs, ports(model.graph.inputs), strict=True):
        numeric = port.shape is not None and np.dtype(port.dtype).kind in "fiub"
        guess = _guess(value, tuple(shapes[port.name]), d, tokenizer) if numeric else None
        if guess is None:
            raise InputError(
                f"Values for input '{port.name}', {port.signature}, cannot be guessed.",
                "Give a real sample with --inputs FILE.npz, or pass --no-validate.",
            )
        arrays[port.name] = np.array(guess, port.dtype, order="C")
    return arrays


def _guess(value: ir.Value, shape: tuple[int, ...], d: Draw, tokenizer: Any) -> np.ndarray | None:
    name = q.name_of(value).lower()
    if "timestep" in name:
        return np.full(shape, round(999 * d.noise))
    if "mask" in name and shape:
        return _tokens(shape, d.held_out, tokenizer)[1] if len(shape) == 2 else np.ones(shape)
    if value.dtype is not None and value.dtype.is_floating_point():
        is_image = len(shape) == 4
        return realistic.noised(d, realistic.pictures(d, *shape)) if is_image else d.normal(*shape)
    if "token_type" in name or "segment" in name:
        return np.zeros(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if len(shape) == 2 and (rows := _table_rows(value)) is not None:
        return _tokens(shape, d.held_out, tokenizer)[0] % rows
    return None


def _tokens(
    shape: tuple[int, ...], held_out: bool, tokenizer: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Padded ids and their mask. They do not depend on the draw, so separate calls agree."""
    batch, length = shape
    d = Draw({"batch": batch}, np.random.default_rng(int(held_out)), 0, held_out)
    if tokenizer is None:
        mask = np.arange(length) < np.maximum(length - 3 * np.arange(batch), 1)[:, None]
        return d.rng.integers(1 << 30, size=shape) * mask, mask
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=(tokenizer.padding or {}).get("pad_id", 0))
    encoded = tokenizer.encode_batch(realistic.sentences(d))
    return np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])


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
