"""Pipelines with unusual behaviour."""

import json

import diffusers
import numpy as np
import pytest
import tiny
import torch
import transformers
import unusual_pipelines
from helpers import assert_refused, cli, export_json, psnr
from seeded_images import IMAGE, generate, image_psnr
from tiny_pipelines import LAYERS

import export_model
from export_model.inference.diffusers import edits, generation, proxy_pipeline, signatures

CALLS = {
    "krea2": {},
    "sana_sprint": {"num_inference_steps": 2, "use_resolution_binning": False},
    "kandinsky3": {},
    "lumina": {"clean_caption": False},
    "ltx": {"num_frames": 33},
    "latte": {"clean_caption": False},
    "animatediff": {"num_frames": 17},
    "kontext": {"max_area": 64 * 32},
    "longcat": {"enable_prompt_rewrite": False},
    "sd3_pag": {},
    "sd3_controlnet": {"control_image": IMAGE.resize((32, 64))},
}
SLOWEST = ("krea2", "kandinsky3", "ltx", "animatediff", "lumina")


def exported(pipeline, folder):
    source = tiny.saved(pipeline, folder / "model")
    export_json("diffusers-pipeline", "--model", source, "-o", folder / "out")
    return export_model.load_pipeline(folder / "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x in SLOWEST)) for x in CALLS]
)
def test_it_matches_diffusers(tmp_path, name):
    def run_seeded(pipeline):
        pipeline.set_progress_bar_config(disable=True)
        given = {"height": 64, "width": 32, "num_inference_steps": 3, **CALLS[name]}
        generator = torch.manual_seed(1)
        return pipeline(prompt=["a fox", "hi"], **given, generator=generator, output_type="np")[0]

    theirs = unusual_pipelines.made(name)
    assert psnr(run_seeded(exported(theirs, tmp_path)), run_seeded(theirs)) > 90


@pytest.mark.slow
def test_stateful_layers_are_refused_with_a_remedy_that_works(tmp_path):
    source = tiny.saved(unusual_pipelines.made("easyanimate"), tmp_path / "model")
    job = ("diffusers-pipeline", "--model", source, "-o", tmp_path / "out")
    assert_refused(cli(*job), "vae.decoder gives another result", "--shape frames")
    assert export_json(*job, "--shape", "frames=5")["validation"]["passed"]


def test_a_split_encoder_may_gather_its_hidden_states():
    def handler(entry, method, args, kwargs):
        signatures.named_arguments(method, args, kwargs)
        return method(*args, **kwargs) if entry == "encoder" else torch.ones(1, 3, 16)

    config = transformers.Qwen3Config(**LAYERS).to_dict()
    encoder = proxy_pipeline.proxy_component(
        "encoder", transformers.Qwen3Model, config, handler, can_split=True
    )
    for _ in range(2):  # the first call adds transformers' hooks
        result = encoder(torch.ones(1, 3, dtype=torch.long), output_hidden_states=True)
    assert len(result.hidden_states) == 3
    encoder.layers[0].mlp.register_forward_hook(print)
    with pytest.raises(export_model.InputError, match="A hook was put on"):
        encoder(torch.ones(1, 3, dtype=torch.long))


def test_taking_off_a_hook_that_a_layer_was_built_with_is_refused():
    model = torch.nn.Sequential(torch.nn.Identity())
    hook = model[0].register_forward_hook(lambda layer, inputs, output: 2 * output)
    edits.take_snapshot(model)
    assert edits.since_snapshot(model) == {}
    hook.remove()
    with pytest.raises(export_model.InputError, match="A hook was taken off '0'"):
        edits.since_snapshot(model)


def test_a_module_that_is_given_an_empty_list_needs_no_graph():
    config = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config |= {"num_layers": 0, "rope_scaling": {"long_factor": [1] * 4, "short_factor": [1] * 4}}
    cls = diffusers.OmniGenTransformer2DModel
    proxy = proxy_pipeline.proxy_component(
        "transformer", cls, config, lambda *_: "a graph", can_split=False
    )
    assert proxy.patch_embedding([], is_input_image=True) == []
    assert proxy.patch_embedding([torch.ones(1)], is_input_image=True) == "a graph"


@pytest.mark.slow
def test_processors_that_the_pipeline_swaps_in_are_exported(tmp_path):
    theirs = unusual_pipelines.made("pag")
    ours = exported(theirs, tmp_path)
    assert psnr(generate(theirs, pag_scale=5), generate(theirs, pag_scale=0)) < 50
    assert image_psnr(ours, theirs, height=24, width=40, pag_scale=5) > 105
    for other_processors in ({"pag_scale": 0}, {"guidance_scale": 1}):
        with pytest.raises(export_model.InputError, match=r"attn1\.processor"):
            generate(ours, **other_processors)


def test_a_list_in_the_index_is_a_setting(tmp_path):
    folder = tiny.saved(unusual_pipelines.made("krea2"), tmp_path)
    configs = {x.parent.name: json.loads(x.read_bytes()) for x in folder.glob("*/config.json")}
    assert proxy_pipeline.assemble(
        folder, configs, print, ()
    ).config.text_encoder_select_layers == (1, 2)


def test_a_call_follows_the_signature_and_gives_every_tensor():
    def pipeline(frames, generator, output_type, num_inference_steps=6, schedule=(7,) * 4 + (3, 3)):
        sound = torch.tensor([frames, *schedule, torch.rand(())])
        return diffusers.utils.BaseOutput(frames=np.zeros((1, frames, 2, 2, 3)), audio=sound)

    class Pipeline:
        __call__ = staticmethod(pipeline)

    given = {"num_frames": 5, "num_inference_steps": 3}
    first, second = (generation.run_pipeline(Pipeline(), [4], given) for _ in range(2))
    assert first["audio"][:4].tolist() == [5, 7, 7, 3]
    np.testing.assert_array_equal(first["audio"], second["audio"])


def test_a_package_that_diffusers_lacks_is_named(pipeline_folder, tmp_path, monkeypatch):
    def clean(*_, **__):
        raise NameError("name 'ftfy' is not defined")

    monkeypatch.setattr(diffusers.StableDiffusionPipeline, "encode_prompt", clean)
    result = cli("diffusers-pipeline", "--model", pipeline_folder("sd"), "-o", tmp_path / "out")
    assert_refused(result, "not installed", "ftfy")
