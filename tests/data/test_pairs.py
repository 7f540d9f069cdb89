"""Models that read two texts are given pairs, with the token types that tell them apart."""

import string

import pytest
import transformers as tf
from helpers import parse

from export_model.data.corpus import NO_CORPUS, Corpus
from export_model.data.from_graph import guess_dataset
from export_model.data.generator import SampleGenerator
from export_model.models.transformers import preprocessing

NAMES = ["input_ids", "attention_mask", "token_type_ids"]
SEPARATOR = 3


@pytest.fixture
def folder(tmp_path):
    letters = [*string.ascii_lowercase, *(f"##{x}" for x in string.ascii_lowercase)]
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    tf.BertTokenizer({name: i for i, name in enumerate(names)}).save_pretrained(tmp_path)
    return tmp_path


def is_of_pairs(inputs):
    """The second text starts after the first separator, and ends with the last real token."""
    is_separator = inputs["input_ids"] == SEPARATOR
    second = (is_separator.cumsum(1) - is_separator > 0) & (inputs["attention_mask"] == 1)
    assert (inputs["token_type_ids"] == second).all()
    return bool(second.any(1).all())


@pytest.mark.parametrize(
    ("head", "labels", "expected"),
    [
        ("BertForSequenceClassification", ["score"], 6),
        ("BertForSequenceClassification", ["ENTAILMENT", "NEUTRAL"], 6),
        ("BertForQuestionAnswering", ["start", "end"], 6),
        ("BertForSequenceClassification", ["bad", "good"], 2),
        ("BertModel", ["score"], 0),
    ],
)
def test_a_checkpoint_gets_pairs_by_its_head(folder, head, labels, expected):
    config = tf.BertConfig(architectures=[head], id2label=dict(enumerate(labels)))
    draw = preprocessing.text(folder, config, NAMES).draw
    generator = SampleGenerator(draw, lambda *_: "", {"batch": 3, "sequence": 24})
    assert sum(is_of_pairs(generator.sample({}, 0, seed).inputs) for seed in range(6)) == expected


@pytest.mark.parametrize(("classes", "expected"), [(1, True), (2, False)])
def test_an_onnx_file_with_one_logit_gets_pairs(folder, classes, expected):
    inputs = ", ".join(f"int64[batch,sequence] {name}" for name in NAMES)
    model = parse(
        f"""({inputs}) => (float[batch,{classes}] logits) {{
            rows = Gather(table, input_ids)  logits = ReduceMean<keepdims=0>(rows, axes)
        }}""",
        table=(64, classes),
        axes=[1],
    )
    dataset = guess_dataset(model, folder, dict.fromkeys(NAMES, (1, 128)), NO_CORPUS)
    assert {is_of_pairs(x.inputs) for x in dataset.test + dataset.calibration} == {expected}


@pytest.mark.parametrize("labels", [["score"], ["bad", "good"]])
def test_a_classifier_gets_the_users_own_pairs(folder, labels):
    head = "BertForSequenceClassification"
    config = tf.BertConfig(architectures=[head], id2label=dict(enumerate(labels)))
    draw = preprocessing.text(folder, config, NAMES).draw
    generator = SampleGenerator(draw, lambda *_: "", {"batch": 3, "sequence": 8})
    inputs = generator.sample({}, 0, 0, corpus=Corpus([("a", "b"), "c", ("d", "e")])).inputs
    is_of_pairs(inputs)
    rows = tf.AutoTokenizer.from_pretrained(folder).batch_decode(inputs["input_ids"])
    assert sorted(row.replace(" [PAD]", "") for row in rows) == [
        "[CLS] a [SEP] b [SEP]",
        "[CLS] c [SEP]",
        "[CLS] d [SEP] e [SEP]",
    ]
