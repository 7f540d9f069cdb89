"""Each failure has its true cause, and reaches the caller whole."""

import inspect
import io
import pickle
import sys

import numpy as np
import pytest
import soundfile
import torch
from helpers import assert_refused, cli, parse
from PIL import Image

import export_model
from export_model import ExportError, InputError, ValidationError
from export_model.cli import terminal
from export_model.data.corpus import extract_corpus
from export_model.data.media import read_image, read_sound
from export_model.options import Options
from export_model.passes.base import NodePass
from export_model.report import Check, Comparison, Report, Validation, validation_wording

REPORT = Report("net", "module", False, "portable", 80, {})


@pytest.mark.parametrize(
    "error", [InputError("Cause.", "Remedy."), ValidationError("A", "B", REPORT)]
)
def test_errors_can_be_pickled(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"opset_version": 17}, "Unknown keyword 'opset_version'"),
        ({"min_snr": "30"}, "Give a number"),
        ({"skip": 3}, "list of names"),
        ({"samples": torch.ones(3, 2)}, "samples is one Tensor"),
    ],
)
def test_bad_keywords(tmp_path, options, phrase):
    with pytest.raises(InputError, match=phrase):
        export_model.export(torch.nn.ReLU(), torch.ones(2), tmp_path / "out", **options)


@pytest.mark.parametrize("function", [export_model.export, export_model.optimize])
def test_every_option_is_a_real_documented_keyword(function):
    parameters = inspect.signature(function).parameters
    for_decoders = {"max_kl", "min_agreement"}
    keywords = [name for name in Options.keywords() if name not in for_decoders]
    assert [name for name in keywords if name not in export_model.export.__doc__] == []
    assert Options.from_keywords(**{x: parameters[x].default for x in keywords}) == Options()


def test_a_factory_file_that_exits(tmp_path):
    (tmp_path / "train.py").write_text("import sys\ndef build(): pass\nsys.exit(0)\n")
    assert_refused(cli(f"{tmp_path}/train.py:build", "-o", tmp_path / "out"), "line 3", "__main__")


def test_a_bug_in_a_pass_names_the_pass():
    class Faulty(NodePass):
        name = "faulty"

        def rewrite(self, node):
            return node.inputs[5]

    with pytest.raises(
        ExportError, match=r"(?s)Pass 'faulty' failed with IndexError.*--skip faulty"
    ):
        Faulty()(parse("(float[2] x) => (float[2] y) { y = Neg(x) }"))


@pytest.mark.parametrize(("chosen", "expected"), [(False, "é猫".encode()), (True, b"\xe9\\u732b")])
def test_redirected_output_takes_any_character(monkeypatch, chosen, expected):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    if not chosen:
        monkeypatch.delenv("PYTHONIOENCODING")
    with terminal.open_terminal() as opened:
        opened.stream("é猫")
    assert sys.stdout.buffer.getvalue() == expected


def test_the_summary_shows_the_kl_limit_that_applied():
    def text(kl, length):
        return Comparison("", "logits", None, None, True, kl=kl, compared=length, by_tokens=True)

    check = Check("cpu", "passed", comparisons=[text(0.11, 64), text(0.08, 512)])
    (row,) = validation_wording.validation_rows(
        Validation(True, 0, [check], max_kl=0.1, min_agreement=0.75)
    )
    assert "KL 0.11" in row[2] and "on 64 tokens, where the limit is 0.2" in row[2]


def test_a_folders_images_are_all_found_or_refused(tmp_path):
    (tmp_path / "all").mkdir()
    (tmp_path / "more").mkdir()
    (tmp_path / "all" / "linked").symlink_to(tmp_path / "more")
    (tmp_path / "more" / "back").symlink_to(tmp_path / "all")
    for name in ("all/a.jfif", "all/b.PPM", "more/c.png"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    assert [x.name for x in extract_corpus(tmp_path / "all")[1].images] == [
        "a.jfif",
        "b.PPM",
        "c.png",
    ]
    (tmp_path / "more" / "d.HEIC").touch()
    with pytest.raises(InputError, match=r"d\.HEIC is in a format that cannot be read"):
        extract_corpus(tmp_path / "all")


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (np.uint8([[[0, 0, 0, 255], [0, 0, 0, 0]]]), [0, 255]),
        (np.uint8([[[255, 255, 255, 255], [255, 255, 255, 0]]]), [255, 0]),
        (np.uint16([[65535, 257]]), [255, 1]),
        (np.float32([[1, 0.2]]), [255, 51]),
    ],
)
def test_transparent_and_deep_images_keep_their_content(tmp_path, pixels, expected):
    Image.fromarray(pixels).save(tmp_path / "a.tiff")
    assert np.asarray(read_image(tmp_path / "a.tiff", "L")).tolist() == [expected]


def test_a_damaged_image(tmp_path):
    path = tmp_path / "a.png"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 64), dtype="u1")).save(path)
    path.write_bytes(path.read_bytes()[:33] + b"\0\0\0\x10" + path.read_bytes()[37:])
    with pytest.raises(InputError, match="cannot be read as an image"):
        read_image(path)


def test_audio_that_cannot_seek_or_has_no_header(tmp_path):
    tone = np.sin(np.arange(3200) / 5) / 2
    soundfile.write(tmp_path / "a.wav", tone, 8000, "GSM610")
    sound, rate = read_sound(tmp_path / "a.wav")
    assert rate == 8000 and np.corrcoef(sound[:3200], tone)[0, 1] > 0.9
    with pytest.raises(InputError, match="has no header"):
        read_sound((tmp_path / "a.wav").rename(tmp_path / "a.raw"))
