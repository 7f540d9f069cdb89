"""How fast a mixture of experts reads and writes, beside PyTorch.

Its weights are seeded, so it says nothing about quantized accuracy. Our graphs run on
onnxruntime-genai.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import generation
import numpy as np
import seeded
import torch
import transformers
from storage import Results, megabytes
from workloads import Workload, table

_VOCABULARY = 4096


def _model() -> transformers.PreTrainedModel:
    """Its experts hold 101M of its 107M weights, which is about their share in Qwen3-30B-A3B."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=_VOCABULARY,
        hidden_size=512,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_experts=32,
        num_experts_per_tok=2,
        moe_intermediate_size=512,
        norm_topk_prob=True,
        max_position_embeddings=1024,
    )
    model, draw = transformers.Qwen3MoeForCausalLM(config), seeded.draw_decoder(config)
    for name, weight in model.named_parameters():
        weight.data = draw(name, weight.shape)
    return model.to(torch.bfloat16)


WORKLOAD = Workload("experts", "transformers", _model, {})


def graphs(workload: Workload, arguments: argparse.Namespace) -> dict[str, Path]:
    portable = workload.kept_ours("fp32", rebuild=arguments.rebuild) / "model.onnx"
    for_cpu = generation.our_graphs(workload, arguments)
    return {"portable, fp32": portable} | {f"cpu, {name}": x for name, x in for_cpu.items()}


def measure(workload: Workload, graphs: dict[str, Path], arguments: argparse.Namespace) -> Results:
    """Print the table, and return each contender's rates."""
    threads = generation.THREADS[-1]
    torch.set_num_threads(threads)
    source = workload.checkpoint()
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    runtimes = {"PyTorch": generation.Pipeline(model)}
    runtimes |= {name: generation.Genai(path, threads) for name, path in graphs.items()}
    prompt = np.random.default_rng(0).integers(_VOCABULARY, size=generation.PROMPT).tolist()
    rates = generation.token_rates(runtimes, prompt, arguments.rounds)
    sizes = {name: f"{megabytes(path):.0f}" for name, path in graphs.items()}
    rows = [[name, f"{x:.0f}", f"{y:.0f}", sizes.get(name, "")] for name, (x, y) in rates.items()]
    head = [f"{workload.name}, {threads} threads", "Prompt, tokens/s", "Generation, tokens/s"]
    table([*head, "Model, MB"], rows)
    return {name: {"prompt": x, "generation": y} for name, (x, y) in rates.items()}
