"""Exported pipelines against diffusers itself, on prompts, seeds and sizes that the export never
saw.
"""

import json
import shutil
import subprocess

import diffusers
import ldm
import numpy as np
import pytest
import tiny
import tiny_pipelines
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from helpers import assert_refused, cli, contents, export_json, lowest_psnr, psnr
from hub_clients import OPTIMUM_PYTHON
from PIL import Image
from safetensors.torch import save_file
from seeded_images import IMAGE, MASK, generate, image_psnr

import export_model


@pytest.mark.parametrize(
    ("family", "options", "threshold"),
    [
        ("sd", (), 80),
        ("sd", ("--fp16",), 40),
        *(pytest.param(x, (), 80, marks=pytest.mark.slow) for x in ("sdxl", "sd3", "flux")),
        pytest.param("sdxl", ("--fp16",), 40, marks=pytest.mark.slow),
        *(
            pytest.param(x, ("--fp16",), 40, marks=[pytest.mark.slow, pytest.mark.exhaustive])
            for x in ("sd3", "flux")
        ),
    ],
)
def test_each_family_matches_diffusers(pipeline_export, family, options, threshold):
    # Flux's default image is large whatever its config says.
    fixed = ("--shape", "height=24,width=40") if family == "flux" and options else ()
    ours, theirs = (
        export_model.load_pipeline(pipeline_export(family, *options, *fixed)),
        tiny.pipeline(family),
    )
    assert type(ours) is type(theirs)
    assert image_psnr(ours, theirs, height=24, width=40, num_images_per_prompt=2) > threshold


