"""Exports against what transformers, diffusers and onnxruntime-genai do around a model."""

import json
import sys
from pathlib import Path

import diffusers
import numpy as np
import onnx_ir as ir
import psutil
import pytest
import tiny
import tiny_transformers
import torch
import transformers as tf
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from helpers import assert_refused, cli, export_json

import export_model
from export_model.folder.staging import Staging
from export_model.inference.transformers.generation import TextGenerator
from export_model.kinds import Request
from export_model.logs import ExportWarning
from export_model.models.diffusers.pipeline import open_pipeline_checkpoint
from export_model.models.transformers import genai, parity
from export_model.models.transformers.bundle import load_bundle
from export_model.providers.lookup import host, provider_named
from export_model.report.notes import collecting_notes

IDS = torch.arange(10, 22)[None]


def export_and_list_held_files(*arguments):
    """The files of the staging folder that are mapped or open when it is published."""
    held, publish, process = [], Staging._move_to, psutil.Process()

    def watched(stage, path):
        files = [*process.open_files(), *(process.memory_maps() if sys.platform == "linux" else [])]
        held.extend(x.path for x in files if Path(x.path).is_relative_to(stage.work))
        return publish(stage, path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Staging, "_move_to", watched)
        export_json(*arguments)
    return held


@pytest.fixture(scope="module")
def opt(tmp_path_factory):
    """A decoder that counts positions from its mask, and has a stop string."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("opt")
    sizes = {"hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.OPTConfig(
        **tiny_transformers.IDS, **sizes, max_position_embeddings=64, init_std=1.0
    )
    model = tf.OPTForCausalLM(config).eval()
    model.generation_config.stop_strings = ["zzz"]
    for part in (model, tiny_transformers.tokenizer()):
        part.save_pretrained(root / "model")
    held = export_and_list_held_files("transformers", "--model", root / "model", "-o", root / "out")
    return model, root / "out", held


def save_with_a_safety_checker(folder):
    """One that objects to every image."""
    parts = tiny.pipeline("sd").components
    config = tf.CLIPConfig(vision_config=tiny_transformers.VISION, projection_dim=8)
    checker = StableDiffusionSafetyChecker(config)
    checker.concept_embeds_weights.data.fill_(-2)
    extractor = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    parts |= {"safety_checker": checker, "feature_extractor": extractor}
    diffusers.StableDiffusionPipeline(**parts).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def screened(tmp_path_factory):
    root = tmp_path_factory.mktemp("screened")
    save_with_a_safety_checker(root / "model")
    options = "--model", root / "model", "--shape", "batch=1,height=16,width=16", "-o", root / "out"
    return root / "model", root / "out", export_and_list_held_files("diffusers-pipeline", *options)


@pytest.mark.parametrize("job", ["opt", pytest.param("screened", marks=pytest.mark.slow)])
def test_nothing_is_mapped_or_open_when_the_folder_is_published(request, job):
    """Windows cannot rename a folder that holds such a file."""
    assert request.getfixturevalue(job)[2] == []


@pytest.mark.slow
def test_the_safety_checker_is_kept(screened):
    pipeline = export_model.load_pipeline(screened[1])
    result = pipeline("a cat", height=16, width=16, num_inference_steps=1, output_type="np")
    assert result.nsfw_content_detected == [True] and not result.images.any()
    assert export_model.load_pipeline(screened[1], task="image-to-image").safety_checker


def test_only_a_flag_drops_the_safety_checker(tmp_path):
    folder = save_with_a_safety_checker(tmp_path / "model")
    (folder / "safety_checker/model.safetensors").unlink()
    command = "diffusers-pipeline", "--model", folder, "-o", tmp_path / "out"
    assert_refused(cli(*command), "safety checker", "--no-safety-checker")
    source = open_pipeline_checkpoint(
        Request("diffusers-pipeline", str(folder), no_safety_checker=True)
    )
    source.write_shared_files(tmp_path)
    assert json.loads((tmp_path / "model_index.json").read_text())["safety_checker"] == [None, None]
    assert source.notes == ["The export has no safety checker."]


def test_positions_that_are_left_out_are_the_models_own(opt):
    original, folder, _ = opt
    given = {"input_ids": IDS, "attention_mask": (IDS > 13).long()}
    actual = export_model.load_pipeline(folder).model(**given).logits
    torch.testing.assert_close(actual[:, 4:], original(**given).logits[:, 4:], atol=1e-3, rtol=0)


def test_an_argument_that_the_graph_would_ignore_is_refused(opt):
    model = export_model.load_pipeline(opt[1]).model
    for given, cause in [
        ({"position_ids": IDS % 5, "use_cache": False}, "pack several texts"),
        ({"is_causal": False}, "is_causal"),
        ({"labels": IDS.tolist()}, "labels"),
        ({"global_attention_mask": torch.ones_like(IDS)}, "global_attention_mask"),
    ]:
        with pytest.raises(export_model.InputError, match=cause):
            model(input_ids=IDS, **given)


def test_stop_strings_work_and_skip_no_check(opt):
    assert export_model.read_report(opt[1]).example is not None
    assert cli("generate", opt[1], "--prompt", "a", "--max-tokens", 3).exit_code == 0


@pytest.mark.slow
def test_an_encoder_decoder_does_not_sample_by_default(tiny_export):
    source, folder, _ = tiny_export("bart", "--task", "text-generation")
    pipeline = export_model.load_pipeline(folder)
    original = tf.AutoModelForSeq2SeqLM.from_pretrained(source)
    tokens = original.generate(**pipeline.tokenizer("Hello", return_tensors="pt"), max_new_tokens=8)
    expected = pipeline.tokenizer.decode(tokens[0], skip_special_tokens=True)
    assert pipeline("Hello", max_new_tokens=8) == [{"generated_text": expected}]


def bundle_of(folder, task=None):
    return load_bundle(Request("transformers", str(folder), task=task), host())


def test_each_graph_of_an_encoder_decoder_gets_its_own_notes(tmp_path):
    tiny_transformers.MODELS["bart"]()[0].save_pretrained(tmp_path)
    with collecting_notes() as notes:
        bundle = bundle_of(tmp_path, "text-generation")
        with collecting_notes() as encoder_notes:
            bundle.open("encoder")
    assert ["random tokens" in note for note in encoder_notes] == [True]
    assert notes[0] == encoder_notes[0] and "has no tokenizer" in notes[1] and len(notes) == 2


def test_an_error_of_ours_never_skips_the_check_through_the_pipeline(tmp_path, monkeypatch):
    source = tiny_transformers.saved("classifier", tmp_path)
    monkeypatch.setattr(parity, "summarize", lambda result: {}["ours"])
    with pytest.raises(export_model.ExportError, match="could not run: KeyError"):
        bundle_of(source).run_reference(False, True)


def test_a_pipeline_that_fails_in_transformers_too_gets_a_note(tmp_path):
    tokenizer = tiny_transformers.tokenizer()
    tokenizer.mask_token = None
    for part in (tiny_transformers.bert(tf.BertForMaskedLM), tokenizer):
        part.save_pretrained(tmp_path)
    with collecting_notes() as notes:
        assert bundle_of(tmp_path).run_reference(False, True) is None
    assert "own pipeline fails too" in notes[-1]


def test_a_spectrogram_that_is_not_padded_has_a_dynamic_length(tmp_path):
    sizes = tiny_transformers.LAYERS | tiny_transformers.HEADS | {"num_hidden_layers": 1}
    model = tf.Wav2Vec2BertForSequenceClassification(tf.Wav2Vec2BertConfig(**sizes))
    for part in (model, tf.SeamlessM4TFeatureExtractor()):
        part.save_pretrained(tmp_path)
    bundle = bundle_of(tmp_path)
    assert [x.shape for x in bundle.spec.ports] == [
        ["batch", "sequence", 160],
        ["batch", "sequence"],
    ]
    assert bundle.run_reference(False, True) is not None


def test_a_transcript_that_is_cut_off_gets_a_note():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{k}": x for side in ("encoder", "decoder") for k, x in sides.items()}
    config = tf.WhisperConfig(
        **tiny_transformers.IDS, **sizes, d_model=8, decoder_start_token_id=2, max_source_positions=50,
        begin_suppress_tokens=None,
    )  # fmt: skip
    pipeline = tf.pipeline(
        "automatic-speech-recognition",
        tf.WhisperForConditionalGeneration(config).eval(),
        tokenizer=tiny_transformers.tokenizer(),
        feature_extractor=tf.WhisperFeatureExtractor(chunk_length=1),
    )
    pipeline.type, pipeline.model.generation_config.suppress_tokens = "seq2seq", [1]
    generator = TextGenerator(pipeline, len, 0, None, max_tokens=3)
    with pytest.warns(ExportWarning, match="cut off after 3"):
        generator.transcribe(np.zeros(8000, np.float32), 16000)


def genai_config(model, tokenizer=None, provider="cpu"):
    example = {f"past_key_values.0.{x}": np.zeros((1, 2, 0, 8)) for x in ("key", "value")}
    config = genai.config_for(model, tokenizer, example)
    graph = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 20}), ir_version=10)
    return json.loads(genai.to_json(config, graph, provider_named(provider)))


def test_genai_gets_the_provider_the_search_and_the_end_of_turn():
    model, tokenizer = tiny_transformers.MODELS["llama"]()
    model.config.max_position_embeddings = 131072
    model.generation_config.update(do_sample=True, top_k=0, eos_token_id=7, num_beams=2)
    config = genai_config(model, tokenizer, "cuda")
    assert list(config["model"]["decoder"]["session_options"]["provider_options"][0]) == ["cuda"]
    assert (config["model"]["eos_token_id"], config["model"]["context_length"]) == ([7, 1], 131072)
    assert {"top_k": 260, "top_p": 1, "num_beams": 2, "max_length": 4096}.items() <= config[
        "search"
    ].items()


def test_genai_never_passes_a_longrope_switch_with_a_stale_cache():
    model, _ = tiny_transformers.MODELS["phi3"]()
    assert genai_config(model)["model"]["context_length"] == 32
    model.config.rope_parameters["original_max_position_embeddings"] = 4096
    assert genai_config(model)["model"]["type"] == "phi3"
