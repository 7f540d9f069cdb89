"""One small seeded layer of each kind of token mixer, as a function of its input and state."""

import torch
import transformers as tf
from transformers.cache_utils import Cache, LinearAttentionLayer

WIDTH = 16
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2}
_MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 6, "mamba_chunk_size": 8}
LAYERS = {
    "qwen3_5": ("Qwen3_5GatedDeltaNet", "Qwen3_5Text", _DELTA | {"linear_num_value_heads": 4}),
    "kimi_linear": (
        "KimiLinearDeltaAttention",
        "KimiLinear",
        {"linear_head_dim": 8, "linear_num_heads": 2},
    ),
    "lfm2": ("Lfm2ShortConv", "Lfm2", {"conv_bias": True}),
    "granitemoehybrid": ("GraniteMoeHybridMambaLayer", "GraniteMoeHybrid", _MAMBA_2),
    "mamba2": (
        "Mamba2Mixer",
        "Mamba2",
        {"num_heads": 4, "head_dim": 8, "state_size": 6, "n_groups": 2, "chunk_size": 8}
        | {"time_step_limit": (0.5, 1.0)},
    ),
    "jamba": ("JambaMambaMixer", "Jamba", {"mamba_d_state": 6}),
    "zamba": ("ZambaMambaMixer", "Zamba", {"mamba_d_state": 6}),
}
"""By transformers' folder: the layer's class, its config's, and its sizes."""


class Mixer(torch.nn.Module):
    """Gives the layer's result and its next state. With no state, it starts a text."""

    def __init__(self, name):
        super().__init__()
        cls, config, sizes = LAYERS[name]
        config = getattr(tf, f"{config}Config")(hidden_size=WIDTH, **sizes)
        self.layer = getattr(getattr(getattr(tf.models, name), f"modeling_{name}"), cls)(config, 0)
        torch.manual_seed(0)
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.4)
        self.eval().requires_grad_(False)

    def forward(self, x, conv=None, recurrent=None):
        cache = Cache(layers=[layer := LinearAttentionLayer()])
        if conv is not None:
            layer.conv_states[0], layer.conv_kernel_size[0] = conv.clone(), conv.shape[2]
            layer.has_previous_state[0] = layer.is_conv_states_initialized[0] = True
        if recurrent is not None:
            layer.recurrent_states[0] = recurrent.clone()
            layer.is_recurrent_states_initialized[0] = True
        y = self.layer(x, cache=cache)
        return y, *(x for x in (layer.conv_states[0], layer.recurrent_states[0]) if x is not None)
