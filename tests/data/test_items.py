"""Tables, JSON Lines and sounds in `--inputs`, as people and spreadsheets save them."""

import numpy as np
import pytest
import soundfile

from export_model.data import sample_media
from export_model.data.corpus import Split, extract_corpus
from export_model.data.items import read_items
from export_model.data.media import read_sound
from export_model.data.synthetic import SampleContext
from export_model.errors import InputError
from export_model.report.notes import collecting_notes

ROWS = [
    ("Naïve, but fun; really", "why?", "good"),
    ('He said "no"\nand left', None, "0"),
    ("x", "y", None),
]
CLEAN = 'text,text_pair,label\n"Naïve, but fun; really",why?,good\n"He said ""no""\nand left",,0\nx,y,\n'
JSON = (
    '{"text": "Na\\u00efve, but fun; really", "text_pair": "why?", "label": "good"}\n'
    '{"text": "He said \\"no\\"\\nand left", "label": 0}\n{"text": "x", "text_pair": "y", "label": NaN}'
)


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_items(path)


def separated_by(mark):
    return CLEAN.replace(",", mark).replace(f"{mark} but", ", but")


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.csv", CLEAN, [2, 3, 5]),
        ("a.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n"), [2, 3, 5]),
        ("a.csv", CLEAN.replace("\n", "\r"), [2, 3, 5]),
        ("a.csv", "sep=;\n" + separated_by(";"), [3, 4, 6]),
        ("a.csv", separated_by("\t"), [2, 3, 5]),
        ("a.tsv", separated_by("\t"), [2, 3, 5]),
        ("a.csv", CLEAN.replace("text,text_pair,label", ' Text , "Text Pair", LABEL'), [2, 3, 5]),
        ("a.csv", ",,\n\n" + CLEAN.replace("good\n", "good\n,,\n \n") + ",,\n", [4, 7, 9]),
        ("a.csv", ',label,id,text_pair,text,\n0,good,7,why?,"Naïve, but fun; really",\n1,0,8,,"He said ""no""\nand left"\n2,,9,y,x,,', [2, 3, 5]),
        ("a.jsonl", JSON, [1, 2, 3]),
        ("a.jsonl", "\ufeff" + JSON.replace("\n", "\r\n\r\n").replace('"text"', '"Text"'), [1, 3, 5]),
    ],
)  # fmt: skip
def test_a_table_is_the_same_however_it_was_saved(tmp_path, name, content, lines):
    items = read(tmp_path / name, content)
    assert [(item.text, item.text_pair, item.label) for item in items] == ROWS
    assert [item.line for item in items] == lines


def test_one_column_keeps_its_commas_and_a_line_ends_only_at_a_line_break(tmp_path):
    assert [x.text for x in read(tmp_path / "a.csv", 'text\na, b; c\n"d, e"')] == [
        "a, b; c",
        "d, e",
    ]
    for name, content in [
        ("a.txt", "a\u2028b\n\nc"),
        ("a.jsonl", '{"text":"a\u2028b"}\n\n{"text":"c"}'),
    ]:
        assert [(x.line, x.text) for x in read(tmp_path / name, content)] == [
            (1, "a\u2028b"),
            (3, "c"),
        ]


def test_a_column_that_is_not_read_is_named(tmp_path):
    with collecting_notes() as notes:
        read(tmp_path / "a.csv", "text,labels\na,1")
    assert "not 'labels'" in notes[0]


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", JSON.encode("utf-16"), "not UTF-8"),
        ("a.csv", "sentence;label\na;1", "no 'text', only: 'sentence', 'label'"),
        ("a.csv", 'My reviews\ntext,label\n"a, b",1', "on line 1, has no 'text'"),
        ("a.csv", "text,Text\na,b", "'text' twice"),
        ("a.csv", "text,label\n", "is empty"),
        ("a.csv", "text,label\na,1\nb, c,1", "line 3, has more cells"),
        ("a.csv", "text,label\na\nb,1", "line 2, has fewer cells"),
        ("a.csv", 'text,label\na,1\n"b,1\nc,0', "line 3, has a double quote"),
        ("a.csv", "text,label\na,1\n,1", "line 3, has no text"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2, is not valid JSON"),
        ("a.jsonl", '[{"text": "a"}]', "line 1, is not a JSON object"),
        ("a.jsonl", '{"text": ["a"]}', "text that is not a string"),
        ("a.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("a.xlsx", "PK", "Save it as .csv"),
        ("a.m4a", "x", "Convert it to WAV"),
    ],
)
def test_a_file_that_cannot_be_read_names_its_cause(tmp_path, name, content, phrase):
    with pytest.raises(InputError, match=phrase):
        read(tmp_path / name, content)


def test_a_table_that_was_saved_as_text_is_refused(tmp_path):
    with pytest.raises(InputError, match="is a table"):
        read(tmp_path / "a.txt", "Text\tLabel\r\nI loved it.\tgood\r\n".encode("utf-16"))


@pytest.mark.parametrize("name", ["a.mp3", "a.ogg"])
def test_a_sound_is_read_whole_or_refused(tmp_path, name):
    path = tmp_path / name
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 48000), 16000)
    assert len(read_sound(path)[0]) == 48000
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(InputError, match="several were joined"):
        read_sound(path)


def test_a_corpus_keeps_pairs_together(tmp_path):
    read(tmp_path / "a.csv", CLEAN + "x,y,1\n")
    _, corpus = extract_corpus([tmp_path / "a.csv"])
    assert corpus.entries == [ROWS[0][:2], ROWS[1][0], ("x", "y")]
    assert corpus.for_split(Split.TEST).texts == ["x", "y"]


def test_samples_are_cut_from_the_sounds_of_their_split(tmp_path):
    """Each file has its own pitch, rate and format."""
    for name, pitch, rate in [("a.wav", 200, 8000), ("b.FLAC", 500, 44100), ("c.ogg", 900, 22050)]:
        tone = np.sin(2 * np.pi * pitch * np.arange(2 * rate) / rate) / 2
        soundfile.write(tmp_path / name, np.c_[tone, tone], rate)
    (tmp_path / "transcripts.txt").write_text("a")
    with collecting_notes() as notes:
        _, corpus = extract_corpus([tmp_path])
    assert "'transcripts.txt'" in notes[0]
    for split, pitch in zip(Split, (200, 500, 900), strict=True):
        context = SampleContext({}, np.random.default_rng(0), 0, split, corpus.for_split(split))
        (wave,) = sample_media.speech(context, 1, 16000, rate=16000)
        assert np.abs(np.fft.rfft(wave)).argmax() == pitch
        assert wave.std() == pytest.approx(0.5 / 2**0.5, rel=0.05)
