"""Checkpoints that stay mapped in 16 bits, against the libraries' own loading in fp32."""

import re
import sys
from pathlib import Path

import diffusers
import ldm
import peft
import pytest
import tiny
import tiny_transformers
import torch
import transformers as tf
from helpers import export_json
from safetensors.torch import load_file, save_file

from export_model.exporters import mapped_weights
from export_model.exporters.mapped_weights import MappedWeight, as_plain
from export_model.kinds import Request
from export_model.models.opening import open_checkpoint

IDS = {"input_ids": torch.arange(5, 12)[None]}
MODELS = {
    "llama": (lambda: tiny_transformers.MODELS["llama"]()[0], IDS),
    "t5": (tiny.t5, IDS),
    "unet": (
        tiny.conditional_unet,
        {
            "sample": torch.linspace(-1, 1, 256).view(1, 4, 8, 8),
            "timestep": 9,
            "encoder_hidden_states": torch.linspace(-1, 1, 96).view(1, 3, 32),
        },
    ),
}
TYPES = {
    "bf16": [torch.bfloat16],
    "fp16": [torch.float16],
    "mixed": [torch.bfloat16, torch.float32, torch.float16],
}


@pytest.fixture(autouse=True)
def tiny_weights_stay_mapped(monkeypatch):
    monkeypatch.setattr(mapped_weights, "_LARGEST_COPIED", 100)


def store_as(folder, *types):
    """Rewrite the weights, each in the next of these types."""
    for path in folder.rglob("*.safetensors"):
        tensors = enumerate(load_file(path).items())
        cast = {name: x.to(types[i % len(types)], copy=True) for i, (name, x) in tensors}
        save_file(cast, path, {"format": "pt"})
    return folder


def loaded(path, cls, component="", **request):
    return open_checkpoint(Request("transformers", str(path), **request), component).load(cls)


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def assert_same_tensors(actual, expected):
    tensors = tensors_of(actual)
    assert any(mapped_weights.stored_bytes(x) < x.nbytes for x in tensors.values())
    plain = {name: as_plain(tensor) for name, tensor in tensors.items()}
    torch.testing.assert_close(plain, tensors_of(expected), rtol=0, atol=0)


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("name", MODELS)
def test_the_model_is_the_fp32_one(tmp_path, name, types):
    make, inputs = MODELS[name]
    cls = type(original := make())
    store_as(tiny.saved(original, tmp_path), *TYPES[types])
    actual = loaded(tmp_path, cls)
    expected = cls.from_pretrained(tmp_path, torch_dtype=torch.float32)
    assert_same_tensors(actual, expected)
    assert (actual.dtype, actual.config) == (torch.float32, expected.config)
    with torch.no_grad():
        torch.testing.assert_close(actual(**inputs)[0], expected(**inputs)[0])


def test_a_lora_is_merged_in_fp32(tmp_path):
    folder = store_as(tiny.saved(tiny.conditional_unet(), tmp_path / "unet"), torch.float16)
    layer = "mid_block.attentions.0.transformer_blocks.0.attn1.to_v"
    down, up = torch.randn(1, 64), torch.randn(64, 1)
    lora = {f"unet.{layer}.lora_A.weight": down, f"unet.{layer}.lora_B.weight": up}
    save_file(lora, tmp_path / "style.safetensors")
    expected = diffusers.UNet2DConditionModel.from_pretrained(folder, torch_dtype=torch.float32)
    expected.get_submodule(layer).weight.data += up @ down
    loras = [(tmp_path / "style.safetensors", 1.0)]
    assert_same_tensors(loaded(folder, type(expected), "unet", loras=loras), expected)


def test_an_adapter_in_the_folder(tmp_path):
    store_as(tiny.saved(MODELS["llama"][0](), tmp_path), torch.bfloat16)
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    base = tf.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    peft.get_peft_model(base, config).save_pretrained(tmp_path)
    store_as(tmp_path, torch.bfloat16)
    expected = tf.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    actual = loaded(tmp_path, tf.LlamaForCausalLM)
    assert all(isinstance(x, MappedWeight) for x in actual.parameters() if x.numel() > 100)
    torch.testing.assert_close(actual(**IDS).logits, expected(**IDS).logits)


@pytest.mark.parametrize("part", ["unet", "vae", "text_encoder"])
def test_a_single_file(pipeline_folder, tmp_path, part):
    pipeline, path = tiny.pipeline("sd"), tmp_path / "one.safetensors"
    save_file(ldm.original_weights(pipeline), path)
    store_as(tmp_path, torch.float16)
    expected = pipeline.components[part].half().float()
    actual = loaded(path, type(expected), part, config=str(pipeline_folder("sd")))
    assert_same_tensors(actual, expected)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("t5", "diffusers-text-encoder"),
        pytest.param("llama", "transformers", marks=pytest.mark.slow),
        pytest.param("unet", "diffusers-unet", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_the_export_has_the_bytes_of_the_fp32_checkpoints(tmp_path, name, kind):
    folder, files = tiny.saved(MODELS[name][0](), tmp_path / "model"), []
    for dtype in (torch.bfloat16, torch.float32):
        out = tmp_path / str(dtype)
        store_as(folder, dtype)
        export_json(kind, "--model", folder, "-o", out, "--no-cache", "--no-validate")
        paths = (*out.glob("model.onnx*"), out / "config.json")
        files.append({path.name: path.read_bytes() for path in paths})
    assert "model.onnx" in files[0]
    assert files[0] == files[1]


def is_in_file(tensor, folder):
    address = (tensor.stored() if isinstance(tensor, MappedWeight) else tensor).data_ptr()
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(x, 16) for x in re.split("[- ]", line)[:2])
        if start <= address < end:
            return str(folder) in line
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["llama", "unet"])
def test_large_weights_take_no_anonymous_memory(tmp_path, name, dtype):
    make, inputs = MODELS[name]
    cls = type(original := make())
    store_as(tiny.saved(original, tmp_path), dtype)
    module = open_checkpoint(Request("transformers", str(tmp_path))).on_demand(cls)
    module.get()(**inputs)
    large = [weight for weight in module.get().parameters() if weight.numel() > 100]
    assert all(is_in_file(weight, tmp_path) for weight in large)
    assert module.weight_bytes() == 4 * original.num_parameters()
    share = module.stored_weight_bytes() / module.weight_bytes()
    assert share == pytest.approx(dtype.itemsize / 4, abs=0.02)
