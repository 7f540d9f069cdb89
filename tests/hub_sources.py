"""Small seeded checkpoints, as their libraries save them, for the tests of `package`."""

import dataclasses
import functools
import json
import shutil

import tiny_transformers
import transformers as tf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

import export_model
from export_model.folder.reports import write_report

TEXTS = ["I loved it.", "The plot was slow, but the acting was good."]
CPU, TEXT = ("--optimize-for", "cpu"), ("--task", "text-generation")
HEADS = {
    "token-classification": tf.BertForTokenClassification,
    "fill-mask": tf.BertForMaskedLM,
    "question-answering": tf.BertForQuestionAnswering,
}


def word_pieces():
    letters = [chr(code) for code in range(33, 127)]
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{x}" for x in letters)]
    return tf.BertTokenizer({name: index for index, name in enumerate(names)})


def save_all(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)


def save_sentence_model(folder, layers):
    """As sentence-transformers 6 saves it, which release 5 cannot read."""
    save_all(folder.parent / "base", tiny_transformers.bert(), word_pieces())
    first = modules.Transformer(str(folder.parent / "base"))
    prompts = (
        {"prompts": {"query": 'Ask "`": '}, "default_prompt_name": "query"} if layers[1:] else {}
    )
    model = SentenceTransformer(modules=[first, *layers], device="cpu", **prompts)
    model.save(str(folder), create_model_card=False)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n# A model\n")
    (folder / "LICENSE").write_text("The terms.")


def save_cross_encoder(folder):
    save_all(
        folder.parent / "base",
        tiny_transformers.bert(tf.BertForSequenceClassification, num_labels=1),
        word_pieces(),
    )
    prompts = {"prompts": {"ask": "Ask: "}, "default_prompt_name": "ask"}
    CrossEncoder(str(folder.parent / "base"), **prompts).save(str(folder), create_model_card=False)


def save_llama(folder):
    """Its tokenizer adds a start token, and its heads have the size that optimum assumes."""
    tokenizer = tiny_transformers.tokenizer(
        chat_template=tiny_transformers.CHAT, extra_special_tokens=["<mask>"]
    )
    template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    tokenizer.backend_tokenizer.post_processor = template
    config = tf.LlamaConfig(**tiny_transformers.DECODER | {"hidden_size": 64})
    save_all(folder, tf.LlamaForCausalLM(config), tokenizer)


def save_vit(folder):
    """Its processor's file leaves out its class and the defaults, as old checkpoints' do."""
    config = tf.ViTConfig(**tiny_transformers.VISION, num_labels=3, initializer_range=0.2)
    tf.ViTForImageClassification(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 32}')


SOURCES = {
    "mean": lambda folder: save_sentence_model(folder, [modules.Pooling(32)]),
    "cls": lambda folder: save_sentence_model(
        folder, [modules.Pooling(32, "cls"), modules.Dense(32, 16), modules.Normalize()]
    ),
    "llama": save_llama,
    "vit": save_vit,
    **{
        name: functools.partial(tiny_transformers.saved, name)
        for name in ("bart", "lfm2", "qwen3_5", "granite", "falcon_h1")
    },
    "classifier": lambda folder: save_all(
        folder, tiny_transformers.bert(tf.BertForSequenceClassification), word_pieces()
    ),
    "reranker": save_cross_encoder,
    **{
        task: lambda folder, cls=cls: save_all(folder, tiny_transformers.bert(cls), word_pieces())
        for task, cls in HEADS.items()
    },
}


def edited(folder, copy, files=(), **fields):
    """A copy of an export, as if it had been written with these files and report fields."""
    shutil.copytree(folder, copy)
    for name, changes in dict(files).items():
        (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | changes))
    write_report(copy, dataclasses.replace(export_model.read_report(copy), **fields))
    return copy
