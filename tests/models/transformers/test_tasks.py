"""A transformers export as it ships: its files, its pipeline and its embeddings."""

import html
import json
import re

import numpy as np
import pytest
import tiny_transformers
import torch
import transformers
from helpers import assert_close, assert_refused, cli, export_json
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import export_model
from export_model.tasks import TASKS, task_named

TEXTS = ["I loved it.", "A much longer text, which is cut at the model's own length.", "No"]
LABELS = ["a cat", "a dog", "a long road"]


def image(width, height):
    pixels = np.random.default_rng(0).integers(255, size=(height // 8, width // 8, 3), dtype="u1")
    return Image.fromarray(pixels).resize((width, height))


IMAGES = [image(64, 200), image(120, 80)]


def assert_alike(ours, theirs):
    if isinstance(theirs, dict | list):
        assert len(ours) == len(theirs)
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_alike(ours[key], theirs[key])
    elif isinstance(theirs, str | int):
        assert ours == theirs
    else:
        np.testing.assert_allclose(
            ours, theirs, atol=1 if isinstance(theirs, Image.Image) else 1e-3
        )


def test_the_command_knows_each_task():
    assert [task_named(name) for name in TASKS] == list(TASKS)
    assert task_named("Text2Text-Generation-with-past") == "text-generation"


@pytest.mark.parametrize(
    ("name", "task", "inputs", "settings"),
    [
        ("classifier", "text-classification", TEXTS, {"batch_size": 2, "top_k": None}),
        ("classifier", "zero-shot-classification", TEXTS[0], {"candidate_labels": LABELS}),
        ("clip", "zero-shot-image-classification", image(64, 48), {"candidate_labels": LABELS}),
        pytest.param("depth", "depth-estimation", IMAGES, {}, marks=pytest.mark.slow),
        ("yolos", "object-detection", IMAGES, {"threshold": 0}),
    ],
)
def test_the_pipeline_is_the_ordinary_one(tiny_export, name, task, inputs, settings):
    source, folder, report = tiny_export(name)
    assert report["example"]["exported"]
    ours = export_model.load_pipeline(folder, task=None if task == report["task"] else task)
    theirs = transformers.pipeline(task, str(source))
    assert type(ours) is type(theirs)
    assert_alike(ours(inputs, **settings), theirs(inputs, **settings))


def test_the_folder_has_the_tokenizer_and_no_local_path(tiny_export):
    source, folder, _ = tiny_export("classifier")
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (folder, source))
    assert ours(TEXTS) == theirs(TEXTS)
    assert not [x for x in folder.glob("*.json") if str(source.parent) in x.read_text()]


def test_the_lines_on_the_page_work(tiny_export, capsys):
    _, folder, _ = tiny_export("classifier")
    page = (folder / "report.html").read_text()
    exec(html.unescape(re.search("<pre>(.*)</pre>", page, re.DOTALL)[1]), {"folder": folder})
    assert "'score'" in capsys.readouterr().out
    assert "<b>other" not in page


def test_another_task_needs_another_export(tiny_export):
    _, folder, _ = tiny_export("classifier")
    with pytest.raises(export_model.InputError, match="--task fill-mask"):
        export_model.load_pipeline(folder, task="fill-mask")
    assert_refused(cli("generate", folder, "--prompt", "a"), "does not generate text")
    with pytest.raises(export_model.InputError, match="threads"):
        export_model.load(folder, threads=0)


def test_task_takes_a_head_off_but_never_makes_one_up(tiny_export, tmp_path):
    source, _, report = tiny_export("classifier", "--task", "feature-extraction")
    assert [x["name"] for x in report["outputs"]] == ["last_hidden_state", "pooler_output"]
    for task, phrase in (
        ("fill-mask", "no trained head"),
        ("image-feature-extraction", "takes no image"),
    ):
        result = cli("transformers", "--model", source, "--task", task, "-o", tmp_path / "out")
        assert_refused(result, phrase)


def test_without_a_tokenizer_there_is_a_note_and_no_pipeline(tmp_path):
    tiny_transformers.bert().save_pretrained(tmp_path / "bare")
    report = export_json("transformers", "--model", tmp_path / "bare", "-o", tmp_path / "out")
    assert "has no tokenizer" in " ".join(report["notes"])
    with pytest.raises(export_model.InputError, match="no tokenizer"):
        export_model.load_pipeline(tmp_path / "out")


def test_fixed_sizes_are_kept_and_the_missing_check_is_noted(tiny_export):
    _, _, report = tiny_export("clip", "--shape", "batch=2,sequence=20")
    assert {port["shape"][0] for port in report["inputs"]} == {2}
    assert report["example"] is None and "sizes are fixed" in " ".join(report["notes"])


@pytest.mark.parametrize(
    ("task", "output"),
    [
        ("feature-extraction", "text_embeds"),
        pytest.param("image-feature-extraction", "image_embeds", marks=pytest.mark.slow),
    ],
)
def test_each_half_of_a_dual_encoder_gives_what_the_whole_model_gives(tiny_export, task, output):
    source, folder, report = tiny_export("clip", "--task", task)
    inputs = tiny_transformers.tokenizer()(LABELS, padding=True, return_tensors="pt")
    inputs |= tiny_transformers.image_processor()(image(64, 48), return_tensors="pt")
    expected = transformers.CLIPModel.from_pretrained(source)(**inputs)[output].detach()
    half = export_model.load(folder)
    assert_alike(half({x.name: inputs[x.name] for x in half.inputs})[output], expected.numpy())
    whole = tiny_export("clip")[2]
    assert report["after"]["weight_bytes"] < 0.7 * whole["after"]["weight_bytes"]


def sentence_model(folder, *layers):
    for part in (tiny_transformers.bert(), tiny_transformers.tokenizer()):
        part.save_pretrained(folder / "base")
    first = modules.Transformer(str(folder / "base"), max_seq_length=30)
    model = SentenceTransformer(modules=[first, *layers], device="cpu")
    model.save(str(folder / "model"), create_model_card=False)
    return model, ("transformers", "--model", folder / "model", "-o", folder / "out")


def test_every_pooling_and_layer_gives_the_embedding_of_sentence_transformers(tmp_path):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    layers = modules.Dense(192, 24), modules.LayerNorm(24), modules.Normalize()
    torch.nn.init.normal_(layers[1].norm.weight)
    model, command = sentence_model(tmp_path, modules.Pooling(32, modes), *layers)
    assert export_json(*command)["outputs"][-1]["name"] == "sentence_embedding"
    for side in ("right", "left"):
        model.tokenizer.padding_side = side
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", padding_side=side)
        tokens = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="np")
        actual = export_model.load(tmp_path / "out")(dict(tokens))["sentence_embedding"]
        np.testing.assert_allclose(actual, model.encode(TEXTS), atol=1e-5)


