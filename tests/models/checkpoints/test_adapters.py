"""Merged PEFT adapters, against the formula and against peft's unmerged model."""

import json
import math
import shutil
from pathlib import Path

import huggingface_hub
import peft
import pytest
import quantized_checkpoints as quantized
import tiny_transformers
import tiny_vision_language  # noqa: F401  (it adds to tiny_transformers.MODELS)
import torch
import transformers as tf
from helpers import assert_close, assert_refused, cli, edit_json, export_json
from safetensors.torch import load_file, save_file

import export_model
from export_model import InputError
from export_model.exporters import mapped_weights
from export_model.exporters.mapped_weights import as_plain
from export_model.kinds import Request
from export_model.models.opening import open_checkpoint
from export_model.models.transformers.bundle import specify
from export_model.models.transformers.selection import select

IDS = torch.tensor([[5, 6, 7, 8, 200, 259, 9]])
ATTENTION = "model.layers.0.self_attn"
BASES = {
    "tied": lambda: tiny_transformers.MODELS["llama"]()[0],
    "untied": lambda: tiny_transformers.MODELS["mistral"]()[0],
    "scaled": lambda: tiny_transformers.MODELS["gemma3"]()[0],
    "experts": lambda: tiny_transformers.MODELS["experts"]()[0],
    "gpt2": lambda: quantized.dequantized("gptq-gpt2"),
    "bert": lambda: tiny_transformers.bert(tf.BertForPreTraining),
    "classifier": lambda: tiny_transformers.bert(tf.BertForSequenceClassification),
}


@pytest.fixture(autouse=True)
def tiny_weights_stay_mapped(monkeypatch):
    monkeypatch.setattr(mapped_weights, "_LARGEST_COPIED", 100)


def lora(**settings):
    defaults = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]}
    return peft.LoraConfig(**defaults | settings)


def base_model(tmp_path, name="tied", cls=None, dtype=torch.bfloat16, **config):
    model = BASES[name]()
    model.to(dtype).save_pretrained(tmp_path / "base")
    tiny_transformers.tokenizer().save_pretrained(tmp_path / "base")
    config |= {"dtype": torch.float32, "ignore_mismatched_sizes": True}
    return (cls or type(model)).from_pretrained(tmp_path / "base", **config)


def trained(model, config, folder, **options):
    """Change all that training would, save the adapter, and return the unmerged model."""
    tuned = peft.get_peft_model(model, config).eval()
    for weight in tuned.parameters():
        if weight.requires_grad:
            weight.data.add_(torch.randn_like(weight) / 10)  # in place, as tied adapters need
    tuned.save_pretrained(folder, **options)
    return tuned


def merged(model, *loras, **request):
    return select(Request("transformers", str(model), loras=loras, **request)).family.module.get()


