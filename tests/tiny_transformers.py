"""Small seeded transformers checkpoints, each with its tokenizer or processor."""

import hybrids
import tokenizers
import torch
import transformers as tf
from tokenizers import decoders, pre_tokenizers

CHAT = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
LABELS = {"entailment": 0, "<b>other</b>": 1}
SPECIAL = ["<pad>", "</s>", "<s>", "<mask>"]
IDS = {"vocab_size": 260, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4}
DECODER = IDS | LAYERS | HEADS | {"num_key_value_heads": 2, "initializer_range": 0.2}
DECODER |= {"max_position_embeddings": 128}
VISION = LAYERS | HEADS | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8}


def tokenizer(**settings):
    """One token for each byte."""
    letters = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    names = dict(zip(("pad_token", "eos_token", "bos_token", "mask_token"), SPECIAL, strict=True))
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **names, **settings)


def image_processor(size=32):
    return tf.ViTImageProcessor(size={"height": size, "width": size})


def bert(cls=tf.BertModel, **config):
    settings = IDS | LAYERS | HEADS | {"num_hidden_layers": 1, "initializer_range": 0.2}
    return cls(tf.BertConfig(**settings, max_position_embeddings=96, **config))


def _longrope():
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]}
    return {"rope_type": "longrope", "rope_theta": 1e4, **factors}


def _trocr():
    decoder = tf.TrOCRConfig(
        **IDS, d_model=48, decoder_layers=1, decoder_attention_heads=4, decoder_ffn_dim=64,
        max_position_embeddings=64, init_std=0.2,
    )  # fmt: skip
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        tf.ViTConfig(**VISION), decoder
    )
    model = tf.VisionEncoderDecoderModel(config)
    model.generation_config.update(decoder_start_token_id=2, pad_token_id=0, eos_token_id=1)
    return model


def _bart():
    sides = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    sizes = {f"{side}_{k}": x for side in ("encoder", "decoder") for k, x in sides.items()}
    config = tf.BartConfig(**IDS, **sizes, d_model=32, max_position_embeddings=96, init_std=0.3)
    return tf.BartForConditionalGeneration(config)


def _depth_anything():
    backbone = tf.Dinov2Config(
        **VISION | {"num_hidden_layers": 2, "image_size": 56, "patch_size": 14},
        out_indices=[1, 2],
        reshape_hidden_states=False,
    )
    config = tf.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=32, reassemble_factors=[2, 1],
        neck_hidden_sizes=[8, 16], fusion_hidden_size=8, head_hidden_size=8, initializer_range=0.2,
    )  # fmt: skip
    return tf.DepthAnythingForDepthEstimation(config)


MODELS = {
    "qwen3": lambda: (
        tf.Qwen3ForCausalLM(tf.Qwen3Config(**DECODER, head_dim=16, tie_word_embeddings=True)),
        tokenizer(chat_template=CHAT),
    ),
    "gemma3": lambda: (
        tf.Gemma3ForCausalLM(
            tf.Gemma3TextConfig(
                **DECODER,
                head_dim=16,
                sliding_window=6,
                layer_types=["sliding_attention", "full_attention"],
                tie_word_embeddings=False,
            )
        ),
        tokenizer(),
    ),
    "llama": lambda: (
        tf.LlamaForCausalLM(
            tf.LlamaConfig(**DECODER, head_dim=16, tie_word_embeddings=True, attention_bias=True)
        ),
        tokenizer(chat_template=CHAT),
    ),
    "mistral": lambda: (
        tf.MistralForCausalLM(tf.MistralConfig(**DECODER, sliding_window=9)),
        tokenizer(),
    ),
    "phi3": lambda: (
        tf.Phi3ForCausalLM(
            tf.Phi3Config(
                **DECODER, original_max_position_embeddings=32, rope_parameters=_longrope()
            )
        ),
        tokenizer(),
    ),
    "experts": lambda: (
        tf.MixtralForCausalLM(
            tf.MixtralConfig(
                **DECODER | {"num_hidden_layers": 1},
                head_dim=8,
                num_local_experts=4,
                rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
            )
        ),
        tokenizer(),
    ),
    "bart": lambda: (_bart(), tokenizer()),
    "trocr": lambda: (_trocr(), tokenizer(), image_processor()),
    "classifier": lambda: (
        bert(tf.BertForSequenceClassification, id2label=dict(enumerate(LABELS)), label2id=LABELS),
        tokenizer(),
    ),
    "clip": lambda: (
        tf.CLIPModel(
            tf.CLIPConfig(
                text_config=IDS | LAYERS | HEADS | {"num_hidden_layers": 1},
                vision_config=VISION,
                projection_dim=16,
            )
        ),
        tokenizer(),
        image_processor(),
    ),
    "depth": lambda: (
        _depth_anything(),
        tf.DPTImageProcessor(
            size={"height": 56, "width": 56}, keep_aspect_ratio=True, ensure_multiple_of=14
        ),
    ),
    "yolos": lambda: (
        tf.YolosForObjectDetection(
            tf.YolosConfig(
                **VISION | {"image_size": [64, 96], "patch_size": 16},
                num_detection_tokens=5,
                initializer_range=0.5,
            )
        ),
        tf.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}),
    ),
}
MODELS |= {
    name: lambda config=config: (hybrids.with_long_memory(config()), tokenizer())
    for name, config in hybrids.CONFIGS.items()
}


def saved(name, folder):
    torch.manual_seed(0)
    for part in MODELS[name]():
        part.save_pretrained(folder)
    return folder
