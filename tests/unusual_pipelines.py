"""Small seeded pipelines, each with a quirk that recording has to follow, named in its docstring."""

import diffusers
import tiny
import tiny_pipelines
import tokenizers
import torch
import transformers
from tiny_pipelines import LAYERS, flow, tokenizer


def eightfold(cls, **config):
    return cls(
        block_out_channels=(32,) * 4,
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        latent_channels=4,
        **config,
    )


def pag():
    """It swaps the UNet's attention processors for the length of a run."""
    parts = tiny.pipeline("sd").components
    return diffusers.StableDiffusionPAGPipeline(**parts, requires_safety_checker=False)


def krea2():
    """A setting in its model_index.json is a list of two, as a component's entry is."""
    transformer = diffusers.Krea2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        num_key_value_heads=1,
        intermediate_size=32,
        text_hidden_dim=16,
        num_text_layers=2,
        text_num_attention_heads=2,
        text_num_key_value_heads=1,
        text_intermediate_size=16,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(4, 6, 6),
    )
    qwen = tiny_pipelines.qwen_image()
    text = qwen.text_encoder.model
    return diffusers.Krea2Pipeline(flow(), qwen.vae, text, tokenizer(), transformer, [1, 2])


def sana_sprint():
    """It takes two steps, and no other number."""
    parts = tiny_pipelines.sana().components
    config = parts["transformer"].config
    parts["transformer"] = diffusers.SanaTransformer2DModel.from_config(
        config, guidance_embeds=True
    )
    return diffusers.SanaSprintPipeline(**parts | {"scheduler": diffusers.SCMScheduler()})


def kandinsky3():
    """It rounds each side up to a multiple of 64."""
    unet = diffusers.Kandinsky3UNet(
        time_embedding_dim=4,
        groups=2,
        attention_head_dim=4,
        block_out_channels=(32, 64),
        cross_attention_dim=4,
        encoder_hid_dim=32,
    )
    movq = eightfold(diffusers.VQModel, norm_type="spatial", num_vq_embeddings=12)
    text = (tiny.t5_tokenizer(), tiny.t5())
    return diffusers.Kandinsky3Pipeline(*text, unet, diffusers.DDPMScheduler(), movq)


def lumina():
    """One of its layers returns the image's size, and angles that the whole batch shares."""
    transformer = diffusers.LuminaNextDiT2DModel(
        sample_size=16,
        hidden_size=16,
        num_layers=1,
        num_attention_heads=2,
        num_kv_heads=1,
        multiple_of=16,
        cross_attention_dim=16,
    )
    text, words = transformers.Gemma2Model(transformers.Gemma2Config(**LAYERS)), tokenizer()
    words.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<unk> $A", special_tokens=[("<unk>", 1)]
    )
    vae = eightfold(diffusers.AutoencoderKL)
    return diffusers.LuminaPipeline(transformer, flow(), vae, text, words)


def ltx():
    """Eight frames make one latent, so 9 and 13 frames look alike to its transformer."""
    transformer = diffusers.LTXVideoTransformer3DModel(
        in_channels=8,
        out_channels=8,
        num_attention_heads=4,
        attention_head_dim=8,
        cross_attention_dim=32,
        num_layers=1,
        caption_channels=32,
    )
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=8,
        block_out_channels=(8,) * 4,
        decoder_block_out_channels=(8,) * 4,
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 5,
        patch_size=1,
    )
    return diffusers.LTXPipeline(flow(), vae, tiny.t5(), tiny.t5_tokenizer(), transformer)


def latte():
    """It calls the frames `video_length`, and its transformer takes only 16."""
    transformer = diffusers.LatteTransformer3DModel(
        sample_size=8,
        patch_size=2,
        attention_head_dim=8,
        num_attention_heads=3,
        caption_channels=32,
        in_channels=4,
        out_channels=8,
        cross_attention_dim=24,
        num_embeds_ada_norm=1000,
        norm_type="ada_norm_single",
    )
    text = (tiny.t5_tokenizer(), tiny.t5())
    return diffusers.LattePipeline(*text, tiny.vae(), transformer, diffusers.DDIMScheduler())


def kontext():
    """It changes any size to one of a given area."""
    return diffusers.FluxKontextPipeline(**tiny.pipeline("flux").components)


def sd3_parts():
    """With positions for larger images."""
    parts = tiny.pipeline("sd3").components
    config = parts["transformer"].config
    transformer = diffusers.SD3Transformer2DModel.from_config(config, pos_embed_max_size=96)
    return {name: x for name, x in parts.items() if x is not None} | {"transformer": transformer}


def sd3_pag():
    """Its processors write to a slice's diagonal, and cut a dynamic batch in three."""
    return diffusers.StableDiffusion3PAGPipeline(**sd3_parts())


def sd3_controlnet():
    """It samples the control image's latents without the generator."""
    parts = sd3_parts()
    controlnet = diffusers.SD3ControlNetModel.from_config(parts["transformer"].config, num_layers=1)
    for parameter in controlnet.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    return diffusers.StableDiffusion3ControlNetPipeline(**parts, controlnet=controlnet)


def animatediff():
    """Its UNet has a branch for 64 images or more, which computes the same."""
    parts = tiny.pipeline("sd").components
    del parts["safety_checker"]
    adapter = diffusers.MotionAdapter(
        block_out_channels=(32, 64), motion_layers_per_block=1, motion_num_attention_heads=4
    )
    return diffusers.AnimateDiffPipeline(**parts, motion_adapter=adapter)


def longcat():
    """It gives a whole batch one negative prompt."""
    transformer = diffusers.LongCatImageTransformer2DModel(
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        axes_dims_rope=[2, 2, 4],
    )
    vae = tiny.vae(shift_factor=0.1, latent_channels=16)
    text = tiny_pipelines.qwen_image().text_encoder
    return diffusers.LongCatImagePipeline(flow(), vae, text, tokenizer(), tokenizer(), transformer)


def easyanimate():
    """It needs a negative prompt, and its VAE's layers remember the frames before."""
    transformer = diffusers.EasyAnimateTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=4,
        out_channels=4,
        time_embed_dim=2,
        text_embed_dim=16,
        num_layers=1,
        mmdit_layers=1,
        patch_size=2,
    )
    vae = diffusers.AutoencoderKLMagvit(
        block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    text = tiny_pipelines.qwen_image().text_encoder
    return diffusers.EasyAnimatePipeline(vae, text, tokenizer(), transformer, flow())


def made(name):
    return tiny_pipelines.ready(globals()[name])