def test_a_layer_that_names_remote_code_is_never_loaded(tmp_path):
    _, command = sentence_model(tmp_path, modules.Pooling(32), modules.Dense(32, 8))
    (config,) = (tmp_path / "model").glob("*Dense/config.json")
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"activation_function": "os.abort"})
    )
    assert_refused(cli(*command), "os.abort", "is remote code")


def test_an_encoder_takes_a_single_token(tiny_export):
    """transformers branches on the length, and runs the same operations on both sides."""
    source, folder, _ = tiny_export("classifier")
    inputs = {"input_ids": torch.tensor([[5], [9]]), "attention_mask": torch.ones(2, 1).long()}
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(source)(**inputs)
    assert_close(export_model.load(folder)(inputs)["logits"], expected.logits.detach(), 1e-5)


def test_validate_fills_a_fixed_shape_and_reports_what_does_not_fit(tiny_export, tmp_path):
    source, folder, _ = tiny_export("clip", "--shape", "batch=2,sequence=20")
    (tmp_path / "a.txt").write_text("a cat\na text of more than twenty tokens")
    image(64, 48).save(tmp_path / "a.png")
    with pytest.raises(
        export_model.ValidationError, match=r"line 2 is outside.*\[2, 33\]"
    ) as error:
        export_model.validate(
            folder, samples=[tmp_path / "a.txt", tmp_path / "a.png"], model=source
        )
    statuses = [item.status for item in error.value.report.validation.items]
    assert statuses == ["outside domain", "passed", "passed"]
