"""Merged LoRAs against the formulas. diffusers is no oracle here: it has some of these faults."""

import hashlib
import json
import logging

import diffusers
import pytest
import tiny
import torch
from helpers import assert_close, assert_refused, cli, export_json
from safetensors.torch import save_file

import export_model

BLOCK = "mid_block.attentions.0.transformer_blocks.0"
LAYERS = {
    f"{BLOCK}.attn2.to_v": (2, 1.0),
    f"{BLOCK}.attn1.to_v": (8, 2.0),
    f"{BLOCK}.attn1.to_out.0": (4, 16.0),
    f"{BLOCK}.ff.net.2": (4, None),
    "mid_block.resnets.0.conv1": (3, 1.5),
}
"""Each layer's rank and alpha."""
NAMES = {
    "kohya": (
        "lora_unet_{flat}.lora_down.weight",
        "lora_unet_{flat}.lora_up.weight",
        "lora_unet_{flat}.alpha",
    ),
    "peft": ("unet.{path}.lora_A.weight", "unet.{path}.lora_B.weight", "unet.{path}.alpha"),
    "bare": ("{path}.lora_A.weight", "{path}.lora_B.weight", "{path}.alpha"),
}


def adapted(names, scale, layers=LAYERS, dora=False):
    """The file's tensors, and the UNet with W + scale * alpha / rank * up @ down."""
    unet, tensors = tiny.conditional_unet(), {}
    for path, (rank, alpha) in layers.items():
        weight = unet.get_submodule(path).weight.data
        down = torch.randn(rank, *weight.shape[1:]) / 5
        up = torch.randn(len(weight), rank, *[1] * (weight.ndim - 2)) / 5
        keys = [name.format(path=path, flat=path.replace(".", "_")) for name in NAMES[names]]
        tensors |= {keys[0]: down, keys[1]: up} | ({keys[2]: torch.tensor(alpha)} if alpha else {})
        delta = (up.flatten(1) @ down.flatten(1)).view_as(weight)
        weight += scale * (alpha or rank) / rank * delta
        if dora:
            magnitude = tensors[f"unet.{path}.lora_magnitude_vector"] = 1 + torch.rand(len(weight))
            weight *= (magnitude / weight.norm(dim=1))[:, None]
    return tensors, unet


def arguments(unet_folder, tmp_path, tensors, scale=1, metadata=None):
    save_file(tensors, tmp_path / "style.safetensors", metadata)
    lora = f"{tmp_path / 'style.safetensors'}:{scale}"
    return (
        "diffusers-unet",
        "--model",
        unet_folder,
        "--lora",
        lora,
        "-o",
        tmp_path / "out",
        "--no-validate",
    )


def assert_exports_as(folder, unet):
    x, text = torch.randn(1, 4, 16, 16), torch.randn(1, 5, 32)
    actual = export_model.load(folder)(sample=x, timestep=9, encoder_hidden_states=text)
    assert_close(actual["out_sample"], unet(x, 9, text).sample.detach(), 2e-5)


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.slow
def test_each_layer_is_scaled_by_its_own_alpha_and_rank(unet_folder, tmp_path, names):
    tensors, unet = adapted(names, 0.7)
    report = export_json(*arguments(unet_folder, tmp_path, tensors, 0.7))
    assert_exports_as(tmp_path / "out", unet)
    digest = hashlib.sha256((tmp_path / "style.safetensors").read_bytes()).hexdigest()
    assert report["source"]["loras"] == [
        {"file": "style.safetensors", "scale": 0.7, "sha256": digest}
    ]
    assert (report["source"]["name"], report["notes"]) == ("tiny-unet", [])


def test_ranks_may_differ_without_any_alpha(unet_folder, tmp_path):
    tensors, unet = adapted("peft", 1, {path: (rank, None) for path, (rank, _) in LAYERS.items()})
    export_json(*arguments(unet_folder, tmp_path, tensors))
    assert_exports_as(tmp_path / "out", unet)


def test_an_alpha_in_pefts_metadata_is_used(unet_folder, tmp_path):
    path = f"{BLOCK}.attn1.to_v"
    tensors, unet = adapted("peft", 1, {path: (4, 12.0)})
    del tensors[f"unet.{path}.alpha"]
    config = {"unet.r": 4, "unet.lora_alpha": 12, "unet.target_modules": [path]}
    metadata = {"format": "pt", "lora_adapter_metadata": json.dumps(config)}
    export_json(*arguments(unet_folder, tmp_path, tensors, metadata=metadata))
    assert_exports_as(tmp_path / "out", unet)


def test_pefts_dora_is_merged_as_dora(unet_folder, tmp_path):
    tensors, unet = adapted("peft", 1, {f"{BLOCK}.attn1.to_v": (4, None)}, dora=True)
    export_json(*arguments(unet_folder, tmp_path, tensors))
    assert_exports_as(tmp_path / "out", unet)


def test_a_text_encoders_layers_are_scaled_too(tmp_path):
    encoder, tensors = tiny.clip(), {}
    folder = tiny.saved(encoder, tmp_path / "text_encoder")
    for layer, rank, alpha in [("q_proj", 2, 6.0), ("out_proj", 4, 1.0)]:
        name = f"lora_te_text_model_encoder_layers_0_self_attn_{layer}"
        down, up = torch.randn(rank, 16), torch.randn(16, rank) / 9
        tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
        tensors[f"{name}.alpha"] = torch.tensor(alpha)
        path = next(path for path, _ in encoder.named_modules() if path.endswith(layer))
        encoder.get_submodule(path).weight.data += alpha / rank * up @ down
    export_json("diffusers-text-encoder", *arguments(folder, tmp_path, tensors)[1:])
    ids = torch.randint(64, (1, 77))
    actual = export_model.load(tmp_path / "out")(input_ids=ids)["last_hidden_state"]
    assert_close(actual, encoder(ids).last_hidden_state.detach(), 2e-5)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [("dora_scale", "is a DoRA in kohya's format"), ("hada_w1_a", "would be left out")],
)
def test_what_cannot_be_merged_is_refused(unet_folder, tmp_path, extra, cause):
    tensors, _ = adapted("kohya", 1)
    tensors[f"{next(iter(tensors)).partition('.')[0]}.{extra}"] = torch.ones(64, 1)
    assert_refused(cli(*arguments(unet_folder, tmp_path, tensors)), cause)


def test_a_librarys_warning_about_a_lora_is_shown(unet_folder, tmp_path, monkeypatch):
    load = diffusers.UNet2DConditionModel.load_lora_adapter

    def warning(*given, **named):
        logging.getLogger("diffusers.loaders").warning("Some keys were dropped.")
        return load(*given, **named)

    monkeypatch.setattr(diffusers.UNet2DConditionModel, "load_lora_adapter", warning)
    report = export_json(*arguments(unet_folder, tmp_path, adapted("peft", 1)[0]))
    assert report["notes"] == [
        "On the LoRA style.safetensors, diffusers warns: Some keys were dropped."
    ]


def test_a_setting_that_the_library_ignores_is_shown(tmp_path):
    folder = tiny.saved(tiny.plain_unet(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"new_trick": True}
    (folder / "config.json").write_text(json.dumps(config))
    options = "--model", folder, "-o", tmp_path / "out", "--no-validate"
    (note,) = export_json("diffusers-unet", *options)["notes"]
    assert "'new_trick': True" in note
    assert "will be ignored" in note