@pytest.mark.slow
def test_an_int8_pipeline_matches_diffusers_and_takes_the_users_prompts(pipeline_export, tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat\nan old harbour\ntwo owls at night\n")
    folder = pipeline_export(
        "sd", "--int8", "--optimize-for=cpu", "--inputs", tmp_path / "prompts.txt"
    )
    report = export_model.read_report(folder)
    assert any("your 3 sentences" in note for note in report.notes)
    assert all(part.precision.layers for part in report.components.values())
    ours = export_model.load_pipeline(folder)
    assert image_psnr(ours, tiny.pipeline("sd"), height=24, width=40) > 35


def test_the_folder_is_in_optimums_layout_with_both_images(pipeline_export, pipeline_folder):
    folder = pipeline_export("sd", "--fp16")
    files = {path.as_posix() for path in contents(folder)}
    for part in ("text_encoder", "unet", "vae_decoder", "vae_encoder"):
        assert {f"{part}/model.onnx", f"{part}/config.json"} < files
    assert {"model_index.json", "scheduler/scheduler_config.json", "tokenizer/vocab.json"} < files
    assert (folder / "report.html").read_text().count("data:image/png") == 2
    assert not any(
        str(pipeline_folder("sd").parent).encode() in data for data in contents(folder).values()
    )
    report = json.loads((folder / "report.json").read_text())
    assert [
        check["emulated"] for check in report["validation"]["checks"] if check["provider"] == "cpu"
    ] == [False, True]
    assert export_json("validate", folder)["validation"]["passed"]
    assert_refused(cli("inspect", folder), "is a pipeline", "text_encoder")


@pytest.mark.parametrize("family", ["sd", pytest.param("sdxl", marks=pytest.mark.slow)])
def test_image_to_image_and_inpainting(pipeline_export, family):
    for task, auto, given in [
        ("image-to-image", diffusers.AutoPipelineForImage2Image, {}),
        ("inpainting", diffusers.AutoPipelineForInpainting, {"mask_image": MASK}),
    ]:
        ours = export_model.load_pipeline(pipeline_export(family), task=task)
        assert (
            image_psnr(
                ours, auto.from_pipe(tiny.pipeline(family)), image=IMAGE, strength=0.8, **given
            )
            > 80
        )


@pytest.mark.slow
def test_a_controlnet_steers_and_can_be_left_out(pipeline_export, tmp_path):
    folder = pipeline_export(
        "sd", "--controlnet", tiny.saved(tiny.controlnet(), tmp_path / "control")
    )
    ours, plain = export_model.load_pipeline(folder), tiny.pipeline("sd")
    theirs = diffusers.StableDiffusionControlNetPipeline.from_pipe(
        plain, controlnet=tiny.controlnet()
    )
    for given in ({}, {"controlnet_conditioning_scale": 0.4, "guess_mode": True}):
        assert image_psnr(ours, theirs, image=IMAGE, height=40, width=24, **given) > 80
    assert psnr(generate(ours, image=IMAGE), generate(plain)) < 50
    IMAGE.save(tmp_path / "edges.png")
    for extra, expected in [
        ((), generate(plain)),
        (("--control-image", tmp_path / "edges.png"), generate(theirs, image=IMAGE)),
    ]:
        export_json(
            "generate",
            folder,
            "--prompt",
            "a red fox",
            "--steps",
            4,
            "--seed",
            7,
            "-o",
            tmp_path / "out.png",
            *extra,
        )
        assert np.abs(np.asarray(Image.open(tmp_path / "out.png")) - 255 * expected[0]).max() < 0.6


def lora(path, layers):
    generator = torch.Generator().manual_seed(len(layers))
    weights = {}
    for name, (outputs, inputs) in layers.items():
        weights[f"{name}.lora_A.weight"] = torch.randn(2, inputs, generator=generator) / 3
        weights[f"{name}.lora_B.weight"] = torch.randn(outputs, 2, generator=generator) / 3
    save_file(weights, path)
    return path


ATTENTION = "unet.mid_block.attentions.0.transformer_blocks.0.attn2"


@pytest.mark.slow
def test_loras_and_a_swapped_vae_match_diffusers_and_differ_from_the_base(
    pipeline_export, tmp_path
):
    first = lora(tmp_path / "a.safetensors", {f"{ATTENTION}.to_v": (64, 16)})
    second = lora(
        tmp_path / "b c.safetensors",
        {f"{ATTENTION}.to_v": (64, 16), "text_encoder.encoder.layers.0.self_attn.v_proj": (16, 16)},
    )
    vae = tiny.vae(scaling_factor=0.5)
    ours = export_model.load_pipeline(
        pipeline_export(
            "sd",
            "--lora",
            first,
            "--lora",
            f"{second}:0.5",
            "--vae",
            tiny.saved(vae, tmp_path / "vae"),
        )
    )
    theirs = tiny.pipeline("sd")
    theirs.vae = vae
    assert image_psnr(ours, theirs) < 50
    theirs.load_lora_weights(first, adapter_name="a")
    theirs.load_lora_weights(second, adapter_name="b")
    theirs.set_adapters(["a", "b"], [1, 0.5])
    assert image_psnr(ours, theirs) > 80


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ({"unet.nowhere": (4, 4)}, "Target modules {'nowhere'} not found"),
        ({"transformer.proj_out": (4, 4)}, "matches no layer of unet."),
        ({f"{ATTENTION}.to_v": (8, 8)}, "attn2.to_v has another shape."),
        ({f"{ATTENTION}.to_v": (64, 16), "unet.nowhere": (4, 4)}, "its 2 layers there, 1 match no"),
    ],
    ids=["no layer", "other model", "other shape", "some layers"],
)
def test_a_lora_that_does_not_fit_is_an_error(pipeline_folder, tmp_path, layers, cause):
    result = cli(
        "diffusers-unet",
        "--model",
        pipeline_folder("sd"),
        "--lora",
        lora(tmp_path / "x.safetensors", layers),
        "-o",
        tmp_path / "out",
    )
    assert_refused(result, "The LoRA x.safetensors", cause)


@pytest.mark.slow
def test_a_single_file_checkpoint(pipeline_folder, tmp_path):
    tuned = tiny.pipeline("sd")
    with torch.no_grad():
        for part in (tuned.unet, tuned.vae, tuned.text_encoder):
            for parameter in part.parameters():
                parameter += 0.02 * torch.randn_like(parameter)
    save_file(ldm.original_weights(tuned), tmp_path / "tuned.safetensors")
    report = export_json(
        "diffusers-pipeline",
        "--model",
        tmp_path / "tuned.safetensors",
        "--config",
        pipeline_folder("sd"),
        "-o",
        tmp_path / "out",
    )
    assert (report["model"], report["notes"]) == ("tuned", [])
    assert image_psnr(export_model.load_pipeline(tmp_path / "out"), tuned) > 80
    (tmp_path / "old.ckpt").write_bytes(b"pickle")
    assert_refused(
        cli("diffusers-pipeline", "--model", tmp_path / "old.ckpt", "-o", tmp_path / "out"),
        "cannot be a pickle",
    )


