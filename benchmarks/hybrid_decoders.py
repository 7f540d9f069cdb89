"""The speed of decoders with recurrent or convolutional layers, beside PyTorch and genai's builder.

All run in fp32, on a prompt and then on the tokens that they generate.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import generation
import torch
import transformers
from storage import Results
from workloads import Workload, table

import export_model

WORKLOADS = ["qwen3.5", "lfm2", "granite"]
_NOT_FOR_GENAI = ["granite"]
"""The builder takes no Mamba layers."""
_THREADS, _NEW = 2, 24
_OURS = "ours"


def graphs(workload: Workload, arguments: argparse.Namespace) -> dict[str, Path]:
    found = {}
    has_builder = arguments.peers is None or "builder" in arguments.peers
    if has_builder and workload.name not in _NOT_FOR_GENAI:
        found["builder"] = generation.by_builder(workload, "fp32")
    if arguments.ours:
        flags = "--optimize-for=cpu", "--task=text-generation"
        folder = workload.kept_ours("cpu-fp32", *flags, rebuild=arguments.rebuild)
        found[_OURS] = folder / "model.onnx"
    return found


def measure(workload: Workload, graphs: dict[str, Path], arguments: argparse.Namespace) -> Results:
    """Print the table, and return each contender's rates."""
    torch.set_num_threads(_THREADS)
    eager = transformers.AutoModelForCausalLM.from_pretrained(workload.checkpoint())
    runtimes: dict[str, generation.Genai | generation.Pipeline] = {
        "PyTorch": generation.Pipeline(eager)
    }
    for name, path in graphs.items():
        if path.with_name("genai_config.json").exists():
            runtimes[f"{name}, genai"] = generation.Genai(path, _THREADS)
    if _OURS in graphs:
        loaded = export_model.load_pipeline(graphs[_OURS].parent, threads=_THREADS).model
        runtimes[f"{_OURS}, load_pipeline"] = generation.Pipeline(loaded)
    prompt = generation.text_tokens(workload)[: generation.PROMPT]
    rates = generation.token_rates(runtimes, prompt, arguments.rounds, _NEW)
    title = f"{workload.name}, {eager.num_parameters() / 1e6:.0f}M parameters, {_THREADS} threads"
    rows = [[name, *(f"{rate:.1f}" for rate in pair)] for name, pair in rates.items()]
    table([title, "Prompt, tokens/s", "Generation, tokens/s"], rows)
    return {
        name: {f"prompt, {_THREADS}": first, f"generation, {_THREADS}": later}
        for name, (first, later) in rates.items()
    }
