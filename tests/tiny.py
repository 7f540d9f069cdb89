"""Small seeded models of each architecture."""

import diffusers
import torch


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
