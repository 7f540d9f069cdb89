"""Small seeded decoders whose layers keep other state than keys and values, or none."""

import torch
import transformers as tf

IDS = {"vocab_size": 260, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
BASE = IDS | {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
BASE |= {"tie_word_embeddings": False}
ATTENTION = BASE | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
ATTENTION |= {"max_position_embeddings": 128}
LINEAR_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_RULE = ATTENTION | LINEAR_THEN_FULL | {"linear_num_key_heads": 2, "linear_key_head_dim": 8}
DELTA_RULE |= {"linear_num_value_heads": 4, "linear_value_head_dim": 16}
MAMBA_2 = ATTENTION | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
SHARED = ATTENTION | {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 6}
SHARED |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 16}
SHARED |= {"vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 8}

CONFIGS = {
    "qwen3_5": lambda: tf.Qwen3_5TextConfig(**DELTA_RULE, head_dim=32),
    "lfm2": lambda: tf.Lfm2Config(
        **ATTENTION, layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False
    ),
    "granite": lambda: tf.GraniteMoeHybridConfig(
        **MAMBA_2, **LINEAR_THEN_FULL, num_local_experts=0, shared_intermediate_size=64
    ),
    "mamba2": lambda: tf.Mamba2Config(
        **BASE, num_heads=4, head_dim=16, state_size=8, n_groups=2, chunk_size=16
    ),
    "gemma4": lambda: tf.Gemma4TextConfig(**SHARED, global_head_dim=32),
    "mamba": lambda: tf.MambaConfig(**BASE, state_size=8),
    "falcon_h1": lambda: tf.FalconH1Config(**MAMBA_2 | {"num_hidden_layers": 1}, mamba_d_ssm=64),
    "recurrent_gemma": lambda: tf.RecurrentGemmaConfig(
        **ATTENTION, block_types=["recurrent", "attention"], attention_window_size=16
    ),
}


@torch.no_grad()
def with_long_memory(config):
    """Make a model whose state decays slowly, so that its tokens depend on that state."""
    model = tf.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-3, -1)
        elif name.endswith(("dt_bias", "dt_proj.bias")):
            weight.uniform_(-1, 0)
        elif "conv" in name and (weight.ndim == 3 or name.endswith("bias")):
            weight.normal_(0, 0.5)
    return model