@pytest.mark.slow
def test_pixart(tmp_path):
    report = export_json(
        "diffusers-transformer",
        "--model",
        tiny.saved(tiny.pixart(), tmp_path / "model"),
        "--fp16",
        "-o",
        tmp_path / "out",
    )
    assert report["inputs"][0]["shape"] == ["batch", 4, "height", "width"]
    assert lowest_psnr(report) > 50
    given = {
        "hidden_states": torch.randn(2, 4, 12, 20),
        "encoder_hidden_states": torch.randn(2, 5, 32),
        "encoder_attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]),
        "timestep": torch.tensor([700.0, 30.0]),
    }
    sizes = {"resolution": torch.tensor([[96.0, 160]] * 2), "aspect_ratio": torch.full((2, 1), 0.6)}
    (actual,) = export_model.load(tmp_path / "out")(given | sizes).values()
    assert psnr(actual, tiny.pixart()(**given, added_cond_kwargs=sizes).sample.detach()) > 50


def test_an_option_that_the_graph_lacks_is_not_ignored(pipeline_export):
    with pytest.raises(export_model.InputError, match="cross_attention_kwargs"):
        generate(
            export_model.load_pipeline(pipeline_export("sd")), cross_attention_kwargs={"gligen": 1}
        )


@pytest.mark.pretrained
def test_the_default_pipeline(tmp_path):
    report = export_json("--fp16", "diffusers-pipeline", "-o", tmp_path / "out")
    assert lowest_psnr(report) >= 40
    export_json("generate", tmp_path / "out", "--steps", 30, "--seed", 3, "-o", tmp_path / "x.png")
    theirs = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
    expected = theirs(
        num_inference_steps=30, generator=torch.Generator().manual_seed(3), output_type="np"
    ).images[0]
    assert psnr(np.asarray(Image.open(tmp_path / "x.png")) / 255, expected) >= 40
    assert_refused(
        cli("generate", tmp_path / "out", "--prompt", "a cat", "-o", tmp_path / "x.png"),
        "does not take --prompt",
    )


@pytest.mark.slow
@pytest.mark.optimum
@pytest.mark.parametrize(
    ("family", "options", "threshold"), [("sd", (), 80), ("sd", ("--fp16",), 40), ("sdxl", (), 80)]
)
def test_optimum_generates_the_same_image(pipeline_export, tmp_path, family, options, threshold):
    script = """
import sys, numpy, torch
from optimum.onnxruntime import ORTDiffusionPipeline
pipeline = ORTDiffusionPipeline.from_pretrained(sys.argv[1])
generator = torch.Generator().manual_seed(7)
numpy.save(sys.argv[2], pipeline("a red fox", num_inference_steps=4, generator=generator, output_type="np").images)
"""
    done = subprocess.run(
        [
            OPTIMUM_PYTHON,
            "-c",
            script,
            pipeline_export(family, *options),
            tmp_path / "x.npy",
        ],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-600:]
    assert psnr(np.load(tmp_path / "x.npy"), generate(tiny.pipeline(family))) >= threshold


@pytest.mark.parametrize("task", [None, "image-to-image"])
def test_an_edit_to_the_weights_or_layers_is_not_ignored(pipeline_export, tmp_path, task):
    pipeline = export_model.load_pipeline(pipeline_export("sd"), task=task)
    file = lora(tmp_path / "a.safetensors", {f"{ATTENTION}.to_v": (64, 16)})
    for edit in (
        lambda: pipeline.load_lora_weights(file),
        lambda: pipeline.enable_freeu(0.9, 0.2, 1.5, 1.6),
        lambda: pipeline.unet.enable_freeu(0.9, 0.2, 1.5, 1.6),
    ):
        with pytest.raises(export_model.InputError, match="which an export has fixed"):
            edit()


def with_pag(pipeline):
    return diffusers.AutoPipelineForText2Image.from_pipe(pipeline, enable_pag=True)


