"""A decoder's samples. With one token for each byte, a row can be read back as text."""

import json
import re
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import tiny_transformers
import tokenizers
import torch
import transformers

from export_model import InputError
from export_model.data import builtin_texts
from export_model.data.corpus import Corpus, Split
from export_model.data.decoder_samples import DecoderSamples
from export_model.data.generator import SampleGenerator
from export_model.data.synthetic import paragraphs_for
from export_model.models.transformers.decoder_tokens import DecoderTokenizer, TokenSampler
from export_model.models.transformers.parity import first_difference
from export_model.report.notes import collecting_notes

TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
BYTES = tiny_transformers.tokenizer()
SUBSETS = (*builtin_texts.JUDGED, builtin_texts.OTHER)


def samples_for(template=TEMPLATE, texts=(), limit=2048, vocabulary=300, tokenizer=None):
    tokenizer = tokenizer or tiny_transformers.tokenizer(chat_template=template)
    sampler = TokenSampler(tokenizer, vocabulary, None)

    def draw(context):
        ids, mask = sampler.draw(context, context.sizes["sequence"], True)
        return {"input_ids": ids, "attention_mask": mask}

    encoder = DecoderTokenizer(tokenizer, vocabulary)
    generator = SampleGenerator(
        draw, lambda *_: "mixed", {}, Corpus(texts), paragraphs_for, encoder
    )
    logits = f"float[b, s, {vocabulary}]"
    model = ir.from_onnx_text(
        f'<ir_version: 10, opset_import: ["" : 20]> g ({logits} x) => ({logits} logits)'
        "{ logits = Identity(x) }"
    )
    return DecoderSamples(generator, model, {"sequence": {"limit": limit}})


def read(inputs):
    rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    return [BYTES.decode(ids[mask == 1]) for ids, mask in rows]


def sources(text, split):
    """Find the subset of each passage that starts in a text."""
    passages = ((x, passage) for x in SUBSETS for passage in builtin_texts.passages(x, split))
    return {passage: subset for subset, passage in passages if passage[:15] in text}


def test_no_text_is_in_two_splits_or_in_the_benchmark():
    texts = [text for split in Split for text in builtin_texts.all_passages(split)]
    questions = [question for split in Split for question, _ in builtin_texts.chats(split)]
    benchmark = Path(__file__).parents[2] / "benchmarks" / "questions.json"
    everything = [*texts, *questions, *json.loads(benchmark.read_text("utf-8"))]
    assert len(set(everything)) == len(everything) > 400


@pytest.mark.parametrize("split", [Split.TUNING, Split.TEST])
def test_each_subset_has_a_full_sample_of_its_own_split(split):
    *texts, chat = samples_for().judged(split)
    assert [x.subset for x in texts] == list(builtin_texts.JUDGED) and chat.ends_in_replies
    for sample in texts:
        (text,) = read(sample.inputs)
        assert sample.inputs["attention_mask"].sum() == 256
        assert set(sources(text, split).values()) == {sample.subset}
        assert not sources(text, Split.CALIBRATION)


def test_a_second_test_sample_has_other_passages():
    samples = samples_for()
    first, second = samples.judged(Split.TEST)[1], samples.second_test_sample("French")
    seen, new = (sources(read(x.inputs)[0], Split.TEST) for x in (first, second))
    assert len(new) >= 3 and not seen.keys() & new.keys()


def test_each_chat_row_ends_with_eight_tokens_of_its_reply():
    chat = samples_for().judged(Split.TEST)[-1]
    expected = [
        f"<u>{question}<a>{reply.encode()[:8].decode()}"
        for question, reply in builtin_texts.chats(Split.TEST)[:12]
    ]
    assert read(chat.inputs) == expected
    mask = chat.inputs["attention_mask"]
    assert mask[:, -1].all() and not mask[:, 0].all()


def test_a_chat_is_plain_text_without_a_template_that_works():
    with collecting_notes() as notes:
        for template in (None, "{{ raise_exception('needs a system turn') }}"):
            rows = read(samples_for(template).judged(Split.TEST)[-1].inputs)
            assert all(re.fullmatch(r"Question: .*\nAnswer: .{1,7}", row) for row in rows)
    assert len(notes) == 1 and "needs a system turn" in notes[0]


def test_a_chat_is_plain_text_if_the_model_lacks_the_templates_tokens():
    tokenizer = tiny_transformers.tokenizer(chat_template=TEMPLATE)
    vocabulary = len(tokenizer)
    tokenizer.add_tokens(["<u>"])
    with collecting_notes() as notes:
        chat = samples_for(tokenizer=tokenizer, vocabulary=vocabulary).judged(Split.TEST)[-1]
    assert chat.inputs["input_ids"].max() < vocabulary and "no embedding" in notes[0]


def test_a_tokenizer_that_raises_on_unknown_words_is_named_as_the_cause():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}))
    with pytest.raises(InputError, match=r"tokenizer cannot encode.*UNK"):
        samples_for(tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words))


def test_a_long_system_prompt_is_shortened_and_has_a_fixed_date():
    template = "{{ strftime_now('%Y') }}" + "Be helpful. " * 50 + TEMPLATE
    rows = read(samples_for(template).judged(Split.TEST)[-1].inputs)
    assert all(row.startswith("2025Be") and len(row) < 120 and "<u>" in row for row in rows)


def test_even_the_least_calibration_has_every_subset():
    (batch,) = samples_for().calibration(1024)
    text = "".join(read(batch))
    assert batch["input_ids"].shape == (8, 128) and "<u>" in text
    assert set(sources(text, Split.CALIBRATION).values()) == set(SUBSETS)
    assert not sources(text, Split.TEST)


def test_the_users_text_is_judged_alone_and_filled_up_for_calibration():
    samples = samples_for(texts=[f"{'abc'[i % 3] * 9} " * 10 for i in range(12)])
    (test,) = samples.judged(Split.TEST)
    assert test.inputs["input_ids"].size == 1024 and set("".join(read(test.inputs))) == {"c", " "}
    own, *others = samples.calibration(2048)
    assert set("".join(read(own))) == {"a", " "} and len(own["input_ids"]) == 4
    assert sum(len(batch["input_ids"]) for batch in others) == 12


def test_a_short_context_and_a_large_vocabulary_bound_the_samples():
    samples = samples_for(limit=96, vocabulary=1 << 18)
    judged = [x.inputs for x in samples.judged(Split.TEST)]
    assert all(256 <= x["input_ids"].size <= 512 for x in judged)
    everything = [*judged, *samples.calibration(1024), samples.for_sensitivity()]
    assert all(x["input_ids"].shape[1] <= 48 for x in everything)


def test_a_script_that_the_tokenizer_lacks_is_not_judged():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *map(chr, range(33, 256))]
    latin = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    subsets = samples_for(tokenizer=latin).subsets
    assert subsets == ["English", "French", "German", "Spanish", "code", "chat"]


def test_the_example_says_where_the_replies_part():
    theirs = torch.tensor(np.log([[0.8, 0.1, 0.1], [0.05, 0.9, 0.05]]))
    ours = torch.tensor(np.log([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]))
    assert first_difference(ours, theirs, ["It", "Paris", "Sorry"].__getitem__) == (
        "At token 2, PyTorch gives 'Paris' 90% and 'Sorry' 5%. The export gives them 30% and 60%."
    )
