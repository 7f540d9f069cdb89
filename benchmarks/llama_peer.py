"""llama.cpp as a peer: quantizing a Llama checkpoint to GGUF, and running it.

llama-cpp-python has llama.cpp's library, but not its converter or its `llama-imatrix` program.
So the GGUF file and the importance matrix are made here. The file has no tokenizer.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import logging
import random
import time
import weakref
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
import transformers
from storage import kept
from workloads import Workload

from export_model.data import builtin_texts
from export_model.data.corpus import Split

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
_CHUNKS, _CHUNK_TOKENS = 8, 512
_CONTEXT = 512


def by_llama_cpp(workload: Workload, kind: str) -> Path:
    """Return the GGUF file of a type such as "Q4_K_M", quantized with an importance matrix."""

    def convert(folder: Path) -> None:
        source = workload.checkpoint()
        model = transformers.LlamaForCausalLM.from_pretrained(source, dtype=torch.float32)
        write_gguf(model, folder / "model.gguf")
        np.savez(folder / "imatrix.npz", **importance_matrix(model, _calibration_tokens(source)))

    def build(folder: Path) -> None:
        with np.load(fp32 / "imatrix.npz") as matrix:
            quantize(fp32 / "model.gguf", folder / "model.gguf", kind, dict(matrix))

    fp32 = kept(f"{workload.name}-gguf-F32", convert)
    return (fp32 if kind == "F32" else kept(f"{workload.name}-gguf-{kind}", build)) / "model.gguf"


def _gguf_names(model: transformers.LlamaForCausalLM) -> dict[str, str]:
    """Map each parameter's name to GGUF's. A tied head is not a parameter of its own."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    return {
        name: names.get_name(name, (".weight", ".bias")) for name, _ in model.named_parameters()
    }


def write_gguf(model: transformers.LlamaForCausalLM, path: Path) -> None:
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("no_vocab")
    for name, gguf_name in _gguf_names(model).items():
        weight = model.get_parameter(name).detach().numpy()
        if ".q_proj." in name or ".k_proj." in name:
            # Its RoPE rotates adjacent channels, where transformers' pairs a head's two halves.
            halves = weight.reshape(-1, 2, config.head_dim // 2, *weight.shape[1:])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(gguf_name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _calibration_tokens(source: str) -> torch.Tensor:
    """Return chunks of the texts that our own export calibrates on."""
    texts = builtin_texts.all_passages(Split.CALIBRATION)
    random.Random(0).shuffle(texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer("\n\n".join(texts), verbose=False)["input_ids"]
    return torch.tensor(tokens[: _CHUNKS * _CHUNK_TOKENS]).view(_CHUNKS, _CHUNK_TOKENS)


@torch.no_grad()
def importance_matrix(
    model: transformers.LlamaForCausalLM, chunks: torch.Tensor
) -> dict[str, np.ndarray]:
    """Return the mean square of each input channel of each linear layer, as `llama-imatrix` does.

    Like that program, it leaves out the head.
    """
    names, means = _gguf_names(model), collections.defaultdict(float)

    def observe(name: str, _: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        means[name] += inputs[0].square().mean((0, 1)).numpy() / len(chunks)

    hooks = [
        layer.register_forward_pre_hook(functools.partial(observe, names[f"{name}.weight"]))
        for name, layer in model.model.named_modules(prefix="model")
        if isinstance(layer, torch.nn.Linear)
    ]
    for chunk in chunks:
        model.model(chunk[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return dict(means)


def quantize(source: Path, target: Path, kind: str, matrix: dict[str, np.ndarray]) -> None:
    entries = [
        (name.encode(), values.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), values.size)
        for name, values in matrix.items()
    ]
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    # An entry without a name ends the array.
    settings.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantize {source} to {kind}.")


class LlamaCpp:
    """Implements `generation.Runtime`, with llama.cpp's default settings."""

    def __init__(self, path: Path, threads: int) -> None:
        llama_cpp.llama_backend_init()
        model_settings = llama_cpp.llama_model_default_params()
        model_settings.n_gpu_layers = 0
        model = llama_cpp.llama_model_load_from_file(bytes(path), model_settings)
        if not model:
            raise SystemExit(f"llama.cpp could not load {path}. Delete its folder, and run again.")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = _CONTEXT, threads, threads
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        weakref.finalize(self, _free, self._context, model)

    def token_times(self, prompt: list[int], count: int) -> list[float]:
        self._clear_cache()
        times, tokens = [time.perf_counter()], prompt
        for _ in range(count):
            tokens = [int(self._decode(tokens).argmax())]
            times.append(time.perf_counter())
        return times

    def logits_as_prompt(self, tokens: list[int]) -> np.ndarray:
        self._clear_cache()
        return self._decode(tokens, all_logits=True).copy()

    def logits_by_step(self, tokens: list[int]) -> np.ndarray:
        self._clear_cache()
        return np.concatenate([self._decode([token]).copy() for token in tokens])

    def _clear_cache(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def _decode(self, tokens: list[int], all_logits: bool = False) -> np.ndarray:
        """Append tokens to the cache. The next call overwrites the logits that this returns."""
        ids = (llama_cpp.llama_token * len(tokens))(*tokens)
        batch = llama_cpp.llama_batch_get_one(ids, len(tokens))
        if all_logits:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if status := llama_cpp.llama_decode(self._context, batch):
            raise SystemExit(f"llama_decode failed with status {status}.")
        shape = (len(tokens) if all_logits else 1, self._vocabulary)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)


def _free(context: Any, model: Any) -> None:
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
