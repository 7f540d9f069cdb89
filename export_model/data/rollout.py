"""Many steps of a model whose caller feeds its state back, as in streaming."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from export_model.shapes.arrays import Arrays


@dataclass(frozen=True)
class Rollout:
    frames: Sequence[Arrays]
    """The inputs of each step in turn, over and over. Only the first one's state is used."""
    feedback: Mapping[str, str]
    """For each input that is state, the output that gives its next value."""
    steps: int

    def run(self, call: Callable[[Arrays], Arrays]) -> Iterator[tuple[Arrays, Arrays]]:
        """Each step's inputs and outputs."""
        state = {name: self.frames[0][name] for name in self.feedback}
        for step in range(self.steps):
            inputs = self.frames[step % len(self.frames)] | state
            outputs = call(inputs)
            yield inputs, outputs
            state = {name: outputs[output] for name, output in self.feedback.items()}

    def last_outputs(self, call: Callable[[Arrays], Arrays]) -> Arrays:
        last: Arrays = {}
        for _, outputs in self.run(call):
            last = outputs
        return last
