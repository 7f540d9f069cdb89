import json

import numpy as np
import pytest
import tiny
import torch
from helpers import assert_close, assert_refused, cli, export_json, lowest_psnr

import export_model
from export_model.kinds import Request
from export_model.models.lookup import specify

SDXL = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "use_linear_projection": True,
    "projection_class_embeddings_input_dim": 6 * 8 + 16,
    "time_cond_proj_dim": 12,
    "in_channels": 9,
}


def test_inputs_and_axes_come_from_the_config(unet_export):
    _, report = unet_export()
    assert [tuple(port.values()) for port in report["inputs"] + report["outputs"]] == [
        ("sample", "float32", ["batch", 4, "height", "width"]),
        ("timestep", "float32", [1]),
        ("encoder_hidden_states", "float32", ["batch", "sequence", 32]),
        ("out_sample", "float32", ["batch", 4, "height", "width"]),
    ]
    assert lowest_psnr(report) > 110
    assert report["samples"][0].startswith("batch=1 height=16 width=16 sequence=77 timestep=979")


@pytest.mark.parametrize(("batch", "height", "width"), [(1, 15, 17), (2, 16, 16), (65, 2, 3)])
def test_runs_at_any_size(unet_export, batch, height, width):
    inputs = {
        "sample": torch.randn(batch, 4, height, width),
        "timestep": torch.tensor([999.3]),
        "encoder_hidden_states": torch.randn(batch, 1, 32),
    }
    actual = export_model.load(unet_export()[0])(inputs)["out_sample"]
    assert_close(actual, tiny.conditional_unet()(**inputs).sample.detach(), 1e-4)


@pytest.mark.slow
def test_sdxl_lcm_and_inpainting_from_a_pipeline_folder_with_only_fp16_weights(tmp_path):
    tiny.saved(tiny.conditional_unet(**SDXL).half(), tmp_path / "pipeline" / "unet", variant="fp16")
    report = export_json(
        "diffusers-unet",
        "--model",
        tmp_path / "pipeline",
        "--fp16",
        "--shape",
        "height=6,width=8",
        "-o",
        tmp_path / "out",
    )
    assert {port["name"]: port["shape"] for port in report["inputs"]} == {
        "sample": ["batch", 9, 6, 8],
        "timestep": [1],
        "encoder_hidden_states": ["batch", "sequence", 32],
        "text_embeds": ["batch", 16],
        "time_ids": ["batch", 6],
        "timestep_cond": ["batch", 12],
    }
    assert [region["kind"] for region in report["precision"]["regions"]] == ["angle", "angle"]
    assert lowest_psnr(report) > 55


@pytest.mark.parametrize(
    "config",
    [
        {"time_embedding_type": "fourier", "num_class_embeds": 5},
        {"time_embedding_type": "learned", "num_train_timesteps": 50},
    ],
)
def test_other_embeddings_of_the_plain_unet(tmp_path, config):
    folder = tiny.saved(tiny.plain_unet(**config), tmp_path / "model")
    report = export_json(
        "diffusers-unet",
        "--model",
        folder,
        "--optimize-for",
        "coreml",
        "--provider",
        "cpu",
        "-o",
        tmp_path / "out",
    )
    assert ("class_labels" in report["natural_shapes"]) == ("num_class_embeds" in config)
    assert lowest_psnr(report) > 90


def test_default_samples_differ_from_those_for_calibration(unet_folder):
    spec = specify(Request("diffusers-unet", str(unet_folder)))
    seen = [sample.inputs["sample"] for sample in spec.dataset.calibration]
    assert not any(
        np.array_equal(sample.inputs["sample"], other)
        for sample in spec.dataset.test
        for other in seen
    )


RESAMPLING = {
    "down_block_types": ["ResnetDownsampleBlock2D"] * 2,
    "up_block_types": ["ResnetUpsampleBlock2D"] * 2,
}


@pytest.mark.parametrize("make", [tiny.plain_unet, lambda: tiny.conditional_unet(**RESAMPLING)])
def test_a_size_that_the_model_cannot_take_is_refused(tmp_path, make):
    folder = tiny.saved(make(), tmp_path / "model")
    assert_refused(
        cli("diffusers-unet", "--model", folder, "--shape", "height=7", "-o", tmp_path / "out"),
        "multiple of 2",
        "height=8",
    )


def test_the_vae_halves(tmp_path):
    vae = tiny.vae()
    folder = tiny.saved(vae, tmp_path / "pipeline" / "vae").parent
    for half in ("encoder", "decoder"):
        export_json(f"diffusers-vae-{half}", "--model", folder, "-o", tmp_path / half)
    encoder, image = export_model.load(tmp_path / "encoder"), torch.randn(2, 3, 10, 14)
    first, second = (encoder(sample=image)["latent_parameters"] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    latents = vae.encode(image).latent_dist
    assert_close(first, torch.cat([latents.mean, latents.logvar], 1).detach(), 1e-5)
    decoded = export_model.load(tmp_path / "decoder")(latent_sample=latents.mean)["sample"]
    assert_close(decoded, vae.decode(latents.mean).sample.detach(), 1e-5)
    assert (
        json.loads((tmp_path / "decoder" / "config.json").read_text())["_class_name"]
        == "AutoencoderKL"
    )
