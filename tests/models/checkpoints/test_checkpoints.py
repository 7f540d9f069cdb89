"""Checkpoints with tensors, a quantization or code that loading would ignore."""

import diffusers
import huggingface_hub
import ldm
import peft
import pytest
import tiny
import tiny_transformers
import torch
import transformers as tf
from helpers import assert_refused, cli, edit_json
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects, httpx
from safetensors.torch import load_file, save_file

from export_model import InputError
from export_model.kinds import Request
from export_model.models.checkpoints import hub, single_file
from export_model.models.diffusers.text_encoder import tokenizer_folder
from export_model.models.opening import open_checkpoint

QUERY = "model.layers.0.self_attn.q_proj"


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    weights = {name: x.clone() for name, x in load_file(path).items()}
    save_file(weights | change(weights), path, {"format": "pt"})


def loaded(folder, cls):
    return open_checkpoint(Request("transformers", str(folder))).load(cls)


def exported(folder, *options):
    return cli("transformers", "--model", folder, "-o", folder.with_name("out"), *options)


@pytest.fixture
def mistral(tmp_path):
    return tiny_transformers.saved("mistral", tmp_path / "model")


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config", {"quantization_config": {"quant_method": "modelopt"}}, "modelopt"),
        ("config", {"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "hqq"),
        ("config", {"quantization": {"bits": 4, "group_size": 32}}, "is quantized"),
        ("config", {"auto_map": {"AutoModel": "own.Bidirectional"}}, "code of its own"),
        ("config", {"architectures": ["BidirectionalMistral"]}, "not a class of transformers"),
        ("config", {"num_hidden_layers": 1}, "model.layers.1."),
        ("tokenizer_config", {"auto_map": {"AutoTokenizer": ["own.T", None]}}, "code of its own"),
    ],
)
def test_a_config_that_would_be_ignored_is_refused(mistral, file, changes, cause):
    edit_json(mistral / f"{file}.json", **changes)
    assert_refused(exported(mistral), cause)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{QUERY}.weight_scale", torch.ones(()), "is quantized"),
        (f"{QUERY}.weight", torch.ones(32, 32, dtype=torch.int8), "has the type I8"),
        (f"{QUERY}.bias", torch.ones(32), "is not in the model"),
        (f"{QUERY}.gain", torch.ones(()), "is not in the model"),
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(8), "is not in the model"),
        ("model.embed_norm.weight", torch.ones(32), "is not in the model"),
        ("projection.weight", torch.ones(8, 32), "is not in the model"),
    ],
)
@pytest.mark.parametrize("cls", [tf.MistralForCausalLM, tf.MistralModel])
def test_a_tensor_that_would_be_ignored_is_refused(mistral, cls, name, tensor, cause):
    edit_weights(mistral, lambda _: {name: tensor})
    with pytest.raises(InputError, match=cause) as raised:
        loaded(mistral, cls)
    assert name in raised.value.cause


def test_fp8_weights_without_scales_are_read_exactly(mistral):
    name = f"{QUERY}.weight"
    edit_weights(mistral, lambda x: {name: x[name].to(torch.float8_e4m3fn)})
    expected = load_file(mistral / "model.safetensors")[name].float()
    assert torch.equal(loaded(mistral, tf.MistralForCausalLM).get_parameter(name), expected)


@pytest.mark.parametrize(
    ("saved", "cls"),
    [
        (lambda: tiny_transformers.bert(tf.BertForPreTraining), tf.BertModel),
        (lambda: tiny_transformers.bert(tf.BertForPreTraining), tf.BertForMaskedLM),
        (lambda: tiny_transformers.MODELS["clip"]()[0], tf.CLIPTextModel),
        (lambda: tiny_transformers.MODELS["bart"]()[0], tf.BartForCausalLM),
        (lambda: tiny_transformers.MODELS["mistral"]()[0], tf.MistralModel),
    ],
)
def test_other_heads_encoders_and_old_buffers_are_harmless(tmp_path, saved, cls):
    saved().save_pretrained(tmp_path)
    old = {"embeddings.position_ids": torch.arange(9), "rotary_emb.inv_freq": torch.ones(4)}
    edit_weights(tmp_path, lambda _: old)
    assert type(loaded(tmp_path, cls)) is cls


def test_an_adapter_in_the_folder_is_applied_and_hides_no_fault(mistral):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(tf.MistralForCausalLM.from_pretrained(mistral), config).eval()
    tuned.save_pretrained(mistral)
    ids = torch.arange(5, 12)[None]
    actual = loaded(mistral, tf.MistralForCausalLM)(ids).logits
    torch.testing.assert_close(actual, tuned(input_ids=ids).logits)
    edit_weights(mistral, lambda _: {f"{QUERY}.bias": torch.ones(32)})
    with pytest.raises(InputError, match="is not in the model"):
        loaded(mistral, tf.MistralForCausalLM)


