"""Pipelines that have no family, against diffusers, at sizes and prompts that the export never saw."""

import copy
import functools
import inspect

import diffusers
import numpy as np
import pytest
import tiny
import tiny_pipelines
import torch
from helpers import assert_refused, cli, export_json, psnr
from PIL import Image, ImageSequence

import export_model

WIDE = {"height": 32, "width": 64, "prompt": "a fox", "num_frames": 5, "class_labels": [3]}
TALL = {"height": 96, "width": 32, "num_frames": 17, "class_labels": [3, 4]}
TALL["prompt"] = ["a red fox in snow", "hi"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    @functools.cache
    def make(name, *options):
        root = tmp_path_factory.mktemp(name)
        source = tiny.saved(tiny_pipelines.made(name), root / "model")
        export_json("diffusers-pipeline", "--model", source, "-o", root / "out", *options)
        return root / "out"

    return make


def run_seeded(pipeline, given, output_type="np"):
    given = {"num_inference_steps": 3, "use_resolution_binning": False, **copy.deepcopy(given)}
    takes = inspect.signature(pipeline.__call__).parameters
    pipeline.set_progress_bar_config(disable=True)
    arguments = {name: value for name, value in given.items() if name in takes}
    generator = torch.Generator().manual_seed(1)
    return np.asarray(pipeline(**arguments, generator=generator, output_type=output_type)[0])


def assert_saved(path, expected):
    with Image.open(path) as image:
        frames = [np.asarray(each.convert("RGB")) for each in ImageSequence.Iterator(image)]
    assert np.abs(np.squeeze(frames) - 255 * expected[0]).max() < 0.6


def in_both_precisions(*names):
    """In fp32 the threshold is high, since a seeded model takes little notice of a wrong position."""
    others = [pytest.param(x, ("--fp16",), 40, marks=pytest.mark.exhaustive) for x in names[1:]]
    return [*((name, (), 105) for name in names), (names[0], ("--fp16",), 40), *others]


@pytest.mark.parametrize(
    ("name", "options", "threshold"),
    in_both_precisions("dit", "qwen_image", "sana", "z_image", "flux2", "wan"),
)
def test_it_matches_diffusers_at_two_sizes(export, name, options, threshold):
    ours, theirs = export_model.load_pipeline(export(name, *options)), tiny_pipelines.made(name)
    assert type(ours) is type(theirs)
    for given in (WIDE, TALL):
        assert psnr(run_seeded(ours, given), run_seeded(theirs, given)) > threshold


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("lumina2", "transformer"),
        pytest.param("cogvideox", "vae_decoder", marks=pytest.mark.exhaustive),
    ],
)
def test_a_component_that_one_graph_cannot_hold_is_split_into_submodules(export, name, entry):
    ours, theirs = export_model.load_pipeline(export(name)), tiny_pipelines.made(name)
    assert f"{entry} is not one graph" in export_model.read_report(export(name)).notes[0]
    for given in (WIDE, TALL):
        assert psnr(run_seeded(ours, given), run_seeded(theirs, given)) > 105


def test_a_recorded_graph_can_be_used_alone(export):
    given = {"timestep": torch.tensor([500.0, 3]), "class_labels": torch.tensor([7, 1000])}
    given["hidden_states"] = torch.randn(2, 4, 8, 8)
    (actual,) = export_model.load(export("dit") / "transformer")(given).values()
    assert psnr(actual, tiny_pipelines.made("dit").transformer(**given).sample.detach()) > 105
    assert export_model.validate(export("dit")).passed


def test_what_was_not_recorded_is_refused_and_not_ignored(export):
    ours = export_model.load_pipeline(export("qwen_image"))
    with pytest.raises(export_model.InputError, match="attention_kwargs"):
        run_seeded(ours, WIDE | {"attention_kwargs": {"scale": 0.5}})
    result = cli("generate", export("qwen_image"), "--prompt=a", "--guidance=3", "-o", "x.png")
    assert_refused(result, "would ignore --guidance")


def test_generate_takes_a_label_and_a_scheduler(export, tmp_path):
    common = ("generate", export("dit"), "--steps=3", "--seed=1", "-o", tmp_path / "x.png")
    theirs = tiny_pipelines.made("dit")
    export_json(*common, "--label", "goldfish", "--scheduler", "DPM-Solver")
    theirs.scheduler = diffusers.DPMSolverMultistepScheduler.from_pretrained(
        export("dit") / "scheduler"
    )
    assert_saved(tmp_path / "x.png", run_seeded(theirs, {"class_labels": [1]}))
    assert_refused(cli(*common, "--label", "goldfsh"), "goldfish")
    assert_refused(cli(*common, "--label", "5000"), "5000")
    assert_refused(cli(*common, "--scheduler", "euler"), "does not scale its first noise")
    assert_refused(cli(*common, "--set", "strenght=1"), "strenght")


def test_generate_writes_a_video(export, tmp_path):
    common = ("generate", export("wan"), "--prompt=a fox", "--steps=3", "--seed=1", "--frames=5")
    export_json(*common, "--size=64x32", "--scheduler=unipc", "-o", tmp_path / "x.png")
    theirs = tiny_pipelines.made("wan")
    theirs.scheduler = diffusers.UniPCMultistepScheduler(
        use_flow_sigmas=True, prediction_type="flow_prediction"
    )
    assert_saved(tmp_path / "x.png", run_seeded(theirs, WIDE))
    export_json(*common, "--size=32", "--count=2", "--grid", "-o", tmp_path / "x.gif")
    with Image.open(tmp_path / "x.gif") as image:
        assert (image.size, image.n_frames) == ((64, 32), 5)
    assert_refused(cli(*common, "--scheduler=ddim", "-o", tmp_path / "x.png"), "Choose from")
