"""Small seeded models of each architecture."""

import string

import diffusers
import torch
import transformers


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def conditional_unet(seed=0, **config):
    torch.manual_seed(seed)
    usual = {
        "sample_size": 16,
        "block_out_channels": (32, 64),
        "layers_per_block": 1,
        "norm_num_groups": 8,
        "cross_attention_dim": 32,
        "attention_head_dim": 4,
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DConditionModel(**usual | config).eval()


def plain_unet(**config):
    torch.manual_seed(0)
    usual = {
        "sample_size": 8,
        "block_out_channels": (16, 16),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "down_block_types": ("DownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "UpBlock2D"),
    }
    return diffusers.UNet2DModel(**usual | config).eval()


def vae(**config):
    torch.manual_seed(0)
    usual = {
        "sample_size": 32,
        "block_out_channels": (16, 16),
        "norm_num_groups": 4,
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
    }
    return diffusers.AutoencoderKL(**usual | config).eval()


def clip(projection=False):
    config = transformers.CLIPTextConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        projection_dim=16,
        bos_token_id=0,
        eos_token_id=1,
        pad_token_id=1,
    )
    return (transformers.CLIPTextModelWithProjection if projection else transformers.CLIPTextModel)(
        config
    ).eval()


def clip_tokenizer():
    pieces = [
        "<|startoftext|>",
        "<|endoftext|>",
        *(c + end for c in string.ascii_lowercase for end in ("", "</w>")),
    ]
    return transformers.CLIPTokenizer(
        vocab={piece: i for i, piece in enumerate(pieces)}, merges=[], model_max_length=77
    )


def t5():
    config = transformers.T5Config(
        vocab_size=64, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    return transformers.T5EncoderModel(config).eval()


def t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def controlnet():
    """A fresh one gives zeros, so its output layers get random weights."""
    model = diffusers.ControlNetModel.from_unet(
        conditional_unet(cross_attention_dim=16), conditioning_embedding_out_channels=(8, 8)
    )
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    return model.eval()


def pipeline(family):
    torch.manual_seed(0)
    text = {"text_encoder": clip(family == "sd3"), "tokenizer": clip_tokenizer()}
    flow = diffusers.FlowMatchEulerDiscreteScheduler()
    packed = {
        "shift_factor": 0.1,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
        "mid_block_add_attention": False,
    }
    heads = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    if family == "sd":
        scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False, beta_end=0.012)
        unet = conditional_unet(cross_attention_dim=16)
        made = diffusers.StableDiffusionPipeline(
            vae(),
            **text,
            unet=unet,
            scheduler=scheduler,
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
    elif family == "sdxl":
        unet = conditional_unet(
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=64,
        )
        second = {"text_encoder_2": clip(True), "tokenizer_2": clip_tokenizer()}
        made = diffusers.StableDiffusionXLPipeline(
            vae(), **text, **second, unet=unet, scheduler=diffusers.EulerDiscreteScheduler()
        )
    elif family == "sd3":
        transformer = diffusers.SD3Transformer2DModel(
            sample_size=16,
            in_channels=4,
            out_channels=4,
            joint_attention_dim=32,
            caption_projection_dim=16,
            pooled_projection_dim=32,
            pos_embed_max_size=16,
            **heads | {"num_layers": 2},
        )
        others = {
            "text_encoder_2": clip(True),
            "tokenizer_2": clip_tokenizer(),
            "text_encoder_3": t5(),
            "tokenizer_3": t5_tokenizer(),
        }
        made = diffusers.StableDiffusion3Pipeline(
            transformer.eval(), flow, vae(**packed), **text, **others
        )
    elif family == "flux":
        transformer = diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_single_layers=1,
            joint_attention_dim=32,
            pooled_projection_dim=16,
            guidance_embeds=True,
            axes_dims_rope=(2, 2, 4),
            **heads,
        )
        made = diffusers.FluxPipeline(
            flow,
            vae(**packed),
            **text,
            text_encoder_2=t5(),
            tokenizer_2=t5_tokenizer(),
            transformer=transformer.eval(),
        )
    made.set_progress_bar_config(disable=True)
    return made


def pixart():
    torch.manual_seed(0)
    return diffusers.PixArtTransformer2DModel(
        num_attention_heads=3,
        attention_head_dim=8,
        num_layers=1,
        cross_attention_dim=24,
        caption_channels=32,
        sample_size=16,
        use_additional_conditions=True,
    ).eval()
