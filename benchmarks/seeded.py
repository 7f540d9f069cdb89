"""Large checkpoints with seeded weights in 16 bits, written without building the model."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from storage import kept

_SHARD_BYTES = 500_000_000
_EMBEDDING_STD = 0.1
_LOGITS_STD = 2.5
_CHANNEL_SPREAD, _TOKEN_SPREAD = 0.5, 0.15
"""Trained models have outlier channels and likelier tokens. These are the sigmas of lognormals."""
_BLOCK_GAIN = 0.6
"""How much the blocks add to the residual stream. Rounding to 4 bits then costs a KL near 0.1."""

Draw = Callable[[str, torch.Size], torch.Tensor]
"""Gives the parameter of this name and shape, in fp32."""


def llama(name: str, config: transformers.LlamaConfig, tokenizer: str) -> Path:
    """Write a Llama in bf16, unless it is there, with the tokenizer of another checkpoint."""

    def write(partial: Path) -> None:
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        model.config.architectures, model.config.dtype = [type(model).__name__], torch.bfloat16
        model.config.save_pretrained(partial)
        model.generation_config.save_pretrained(partial)
        transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(partial)
        _write_shards(model, draw_decoder(config), torch.bfloat16, partial, "model")

    return kept(name, write)


def diffusers_model(name: str, build: Callable[[], Any]) -> Path:
    """Write a model in fp16, unless it is there. Its weights have PyTorch's initial variance."""

    def draw(name: str, shape: torch.Size) -> torch.Tensor:
        if len(shape) > 1:
            return torch.randn(shape).div_(math.sqrt(3 * math.prod(shape[1:])))
        return torch.ones(shape) if name.endswith("weight") else 0.02 * torch.randn(shape)

    def write(partial: Path) -> None:
        with torch.device("meta"):
            model = build()
        model.save_config(partial)
        _write_shards(model, draw, torch.float16, partial, "diffusion_pytorch_model")

    return kept(name, write)


def draw_decoder(config: transformers.PreTrainedConfig) -> Draw:
    """For a model that names its weights as Llama does, with or without stacks of experts."""

    def draw(name: str, shape: torch.Size) -> torch.Tensor:
        if name == "model.norm.weight":
            # Without random signs, a tied head would predict its own input token with certainty.
            scale = _LOGITS_STD / (_EMBEDDING_STD * math.sqrt(config.hidden_size))
            return scale * _uneven(shape[0], _CHANNEL_SPREAD) * torch.randn(shape).sign()
        if len(shape) == 1:
            return _uneven(shape[0], _CHANNEL_SPREAD)
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            rows = _EMBEDDING_STD * _uneven(shape[0], _TOKEN_SPREAD)
            return torch.randn(shape).mul_(rows[:, None])
        std = 1 / math.sqrt(shape[-1])
        if name.endswith(("o_proj.weight", "down_proj.weight", "experts.down_proj")):
            std *= _BLOCK_GAIN * _EMBEDDING_STD / math.sqrt(config.num_hidden_layers)
        return torch.randn(shape).mul_(std)

    return draw


def _uneven(count: int, spread: float) -> torch.Tensor:
    """Draw positive factors whose mean square is 1."""
    factors = torch.exp(spread * torch.randn(count))
    return factors / factors.square().mean().sqrt()


def _write_shards(
    model: torch.nn.Module, draw: Draw, dtype: torch.dtype, folder: Path, stem: str
) -> None:
    """Hold one shard at a time, and one of its tensors in fp32. A tied weight is stored once."""
    parameters = dict(model.named_parameters())
    split = split_state_dict_into_shards_factory(
        parameters,
        get_storage_size=lambda tensor: tensor.numel() * dtype.itemsize,
        filename_pattern=stem + "{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    torch.manual_seed(0)
    for file, names in split.filename_to_tensors.items():
        save_file(
            {name: draw(name, parameters[name].shape).to(dtype) for name in names},
            folder / file,
            metadata={"format": "pt"},
        )
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=1))
