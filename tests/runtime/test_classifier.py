"""`Classifier` against `CrossEncoder.predict`, and the tokenizers that it must refuse."""

import shutil
import string
from pathlib import Path

import numpy as np
import pytest
import tiny_transformers
import tokenizers
import torch
import transformers as tf
from helpers import edit_json, export_json
from sentence_transformers import CrossEncoder

import export_model
from export_model import InputError
from export_model.data.items import Item, Modality
from export_model.folder.layout import PACKAGE_MANIFEST
from export_model.folder.reports import write_report
from export_model.models.transformers.companion_files import tokenizer_files
from export_model.models.transformers.item_inputs import Preprocessor
from export_model.report.notes import collecting_notes
from export_model.runtime.text.sentence_config import SentenceConfig
from export_model.runtime.text.tokenizer import SavedTokenizer

RELEASED = Path(__file__).parents[1] / "released" / "format-1" / "classifier-int8"
LONG = "A much longer text, which is cut at the model's own length. " * 3
TEXTS = ["I loved it.", LONG, "No", "Ça coûte 5 €, 你好", "So"]
PAIRS = [*zip(TEXTS, TEXTS[::-1], strict=True), ("", ""), ("Why?", ""), (LONG, "a"), ("a", LONG)]


def word_pieces(cls=tf.BertTokenizer):
    letters = [*string.ascii_lowercase, *(f"##{x}" for x in string.ascii_lowercase), *".,?"]
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    return cls({x: i for i, x in enumerate(names)})


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("reranker")
    model = tiny_transformers.bert(tf.BertForSequenceClassification, num_labels=1)
    for part in (model, word_pieces()):
        part.save_pretrained(root / "model")
    export_json("transformers", "--model", root / "model", "--no-validate", "-o", root / "out")
    return root / "model", root / "out"


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        *(
            {"sentence_transformers": {"activation_fn": f"torch.nn.{name}"}}
            for name in ("ReLU", "Softplus", "Tanh")
        ),
    ],
    ids=str,
)
def test_a_reranker_equals_predict(reranker, tmp_path, config):
    source, folder = (shutil.copytree(path, tmp_path / path.name) for path in reranker)
    for path in (source, folder):
        edit_json(path / "config.json", **config)
    ours, theirs = export_model.Classifier(folder), CrossEncoder(str(source), device="cpu")
    for pairs in (PAIRS, PAIRS[0], [list(pair) for pair in PAIRS], np.array(PAIRS)):
        actual, expected = ours.predict(pairs, batch_size=4), theirs.predict(pairs)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("cls", [tf.GPT2Config, tf.DbrxConfig, tf.RwkvConfig, tf.BertConfig])
def test_the_number_of_positions_is_read_under_any_name(cls, tmp_path):
    cls(max_position_embeddings=37).save_pretrained(tmp_path)
    assert SentenceConfig(tmp_path).positions == 37


def test_the_activation_can_be_turned_off(reranker):
    expected = CrossEncoder(str(reranker[0])).predict(PAIRS, activation_fn=torch.nn.Identity())
    actual = export_model.Classifier(reranker[1], activation="identity").predict(PAIRS)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    with pytest.raises(InputError, match="sigmoid"):
        export_model.Classifier(reranker[1], activation="sigmod")


