"""A language model's speed and accuracy, beside onnxruntime-genai's builder and llama.cpp.

Our graph and the builder's run on onnxruntime-genai. The text is from Python's language reference.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Protocol

import huggingface_hub
import numpy as np
import onnxruntime_genai as genai
import torch
import transformers
from storage import WORK, Results, kept, megabytes, output_of
from workloads import Workload, table

import export_model
from export_model.runtime.model import Model

PEERS = ["builder", "llama.cpp"]
GGUF_TYPES = {"fp32": ["F32"], "int8": ["Q8_0"], "int4": ["Q4_0", "IQ4_NL", "Q4_K_M"]}
PRECISIONS = list(GGUF_TYPES)
THREADS = (1, 2)
PROMPT, LONG_PROMPT, NEW, SCORED = 128, 2000, 64, 512


class Runtime(Protocol):
    """A loaded decoder. Each method starts with an empty cache."""

    def token_times(self, prompt: list[int], count: int) -> list[float]:
        """Generate greedily, and return the clock at the start and after each new token."""

    def logits_as_prompt(self, tokens: list[int]) -> np.ndarray:
        """Return the logits after each token, from one run."""

    def logits_by_step(self, tokens: list[int]) -> np.ndarray:
        """Return the same from one run for each token, through the runtime's own cache."""


class Genai:
    """Implements `Runtime`."""

    def __init__(self, path: Path, threads: int) -> None:
        genai.disable_telemetry_events()
        config, options = genai.Config(str(path.parent)), {"intra_op_num_threads": threads}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
        self._path, self._model = path, genai.Model(config)

    def token_times(self, prompt: list[int], count: int) -> list[float]:
        generator, times = self._generator(len(prompt) + count), [time.perf_counter()]
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            times.append(time.perf_counter())
        return times

    def logits_as_prompt(self, tokens: list[int]) -> np.ndarray:
        config = json.loads(self._path.with_name("genai_config.json").read_text())
        sizes = config["model"]["decoder"]
        empty = np.zeros((1, sizes["num_key_value_heads"], 0, sizes["head_size"]), np.float32)
        model, ids = Model(self._path, "cpu"), np.array([tokens])
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(tokens))[None],
        }
        return model({x.name: known.get(x.name, empty) for x in model.inputs})["logits"][0]

    def logits_by_step(self, tokens: list[int]) -> np.ndarray:
        generator, logits = self._generator(len(tokens) + 1), []
        for token in tokens:
            generator.append_tokens([token])
            logits.append(np.array(generator.get_output("logits")).ravel())
        return np.array(logits)

    def _generator(self, length: int) -> genai.Generator:
        settings = genai.GeneratorParams(self._model)
        settings.set_search_options(max_length=length, min_length=length, do_sample=False)
        return genai.Generator(self._model, settings)


class Pipeline:
    """transformers' `generate`, on a PyTorch model or on our export. It is only timed."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def token_times(self, prompt: list[int], count: int) -> list[float]:
        ids, times = torch.tensor([prompt]), [time.perf_counter()]

        def never_stop(*_: object, **__: object) -> torch.Tensor:
            times.append(time.perf_counter())
            return torch.tensor([False])

        self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            stopping_criteria=transformers.StoppingCriteriaList([never_stop]),
        )
        return times


def graphs(workload: Workload, arguments: argparse.Namespace) -> dict[str, Path]:
    chosen, found = PEERS if arguments.peers is None else arguments.peers, {}
    for precision in arguments.precisions:
        if "builder" in chosen:
            found[f"builder, {precision}"] = by_builder(workload, precision)
            if precision == "int4":
                found["builder, int4, k_quant"] = by_builder(workload, precision, method="k_quant")
        if "llama.cpp" in chosen:
            from llama_peer import by_llama_cpp

            for kind in GGUF_TYPES[precision]:
                found[f"llama.cpp, {kind}"] = by_llama_cpp(workload, kind)
        if arguments.ours:
            found[f"ours, {precision}"] = _ours(workload, precision, arguments)
    return found


def our_graphs(workload: Workload, arguments: argparse.Namespace) -> dict[str, Path]:
    return {precision: _ours(workload, precision, arguments) for precision in arguments.precisions}


def _ours(workload: Workload, precision: str, arguments: argparse.Namespace) -> Path:
    flags = ["--optimize-for=cpu", *([] if precision == "fp32" else [f"--{precision}"])]
    return workload.kept_ours(f"cpu-{precision}", *flags, rebuild=arguments.rebuild) / "model.onnx"


def by_builder(
    workload: Workload, precision: str, provider: str = "cpu", method: str = "default"
) -> Path:
    """Like ours, its graph computes the logits of a prompt's last token only."""

    def build(folder: Path) -> None:
        source, files = workload.checkpoint(), ["*.json", "*.txt", "*.safetensors"]
        if not Path(source).is_dir():
            source = huggingface_hub.snapshot_download(source, allow_patterns=files)
        builder = ["onnxruntime_genai.models.builder", "-e", provider, "-p", precision]
        paths = ["-i", source, "-o", folder, "-c", WORK / "builder-cache"]
        options = ["--extra_options", "prune_lm_head=true", f"algo_config={method}"]
        output_of([sys.executable, "-m", *builder, *paths, *options])

    return kept(f"{workload.name}-builder-{provider}-{precision}-{method}", build) / "model.onnx"


