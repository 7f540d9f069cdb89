"""Quantized checkpoints, against the weights that their own libraries packed and unpack."""

import json

import pytest
import quantized_checkpoints as quantized
import tiny_transformers
import torch
import transformers as tf

from export_model import InputError
from export_model.exporters import mapped_weights
from export_model.exporters.mapped_weights import as_plain, stored_bytes
from export_model.kinds import Request
from export_model.models.opening import open_checkpoint
from export_model.report.notes import collecting_notes

IDS = torch.arange(5, 12)[None]
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def tiny_weights_stay_mapped(monkeypatch):
    monkeypatch.setattr(mapped_weights, "_LARGEST_COPIED", 100)
    monkeypatch.setattr(mapped_weights, "_CHUNK_PER_ROW", 50)  # which cuts words and blocks


def loaded(folder, cls=tf.LlamaForCausalLM):
    checkpoint = open_checkpoint(Request("transformers", str(folder)))
    model = checkpoint.load(cls)
    with collecting_notes() as notes:
        checkpoint.add_load_notes()
    return model, " ".join(notes)


def assert_same_model(actual, expected):
    plain = {name: as_plain(x) for name, x in actual.state_dict().items()}
    torch.testing.assert_close(plain, expected.state_dict(), rtol=0, atol=0)
    with torch.no_grad():
        torch.testing.assert_close(actual(IDS).logits, expected(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", quantized.VARIANTS)
def test_the_weights_are_those_that_were_packed_and_stay_packed(tmp_path, name):
    expected, variant = quantized.dequantized(name), quantized.VARIANTS[name]
    actual, notes = loaded(quantized.saved(name, tmp_path), type(expected))
    assert_same_model(actual, expected)
    for layer in variant.layers:
        assert quantized.is_computed_on_each_read(actual.get_submodule(layer).weight)
    assert "quantization_config" not in actual.config.to_dict()
    assert ("quantizes activations" in notes) == (variant.is_float or name == "ct-w8a8")


def fp8_checkpoint(folder, block, scale_name="weight_scale_inv", **settings):
    """Save a Llama in FP8, and return the model that it stands for."""
    model, tensors = quantized.dequantized("gptq"), {}
    for layer, shape in quantized.LLAMA_LAYERS.items():
        rows, columns = block[0] or shape[0], block[1] or shape[1]
        values = (100 * torch.randn(shape)).clip(-448, 448).to(torch.float8_e4m3fn)
        scales = torch.rand(-(-shape[0] // rows), -(-shape[1] // columns)) / 400
        whole = torch.kron(scales, torch.ones(rows, columns))[: shape[0], : shape[1]]
        model.get_submodule(layer).weight.data = values.float() * whole
        scales = scales.reshape(()) if block == (None, None) else scales
        tensors |= {f"{layer}.weight": values, f"{layer}.{scale_name}": scales}
        if settings.get("activation_scheme") == "static":
            tensors[f"{layer}.input_scale"] = torch.tensor(0.1)
    quantized.save(model, {"quant_method": "fp8"} | settings, tensors, folder)
    return model


@pytest.mark.parametrize(
    ("block", "scale_name", "settings"),
    [
        ((24, 20), "weight_scale_inv", {"weight_block_size": [24, 20], "fmt": "e4m3"}),
        ((None, None), "weight_scale", {"activation_scheme": "static", "ignored_layers": ["x"]}),
        ((1, None), "weight_scale", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
    ],
)
def test_fp8_by_block_tensor_and_channel(tmp_path, block, scale_name, settings):
    expected = fp8_checkpoint(tmp_path, block, scale_name, **settings)
    actual, notes = loaded(tmp_path)
    assert_same_model(actual, expected)
    assert "quantizes activations" in notes


def test_fp8_blocks_are_read_as_transformers_reads_them(tmp_path):
    fp8_checkpoint(tmp_path, (16, 8), weight_block_size=[16, 8])
    expected = tf.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_same_model(loaded(tmp_path)[0], expected)


@pytest.mark.parametrize("name", ["gptq-act-order", "awq", "ct-4-asymmetric", "ct-fp8-block"])
def test_experts_are_joined_and_stay_packed(tmp_path, name):
    expected, tensors = quantized.mixture(name)
    quantized.save(expected, quantized.packed(name)[0], tensors, tmp_path)
    actual = loaded(tmp_path, tf.MixtralForCausalLM)[0]
    assert_same_model(actual, expected)
    joined = actual.model.layers[0].mlp.experts.gate_up_proj
    assert quantized.is_computed_on_each_read(joined)
    assert stored_bytes(joined) == 4 * joined.numel(), "the scratch folder will need that much"


def test_fp8_experts_that_were_saved_joined(tmp_path):
    expected = quantized.mixture("awq")[0]
    experts, tensors = expected.model.layers[0].mlp.experts, {}
    for name, weight in experts.named_parameters():
        values = (50 * torch.randn(weight.shape)).to(torch.float8_e4m3fn)
        scales = torch.rand(3, weight.shape[1] // 16, weight.shape[2] // 8) / 200
        weight.data = values.float() * torch.kron(scales, torch.ones(1, 16, 8))
        path = f"model.layers.0.mlp.experts.{name}"
        tensors |= {path: values, f"{path}_scale_inv": scales}
    settings = {"quant_method": "fp8", "weight_block_size": [16, 8]}
    quantized.save(expected, settings, tensors, tmp_path, save_original_format=False)
    assert_same_model(loaded(tmp_path, tf.MixtralForCausalLM)[0], expected)


@pytest.mark.parametrize("stem", ["own-name.v1", None])
def test_gptqs_settings_may_be_in_a_file_of_their_own_and_differ_by_layer(tmp_path, stem):
    expected, (settings, tensors) = quantized.dequantized("gptq"), quantized.packed("gptq")
    tensors |= {k: x for k, x in quantized.packed("gptq-8")[1].items() if k.startswith(QUERY)}
    expected.get_submodule(QUERY).weight.data = quantized.grid("gptq-8", QUERY).weight
    quantized.save(expected, None, tensors, tmp_path)
    settings["dynamic"] = {"+:.*q_proj": {"bits": 8, "group_size": 16}, "-:lm_head": {}}
    settings["model_file_base_name"] = stem
    (tmp_path / "model.safetensors").rename(
        tmp_path / f"{stem or 'gptq_model-4bit-32g'}.safetensors"
    )
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 7]}')
    actual = loaded(tmp_path)[0]
    assert_same_model(actual, expected)
    assert actual.generation_config.eos_token_id == [1, 7]


def weights_scheme(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16} | changes
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "cause"),
    [
        ("gptq", {"checkpoint_format": "gptq_v2"}, {}, "off by one"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "marlin"),
        ("gptq", {"rotation": "hadamard"}, {}, "rotation: hadamard"),
        ("gptq", {"pack_dtype": "int16"}, {}, "pack_dtype"),
        ("gptq", {"dynamic": {".*": {"adapter": {"rank": 8}}}}, {}, "adapter"),
        ("gptq", {"dynamic": 3}, {}, "malformed"),
        ("gptq", {"bits": 8}, {}, "rules out"),
        ("gptq", {}, {"qzeros": None}, "qzeros' is missing"),
        ("gptq", {}, {"g_idx": torch.full([32], 5)}, "g_idx"),
        ("gptq", {}, {"weight": torch.ones(32, 32)}, "both"),
        ("gptq", {}, {"bias": torch.ones(32)}, "is not in the model"),
        ("gptq-act-order", {}, {"g_idx": None}, "g_idx' is missing"),
        ("awq", {"version": "gemv"}, {}, "gemv"),
        ("awq", {"backend": "llm-awq"}, {}, "llm-awq"),
        ("awq", {"group_size": 8}, {}, "rules out"),
        ("awq", {"quant_method": "gptq", "version": None}, {}, "zero_point"),
        ("awq", {}, {"act.scales": torch.ones(32)}, "belongs to no quantized weight"),
        ("ct-4", {"transform_config": {"config_groups": {"u": {}}}}, {}, "transform_config"),
        ("ct-4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
        ("ct-4", {"format": "nvfp4-pack-quantized"}, {}, "nvfp4"),
        ("ct-4", weights_scheme(type="float"), {}, "num_bits is 4"),
        ("ct-4", weights_scheme(strategy="tensor_group"), {}, "tensor_group"),
        ("ct-4", weights_scheme(dynamic=True), {}, "dynamic"),
        ("ct-4", weights_scheme(num_bits=8), {}, "fit none"),
        ("ct-4", weights_scheme(symmetric=False), {}, "zero_point' is missing"),
        ("ct-4", weights_scheme(actorder="group"), {}, "g_idx' is missing"),
        ("ct-4", {}, {"weight_global_scale": torch.ones(1)}, "global_scale"),
        ("ct-4", {}, {"input_scale": torch.ones(1)}, "input_scale"),
        ("ct-w8a8", {}, {"weight": torch.ones(32, 32)}, "fit none"),
        ("ct-w8a8", {}, {"weight_scale": None}, "has the type I8"),
        ("ct-fp8-channel", {}, {"weight_scale": None}, "has no scale"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, name, settings, tensors, cause):
    own_settings, own = quantized.packed(name)
    own |= {f"{QUERY}.{key}": tensor for key, tensor in tensors.items()}
    own = {key: tensor for key, tensor in own.items() if tensor is not None}
    quantized.save(quantized.dequantized(name), own_settings | settings, own, tmp_path)
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path)


def test_the_scales_of_a_kv_cache_are_dropped_with_a_note(tmp_path):
    expected, (settings, tensors) = quantized.dequantized("ct-4"), quantized.packed("ct-4")
    tensors |= {f"model.layers.0.self_attn.{x}_scale": torch.tensor([0.5]) for x in "kv"}
    settings["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    actual, notes = loaded(quantized.save(expected, settings, tensors, tmp_path))
    assert_same_model(actual, expected)
    assert "quantizes the KV cache" in notes


def test_16_bit_experts_stay_in_their_file_too(tmp_path):
    tiny_transformers.MODELS["experts"]()[0].bfloat16().save_pretrained(tmp_path)
    actual = loaded(tmp_path, tf.MixtralForCausalLM)[0]
    assert_same_model(actual, tf.MixtralForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    joined = actual.model.layers[0].mlp.experts.gate_up_proj
    assert stored_bytes(joined) == 2 * joined.numel()
    before = as_plain(joined.detach())
    torch.testing.assert_close(as_plain(joined.detach()[1:3, 60:70].mT), before[1:3, 60:70].mT)
    joined.data[2] += 1
    torch.testing.assert_close(
        as_plain(joined.detach()) - before,
        (torch.arange(4) == 2)[:, None, None].expand_as(before).float(),
    )
