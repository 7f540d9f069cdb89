"""A language model's speed and accuracy, beside onnxruntime-genai's builder, on its runtime."""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime_genai as genai
import torch
import transformers
from workloads import WORK, machine, table

from export_model.runtime.model import Model

NAME = "smollm2"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW, SCORED = 128, 64, 512


def export_both(precision: str, reuse: bool) -> dict[str, Path]:
    theirs, ours = (WORK / f"{NAME}-{who}-{precision}" for who in ("builder", "ours"))
    if not (theirs / "genai_config.json").exists():
        source = Path(transformers.utils.cached_file(MODEL, "model.safetensors")).parent
        builder = ["onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
        paths = ["-i", source, "-o", theirs, "-c", WORK / "builder-cache"]
        subprocess.run([sys.executable, "-m", *builder, *paths], check=True, capture_output=True)
    if not (reuse and ours.exists()):
        shutil.rmtree(ours, ignore_errors=True)
        flags = ["--optimize-for=cpu", *([] if precision == "fp32" else [f"--{precision}"])]
        command = ["export_model", "transformers", "--model", MODEL, "-o", ours, *flags]
        subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
    return {f"builder, {precision}": theirs, f"ours, {precision}": ours}


def open_model(folder: Path, threads: int) -> genai.Model:
    config, options = genai.Config(str(folder)), {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return genai.Model(config)


def new_generator(model: genai.Model, length: int) -> genai.Generator:
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=length, min_length=length, do_sample=False)
    return genai.Generator(model, settings)


def token_rates(model: genai.Model, tokens: list[int]) -> tuple[float, float]:
    """Return tokens per second, for the prompt and for what follows."""
    generator, start = new_generator(model, PROMPT + NEW + 1), time.perf_counter()
    generator.append_tokens(tokens[:PROMPT])
    generator.generate_next_token()
    middle = time.perf_counter()
    for _ in range(NEW):
        generator.generate_next_token()
    return PROMPT / (middle - start), NEW / (time.perf_counter() - middle)


def step_by_step(model: genai.Model, tokens: list[int]) -> np.ndarray:
    """Return the logits after each token, from genai's own cache."""
    generator, logits = new_generator(model, len(tokens) + 1), []
    for token in tokens:
        generator.append_tokens([token])
        logits.append(np.array(generator.get_output("logits")).ravel())
    return np.array(logits)


def as_one_prompt(folder: Path, tokens: list[int]) -> np.ndarray:
    config = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    empty = np.zeros((1, config["num_key_value_heads"], 0, config["head_size"]), np.float32)
    model, ids = Model(folder / "model.onnx", "cpu"), np.array([tokens])
    inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "position_ids": [range(len(tokens))]}
    return model({x.name: np.asarray(inputs.get(x.name, empty)) for x in model.inputs})["logits"][0]


def kl_and_agreement(logits: np.ndarray, expected: torch.Tensor) -> str:
    actual = torch.from_numpy(logits).double().log_softmax(-1)
    kl = torch.nn.functional.kl_div(actual, expected, reduction="batchmean", log_target=True)
    return f"{kl:.4f}, {(actual.argmax(-1) == expected.argmax(-1)).double().mean():.1%}"


def measure(precisions: list[str], rounds: int, reuse: bool) -> None:
    """Print the table. The text is "Execution model", from Python's language reference."""
    genai.disable_telemetry_events()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(" ".join(topics["execmodel"].split()))["input_ids"][:SCORED]
    reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0].double().log_softmax(-1)
    folders = {name: x for each in precisions for name, x in export_both(each, reuse).items()}
    rows = {name: [name] for name in folders}
    for threads in (1, 2):
        models = {name: open_model(folder, threads) for name, folder in folders.items()}
        measured: dict[str, list[tuple[float, float]]] = {name: [] for name in folders}
        for _ in range(1 + rounds):
            for name, model in models.items():
                measured[name].append(token_rates(model, tokens))
                time.sleep(0.2)  # its threads spin for a while
        for name, runs in measured.items():
            medians = map(statistics.median, zip(*runs[1:], strict=True))
            rows[name].append(", ".join(f"{x:.1f}" for x in medians))
    for name, folder in folders.items():
        size = sum(path.stat().st_size for path in folder.glob("model.onnx*"))
        logits = as_one_prompt(folder, tokens), step_by_step(models[name], tokens)
        rows[name] += [*(kl_and_agreement(each, expected) for each in logits), f"{size / 1e6:.0f}"]
    speeds = [f"Prompt and generation, tokens/s, {x}" for x in ("1 thread", "2 threads")]
    accuracy = [f"KL and same top token, {x}" for x in ("as a prompt", "step by step")]
    table([NAME, *speeds, *accuracy, "Model, MB"], list(rows.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["fp32", "int8", "int4"])
    parser.add_argument("--reuse", action="store_true", help="keep our exports of an earlier run")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(machine(), "\n")
    measure(arguments.precisions, arguments.rounds, arguments.reuse)


if __name__ == "__main__":
    main()