def test_a_saved_cross_encoder_keeps_its_length_prompts_and_activation(reranker, tmp_path):
    prompts = {"prompts": {"a": "ask, ", "b": "say, "}, "default_prompt_name": "a"}
    theirs = CrossEncoder(str(reranker[0]), max_length=20, activation_fn=torch.nn.Tanh(), **prompts)
    theirs.save(str(tmp_path / "model"), create_model_card=False)
    export_json(
        "transformers", "--model", tmp_path / "model", "--no-validate", "-o", tmp_path / "out"
    )
    ours = export_model.Classifier(tmp_path / "out")
    for name in (None, "b"):
        np.testing.assert_allclose(
            ours.predict(PAIRS, name), theirs.predict(PAIRS, name), atol=1e-5
        )

    # `validate --inputs` tokenizes in the same way, whichever setting gives the length.
    for changes in ({}, {"processing_kwargs": {"text": {"max_length": 13}}}):
        for name in ("model", "out"):
            edit_json(tmp_path / name / "sentence_bert_config.json", **changes)
        expected = CrossEncoder(str(tmp_path / "model")).predict((LONG, LONG))
        folder = tmp_path / "out"
        preprocess = Preprocessor(folder, export_model.read_report(folder))
        (inputs,), truncated = preprocess(Item(Modality.TEXT, "a", text=LONG, text_pair=LONG))
        assert truncated
        assert inputs["input_ids"].shape[1] == export_model.Classifier(folder).max_length
        actual = np.tanh(export_model.load(folder)(inputs)["logits"])
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_fixed_shapes_are_padded_and_never_truncate_in_silence(tiny_export):
    fixed = "--shape", "batch=2", "--shape", "sequence=32", "--no-validate"
    source, folder, _ = tiny_export("classifier", *fixed)
    with pytest.raises(InputError, match="pass max_length=32"):
        export_model.Classifier(folder).predict(TEXTS)
    ours = export_model.Classifier(folder, max_length=32)
    assert ours.labels == list(tiny_transformers.LABELS)
    pipeline = tf.pipeline("text-classification", str(source), top_k=None)
    scores = [
        {x["label"]: x["score"] for x in row}
        for row in pipeline(TEXTS, truncation=True, max_length=32)
    ]
    expected = [[row[label] for label in ours.labels] for row in scores]
    np.testing.assert_allclose(ours.predict(TEXTS, apply_softmax=True), expected, atol=1e-5)
    theirs = CrossEncoder(str(source), max_length=32)
    np.testing.assert_allclose(ours.predict(PAIRS[:5]), theirs.predict(PAIRS[:5]), atol=1e-5)


def test_an_export_that_does_not_give_its_padding_side_is_not_padded():
    with pytest.warns(UserWarning, match="never compared with transformers"):
        ours = export_model.Classifier(RELEASED)
    tokenizer = tf.AutoTokenizer.from_pretrained(RELEASED)
    model, tokens = (
        export_model.load(RELEASED),
        [tokenizer([x], truncation=True, max_length=96) for x in TEXTS],
    )
    expected = [model(dict(each))["logits"][0] for each in tokens]
    np.testing.assert_allclose(ours.predict(TEXTS[:4]), expected[:4], atol=1e-6)


def test_what_would_be_guessed_is_refused(reranker, tmp_path):
    folder = shutil.copytree(reranker[1], tmp_path / "out")
    with pytest.raises(InputError, match="Item 1 is neither"):
        export_model.Classifier(folder).predict([("a", "b"), ("a", "b", "c")])
    with pytest.raises(InputError, match="pooling is not known"):
        export_model.Embedder(folder)
    (folder / "chat_template.jinja").write_text(tiny_transformers.CHAT)
    with pytest.raises(InputError, match="chat template"):
        export_model.Classifier(folder).predict(PAIRS)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"lacks tokenizer\.json"):
        export_model.Classifier(folder)
    write_report(folder, export_model.read_report(folder))
    shutil.copy(reranker[0] / "tokenizer.json", folder)
    with pytest.raises(InputError, match=r"exported without a tokenizer\.json"):
        export_model.Classifier(folder)
    edit_json(folder / "config.json", sentence_transformers={"activation_fn": "own_code.Sigmoid"})
    with pytest.raises(InputError, match=r"own_code\.Sigmoid"):
        export_model.Classifier(folder)


@pytest.mark.parametrize("name", ["load", "load_pipeline", "Embedder", "Classifier"])
def test_a_packaged_repository_is_refused_as_one(tmp_path, name):
    (tmp_path / PACKAGE_MANIFEST).write_text("{}")
    with pytest.raises(InputError, match="'export-model package' wrote"):
        getattr(export_model, name)(tmp_path)