@pytest.mark.parametrize(
    "edit",
    [
        with_pag,
        lambda x: setattr(x.vae.decoder.conv_in, "padding_mode", "circular"),
        lambda x: setattr(x.unet, "conv_act", torch.nn.ReLU()),
        lambda x: x.unet.register_to_config(center_input_sample=True),
        lambda x: x.unet.conv_in.register_forward_hook(lambda *args: -args[2]) and None,
        lambda x: apply_layer_skip(
            x.unet, LayerSkipConfig([0], "mid_block.attentions.0.transformer_blocks")
        ),
    ],
    ids=["processor", "setting", "layer", "config", "hook", "forward"],
)
def test_a_change_inside_a_component_is_not_ignored(pipeline_export, edit):
    pipeline = export_model.load_pipeline(pipeline_export("sd"))
    generate(pipeline)
    with pytest.raises(export_model.InputError, match="an export has fixed"):
        generate(edit(pipeline) or pipeline)


@pytest.mark.parametrize("family", ["sd", pytest.param("flux", marks=pytest.mark.slow)])
def test_a_change_that_only_saves_memory_or_time_has_no_effect(pipeline_export, family):
    pipeline = export_model.load_pipeline(pipeline_export(family))
    before = generate(pipeline)
    pipeline.vae.enable_tiling()
    pipeline.vae.enable_slicing()
    pipeline.enable_attention_slicing()
    if family == "flux":
        pipeline.transformer.fuse_qkv_projections()
        pipeline.transformer.set_attention_backend("native")
        pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    np.testing.assert_array_equal(generate(pipeline), before)


def test_the_verdict_has_the_lowest_figure_of_any_component(pipeline_export):
    report = export_model.read_report(pipeline_export("sd", "--fp16"))
    parts = [part.validation for part in report.components.values()]
    assert report.validation.psnr <= min(part.psnr for part in parts)
    assert report.validation.snr <= min(part.snr for part in parts)


def test_the_shared_files_have_checksums_too(pipeline_export, tmp_path):
    folder = shutil.copytree(pipeline_export("sd"), tmp_path / "out")
    (folder / "scheduler" / "scheduler_config.json").write_text("{}")
    assert_refused(cli("validate", folder), "scheduler/scheduler_config.json", status=1)


@pytest.mark.slow
def test_a_tiny_vae_can_be_swapped_in_or_exported_alone(pipeline_export, tmp_path):
    theirs, latents = tiny.pipeline("sd"), torch.randn(2, 4, 5, 7)
    theirs.vae = tiny_pipelines.tiny_vae()
    vae = tiny.saved(theirs.vae, tmp_path / "vae")
    ours = export_model.load_pipeline(pipeline_export("sd", "--vae", vae))
    assert image_psnr(ours, theirs, height=24, width=40) > 80
    export_json("diffusers-vae-decoder", "--model", vae, "-o", tmp_path / "decoder")
    export_json("diffusers-vae-encoder", "--model", vae, "-o", tmp_path / "encoder")
    decoded = export_model.load(tmp_path / "decoder")(latent_sample=latents)
    expected = theirs.vae.encode(theirs.vae.decode(latents).sample).latents.detach()
    assert psnr(export_model.load(tmp_path / "encoder")(decoded)["latents"], expected) > 80


def test_a_stable_diffusion_2_file_asks_for_its_configs(tmp_path):
    first = "model.diffusion_model.input_blocks"
    weights = {
        f"{first}.0.0.weight": torch.zeros(320, 4, 3, 3),
        f"{first}.2.1.transformer_blocks.0.attn2.to_k.weight": torch.zeros(320, 1024),
    }
    save_file(weights, tmp_path / "v2.safetensors")
    result = cli("diffusers-pipeline", "--model", tmp_path / "v2.safetensors", "-o", tmp_path / "o")
    assert_refused(result, "is Stable Diffusion 2", "--config")


def test_validate_takes_the_users_data_for_one_component(
    pipeline_folder, pipeline_export, tmp_path
):
    source, folder = pipeline_folder("sd"), pipeline_export("sd")
    (tmp_path / "a.txt").write_text("a red fox")
    IMAGE.save(tmp_path / "a.png")
    shutil.copy(folder / "unet" / "reference" / "inputs_0.npz", tmp_path / "a.npz")
    for name, file in [("text_encoder", "a.txt"), ("vae_encoder", "a.png"), ("unet", "a.npz")]:
        report = export_model.validate(folder / name, "cpu", samples=tmp_path / file, model=source)
        assert [item.status for item in report.validation.items] == ["passed"]
    assert_refused(cli("validate", folder, "--inputs", tmp_path / "a.txt"), "one of its components")