def assert_same_outputs(actual, expected, ids=IDS):
    assert not any("peft" in type(module).__module__ for module in actual.modules())
    with torch.no_grad():
        assert_close(actual(input_ids=ids)[0].numpy(), expected(input_ids=ids)[0].numpy(), 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({}, (12 / 4, 12 / 4)),
        ({"use_rslora": True}, (12 / math.sqrt(4),) * 2),
        ({"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 5}}, (5 / 4, 12 / 2)),
        ({"use_dora": True}, (12 / 4, 12 / 4)),
    ],
)
def test_the_merged_weights_follow_the_formula(tmp_path, settings, factors, dtype):
    trained(base_model(tmp_path, dtype=dtype), lora(**settings), tmp_path / "adapter")
    model = merged(tmp_path / "base", (tmp_path / "adapter", 0.5))
    base = load_file(tmp_path / "base" / "model.safetensors")
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    for layer, factor in zip(("q_proj", "v_proj"), factors, strict=True):
        name, prefix = f"{ATTENTION}.{layer}.weight", f"base_model.model.{ATTENTION}.{layer}"
        update = saved[f"{prefix}.lora_B.weight"] @ saved[f"{prefix}.lora_A.weight"]
        expected = base[name].float() + 0.5 * factor * update
        if "use_dora" in settings:
            magnitudes = saved[f"{prefix}.lora_magnitude_vector"]
            expected *= (magnitudes / expected.norm(dim=1))[:, None]
        weight = model.get_parameter(name)
        torch.testing.assert_close(as_plain(weight.detach()), expected)
        if dtype == torch.bfloat16 and "use_dora" not in settings:
            assert quantized.is_computed_on_each_read(weight)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("base", "config"),
    [
        ("tied", lambda: lora(target_modules="all-linear", task_type="CAUSAL_LM")),
        ("tied", lambda: lora(target_modules=["embed_tokens"])),
        ("tied", lambda: lora(target_modules=["lm_head"])),
        ("tied", lambda: lora(target_modules=["embed_tokens", "lm_head"], use_dora=True)),
        ("tied", lambda: lora(target_modules=["embed_tokens"], ensure_weight_tying=True)),
        ("tied", lambda: lora(modules_to_save=["embed_tokens", "norm"])),
        ("tied", lambda: lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
        ("tied", lambda: lora(trainable_token_indices=[6, 200])),
        ("tied", lambda: lora(bias="all", layers_to_transform=[1])),
        ("tied", lambda: lora(lora_bias=True)),
        ("tied", lambda: lora(init_lora_weights="pissa")),
        ("tied", lambda: lora(init_lora_weights="olora")),
        ("tied", lambda: peft.TrainableTokensConfig(token_indices=[6, 200])),
        ("untied", lambda: peft.IA3Config()),
        ("untied", lambda: peft.LoHaConfig(target_modules=["q_proj"])),
        ("untied", lambda: peft.LoKrConfig(target_modules=["q_proj"])),
        ("scaled", lambda: lora(target_modules=["embed_tokens"])),
        ("gpt2", lambda: lora(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True)),
        ("experts", lambda: lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
    ],
)
def test_the_merged_model_is_pefts_unmerged_one(tmp_path, base, config):
    expected = trained(base_model(tmp_path, base), config(), tmp_path / "adapter")
    actual = merged(tmp_path / "adapter")
    assert_same_outputs(actual, expected)
    is_tied = actual.get_output_embeddings().weight is actual.get_input_embeddings().weight
    assert actual.config.tie_word_embeddings == is_tied


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("base", ["tied", "untied"])
@pytest.mark.parametrize("saves", [None, ["embed_tokens", "lm_head"]])
def test_added_tokens_come_with_the_adapters_tokenizer(tmp_path, base, saves):
    model, tokenizer = base_model(tmp_path, base), tiny_transformers.tokenizer()
    (tmp_path / "base" / "chat_template.jinja").write_text("the base model's")
    tokenizer.add_tokens(["<tool>", "</tool>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    expected = trained(model, lora(modules_to_save=saves), tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    if saves is None:  # the config of the resized model may lie there too
        model.config.save_pretrained(tmp_path / "adapter")
    spec = specify(Request("transformers", str(tmp_path / "adapter")))
    assert_same_outputs(spec.module.get(), expected, torch.tensor([[5, 260, 261]]))
    assert json.loads(spec.files["config.json"])["vocab_size"] == 262
    assert b"<tool>" in spec.files["tokenizer.json"]
    assert "chat_template.jinja" not in spec.files
    assert (spec.name, spec.provenance.base_model) == ("adapter", "base")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("base", ["tied", "untied"])
def test_added_tokens_may_be_the_trainable_ones(tmp_path, base):
    model = base_model(tmp_path, base)
    model.resize_token_embeddings(262, mean_resizing=False)
    expected = trained(model, lora(trainable_token_indices=[260, 261]), tmp_path / "adapter")
    assert_same_outputs(merged(tmp_path / "adapter"), expected, torch.tensor([[5, 260, 261]]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_trainable_added_tokens_need_no_saved_table_if_the_head_is_tied(tmp_path):
    """peft does not notice that a multimodal model was resized, and saves only their rows."""
    base = tiny_transformers.saved("llava", tmp_path / "base")
    model = tf.LlavaForConditionalGeneration.from_pretrained(base)
    model.resize_token_embeddings(322, mean_resizing=False)
    expected = trained(model, lora(trainable_token_indices=[7, 320, 321]), tmp_path / "adapter")
    assert_same_outputs(merged(tmp_path / "adapter"), expected, torch.tensor([[7, 320, 321]]))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("base", "tokens"), [("untied", [260, 261]), ("tied", [261])])
def test_added_tokens_without_weights_are_refused_as_such(tmp_path, base, tokens):
    model, config = base_model(tmp_path, base), lora(trainable_token_indices=tokens)
    model.resize_token_embeddings(262, mean_resizing=False)
    trained(model, config, tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(InputError, match="adds tokens, and lacks their weights"):
        merged(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("base", "cls", "task_type", "task"),
    [
        ("bert", tf.BertForSequenceClassification, "SEQ_CLS", "text-classification"),
        ("classifier", tf.BertForSequenceClassification, "SEQ_CLS", "text-classification"),
        ("bert", tf.BertForTokenClassification, "TOKEN_CLS", "token-classification"),
        ("bert", tf.BertModel, "FEATURE_EXTRACTION", "feature-extraction"),
        ("bert", tf.BertForMaskedLM, None, "fill-mask"),
        ("tied", tf.LlamaForSequenceClassification, "SEQ_CLS", "text-classification"),
    ],
)
def test_an_adapter_brings_its_task_and_head(tmp_path, base, cls, task_type, task):
    config = lora(task_type=task_type, target_modules=["query", "q_proj"])
    expected = trained(base_model(tmp_path, base, cls, num_labels=5), config, tmp_path / "adapter")
    selection = select(Request("transformers", str(tmp_path / "adapter")))
    assert (selection.task, type(selection.family.module.get())) == (task, cls)
    assert not selection.family.checkpoint.missing
    assert_same_outputs(selection.family.module.get(), expected)


def test_a_language_models_adapter_fits_it_without_its_head(tmp_path):
    expected = trained(base_model(tmp_path), lora(task_type="CAUSAL_LM"), tmp_path / "adapter")
    actual = merged(tmp_path / "adapter", task="feature-extraction")
    assert_same_outputs(actual, expected.get_base_model().model)


def test_an_encoder_decoders_adapter_generates_with_an_old_configs_settings(tmp_path):
    base, inputs = tiny_transformers.saved("bart", tmp_path / "base"), {"decoder_input_ids": IDS}
    (base / "generation_config.json").unlink()
    edit_json(base / "config.json", num_beams=3)
    config = lora(task_type="SEQ_2_SEQ_LM", target_modules=["q_proj", "shared", "lm_head"])
    model = tf.BartForConditionalGeneration.from_pretrained(base)
    expected = trained(model, config, tmp_path / "adapter", save_embedding_layers=False)
    actual = merged(tmp_path / "adapter")
    assert actual.generation_config.num_beams == 3
    logits = (each(input_ids=IDS, **inputs).logits.detach().numpy() for each in (actual, expected))
    assert_close(*logits, 1e-4)


@pytest.mark.slow
def test_a_sentence_models_adapter_brings_its_modules_even_if_pickled(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    base_model(tmp_path, "bert", dtype=torch.float32)
    modules = [Transformer(str(tmp_path / "base")), Pooling(32), Dense(32, 8)]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.add_adapter(lora(target_modules=["value"], init_lora_weights=False))
    model.save(str(tmp_path / "adapter"), create_model_card=False, safe_serialization=False)
    spec = specify(Request("transformers", str(tmp_path / "adapter")))
    tokens = dict(tiny_transformers.tokenizer()(["Hello."], return_tensors="pt"))
    embedding = spec.call(spec.module.get(), tokens)["sentence_embedding"]
    assert_close(embedding.detach().numpy(), model.encode(["Hello."]), 1e-4)
    assert "2_Dense/model.safetensors" in spec.files


def test_adapters_add_up_on_a_quantized_base_and_may_be_pickled(tmp_path):
    base, expected = quantized.saved("awq", tmp_path / "base"), quantized.dequantized("awq")
    expected = trained(
        expected, lora(), tmp_path / "a", safe_serialization=False
    ).merge_and_unload()
    expected = trained(expected, lora(r=2), tmp_path / "b")
    actual = merged(base, (tmp_path / "a", 1), (tmp_path / "b" / "adapter_model.safetensors", 1))
    assert_same_outputs(actual, expected)
    assert quantized.is_computed_on_each_read(actual.get_parameter(f"{ATTENTION}.q_proj.weight"))


QUERY = f"base_model.model.{ATTENTION}.q_proj"


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"peft_type": "PROMPT_TUNING"}, {}, "changes no weight"),
        ({"peft_type": "XLORA"}, {}, "of the type XLORA"),
        ({"alora_invocation_tokens": [5]}, {}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, {}, "repeats layers"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "cannot be repeated"),
        ({"use_future_lora": True}, {}, "use_future_lora"),
        ({"base_model_name_or_path": None}, {}, "does not name its base model"),
        ({"base_model_name_or_path": "/moved/model"}, {}, "base model of adapter cannot be opened"),
        ({"r": 8}, {}, "has another shape"),
        ({"target_modules": ["q_proj"]}, {}, "v_proj.lora_A.weight' matches no layer"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, {}, "lacks.*k_proj"),
        ({"target_modules": ["query"]}, {}, "does not fit"),
        ({"use_dora": True}, {}, "lacks.*magnitude"),
        ({"modules_to_save": ["lm_head"]}, {}, "lacks.*lm_head"),
        ({}, {f"{QUERY}.lora_B.weight": None}, "lacks.*lora_B"),
        ({}, {f"{QUERY}.gain": torch.ones(1)}, "gain' matches no layer"),
        ({}, {"base_model.model.model.embed_tokens.weight": torch.ones(262, 32)}, "adds tokens"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, settings, tensors, cause):
    folder = tmp_path / "adapter"
    trained(base_model(tmp_path, "untied"), lora(), folder)
    edit_json(folder / "adapter_config.json", **settings)
    own = load_file(folder / "adapter_model.safetensors") | tensors
    own = {name: x.clone() for name, x in own.items() if x is not None}
    save_file(own, folder / "adapter_model.safetensors")
    with pytest.raises(InputError, match=cause):
        merged(folder)


def test_a_merge_that_changes_a_layers_result_is_refused(tmp_path, monkeypatch):
    trained(base_model(tmp_path, dtype=torch.float32), lora(), tmp_path / "adapter")
    monkeypatch.setattr(peft.tuners.lora.Linear, "get_delta_weight", lambda *_: torch.zeros(()))
    with pytest.raises(InputError, match="computes something else"):
        merged(tmp_path / "adapter")


@pytest.mark.parametrize("initialization", ["pissa", "olora"])
def test_an_adapter_cut_from_its_base_is_not_scaled_or_stacked(tmp_path, initialization):
    trained(base_model(tmp_path), lora(init_lora_weights=initialization), tmp_path / "cut")
    trained(base_model(tmp_path), lora(), tmp_path / "plain")
    with pytest.raises(InputError, match="at another scale"):
        merged(tmp_path / "base", (tmp_path / "cut", 0.5))
    with pytest.raises(InputError, match="after another adapter"):
        merged(tmp_path / "plain", (tmp_path / "cut", 1))


def test_an_adapter_beside_its_merged_weights_is_applied_once(tmp_path):
    model = trained(base_model(tmp_path), lora(), tmp_path / "both").merge_and_unload()
    model.save_pretrained(tmp_path / "both")
    assert_same_outputs(merged(tmp_path / "both"), model)


def test_a_text_models_adapter_fits_the_whole_multimodal_model(tmp_path):
    base = tiny_transformers.saved("qwen3.5-vl", tmp_path / "base")
    tuned = trained(tf.AutoModelForCausalLM.from_pretrained(base), lora(), tmp_path / "adapter")
    assert_same_outputs(merged(base, (tmp_path / "adapter", 1), task="text-generation"), tuned)


def test_an_adapters_processor_replaces_one_that_was_saved_in_other_files(tmp_path):
    base, adapter = tiny_transformers.saved("llava", tmp_path / "base"), tmp_path / "adapter"
    trained(tf.AutoModelForImageTextToText.from_pretrained(base), lora(), adapter)
    processor = tf.AutoProcessor.from_pretrained(base)
    (base / "chat_template.jinja").rename(adapter / "chat_template.jinja")
    (base / "chat_template.json").write_text('{"chat_template": "older"}')
    processor.image_processor.image_mean = [0.1] * 3
    processor.image_processor.save_pretrained(adapter)
    checkpoint = open_checkpoint(Request("transformers", str(adapter)))
    loaded = tf.AutoProcessor.from_pretrained(checkpoint.folder)
    assert loaded.chat_template == processor.chat_template
    assert list(loaded.image_processor.image_mean) == [0.1] * 3


def test_a_classifiers_adapter_gets_its_tokenizers_padding_token(tmp_path):
    model = base_model(tmp_path, cls=tf.LlamaForSequenceClassification)
    trained(model, lora(task_type="SEQ_CLS"), tmp_path / "adapter")
    edit_json(tmp_path / "base" / "config.json", pad_token_id=None)
    assert merged(tmp_path / "adapter").config.pad_token_id == model.config.pad_token_id == 0


def test_an_adapters_licence_adds_to_that_of_its_base(tmp_path):
    trained(base_model(tmp_path), lora(), tmp_path / "adapter")
    for name, terms in (("base", "llama3"), ("adapter", "mit")):
        (tmp_path / name / "README.md").write_text(f"---\nlicense: {terms}\n---\n")
        (tmp_path / name / "LICENSE").write_text(terms)
    checkpoint = open_checkpoint(Request("transformers", str(tmp_path / "adapter")))
    assert checkpoint.source().license == {"license": ["llama3", "mit"]}
    assert checkpoint.license_files() == {"LICENSE": b"llama3", "adapter-1-LICENSE": b"mit"}
    (tmp_path / "base" / "README.md").unlink()
    assert checkpoint.source().license == {}


def test_a_mistyped_folder_is_not_looked_up_on_the_hub(tmp_path, monkeypatch):
    base_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    result = cli("transformers", "--model", "base", "--lora", "./runs/adapter")
    assert_refused(result, "There is no folder")


def test_a_hub_adapters_base_is_never_a_local_folder(tmp_path, monkeypatch):
    expected = trained(base_model(tmp_path), lora(), tmp_path / "adapter")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path / "adapter")
    with pytest.raises(InputError, match="cannot be opened"):
        open_checkpoint(Request("transformers", "someone/adapter"))
    assert_same_outputs(merged(tmp_path / "base", (Path("someone/adapter"), 1)), expected)


@pytest.mark.slow
def test_an_export_is_the_adapted_model_and_knows_its_source(tmp_path):
    model = base_model(tmp_path, "bert", tf.BertForSequenceClassification, num_labels=3)
    adapter, out, texts = tmp_path / "adapter", tmp_path / "out", tmp_path / "texts.txt"
    tuned = trained(model, lora(task_type="SEQ_CLS", target_modules=["query", "value"]), adapter)
    texts.write_text("I loved it.\nNever again.\n")
    inputs = {"input_ids": IDS, "attention_mask": IDS * 0 + 1, "token_type_ids": IDS * 0}
    other = shutil.copytree(adapter, tmp_path / "other")
    edit_json(other / "adapter_config.json", lora_alpha=1)
    for source, wrong in (
        (["--model", adapter], ["--model", other]),
        (["--model", tmp_path / "base", "--lora", adapter], ["--model", tmp_path / "base"]),
    ):
        report = export_json("transformers", *source, "-o", out)
        assert report["task"] == "text-classification"
        assert any("no names for its labels" in note for note in report["notes"])
        graph = export_model.load(out)
        logits = graph(**{port.name: inputs[port.name].numpy() for port in graph.inputs})["logits"]
        assert_close(logits, tuned(**inputs).logits.detach().numpy(), 1e-4)
        assert str(tmp_path) not in (out / "config.json").read_text() + str(report["source"])
        assert cli("validate", out, "--inputs", texts, *source).exit_code == 0
        assert_refused(cli("validate", out, "--inputs", texts, *wrong))