class OwnCode(tf.BertTokenizer):
    def _encode_plus(self, text, *args, **kwargs):
        return super()._encode_plus(text, *args, **kwargs)


class OwnInputMode(tf.BertTokenizer):
    def _switch_to_input_mode(self):
        self.backend_tokenizer.normalizer = None


class OwnTruncation(tf.BertTokenizer):
    def set_truncation_and_padding(self, *args, **kwargs):
        pass


class AlwaysRaises(tf.BertTokenizer):
    def _switch_to_input_mode(self):
        raise ValueError("Set a language first.")


def without_words():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}))
    core.normalizer = tokenizers.normalizers.Prepend("_")
    return tf.PreTrainedTokenizerFast(tokenizer_object=core)


def saved(tokenizer, folder, decodes=False):
    with collecting_notes() as notes:
        for name, content in tokenizer_files(tokenizer, False, decodes).items():
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return notes


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (tf.ByT5Tokenizer, "ByT5Tokenizer has Python code"),
        (lambda: word_pieces(OwnCode), "OwnCode has Python code"),
        (lambda: word_pieces(OwnInputMode), "alone gives other tokens"),
        (lambda: word_pieces(AlwaysRaises), "alone gives other tokens"),
        (lambda: word_pieces(OwnTruncation), "truncates differently"),
        (without_words, "takes none of the texts"),
    ],
)
def test_a_tokenizer_that_needs_transformers_is_noted_and_refused(tmp_path, make, reason):
    assert reason in saved(make(), tmp_path)[0]
    with pytest.raises(InputError, match=reason):
        SavedTokenizer(tmp_path)


def test_decoding_counts_only_for_a_model_that_generates(tmp_path):
    assert not saved(tiny_transformers.tokenizer(), tmp_path, decodes=True)
    tokenizer = word_pieces()
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.WordPiece(cleanup=False)
    tokenizer.clean_up_tokenization_spaces = True
    assert not saved(tokenizer, tmp_path)
    assert "to another text" in saved(tokenizer, tmp_path, decodes=True)[0]


def test_a_tokenizer_that_takes_few_texts_is_still_saved(tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template="{{ 1 / 0 }}")
    assert not saved(tokenizer, tmp_path)
    assert SavedTokenizer(tmp_path).encode(["b"])[0].ids == [1]
    with pytest.raises(InputError, match="cannot be tokenized"):
        SavedTokenizer(tmp_path).encode(["c"])


def test_a_side_that_only_the_class_knows_is_saved(tmp_path):
    cls = type("Left", (tf.BertTokenizer,), {"padding_side": "left", "truncation_side": "left"})
    assert not saved(word_pieces(cls), tmp_path)
    config = SavedTokenizer(tmp_path).config
    assert config["padding_side"] == config["truncation_side"] == "left"


def test_a_chat_template_gives_the_text_that_transformers_gives(tmp_path):
    template = """{{ bos_token }}{{ strftime_now('%Y') | length }}{% if tools is not none %}?{% endif %}
    {% for m in messages %}
        {% if m.role == 'tool' %}{{ raise_exception('No tools') }}{% endif %}
        {% generation %}{{ m | tojson }}{% endgeneration %}
        {% if loop.index == 2 %}{% break %}{% endif %}
    {% endfor %}{{ eos_token }}"""
    tokenizer = tiny_transformers.tokenizer(chat_template=template)
    assert not saved(tokenizer, tmp_path)
    chat = [{"role": role, "content": "<é> {{ 1 }}"} for role in ("user", "assistant", "user")]
    ours = SavedTokenizer(tmp_path)
    assert ours.render(chat) == tokenizer.apply_chat_template(chat, tokenize=False)
    with pytest.raises(InputError, match="No tools"):
        ours.render([{"role": "tool", "content": ""}])
