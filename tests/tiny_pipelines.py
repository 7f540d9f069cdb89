"""Small seeded pipelines whose components have no family, and so are exported by recording."""

import string

import diffusers
import tiny
import tokenizers
import torch
import transformers

TEMPLATE = (
    "<>{% for m in messages %}{% if m.content is string %}{{ m.content[-40:] }}{% else %}"
    "{{ m.content[0].text[-40:] }}{% endif %}{% endfor %}"
)
LAYERS = {
    "vocab_size": 128,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}


def tokenizer():
    """One token for each character."""
    pieces = ["<pad>", "<unk>", *string.printable]
    model = tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, [], unk_token="<unk>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="<pad>", chat_template=TEMPLATE
    )


def flow():
    return diffusers.FlowMatchEulerDiscreteScheduler()


def video_vae(cls):
    return cls(
        base_dim=4,
        z_dim=4,
        dim_mult=[1, 1, 1],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        latents_mean=[0.1] * 4,
        latents_std=[0.9] * 4,
        **({"scale_factor_spatial": 4} if cls is diffusers.AutoencoderKLWan else {}),
    )


def tiny_vae():
    return diffusers.AutoencoderTiny(
        encoder_block_out_channels=(8, 8),
        decoder_block_out_channels=(8, 8),
        num_encoder_blocks=(1, 1),
        num_decoder_blocks=(1, 1),
    ).eval()


def dit():
    transformer = diffusers.DiTTransformer2DModel(
        sample_size=8, num_layers=1, attention_head_dim=8, num_attention_heads=2, out_channels=8
    )
    scheduler = diffusers.DDIMScheduler()
    pipeline = diffusers.DiTPipeline(transformer, tiny.vae(), scheduler)
    pipeline.register_to_config(id2label={1: "goldfish, Carassius auratus"})
    return pipeline


def sana():
    """Its ReLU attention jumps where all of a head's values are negative, so heads are not tiny."""
    transformer = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_attention_heads=2,
        attention_head_dim=16,
        num_cross_attention_heads=2,
        cross_attention_head_dim=16,
        cross_attention_dim=32,
        caption_channels=16,
    )
    blocks = ("ResBlock", "EfficientViTBlock")
    vae = diffusers.AutoencoderDC(
        latent_channels=4,
        attention_head_dim=16,
        encoder_block_types=blocks,
        decoder_block_types=blocks,
        encoder_block_out_channels=(8, 16),
        decoder_block_out_channels=(8, 16),
        encoder_qkv_multiscales=((), (5,)),
        decoder_qkv_multiscales=((), (5,)),
        encoder_layers_per_block=(1, 1),
        decoder_layers_per_block=(1, 1),
        downsample_block_type="conv",
        upsample_block_type="interpolate",
    )
    text = transformers.Gemma2Model(transformers.Gemma2Config(**LAYERS))
    return diffusers.SanaPipeline(tokenizer(), text, vae, transformer, flow())


def qwen_image():
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        axes_dims_rope=(8, 4, 4),
    )
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLConfig(
        text_config=LAYERS | {"rope_parameters": rope},
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 16,
        },
    )
    text = transformers.Qwen2_5_VLForConditionalGeneration(config)
    vae = video_vae(diffusers.AutoencoderKLQwenImage)
    return diffusers.QwenImagePipeline(flow(), vae, text, tokenizer(), transformer)


def z_image():
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=16,
        axes_dims=[8, 4, 4],
        axes_lens=[256, 32, 32],
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    text = transformers.Qwen3Model(transformers.Qwen3Config(**LAYERS))
    return diffusers.ZImagePipeline(
        flow(), tiny.vae(shift_factor=0.1), text, tokenizer(), transformer
    )


def flux2():
    """Klein. It reads the text encoder's layers 9, 18 and 27."""
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=48,
        axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False,
    )
    vae = diffusers.AutoencoderKLFlux2(
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=2,
    )
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    text = transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**LAYERS | {"num_hidden_layers": 27})
    )
    return diffusers.Flux2KleinPipeline(flow(), vae, text, tokenizer(), transformer)


def wan():
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=16,
        ffn_dim=32,
        num_layers=1,
        rope_max_seq_len=64,
    )
    config = transformers.UMT5Config(
        vocab_size=128, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    text, vae = transformers.UMT5EncoderModel(config), video_vae(diffusers.AutoencoderKLWan)
    return diffusers.WanPipeline(tokenizer(), text, vae, flow(), transformer)


def cogvideox():
    transformer = diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=4,
        out_channels=4,
        time_embed_dim=4,
        text_embed_dim=32,
        num_layers=1,
        sample_width=8,
        sample_height=8,
        sample_frames=9,
        use_rotary_positional_embeddings=True,
    )
    vae = diffusers.AutoencoderKLCogVideoX(
        down_block_types=("CogVideoXDownBlock3D",) * 3,
        up_block_types=("CogVideoXUpBlock3D",) * 3,
        block_out_channels=(8, 8, 8),
        latent_channels=4,
        layers_per_block=1,
        norm_num_groups=2,
    )
    scheduler = diffusers.CogVideoXDDIMScheduler()
    return diffusers.CogVideoXPipeline(tiny.t5_tokenizer(), tiny.t5(), vae, transformer, scheduler)


def made(name):
    return ready(globals()[name])


def ready(make):
    torch.manual_seed(0)
    pipeline = make()
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def lumina2():
    """Its transformer turns a mask into Python numbers."""
    transformer = diffusers.Lumina2Transformer2DModel(
        sample_size=4,
        in_channels=4,
        hidden_size=8,
        num_layers=1,
        num_refiner_layers=1,
        num_attention_heads=1,
        num_kv_heads=1,
        multiple_of=16,
        axes_dim_rope=[4, 2, 2],
        cap_feat_dim=16,
    )
    text = transformers.Gemma2Model(transformers.Gemma2Config(**LAYERS))
    vae = tiny.vae(shift_factor=0.1)
    return diffusers.Lumina2Pipeline(transformer, flow(), vae, text, tokenizer())
