"""Real weights, through the command as a user types it."""

import re
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import soundfile
import torch
import transformers
from diffusers.models.embeddings import get_timestep_embedding
from helpers import assert_refused, cli, export_json, lowest_psnr, op_counts, snr
from sentence_transformers import SentenceTransformer

import export_model
from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.precision.mixed.emulation import EmulateFp16

pytestmark = pytest.mark.pretrained


def test_the_main_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("--fp16", "diffusers-unet")
    assert result.exit_code == 0, result.stderr
    folder = tmp_path / "onnx" / "ddpm-cifar10-32-diffusers-unet-fp16"
    for phrase in ("Nodes", "Transposes", "time_proj", "emulated", "Passed", str(folder)):
        assert phrase in result.stdout
    report = export_model.read_report(folder).to_dict()
    assert lowest_psnr(report) >= 55
    assert sum(path.stat().st_size for path in folder.glob("model.onnx*")) <= 0.55 * 143e6
    assert op_counts(folder)["Transpose"] <= 18
    assert report["precision"]["fp16_share"] >= 0.98

    model = ir.load(folder / "model.onnx")
    model.graph.outputs[0] = next(node for node in model.graph if node.op_type == "Gemm").inputs[0]
    steps = [0, 1, 500.5, 999, 999.3]
    samples = [{"sample": np.zeros((1, 3, 8, 8)), "timestep": np.array([step])} for step in steps]
    embedded = [
        x
        for outputs in evaluate(in_standard_ops(model, EmulateFp16()), samples)
        for x in outputs.values()
    ]
    assert (
        np.abs(
            np.concatenate(embedded) - get_timestep_embedding(torch.tensor(steps), 128).numpy()
        ).max()
        < 1e-3
    )


def test_flan_t5_needs_no_manual_list(tmp_path):
    report = export_json(
        "transformers", "--model", "google/flan-t5-small", "--fp16", "-o", tmp_path / "out"
    )
    assert (
        max(r["largest"] for r in report["precision"]["ranges"] if r["module"].endswith(".wo"))
        > 65504
    )
    assert lowest_psnr(report) >= 45
    assert report["after"]["weight_bytes"] <= 0.65 * report["before"]["weight_bytes"]
    assert not report["precision"]["repairs"]
    assert "--task text-generation" in report["notes"][0]


def test_vit_counts_the_published_figure(tmp_path):
    options = ["--optimize-for", "cpu", "--no-validate", "-o", tmp_path / "out"]
    report = export_json("transformers", "--model", "google/vit-base-patch16-224", *options)
    fused = export_json("inspect", tmp_path / "out")
    assert fused["ops"]["com.microsoft.MultiHeadAttention"] == 12
    assert fused["macs"] == report["before"]["macs"]
    assert round(fused["macs"]["total"] / 1e9, 3) == 17.564
    assert round((fused["macs"]["total"] - fused["macs"]["attention"]) / 1e9, 3) == 16.849


REVIEWS = [
    "A warm, funny and beautifully acted film.",
    "Two hours of my life that I will never get back.",
    "The plot makes no sense, and the jokes fall flat.",
    "I smiled from the first scene to the last!",
    "It is not as bad as the reviews say.",
    "The soup was cold, and nobody apologized.",
    "Charming",
    "Despite a slow start and a few clumsy lines, it grows into something rather moving.",
]


def test_an_int8_classifier_keeps_its_labels(tmp_path):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    options = ["--int8", "--processor=vnni", "--optimize-for=cpu", "-o", tmp_path / "out"]
    report = export_json("transformers", "--model", name, *options)
    # Passages of mixed feeling are so sensitive that about half of the layers must stay fp32.
    assert report["precision"]["int8_share"] > 0.25
    assert report["after"]["weight_bytes"] < 0.4 * report["before"]["weight_bytes"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(REVIEWS, padding=True, return_tensors="pt", return_token_type_ids=False)
    original = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    expected = original(**tokens).logits.detach().numpy()
    actual = export_model.load(tmp_path / "out")(**{k: x.numpy() for k, x in tokens.items()})
    assert actual["logits"].argmax(1).tolist() == expected.argmax(1).tolist()
    assert snr(actual["logits"], expected) > 27


def test_minilm_gives_the_embeddings_of_sentence_transformers(tmp_path):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*REVIEWS, " ".join(REVIEWS * 5)]
    export_json("transformers", "--model", name, "-o", tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    tokens = tokenizer(texts, padding=True, truncation=True, return_tensors="np")
    actual = export_model.load(tmp_path / "out")(dict(tokens))["sentence_embedding"]
    assert (actual * SentenceTransformer(name).encode(texts)).sum(1).min() > 0.9999
    texts += ["", " Ça coûte 5 €. Привет, 你好 🙂 "]
    actual = export_model.Embedder(tmp_path / "out").encode(texts)
    np.testing.assert_allclose(actual, SentenceTransformer(name).encode(texts), atol=1e-5)


def test_whisper_transcribes_a_file_as_users_save_it(tmp_path):
    """speech.ogg is synthesized, with the Piper voice of the public-domain LJ Speech data."""
    options = ["--task", "automatic-speech-recognition", "-o", tmp_path / "out"]
    report = export_json("transformers", "--model", "openai/whisper-tiny", *options)
    assert report["example"]["exported"] == report["example"]["original"]
    speech = Path(__file__).with_name("speech.ogg")
    sound, rate = soundfile.read(speech)
    soundfile.write(
        tmp_path / "stereo.wav", np.c_[0 * sound, sound].repeat(2, 0), 2 * rate, "PCM_24"
    )
    for file in (speech, tmp_path / "stereo.wav"):
        said = cli("generate", tmp_path / "out", "--audio", file).stdout
        words = re.findall("[a-z]+", said.lower())
        assert " ".join(words) == "the weather is very nice today so we will walk to the park"
    assert_refused(cli("generate", tmp_path / "out", "--audio", __file__), "as a sound")
