"""The decoders whose export is measured, the time of one pass of each, and its estimated cost."""

from __future__ import annotations

import statistics
import time
from typing import NamedTuple

import seeded
import torch
import transformers
from huggingface_hub import snapshot_download

from export_model.workflow import machine
from export_model.workflow.estimate import ModelSize

_TOKENS = 1024
_LAYERS_TIMED = 4
_NODES_PER_LAYER = 220
"""Of a captured Llama."""


def llama_config(
    width: int, mlp: int, layers: int, heads: int, kv_heads: int, **more: object
) -> transformers.LlamaConfig:
    """What is not given is as in SmolLM2-1.7B-Instruct."""
    smollm2 = {
        "vocab_size": 49152,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 130000.0},
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 2,
    }
    return transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        **smollm2 | more,
    )


TRAINED = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
SEEDED = {
    "llama-1.7b": llama_config(2048, 8192, 24, 32, 32),
    "llama-4b": llama_config(3072, 9216, 36, 24, 8),
}
LLAMA_8B = llama_config(4096, 14336, 32, 32, 8, vocab_size=128256, tie_word_embeddings=False)


def download(model: str) -> str:
    """Fetch a checkpoint ahead of its timed export."""
    snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"])
    return model


def checkpoint(name: str) -> str:
    if name in TRAINED:
        return download(TRAINED[name])
    return str(seeded.llama(f"{name}-seeded", SEEDED[name], TRAINED["smollm2-135m"]))


class PassTime(NamedTuple):
    seconds: float
    is_extrapolated: bool

    def __str__(self) -> str:
        source = f", from {_LAYERS_TIMED} layers and the head" if self.is_extrapolated else ""
        return f"{self.seconds:.2f} s{source}"


def time_pass(path: str) -> PassTime:
    """Time PyTorch's fp32 forward over 1,024 tokens. Of too large a model, only a part is run."""
    config = transformers.AutoConfig.from_pretrained(path)
    layers = config.num_hidden_layers
    # Loading holds the stored weights beside the widened ones.
    fits = 2 * size_of(config).fp32_bytes < machine.memory().available or layers <= _LAYERS_TIMED
    config.num_hidden_layers = layers if fits else _LAYERS_TIMED
    transformers.logging.set_verbosity_error()  # it would list the layers that are left out
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path, config=config, dtype=torch.float32
    )
    seconds = _time_forward(model)
    if fits:
        return PassTime(seconds, is_extrapolated=False)
    del model.model.layers[:]
    head = _time_forward(model)
    return PassTime(head + (seconds - head) * layers / _LAYERS_TIMED, is_extrapolated=True)


@torch.inference_mode()
def _time_forward(model: transformers.PreTrainedModel) -> float:
    """Return the median of three runs, which leaves out a slow first one."""
    seed = torch.Generator().manual_seed(0)
    tokens, times = torch.randint(model.config.vocab_size, (1, _TOKENS), generator=seed), []
    for _ in range(3):
        start = time.perf_counter()
        model(tokens)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def size_of(config: transformers.PreTrainedConfig) -> ModelSize:
    """Describe a decoder that is stored in 16 bits to the estimate, from its config alone."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    sizes = [parameter.numel() for parameter in model.parameters()]
    linear = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    cached = 2 * config.num_key_value_heads * config.head_dim
    return ModelSize(
        fp32_bytes=4 * sum(sizes),
        stored_bytes=2 * sum(sizes),
        is_decoder=True,
        nodes=_NODES_PER_LAYER * config.num_hidden_layers,
        largest_weight=max(sizes),
        widest_input=max(layer.in_features for layer in linear),
        values_per_token=config.vocab_size + config.num_hidden_layers * cached,
    )
