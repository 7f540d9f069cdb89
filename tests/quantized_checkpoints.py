"""Small quantized checkpoints, whose tensors each format's own library packed.

`tools/pack_fixtures.py` gives the libraries the integers that `grid` draws, checks that they unpack
to `Grid.weight` there, and saves the packed tensors with their configs.
"""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tiny_transformers
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from export_model.exporters.mapped_weights import MappedWeight

FIXTURES = Path(__file__).parent / "models" / "checkpoints" / "packed"
LLAMA_LAYERS = {
    **{f"model.layers.0.self_attn.{x}_proj": (32, 32) for x in "qkvo"},
    **{f"model.layers.0.mlp.{x}_proj": (64, 32) for x in ("gate", "up")},
    "model.layers.0.mlp.down_proj": (32, 64),
}
GPT2_LAYERS = {
    "transformer.h.0.attn.c_attn": (96, 32),
    "transformer.h.0.attn.c_proj": (32, 32),
    "transformer.h.0.mlp.c_fc": (64, 32),
    "transformer.h.0.mlp.c_proj": (32, 64),
}
CONFIG = tiny_transformers.DECODER | {"num_hidden_layers": 1, "num_key_value_heads": 4}


class Variant(NamedTuple):
    bits: int = 4
    block: tuple = (1, 16)
    """The outputs and inputs that share a scale, or None for all."""
    symmetric: bool = False
    act_order: bool = False
    is_float: bool = False
    layers: dict = LLAMA_LAYERS


VARIANTS = {
    "gptq": Variant(symmetric=True, block=(1, 32)),
    "gptq-act-order": Variant(act_order=True),
    "gptq-per-channel": Variant(block=(1, None)),
    "gptq-2": Variant(2),
    "gptq-3": Variant(3, act_order=True),
    "gptq-8": Variant(8),
    "gptq-gpt2": Variant(layers=GPT2_LAYERS),
    "gptq-v2": Variant(),
    "awq": Variant(),
    "ct-4": Variant(symmetric=True),
    "ct-4-asymmetric": Variant(),
    "ct-4-act-order": Variant(symmetric=True, act_order=True),
    "ct-4-embedding": Variant(layers=LLAMA_LAYERS | {"model.embed_tokens": (260, 32)}),
    "ct-3": Variant(3),
    "ct-8": Variant(8, (1, None), True),
    "ct-w8a8": Variant(8, (1, None), True),
    "ct-fp8-tensor": Variant(8, (None, None), True, is_float=True),
    "ct-fp8-channel": Variant(8, (1, None), True, is_float=True),
    "ct-fp8-block": Variant(8, (24, 24), True, is_float=True),
}


class Grid(NamedTuple):
    values: torch.Tensor
    """Unsigned integers, or FP8 numbers, as [outputs, inputs]."""
    scales: torch.Tensor
    zeros: torch.Tensor
    rows: torch.Tensor
    groups: torch.Tensor

    @property
    def weight(self):
        scales, zeros = (x[self.rows][:, self.groups] for x in (self.scales, self.zeros))
        return (self.values - zeros) * scales


def grid(name, layer):
    """Draw a layer's quantized weights. numpy keeps `RandomState`'s numbers the same for good."""
    variant = VARIANTS[name]
    random, (outputs, inputs) = (
        np.random.RandomState(zlib.crc32(layer.encode())),
        variant.layers[layer],
    )
    rows = np.arange(outputs) // (variant.block[0] or outputs)
    groups = np.arange(inputs) // (variant.block[1] or inputs)
    shape, count = (rows[-1] + 1, groups[-1] + 1), 2**variant.bits
    values = random.randint(count, size=(outputs, inputs))
    scales = (random.uniform(0.3, 0.6, shape) / count).astype(np.float16)
    lowest = 1 if name.startswith("gptq") and name != "gptq-v2" else 0  # AutoGPTQ cannot pack a 0
    zeros = (
        np.full(shape, count // 2) if variant.symmetric else random.randint(lowest, count, shape)
    )
    if variant.act_order:  # layers with the same input have the same order, except here the keys
        groups = np.random.RandomState(inputs + ("k_proj" in layer)).permutation(groups)
    values, scales, zeros = (torch.tensor(x).float() for x in (values, scales, zeros))
    if variant.is_float:
        values, zeros = (values - zeros.mean()).to(torch.float8_e4m3fn).float(), 0 * zeros
    return Grid(values, scales, zeros, torch.tensor(rows), torch.tensor(groups))


def dequantized(name):
    """Return the model that a variant's checkpoint stands for."""
    torch.manual_seed(0)
    is_gpt2 = VARIANTS[name].layers is GPT2_LAYERS
    if is_gpt2:
        config = tf.GPT2Config(**tiny_transformers.IDS, n_embd=32, n_layer=1, n_head=4, n_inner=64)
        model = tf.GPT2LMHeadModel(config)
    else:
        model = tf.LlamaForCausalLM(tf.LlamaConfig(**CONFIG))
    for layer in VARIANTS[name].layers:
        weight = grid(name, layer).weight
        model.get_submodule(layer).weight.data = weight.T.contiguous() if is_gpt2 else weight
    return model.eval()


def packed(name):
    """Return a variant's quantization config and its packed tensors."""
    configs = json.loads((FIXTURES / "configs.json").read_text())
    return configs[name], load_file(FIXTURES / f"{name}.safetensors")


def save(model, settings, tensors, folder, **options):
    """Save a model with these tensors in place of their layers' weights."""
    model.save_pretrained(folder, **options)
    tiny_transformers.tokenizer().save_pretrained(folder)
    replaced = {name.rpartition(".")[0] + ".weight" for name in tensors}
    plain = load_file(folder / "model.safetensors").items()
    plain = {name: x for name, x in plain if name not in replaced}
    copies = {name: x.clone() for name, x in (plain | tensors).items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def saved(name, folder):
    return save(dequantized(name), *packed(name), folder)


def mixture(name):
    """Return a mixture whose experts are a variant's layers, and the tensors for those."""
    torch.manual_seed(0)
    config = tf.MixtralConfig(**CONFIG, num_local_experts=3, num_experts_per_tok=2)
    model, own_tensors, tensors = tf.MixtralForCausalLM(config).eval(), packed(name)[1], {}
    experts = model.model.layers[0].mlp.experts
    for index, parts in enumerate([("gate", "up"), ("up", "gate"), ("up", "up")]):
        layers = [f"model.layers.0.mlp.{part}_proj" for part in (*parts, "down")]
        gate, up, down = (grid(name, layer).weight for layer in layers)
        experts.gate_up_proj.data[index], experts.down_proj.data[index] = (
            torch.cat([gate, up]),
            down,
        )
        for layer, own in zip(layers, ("w1", "w3", "w2"), strict=True):
            path = f"model.layers.0.block_sparse_moe.experts.{index}.{own}"
            tensors |= {
                k.replace(layer, path): x for k, x in own_tensors.items() if k.startswith(layer)
            }
    return model, tensors


def is_computed_on_each_read(weight):
    """Tell whether a weight holds no values of its own."""
    return isinstance(weight, MappedWeight) and not torch.is_tensor(weight._storage.values)
