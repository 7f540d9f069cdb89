"""Small seeded mixtures of experts, one for each kind of router and of expert."""

import torch
import transformers as tf
from tiny_transformers import DECODER, tokenizer

SIZES = DECODER | {"head_dim": 8, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}

CONFIGS = {
    "mixtral": lambda **x: tf.MixtralConfig(**SIZES | {"num_local_experts": 8} | x),
    "qwen3_moe": lambda **x: tf.Qwen3MoeConfig(
        **SIZES | {"num_experts": 8, "moe_intermediate_size": 32} | x
    ),
    "gpt_oss": lambda **x: tf.GptOssConfig(
        **SIZES | {"num_local_experts": 8, "sliding_window": 6, "swiglu_limit": 1.0} | x
    ),
    "granite_moe": lambda **x: tf.GraniteMoeConfig(**SIZES | {"num_local_experts": 8} | x),
    "deepseek_v3": lambda **x: tf.DeepseekV3Config(
        **DECODER | LATENT | {"num_key_value_heads": 4, "v_head_dim": 8} | x,
        n_routed_experts=8, num_experts_per_tok=2, n_group=4, topk_group=2,
        moe_intermediate_size=32, first_k_dense_replace=0,
    ),
}  # fmt: skip


def build(name, **settings):
    """The biases start as zeros, which would hide a mistake, so they are drawn too."""
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(CONFIGS[name](**settings))
    for key, tensor in model.state_dict().items():
        if key.endswith("bias"):
            tensor.normal_(std=model.config.initializer_range)
    return model.eval()


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
