"""The built-in photographs and speech, and the samples that are made from them."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soxr
from helpers import parse
from PIL import Image

from export_model.data import augmentation, recordings, sample_media
from export_model.data.corpus import NO_CORPUS, Split
from export_model.data.from_graph import guess_dataset
from export_model.data.synthetic import SampleContext


def context(split=Split.TEST, index=0):
    return SampleContext({}, np.random.default_rng(index), 0, split, index=index)


def snr(actual, expected):
    return 20 * np.log10(np.std(expected) / np.std(actual - expected.astype(float)))


def test_each_recording_is_credited_and_in_one_split():
    paths = [p for kind in ("images", "speech") for x in Split for p in recordings.paths(kind, x)]
    credits = (recordings.FOLDER / "CREDITS.md").read_text("utf-8")
    rows = re.findall(
        r"^\| `(\S+)` \|.*\| (?:Public domain|CC0 1.0|CC BY \d.0|MIT) \|$", credits, re.M
    )
    assert sorted(rows) == sorted(f"{path.parent.name}/{path.stem}" for path in paths)
    assert len({path.read_bytes() for path in paths}) == len(paths) > 30


def test_what_the_tool_adds_is_read_back(tmp_path, monkeypatch):
    y, x = np.mgrid[:40, :56]
    pixels = np.stack([4 * x, 255 * (y > 13), 250 - 3 * y - 2 * x]).astype(np.uint8)
    Image.fromarray(pixels.transpose(1, 2, 0)).save(tmp_path / "ramps.png")
    monkeypatch.setattr(recordings, "FOLDER", tmp_path)
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "recordings.py"))
    tool["add"].callback("images", "test", [tmp_path / "ramps.png"])
    (path,) = recordings.paths("images", Split.TEST)
    assert snr(recordings.read_image(path), pixels) > 30
    tone = np.sin(np.arange(4000) / 7)
    recordings.write_speech(tmp_path / "tone.npz", tone / 3)
    assert snr(recordings.read_speech(tmp_path / "tone.npz", 16000), tone) > 35


@pytest.mark.parametrize("rate", [8000, 44100])
def test_speech_is_resampled_as_soxr_does_it(rate):
    path = recordings.paths("speech", Split.TEST)[0]
    expected = soxr.resample(recordings.read_speech(path, 16000), 16000, rate)
    assert snr(recordings.read_speech(path, rate), expected) > 15


@pytest.mark.parametrize("split", Split)
def test_consecutive_samples_show_every_image_of_their_split_and_no_other(split, monkeypatch):
    seen, read = [], recordings.read_image
    monkeypatch.setattr(recordings, "read_image", lambda path: seen.append(path) or read(path))
    files = sorted((recordings.FOLDER / "images" / split.name.lower()).iterdir())
    for index in range(100, 101 + len(files)):  # one is synthetic
        sample_media.images(context(split, index), 1, 3, 32, 32)
    assert sorted(seen) == files


@pytest.mark.parametrize(
    "shape", [(14, 3, 33, 47), (2, 1, 16, 200), (1, 3, 900, 1100), (2, 4, 32, 32), (1, 3, 1, 500)]
)
def test_images_of_any_shape_are_seeded_and_not_noise(shape):
    images = sample_media.images(context(), *shape)
    assert (images.shape, images.dtype) == (shape, np.float32)
    assert np.abs(images).max() <= 1 and images.std(axis=(2, 3)).min() > 0.02
    assert not augmentation.white_noise_inputs({"images": images})
    np.testing.assert_array_equal(images, sample_media.images(context(), *shape))


@pytest.mark.parametrize("length", [1, 400, 16000 * 30])
def test_speech_fills_any_length(length):
    waves = sample_media.speech(context(), 4, length, rate=16000)
    assert (waves.shape, waves.dtype) == ((4, length), np.float32)
    assert len({wave.tobytes() for wave in waves}) == 4 and np.abs(waves).max() <= 1
    if length > 16000:
        assert np.abs(waves).reshape(4, -1, 32000).max(2).min() > 0.01


def test_an_onnx_file_gets_photographs_as_its_processor_scales_them_and_speech(tmp_path):
    config = {"image_mean": [0, 0, 0], "image_std": [0.01, 0.01, 0.01]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    shapes = {"image": (1, 3, 32, 32), "depth": (1, 1, 32, 32), "waveform": (1, 32000)}
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())
    model = parse(f"({inputs}) => (float[1,3,32,32] y) {{ y = Add(image, depth) }}")
    for sample in guess_dataset(model, tmp_path, shapes, NO_CORPUS).test:
        image, depth, (waveform,) = sample.inputs.values()
        assert image.min() >= 0 and 10 < image.max() <= 100 and depth.shape == shapes["depth"]
        assert np.corrcoef(waveform[1:], waveform[:-1])[0, 1] > 0.5


def test_samples_need_only_the_runtime_requirements():
    code = """
import sys
sys.modules.update(dict.fromkeys(["PIL", "soundfile", "soxr", "scipy", "torch"]))
import numpy as np
from export_model.data import corpus, sample_media, synthetic
context = synthetic.SampleContext({}, np.random.default_rng(0), 0, corpus.Split.TEST)
print(sample_media.images(context, 1, 3, 32, 32).std())
print(sample_media.speech(context, 1, 8000, rate=8000).std())
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    here = context()
    expected = [
        sample_media.images(here, 1, 3, 32, 32),
        sample_media.speech(here, 1, 8000, rate=8000),
    ]
    assert output.split() == [str(x.std()) for x in expected]