def _open(path: Path, threads: int) -> Runtime:
    if path.suffix == ".gguf":
        from llama_peer import LlamaCpp

        return LlamaCpp(path, threads)
    return Genai(path, threads)


def text_tokens(workload: Workload) -> list[int]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.checkpoint())
    text = " ".join(f"{topics['execmodel']} {topics['types']}".split())
    return tokenizer(text, verbose=False)["input_ids"]


def token_rates(
    runtimes: Mapping[str, Runtime | Pipeline], prompt: list[int], rounds: int, new: int = NEW
) -> dict[str, tuple[float, float]]:
    """Return the median tokens per second, for the prompt and for what follows. They take turns."""
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in runtimes}
    for runtime in runtimes.values():
        runtime.token_times(prompt[:PROMPT], 2)
    for _ in range(rounds):
        for name, runtime in runtimes.items():
            time.sleep(0.2)  # the last one's threads spin for a while
            start, first, *others = runtime.token_times(prompt, 1 + new)
            rates[name].append((len(prompt) / (first - start), len(others) / (others[-1] - first)))
    return {
        name: tuple(map(statistics.median, zip(*each, strict=True))) for name, each in rates.items()
    }


@torch.no_grad()
def reference(workload: Workload, tokens: list[int]) -> torch.Tensor:
    source = workload.checkpoint()
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model(torch.tensor([tokens])).logits[0].double().log_softmax(-1)


def kl_and_agreement(logits: np.ndarray, expected: torch.Tensor) -> tuple[float, float]:
    actual = torch.from_numpy(logits).double().log_softmax(-1)
    kl = torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
    return kl.item(), (actual.argmax(-1) == expected.argmax(-1)).double().mean().item()


def measure(workload: Workload, graphs: dict[str, Path], arguments: argparse.Namespace) -> Results:
    """Print the table. Return each graph's rates by thread count, its size, and its worse KL."""
    tokens = text_tokens(workload)[:SCORED]
    expected = reference(workload, tokens)
    rows = {name: [name] for name in graphs}
    results: Results = {name: {} for name in graphs}
    for threads in THREADS:
        runtimes = {name: _open(path, threads) for name, path in graphs.items()}
        for name, rates in token_rates(runtimes, tokens[:PROMPT], arguments.rounds).items():
            results[name] |= {f"prompt, {threads}": rates[0], f"generation, {threads}": rates[1]}
            rows[name].append(", ".join(f"{rate:.1f}" for rate in rates))
    for name, runtime in runtimes.items():
        logits = runtime.logits_as_prompt(tokens), runtime.logits_by_step(tokens)
        # The builder's graph cannot give the logits of a whole prompt.
        scores = [kl_and_agreement(x, expected) for x in logits if len(x) == len(tokens)]
        size = megabytes(graphs[name])
        results[name] |= {"kl": float(np.max([kl for kl, _ in scores])), "megabytes": size}
        cells = [f"{kl:.4f}, {same:.1%}" for kl, same in scores]
        rows[name] += [*[""] * (len(logits) - len(cells)), *cells, f"{size:.0f}"]
    speeds = [f"Prompt and generation, tokens/s, {x}" for x in ("1 thread", "2 threads")]
    accuracy = [f"KL and same top token, {x}" for x in ("as a prompt", "step by step")]
    table([workload.name, *speeds, *accuracy, "Model, MB"], list(rows.values()))
    return results


def measure_long_context(
    workload: Workload, graphs: dict[str, Path], arguments: argparse.Namespace
) -> Results:
    """Print the rates of `load_pipeline` and of genai, on our graphs, after a long prompt."""
    prompt, rows, results = text_tokens(workload)[:LONG_PROMPT], [], {}
    for precision, path in graphs.items():
        loaded = export_model.load_pipeline(path.parent, threads=THREADS[-1]).model
        runtimes = {"genai": Genai(path, THREADS[-1]), "load_pipeline": Pipeline(loaded)}
        rates = token_rates(runtimes, prompt, arguments.rounds)
        results[precision] = {name: generation for name, (_, generation) in rates.items()}
        share = results[precision]["load_pipeline"] / results[precision]["genai"]
        rows.append([precision, *(f"{x:.1f}, {y:.1f}" for x, y in rates.values()), f"{share:.2f}"])
    head = [f"Prompt and generation, tokens/s, {name}" for name in ("genai", "load_pipeline")]
    title = f"{workload.name} after {len(prompt):,} tokens, on {THREADS[-1]} threads"
    table([title, *head, "Generation, times genai"], rows)
    return results