@pytest.mark.parametrize(
    ("part", "name", "cause"),
    [
        ("unet", "model.diffusion_model.out.2.scale_weight", "is quantized"),
        ("unet", "model.diffusion_model.label_emb.0.0.weight", "label_emb"),
        ("unet", "model.diffusion_model.middle_block.1.extra.weight", "extra"),
        ("vae", "first_stage_model.decoder.conv_out.gain", "gain"),
        ("text_encoder", "cond_stage_model.transformer.text_model.encoder.layers.9.x", "layers.9"),
        ("unet", "model_ema.decay", None),
        ("vae", "first_stage_model.loss.logvar", None),
        ("text_encoder", "cond_stage_model.transformer.text_model.embeddings.position_ids", None),
    ],
)
def test_a_single_file_may_hold_only_harmless_extras(pipeline_folder, tmp_path, part, name, cause):
    pipeline, path = tiny.pipeline("sd"), tmp_path / "one.safetensors"
    save_file(ldm.original_weights(pipeline) | {name: torch.ones(2)}, path)
    original = pipeline.components[part]
    if cause is not None:
        with pytest.raises(InputError, match=cause):
            single_file.load_component(path, type(original), pipeline_folder("sd"), part)
    else:
        model = single_file.load_component(path, type(original), pipeline_folder("sd"), part)
        torch.testing.assert_close(model.state_dict(), original.state_dict())


def test_a_single_file_that_predicts_v_needs_such_a_scheduler(pipeline_folder, tmp_path):
    path = tmp_path / "one.safetensors"
    save_file(ldm.original_weights(tiny.pipeline("sd")) | {"v_pred": torch.ones(0)}, path)
    options = "--model", path, "--config", pipeline_folder("sd"), "-o", tmp_path / "out"
    assert_refused(cli("diffusers-pipeline", *options), "v_prediction")


def test_a_quantized_diffusers_component_is_refused(tmp_path):
    folder = tiny.saved(tiny.vae(), tmp_path / "vae")
    assert type(loaded(folder, diffusers.AutoencoderKL)) is diffusers.AutoencoderKL
    edit_json(folder / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    result = cli("diffusers-vae-decoder", "--model", folder, "-o", tmp_path / "out")
    assert_refused(result, "is quantized", "bitsandbytes")


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"text_encoder_2.x.lora_A.weight": 1.0, "text_encoder_2.x.lora_B.weight": 1.0}, "_2"),
        ({"unet.x.lora_B.weight": 1.0}, "only one of the two"),
        ({"unet.x.lora_A.weight": 1, "unet.x.lora_B.weight": 1}, "is quantized"),
    ],
)
def test_a_lora_with_layers_that_would_be_lost_is_refused(pipeline_folder, tmp_path, extra, cause):
    layer = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
    values = {f"{layer}.lora_A.weight": 1.0, f"{layer}.lora_B.weight": 1.0} | extra
    save_file({k: torch.full((2, 2), x) for k, x in values.items()}, tmp_path / "x.safetensors")
    options = "--model", pipeline_folder("sd"), "--lora", tmp_path / "x.safetensors"
    assert_refused(cli("diffusers-pipeline", *options, "-o", tmp_path / "out"), cause)


def test_every_vocabulary_is_fetched_and_no_pickle(tmp_path, monkeypatch):
    wanted, fetched = ["source.spm", "bpe.codes", "prophetnet.tokenizer", "config.json"], []

    def download(*_, allow_patterns, **__):
        names = [*wanted, "pytorch_model.bin"]
        fetched.extend(filter_repo_objects(names, allow_patterns=allow_patterns))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    hub.open_repository("some/model")
    assert fetched == wanted


def test_a_denied_download_is_not_retried_or_blamed_on_the_network(monkeypatch):
    calls = []

    def download(*_, **__):
        calls.append(1)
        response = httpx.Response(403, request=httpx.Request("GET", "https://hub.invalid"))
        raise LocalEntryNotFoundError("no") from HfHubHTTPError("no", response=response)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(InputError, match="access was denied"):
        hub.open_repository("some/model")
    assert calls == [1]


def test_a_text_encoder_in_the_working_folder_finds_its_tokenizer(tmp_path, monkeypatch):
    (tmp_path / "tokenizer").mkdir()
    tf.CLIPTextConfig().save_pretrained(tmp_path / "text_encoder")
    monkeypatch.chdir(tmp_path / "text_encoder")
    checkpoint = open_checkpoint(Request("diffusers-text-encoder", "."), "text_encoder")
    assert tokenizer_folder(checkpoint).samefile(tmp_path / "tokenizer")
