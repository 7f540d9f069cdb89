"""Running a graph block by block: all samples go through one block before the next.

So each weight is read once, however many samples there are, and a model need not fit in memory.
Samples that give a block the very same arrays share one run of it.
"""

from __future__ import annotations

import contextlib
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Self

import numpy as np
import onnx_ir as ir

from export_model import progress
from export_model.execution.isolation import IsolatedSession
from export_model.graph import query as q
from export_model.graph.blocks import Block, cut_into_blocks
from export_model.graph.files import data_folder, serialize
from export_model.graph.half_weights import with_casts
from export_model.graph.ports import as_input_types
from export_model.passes.fixed_noise import with_fixed_noise
from export_model.providers.sessions import Serialized, SessionError
from export_model.shapes.arrays import Arrays
from export_model.shapes.containers import output_of
from export_model.shapes.decoder import ALL_LOGITS, ALL_POSITIONS, LOGITS, DecoderSpec

_MOST_BYTES_IN_MEMORY = 1 << 28
"""Activations beyond this wait on disk."""

_Kept = dict[str, np.ndarray | Path]
"""Tensors by name. Each is an array, or the file that holds it."""

_scratch: ContextVar[Path | None] = ContextVar("scratch", default=None)


@contextlib.contextmanager
def spilling_to(folder: Path) -> Iterator[None]:
    """Keep activations in `folder`. The default, the system's temporary folder, may be in RAM."""
    token = _scratch.set(folder)
    try:
        yield
    finally:
        _scratch.reset(token)


class BlockRunner:
    """Runs a graph on the CPU, and keeps what crosses between its blocks.

    With `counted`, the current progress stage advances by one step for each sample. With
    `keep_going`, a sample whose run fails is put in `errors`, and the other samples go on.
    With `as_written`, onnxruntime's graph optimizations are off. Random nodes get fixed noise.
    """

    def __init__(
        self,
        model: ir.Model,
        samples: Sequence[Arrays],
        *,
        counted: bool = False,
        keep_going: bool = False,
        as_written: bool = True,
    ) -> None:
        self._model = model = with_casts(with_fixed_noise(model))
        self.blocks = cut_into_blocks(model)
        self.position = 0
        """The index of the block that runs next."""
        self.errors: dict[int, SessionError] = {}
        self._weights_folder, self._counted = data_folder(model), counted
        self._keep_going, self._as_written = keep_going, as_written
        self._outputs = list(map(q.name_of, model.graph.outputs))
        decoder = DecoderSpec.of(model.graph)
        if decoder is not None and decoder.has_last_token_logits:
            all_positions = {ALL_POSITIONS: np.array(True)}
            samples = [all_positions | inputs for inputs in samples]
        self._samples = samples
        self._kept: list[_Kept] = [{} for _ in samples]
        self._last_reader = {name: i for i, x in enumerate(self.blocks) for name in x.inputs}
        self._spilled = tempfile.TemporaryDirectory(dir=_scratch.get())
        self._file_numbers, self._runs, self._bytes = itertools.count(), 0, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spilled.cleanup()

    def outputs(self) -> Iterator[Arrays]:
        """Run every block, and yield each sample's outputs as soon as it is through the last."""
        self._last_reader |= dict.fromkeys(self._outputs, len(self.blocks) - 1)
        while self.position < len(self.blocks) - 1:
            for _ in self.run_next_block():
                pass
        for index, last in enumerate(self.run_next_block()):
            earlier = self._kept[index].items()
            found = {name: _loaded(x) for name, x in earlier if self._is_output(name)} | last
            if ALL_LOGITS in found and ALL_POSITIONS in self._samples[index]:
                all_logits = found.pop(ALL_LOGITS)  # as `sessions.run` does for a whole graph
                found |= {LOGITS: all_logits} if self._samples[index][ALL_POSITIONS] else {}
            yield {name: found[name] for name in self._outputs if name in found} | found

    def run_next_block(self) -> Iterator[Arrays]:
        """Yield, for each sample, the outputs of the whole graph that this block computes."""
        block = self.blocks[self.position]
        feeds = [self._inputs_of(block, index) for index in range(len(self._samples))]
        keys = [(*inputs, *map(id, inputs.values())) for inputs in feeds]
        # Samples with the same key share one run, which is held until the last of them has it.
        waiting, shared = Counter(keys), dict[object, _Kept]()
        source = Serialized(serialize(block.model), self._weights_folder)
        with IsolatedSession(source, as_written=self._as_written) as session:
            for index, key in enumerate(keys):
                waiting[key] -= 1
                results = shared.pop(key, None) or self._run(session, index, feeds[index])
                if waiting[key]:
                    shared[key] = results
                self._kept[index] |= {n: x for n, x in results.items() if self._is_read_later(n)}
                self._count_run()
                yield {name: _loaded(x) for name, x in results.items() if self._is_output(name)}
        self._kept = [{n: x for n, x in k.items() if self._is_read_later(n)} for k in self._kept]
        self.position += 1
        self._release_unused()

    def activations(self) -> Arrays:
        """Return all that crosses into the next block, for `resume`."""
        items = ((index, *item) for index, kept in enumerate(self._kept) for item in kept.items())
        return {f"{index}/{name}": _loaded(x, mapped=True) for index, name, x in items}

    def resume(self, position: int, activations: Arrays) -> None:
        """Go on where a runner of the same graph and samples stopped."""
        self.position = position
        for label, array in activations.items():
            index, _, name = label.partition("/")
            self._kept[int(index)][name] = self._keep(array)

    def _is_output(self, name: str) -> bool:
        return output_of(name, self._outputs) in self._outputs

    def _is_read_later(self, name: str) -> bool:
        return self._last_reader.get(output_of(name, self._last_reader), -1) > self.position

    def _inputs_of(self, block: Block, index: int) -> _Kept:
        available = {**self._samples[index], **self._kept[index]}
        return {name: available[name] for name in block.inputs if name in available}

    def _run(self, session: IsolatedSession, index: int, inputs: _Kept) -> _Kept:
        if index in self.errors:
            return {}
        arrays = {name: _loaded(x) for name, x in inputs.items()}
        try:
            results = session.run(as_input_types(arrays, self._model))
        except SessionError as error:
            if not self._keep_going:
                raise
            self.errors[index] = error
            return {}
        return {n: self._keep(x) if self._is_read_later(n) else x for n, x in results.items()}

    def _keep(self, array: np.ndarray) -> np.ndarray | Path:
        if self._bytes + array.nbytes <= _MOST_BYTES_IN_MEMORY:
            self._bytes += array.nbytes
            return array
        path = Path(self._spilled.name, f"{next(self._file_numbers)}.npy")
        np.save(path, array, allow_pickle=False)
        return path

    def _release_unused(self) -> None:
        held = {id(x): x for kept in self._kept for x in kept.values()}.values()
        self._bytes = sum(x.nbytes for x in held if isinstance(x, np.ndarray))
        needed = {x for x in held if isinstance(x, Path)}
        for path in set(Path(self._spilled.name).iterdir()) - needed:
            path.unlink()

    def _count_run(self) -> None:
        self._runs += 1
        if self._counted and self._runs % len(self.blocks) == 0:
            progress.advance()


def _loaded(kept: np.ndarray | Path, mapped: bool = False) -> np.ndarray:
    if isinstance(kept, Path):
        return np.asarray(np.load(kept, mmap_mode="r" if mapped else None, allow_pickle=False))
    return kept
