"""Put PyTorch's samples for each operator through export-model and the stock exporter.

An operator counts only if every chosen sample of it exports, loads and matches PyTorch. With
--values, the same file must also match on zeros, ties, tails, large integers, NaN and infinities.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import logging
import multiprocessing
import random
import re
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import operator_samples as samples
import operator_values
import torch

EXPORTERS = {"ours": samples.run_ours, "stock": samples.run_stock}
WORST_FIRST = [samples.WRONG, samples.TRACEBACK, samples.REFUSED, samples.MATCHES]


def worst_result(
    name: str, exporter: str, options: argparse.Namespace
) -> samples.OperatorResult | None:
    """Return the worst result among an operator's samples, or None if none is comparable."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable()
    results, dtype = [], getattr(torch, options.dtype)
    for call in samples.calls_of(name, dtype, options.samples, options.seed):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            result = EXPORTERS[exporter](call, Path(folder), options.dynamic)
            if options.values and result.outcome == samples.MATCHES:
                result = operator_values.result_of(name, call, dtype, Path(folder) / "model.onnx")
            results.append(result)
    return min(results, key=lambda x: (WORST_FIRST.index(x.outcome), not x.detail), default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression of names")
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=list(EXPORTERS))
    parser.add_argument("--samples", type=int, default=1, help="for each operator")
    parser.add_argument("--choose", type=int, help="only this many operators, by the seed")
    parser.add_argument("--dtype", default="float32", help="of the samples, such as int64 or bool")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dynamic", action="store_true", help="make every axis Dim.AUTO")
    parser.add_argument("--values", action="store_true", help="also try special values")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    known = samples.operators(getattr(torch, options.dtype))
    names = [name for name in known if re.search(options.pattern, name)]
    names = sorted(random.Random(options.seed).sample(names, options.choose or len(names)))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        run_all = pool.map if options.jobs > 1 else map  # a worker would import torch once more
        for exporter in options.exporters:
            counts = Counter[str]()
            check = functools.partial(worst_result, exporter=exporter, options=options)
            for name, result in zip(names, run_all(check, names), strict=True):
                counts.update([result.outcome] if result else [])
                if result is not None and result.detail:
                    print(exporter, result.outcome, name, result.detail, sep=" | ", flush=True)
            shares = ", ".join(f"{counts[outcome]} {outcome}" for outcome in reversed(WORST_FIRST))
            share = counts[samples.MATCHES] / max(counts.total(), 1)
            print(f"{exporter}: {share:.1%} of {counts.total()} operators: {shares}", flush=True)


if __name__ == "__main__":
    main()
