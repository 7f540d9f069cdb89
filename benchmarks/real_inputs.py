"""Text and photographs that no export of ours has seen.

The text is from Python's documentation, and the photographs are scikit-image's public samples.
"""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from workloads import Workload

from export_model.data.corpus import Corpus, Split
from export_model.kinds import Request
from export_model.models.lookup import specify
from export_model.shapes.arrays import Arrays

_PHOTOGRAPHS = [
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "camera.png",
    "ihc.png",
    "retina.jpg",
    "hubble_deep_field.jpg",
    "coins.png",
    "grass.png",
    "clock_motion.png",
]
_MORE_PHOTOGRAPHS = ["brick.png", "cell.png", "gravel.png", "moon.png", "page.png", "text.png"]
_COUNT = 24


def photographs() -> list[Path]:
    """List scikit-image's photographs. None of them is among the package's own."""
    folder = Path(str(resources.files("skimage") / "data"))
    return [folder / name for name in _PHOTOGRAPHS + _MORE_PHOTOGRAPHS]


def paragraphs() -> list[str]:
    """Return the paragraphs of Python's documentation, without its headings and tables."""
    texts = (" ".join(x.split()) for text in topics.values() for x in text.split("\n\n"))
    return [text for text in dict.fromkeys(texts) if "---" not in text]


def samples(workload: Workload) -> dict[Split, list[Arrays]]:
    """Return our own samples, for another tool to calibrate and tune on, and others to test on.

    A diffusion model gets timesteps from all over the schedule. Seeded weights have no real input,
    so they get one synthetic sample for each split.
    """
    if workload.is_seeded:
        return {split: _drawn(workload, Corpus(), split, 1) for split in Split}
    if "sequence" in workload.shape:
        outside = Corpus([text for text in paragraphs() if len(text) > 500])
    else:
        outside = Corpus(images=photographs()[: len(_PHOTOGRAPHS)])
    found = {split: _drawn(workload, Corpus(), split, _COUNT) for split in Split}
    tests = (_drawn(workload, outside, split, _COUNT // len(Split)) for split in Split)
    return found | {Split.TEST: [inputs for each in tests for inputs in each]}


def _drawn(workload: Workload, corpus: Corpus, split: Split, count: int) -> list[Arrays]:
    """Draw from one split of the corpus. An empty corpus stands for the package's own."""
    request = Request(workload.kind, workload.checkpoint(), shape=workload.shape, static=True)
    request.samples = [corpus] if corpus else []
    generator = specify(request).dataset.generator
    assert generator is not None
    return [
        generator.search_inputs(split, {}, 7000 + 10 * index + split, (index + 0.5) / count)
        for index in range(count)
    ]


def snr(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Return the SNR of the worst output, whose mean is not signal. It is NaN if one has a NaN."""
    ratios = []
    for actual, reference in zip(outputs, expected, strict=True):
        signal = reference.astype(np.float64)
        ratios.append(np.var(signal) / np.maximum(np.mean((actual - signal) ** 2), 1e-30))
    return float(10 * np.log10(np.min(ratios)))
