"""Samples for an ONNX file, from its inputs' names, types and shapes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from export_model.analysis.input_uses import table_rows
from export_model.analysis.shapes import axis_role, input_shapes, ports
from export_model.errors import InputError
from export_model.graph import query as q
from export_model.samples import realistic
from export_model.samples.arrays import Arrays, Sample
from export_model.samples.axes import Shapes
from export_model.samples.limits import check_values
from export_model.samples.material import MOST_SAMPLES, NONE, Material, Purpose
from export_model.samples.realistic import Draw


class Guesser:
    def __init__(self, model: ir.Model, folder: Path, material: Material = NONE) -> None:
        """`folder` may hold the model's tokenizer, or its processor's config."""
        self._model, self._folder, self._material = model, folder, material

    def samples(self, natural: Shapes) -> tuple[list[Sample], list[Sample], str]:
        """Samples for validation, others for calibration, and a note on where they came from."""
        inputs = ports(self._model.graph.inputs)
        dims = (dim for port in inputs for dim in port.shape or [])
        roles = {axis_role(dim) for dim in dims if not isinstance(dim, int)}
        check_values(natural.values(), "The inputs")
        other = input_shapes(
            inputs, {k: v for k, v in {"batch": 2, "sequence": 24}.items() if k in roles}, natural
        )
        draws = [(natural, 0.98), (other, 0.02), (natural, 0), (other, 1)]
        found = [self._sample(*each, seed, seed < 2, NONE) for seed, each in enumerate(draws)]
        source = "the inputs' names"
        if self._tokenizer is not None:
            source += ", and the tokenizer beside the model"
        note = (
            f"The samples were guessed from {source}. Real ones, given with --inputs, prove more."
        )
        if not self._material:
            return found[:2], found[2:], note
        if self._material.texts and self._tokenizer is None:
            raise InputError(
                "--inputs has sentences, but no tokenizer.json is beside the model.",
                "Put the model's own there, or give its tensors as FILE.npz.",
            )
        realistic.refuse_unused(
            self._material, lambda x: self._sample(natural, 0, 0, True, x).inputs, "this graph"
        )
        checks, calibration = (
            self._own(natural, x) for x in (Purpose.JUDGING, Purpose.CALIBRATING)
        )
        note = self._material.note
        if self._material.pictures and self._normalization is None:
            note += " No preprocessor_config.json is beside the model, so pixels go from -1 to 1."
        return checks, calibration, note

    def _own(self, shapes: Shapes, purpose: Purpose) -> list[Sample]:
        parts, found = self._material.share(purpose).split(MOST_SAMPLES), []
        for index, part in enumerate(parts):
            noise, held_out = index / len(parts), purpose == Purpose.JUDGING
            found.append(self._sample(shapes, noise, 100 * (1 + purpose) + index, held_out, part))
            found[-1].label += f", from your inputs ({index + 1})"
        return found

    def another(self, shapes: Shapes, seed: int) -> Sample:
        """One more for validation."""
        noise = float(np.random.default_rng(seed).uniform())
        return self._sample(shapes, noise, seed, True, self._material.share(Purpose.JUDGING))

    def inputs_for(self, purpose: Purpose, shapes: Shapes, seed: int, noise: float) -> Arrays:
        pool = realistic.material_for(purpose, self._material, seed)
        return self._sample(shapes, noise, seed, False, pool).inputs

    @functools.cached_property
    def _tokenizer(self) -> Any:
        for folder in (self._folder, self._folder.parent):
            # It may be absent or unreadable, and so may the package. The note says if it was used.
            with contextlib.suppress(Exception):
                import tokenizers

                return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        return None

    @functools.cached_property
    def _normalization(self) -> list[np.ndarray] | None:
        """The mean and the spread that the model's processor gives pixels from 0 to 1."""
        for folder in (self._folder, self._folder.parent):
            with contextlib.suppress(OSError, ValueError, KeyError, AttributeError):
                config = json.loads((folder / "preprocessor_config.json").read_bytes())
                plain = not config.get("do_normalize", True)
                found = (0, 1) if plain else (config["image_mean"], config["image_std"])
                return [np.reshape(each, (-1, 1, 1)) for each in found]
        return None

    def _sample(
        self, shapes: Shapes, noise: float, seed: int, held_out: bool, material: Material
    ) -> Sample:
        d, graph = (
            Draw({}, np.random.default_rng(seed), noise, held_out, material),
            self._model.graph,
        )
        arrays: Arrays = {}
        for value, port in zip(graph.inputs, ports(graph.inputs), strict=True):
            numeric = port.shape is not None and np.dtype(port.dtype).kind in "fiub"
            guess = self._guess(value, tuple(shapes[port.name]), d, seed) if numeric else None
            if guess is None:
                raise InputError(
                    f"Values for input '{port.name}', {port.signature}, cannot be guessed.",
                    "Give a real sample with --inputs FILE.npz, or pass --no-validate.",
                )
            arrays[port.name] = np.array(guess, port.dtype, order="C")
        return Sample(_label(shapes), arrays, held_out)

    def _guess(
        self, value: ir.Value, shape: tuple[int, ...], d: Draw, seed: int
    ) -> np.ndarray | None:
        name = q.name_of(value).lower()
        if "timestep" in name:
            return np.full(shape, round(999 * d.noise))
        if "mask" in name and shape:
            return self._tokens(shape, d, seed)[1] if len(shape) == 2 else np.ones(shape)
        if value.dtype is not None and value.dtype.is_floating_point():
            return self._image(shape, d) if len(shape) == 4 else d.normal(*shape)
        if "token_type" in name or "segment" in name:
            return np.zeros(shape)
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        if len(shape) == 2 and (rows := table_rows(value)) is not None:
            return self._tokens(shape, d, seed)[0] % rows
        return None

    def _image(self, shape: tuple[int, ...], d: Draw) -> np.ndarray:
        clean = realistic.pictures(d, *shape)
        denoises = any("timestep" in q.name_of(x).lower() for x in self._model.graph.inputs)
        if denoises or not (d.material.pictures and shape[1] in (1, 3)):
            return realistic.noised(d, clean)
        mean, spread = self._normalization or (0.5, 0.5)
        return np.asarray((clean / 2 + 0.5 - mean) / spread)

    def _tokens(self, shape: tuple[int, ...], d: Draw, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Padded ids and their mask. They have a generator of their own, so two calls agree."""
        (batch, length), tokenizer = shape, self._tokenizer
        seed = seed if d.material.texts else int(d.held_out)
        d = dataclasses.replace(d, sizes={"batch": batch}, rng=np.random.default_rng(seed))
        if tokenizer is None:
            mask = np.arange(length) < np.maximum(length - 3 * np.arange(batch), 1)[:, None]
            return d.rng.integers(1 << 30, size=shape) * mask, mask
        tokenizer.enable_truncation(length)
        tokenizer.enable_padding(length=length, pad_id=(tokenizer.padding or {}).get("pad_id", 0))
        encoded = tokenizer.encode_batch(realistic.sentences(d))
        return np.array([x.ids for x in encoded]), np.array([x.attention_mask for x in encoded])


def _label(shapes: Shapes) -> str:
    return "guessed " + ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
