"""`generate` on exported pipelines, against diffusers itself."""

import diffusers
import numpy as np
import pytest
import tiny
from helpers import assert_refused, cli, export_json
from PIL import Image
from seeded_images import IMAGE, generate


@pytest.mark.slow
def test_generate_writes_each_image_from_its_own_seed(pipeline_export, tmp_path):
    common = [
        "generate",
        pipeline_export("sd"),
        "--prompt",
        "a red fox",
        "--negative-prompt",
        "blur",
        "--steps",
        4,
        "--guidance",
        3,
        "--size",
        "40x24",
    ]
    result = cli(*common, "--seed", 6, "--count", 2, "-o", tmp_path / "fox.png")
    assert "Image 2 of 2" in result.stderr
    expected = generate(
        tiny.pipeline("sd"), negative_prompt="blur", guidance_scale=3, height=24, width=40
    )
    assert np.abs(np.asarray(Image.open(tmp_path / "fox-2.png")) - 255 * expected[0]).max() < 0.6
    export_json(*common, "--count", 3, "--grid", "-o", tmp_path / "grid.png")
    assert Image.open(tmp_path / "grid.png").size == (80, 48)
    export_json(
        *common,
        "--image",
        tmp_path / "fox-1.png",
        "--mask",
        tmp_path / "fox-2.png",
        "-o",
        tmp_path / "painted.png",
    )
    assert Image.open(tmp_path / "painted.png").size == (40, 24)
    assert_refused(
        cli("generate", pipeline_export("sd"), "-o", tmp_path / "x.png"), "needs a prompt"
    )
    assert_refused(cli(*common, "--size", "33", "-o", tmp_path / "x.png"), "divisible by 8")
    assert_refused(
        cli("generate", pipeline_export("sd") / "unet", "-o", tmp_path / "x.png"), "not a pipeline"
    )


def instruct_pix2pix(parts):
    unet = tiny.conditional_unet(cross_attention_dim=16, in_channels=8)
    return diffusers.StableDiffusionInstructPix2PixPipeline(**parts | {"unet": unet})


def upscaler(parts):
    unet = tiny.conditional_unet(cross_attention_dim=16, in_channels=7, num_class_embeds=100)
    return diffusers.StableDiffusionUpscalePipeline(
        tiny.vae(scaling_factor=0.08333),
        *(parts[name] for name in ("text_encoder", "tokenizer")),
        unet,
        diffusers.DDPMScheduler(),
        parts["scheduler"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "setting"), [(instruct_pix2pix, "image_guidance_scale"), (upscaler, "noise_level")]
)
def test_generate_gives_an_image_to_a_pipeline_that_needs_one(tmp_path, make, setting):
    theirs, folder = make(tiny.pipeline("sd").components), tmp_path / "out"
    export_json("diffusers-pipeline", "--model", tiny.saved(theirs, tmp_path / "m"), "-o", folder)
    IMAGE.save(tmp_path / "in.png")
    common = ("generate", folder, "--prompt=a red fox", "--steps=4", "-o", tmp_path / "x.png")
    options = ("--image", tmp_path / "in.png", "--scheduler=euler-a", f"--set={setting}=3")
    export_json(*common, "--seed=7", *options)
    saved = tmp_path / "m" / "scheduler"
    theirs.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_pretrained(saved)
    expected = generate(theirs, image=IMAGE, **{setting: 3})
    assert np.abs(np.asarray(Image.open(tmp_path / "x.png")) - 255 * expected[0]).max() < 0.6
    assert_refused(cli(*common), "Add --image")
