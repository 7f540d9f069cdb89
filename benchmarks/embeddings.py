"""An embedder as most people export it, with dynamic axes, beside our portable fp32 graph.

The reference is sentence-transformers on PyTorch. The texts are from Python's documentation.
"""

from __future__ import annotations

import argparse
import functools
import random
from typing import Any

import numpy as np
import peers
import real_inputs
from single_pass import Graph, our_graph
from stopwatch import alternate
from storage import Results, megabytes
from workloads import Workload, table

from export_model.shapes.arrays import Arrays

BASELINE = "ours, portable fp32"
_OURS = {
    BASELINE: ["portable-fp32"],
    "ours, int8": ["cpu-int8-dynamic", "--int8", "--optimize-for=cpu"],
}
"""Each row's label and options."""
_BATCHES, _BATCH_SIZE = 8, 8


def graphs(workload: Workload, arguments: argparse.Namespace) -> dict[str, Graph]:
    found = {"stock": Graph(workload.stock(static=False))}
    if arguments.peers is None or "quantizer" in arguments.peers:
        found["onnxruntime's quantizer"] = Graph(peers.quantized(workload, static=False))
    if arguments.ours:
        for name, words in _OURS.items():
            found[name] = our_graph(workload.kept_ours(*words, rebuild=arguments.rebuild))
    return found


def _tokenized(tokenizer: Any, texts: list[str], length: int) -> Arrays:
    return dict(
        tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="np")
    )


def _cosines(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    return np.sum(actual * expected, axis=1) / norms


def measure(workload: Workload, graphs: dict[str, Graph], arguments: argparse.Namespace) -> Results:
    """Print the table. Return each graph's seconds on one text, and its lowest cosine."""
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(workload.checkpoint(), device="cpu")
    tokenize = functools.partial(_tokenized, reference.tokenizer)
    paragraphs = real_inputs.paragraphs()
    texts = random.Random(0).sample(paragraphs, _BATCHES * _BATCH_SIZE)
    expected = reference.encode(texts, batch_size=_BATCH_SIZE).astype(np.float64)
    batches = [
        tokenize(texts[start : start + _BATCH_SIZE], reference.max_seq_length)
        for start in range(0, len(texts), _BATCH_SIZE)
    ]
    runs = {name: graph.open(graph.path) for name, graph in graphs.items()}
    length = workload.shape["sequence"]
    one_text, several = (
        alternate(
            {name: functools.partial(run, inputs) for name, run in runs.items()}, arguments.rounds
        )
        for inputs in (
            tokenize([max(paragraphs, key=len)], length),
            tokenize(texts[:_BATCH_SIZE], length),
        )
    )
    baseline = BASELINE if BASELINE in graphs else "stock"

    rows, results = [], {}
    for name, run in runs.items():
        embeddings = np.concatenate([run(batch)[-1] for batch in batches]).astype(np.float64)
        cosine, share = float(_cosines(embeddings, expected).min()), graphs[name].int8_share
        results[name] = {"seconds": one_text[name], "cosine": cosine, "int8_share": share}
        speeds = [
            f"{1e3 * times[name]:,.1f}, {times[baseline] / times[name]:.2f}"
            for times in (one_text, several)
        ]
        size = f"{megabytes(graphs[name].path):,.0f}"
        rows.append([name, *speeds, f"{cosine:.5f}", "" if share is None else f"{share:.0%}", size])
    shapes = f"1 text of {length} tokens", f"{_BATCH_SIZE} padded texts"
    head = [f"{shape}: ms, and times {baseline.removeprefix('ours, ')}" for shape in shapes]
    accuracy = f"Lowest cosine on {len(texts)} texts"
    table([workload.name, *head, accuracy, "Arithmetic in int8", "Files, MB"], rows)
    return results
