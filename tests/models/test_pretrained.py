"""Real weights, through the command as a user types it."""

import re
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import soundfile
import soxr
import torch
import transformers
from diffusers.models.embeddings import get_timestep_embedding
from helpers import assert_refused, cli, export_json, lowest_psnr, op_counts, snr
from hub_clients import card_lines, in_node
from sentence_transformers import SentenceTransformer

import export_model
from export_model.data import recordings
from export_model.data.items import read_items
from export_model.execution.reference_cpu import evaluate, in_standard_ops
from export_model.models.transformers.item_inputs import Preprocessor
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


WHISPER, ASR = "openai/whisper-tiny", "automatic-speech-recognition"
SPEECH = Path(__file__).with_name("speech.ogg")
"""Synthesized, with the Piper voice of the public-domain LJ Speech data."""


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper") / "out"
    export_json("transformers", "--model", WHISPER, "--task", ASR, "-o", folder)
    return folder


def test_whisper_transcribes_a_file_as_users_save_it(whisper, tmp_path):
    example = export_model.read_report(whisper).example
    assert example.exported == example.original
    sound, rate = soundfile.read(SPEECH)
    soundfile.write(
        tmp_path / "stereo.wav", np.c_[0 * sound, sound].repeat(2, 0), 2 * rate, "PCM_24"
    )
    for file in (SPEECH, tmp_path / "stereo.wav"):
        said = cli("generate", whisper, "--audio", file).stdout
        words = re.findall("[a-z]+", said.lower())
        assert " ".join(words) == "the weather is very nice today so we will walk to the park"
    assert_refused(cli("generate", whisper, "--audio", __file__), "as a sound")


def save_recording(path, *names, pause=0):
    """Save the package's clips, each followed by that many seconds of silence."""
    files = (next(recordings.FOLDER.glob(f"speech/*/{name}.npz")) for name in names)
    clips = [np.pad(recordings.read_speech(file, 16000), (0, 16000 * pause)) for file in files]
    sound = np.concatenate(clips).astype(np.float32) / 2
    soundfile.write(path, sound, 16000, "FLOAT")
    return sound


@pytest.fixture(scope="module")
def in_pytorch():
    pipeline = transformers.pipeline(ASR, WHISPER, device=-1)
    return lambda sound, **options: pipeline(sound, num_beams=2, **options)


def test_whisper_takes_a_language_and_translates(whisper, in_pytorch, tmp_path):
    sound, texts = save_recording(tmp_path / "a.wav", "russian_1"), []
    for flags, options in [
        (["--language", "Polish"], {"language": "pl"}),
        (["--translate"], {"task": "translate"}),
    ]:
        result = export_json(
            "generate", whisper, "--audio", tmp_path / "a.wav", "--beams=2", *flags
        )
        assert result == {"text": in_pytorch(sound, **options)["text"]}
        texts.append(result["text"])
    # By itself, Whisper would detect Russian, and write Cyrillic.
    assert texts[0] != texts[1] and not re.search("[\u0430-\u044f]", "".join(texts))


def test_whisper_gives_timestamps_beyond_30_seconds(whisper, in_pytorch, tmp_path):
    names = ["english_reading_1", "english_reading_2", "english_address"]
    sound = save_recording(tmp_path / "a.wav", *names, pause=9)
    options = ["--timestamps", "--language=en", "--beams=2", "-o", tmp_path / "a.txt"]
    segments = export_json("generate", whisper, "--audio", tmp_path / "a.wav", *options)["segments"]
    chunks = in_pytorch(sound, language="en", return_timestamps=True)["chunks"]
    assert [((x["start"], x["end"]), x["text"]) for x in segments] == [
        (x["timestamp"], x["text"].strip()) for x in chunks if x["text"].strip()
    ]
    assert segments[-1]["end"] > 30
    lines = (tmp_path / "a.txt").read_text("utf-8").splitlines()
    assert len(lines) == len(segments)
    assert lines[0] == f"[00:00:00.000 --> 00:00:{segments[0]['end']:06.3f}] {segments[0]['text']}"


def test_validate_gives_whisper_all_of_a_long_sound(whisper, tmp_path):
    sound = save_recording(tmp_path / "a.wav", "english_reading_1", "russian_1", pause=12)
    preprocess = Preprocessor(whisper, export_model.read_report(whisper / "encoder"))
    parts = preprocess(*read_items(tmp_path)).parts
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    expected = extractor(np.array_split(sound, 2), sampling_rate=16000)["input_features"]
    assert snr(np.concatenate([part["input_features"] for part in parts]), expected) > 60


def test_the_lines_of_the_speech_guide(whisper, tmp_path, monkeypatch):
    """Its first line makes the `whisper` fixture's export."""
    guide = (Path(__file__).parents[2] / "docs" / "how-to" / "speech.md").read_text("utf-8")
    export, *lines = (line.split()[1:] for line in re.findall("^export-model .*", guide, re.M))
    assert " ".join(export) == f"transformers --model {WHISPER} --task {ASR} -o onnx/whisper"
    monkeypatch.chdir(tmp_path)
    soundfile.write("talk.mp3", *soundfile.read(SPEECH))
    results = [cli(*(whisper if x == "onnx/whisper" else x for x in line)) for line in lines]
    assert [result.exit_code for result in results] == [0] * 4
    plain, timed = results[0].stdout.strip(), Path("talk.txt").read_text("utf-8")
    assert "weather" in plain and re.match(
        r"\[00:00:00.000 --> 00:00:0\d.\d{3}\] [Tt]he weather", timed
    )
    assert "1 of 1 item passed" in results[-1].stdout


@pytest.mark.node
def test_packaged_whisper_transcribes_in_transformers_js(whisper, tmp_path):
    lines = card_lines(export_model.package(whisper, tmp_path / "repo").folder, "js")
    samples = soxr.resample(*soundfile.read(SPEECH), 16000).tolist()
    said = in_node(f"const samples = new Float32Array({samples});\n{lines}")["text"]
    words = re.findall("[a-z]+", said.lower())
    assert " ".join(words) == "the weather is very nice today so we will walk to the park"
