"""diffusers' layers that loop over frames or tokens, each exported with those dynamic."""

import numpy as np
import torch
from diffusers.models.autoencoders.autoencoder_kl_hunyuanvideo15 import HunyuanVideo15AttnBlock
from diffusers.models.autoencoders.autoencoder_kl_mochi import MochiChunkedGroupNorm3D
from diffusers.models.transformers.transformer_hidream_image import MOEFeedForwardSwiGLU
from helpers import exported

import export_model


def check(folder, layer, traced, other, axes):
    call = exported(layer.eval(), (torch.randn(traced),), folder / "out", dynamic_shapes=(axes,))
    x = torch.randn(other)
    (ours,) = export_model.load(folder / "out")({call.report.inputs[0].name: x}).values()
    for actual in (ours, call(x)):
        np.testing.assert_allclose(actual, layer(x).detach(), atol=1e-5)
    return call.report


def test_a_causal_mask_that_is_filled_row_by_row(tmp_path):
    axes = {2: "frames", 3: "height", 4: "width"}
    check(tmp_path, HunyuanVideo15AttnBlock(8), (1, 8, 3, 4, 5), (1, 8, 6, 2, 7), axes)


def test_a_norm_over_groups_of_frames(tmp_path):
    layer = MochiChunkedGroupNorm3D(8, num_groups=2)
    check(tmp_path, layer, (1, 8, 3, 4, 5), (1, 8, 19, 4, 5), {2: "frames"})


def test_experts_that_each_take_their_own_tokens(tmp_path):
    layer = MOEFeedForwardSwiGLU(8, 16, num_routed_experts=4, num_activated_experts=2)
    report = check(tmp_path, layer, (2, 5, 8), (3, 11, 8), {0: "batch", 1: "tokens"})
    assert any("Every expert runs" in note for note in report.notes)
