"""The code with which each client uses a packaged model."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import NamedTuple

from export_model.hub import optimum, sentence_transformers
from export_model.hub.exports import CONFIG, FP32, Export
from export_model.hub.transformers_js import SEQ2SEQ, SPEECH, needs_own_truncation, pipeline_task
from export_model.runtime.text import tokenizer
from export_model.runtime.text.chats import as_chat
from export_model.tasks import (
    IMAGE_FEATURES,
    SENTENCE_EMBEDDING,
    TASKS,
    TEXT_FEATURES,
    TEXT_GENERATION,
)

REPOSITORY = "USER/REPOSITORY"
"""Stands for the repository's id, which is chosen only when it is uploaded."""
_TEXTS = '["I loved it.", "The plot was slow, but the acting was good."]'
_PROMPT = '"Why is the sky blue?"'
_SENTENCE = '"Ada Lovelace lived in London."'

_JS_PIPELINE = """\
import {{ pipeline }} from "@huggingface/transformers";

const pipe = await pipeline("{task}", "{repository}");
{before}const result = await pipe({arguments});
"""
_JS_MODEL = """\
import {{ {model}, AutoTokenizer }} from "@huggingface/transformers";

const tokenizer = await AutoTokenizer.from_pretrained("{repository}");
const model = await {model}.from_pretrained("{repository}");
const texts = {texts};
const tokens = tokenizer({arguments}padding: true, truncation: true }});
{check}const result = (await model(tokens)).{output}.tolist();
"""
_JS_LENGTH_CHECK = """\
// transformers.js would not truncate a text as this model needs.
if (tokens.input_ids.dims[1] >= tokenizer.model_max_length) throw new Error("A text is too long.");
"""
_JS_IMAGE_TEXT = """\
import {{ AutoModelForImageTextToText, AutoProcessor, load_image }} from "@huggingface/transformers";

const processor = await AutoProcessor.from_pretrained("{repository}");
const model = await AutoModelForImageTextToText.from_pretrained("{repository}");
const content = [{{ type: "image" }}, {{ type: "text", text: "What is in this picture?" }}];
const text = processor.apply_chat_template([{{ role: "user", content }}], {{ add_generation_prompt: true }});
const images = [await load_image("photo.png")];
const inputs = await processor({arguments}, {{ add_special_tokens: !text.startsWith(processor.tokenizer.bos_token) }});
const tokens = await model.generate({{ ...inputs, max_new_tokens: 20 }});
const reply = tokens.slice(null, [inputs.input_ids.dims[1], null]);
const result = processor.batch_decode(reply, {{ skip_special_tokens: true }});
"""  # noqa: E501
_JS_CHAT = '[{{ role: "user", content: {content} }}], {{ max_new_tokens: 20 }}'

_SENTENCE_TRANSFORMERS = """\
from sentence_transformers import SentenceTransformer

model = SentenceTransformer("{repository}", backend="onnx"{file})
result = model.encode({texts})
"""
_OPTIMUM = """\
from optimum.onnxruntime import {model}
from transformers import {processor}

model = {model}.from_pretrained("{repository}"{files})
processor = {processor}.from_pretrained("{repository}")
{before}inputs = {inputs}, return_tensors="pt")
result = {call}
"""
_OPTIMUM_CHAT = """chat = [{{"role": "user", "content": {content}}}]\n"""
_OPTIMUM_PROCESSORS = {
    "text": ("AutoTokenizer", ""),
    "image": ("AutoImageProcessor", "# image is a PIL image.\n"),
    "audio": ("AutoProcessor", "# samples is an array of mono audio at 16 kHz.\n"),
}


class _Example(NamedTuple):
    """How a task is called."""

    js_arguments: str
    optimum_class: str
    """Without its prefix, ORTModelFor."""
    processor_arguments: str


_QUESTION = f'"Where did she live?", {_SENTENCE}'
_JS_PROMPT = f"{_PROMPT}, {{ max_new_tokens: 20 }}"
_EXAMPLES = {
    TEXT_FEATURES: _Example(_TEXTS, "FeatureExtraction", _PROMPT),
    IMAGE_FEATURES: _Example('"photo.png"', "FeatureExtraction", "image"),
    "text-classification": _Example(_TEXTS, "SequenceClassification", '"I loved it."'),
    "zero-shot-classification": _Example(
        '"I loved it.", ["film", "food"]',
        "SequenceClassification",
        '"I loved it.", "This example is film."',
    ),
    "token-classification": _Example(_SENTENCE, "TokenClassification", _SENTENCE),
    "fill-mask": _Example(
        "`The sky is ${pipe.tokenizer.mask_token}.`",
        "MaskedLM",
        'f"The sky is {processor.mask_token}."',
    ),
    "question-answering": _Example(_QUESTION, "QuestionAnswering", _QUESTION),
    "image-classification": _Example('"photo.png"', "ImageClassification", "image"),
    TEXT_GENERATION: _Example(_JS_PROMPT, "CausalLM", _PROMPT),
    SEQ2SEQ: _Example(_JS_PROMPT, "Seq2SeqLM", _PROMPT),
    SPEECH: _Example("samples", "SpeechSeq2Seq", "samples, sampling_rate=16000"),
}


@dataclass
class Client:
    """A library that loads models from the hub."""

    name: str
    language: str
    code: str
    """A snippet that uses the package, and leaves its result in `result`."""
    why_unsupported: str | None = None
    """Why the library cannot run this model, if it cannot. Then `code` is not shown."""


def clients_of(export: Export) -> list[Client]:
    """Return the clients that apply to a model, with the code that loads this export's files."""
    reason = optimum.why_unsupported(export)
    if export.is_sentence_model:
        reason = reason or sentence_transformers.why_unsupported(export)
        python = Client("sentence-transformers", "python", _sentence_transformers(export), reason)
    else:
        python = Client("optimum-onnx", "python", "" if reason else _optimum(export), reason)
    return [Client("transformers.js", "js", _transformers_js(export)), python]


def _is_chat(export: Export) -> bool:
    return pipeline_task(export) == TEXT_GENERATION and tokenizer.TEMPLATE in export.report.files


def _chat_content(export: Export) -> str:
    """Return the prompt as a literal, as a multimodal model's template may need it."""
    if "text_config" not in export.read_json(CONFIG):
        return _PROMPT
    render = tokenizer.SavedTokenizer(export.folder).render
    return json.dumps(as_chat([("user", json.loads(_PROMPT))], render)[0]["content"])


def _transformers_js(export: Export) -> str:
    task = pipeline_task(export)
    prompt = export.sentence_config.prompt()
    if export.has_vision:  # it has no pipeline for these
        arguments = "images, text" if export.model_type == "llava" else "text, images"
        return _JS_IMAGE_TEXT.format(repository=REPOSITORY, arguments=arguments)
    if export.is_sentence_model:  # the pipeline would pool by itself
        texts = f"texts.map((text) => {json.dumps(prompt)} + text)" if prompt else "texts"
        return _js_model(export, "AutoModel", f"{texts}, {{ ", SENTENCE_EMBEDDING)
    if export.is_reranker:  # the pipeline takes no pairs, and its softmax of one score is always 1
        pairs = f"texts.map(() => {_query(export)}), {{ text_pair: texts, "
        return _js_model(export, "AutoModelForSequenceClassification", pairs, "logits")
    arguments = _EXAMPLES[task].js_arguments
    if _is_chat(export):
        arguments = _JS_CHAT.format(content=_chat_content(export))
    return _JS_PIPELINE.format(
        task=task,
        repository=REPOSITORY,
        before="// samples is a Float32Array of mono audio at 16 kHz.\n" * (task == SPEECH),
        arguments=arguments,
    )


def _query(export: Export) -> str:
    """Return a reranker's first text, after its default prompt, as a string literal."""
    return json.dumps(f"{export.sentence_config.prompt()}Was it good?")


def _js_model(export: Export, model: str, arguments: str, output: str) -> str:
    return _JS_MODEL.format(
        model=model,
        repository=REPOSITORY,
        texts=_TEXTS,
        arguments=arguments,
        output=output,
        check=_JS_LENGTH_CHECK if needs_own_truncation(export) else "",
    )


def _sentence_transformers(export: Export) -> str:
    file = f', model_kwargs={{"file_name": "{export.graph_files[0]}"}}'
    return _SENTENCE_TRANSFORMERS.format(
        repository=REPOSITORY, file="" if export.precision == FP32 else file, texts=_TEXTS
    )


def _optimum(export: Export) -> str:
    task, names = TASKS[export.task], export.graph_files
    files = {"file_name": names[0]}
    if export.has_encoder:  # given a decoder's name, it looks for a second one too
        parts = {"encoder": names[0], "decoder": names[1], "decoder_with_past": names[1]}
        files = {f"{part}_file_name": name for part, name in parts.items()}
    keywords = "".join(f', {keyword}="{name}"' for keyword, name in files.items())
    call = "processor.batch_decode(model.generate(**inputs, max_new_tokens=20))"
    example, (processor, before) = _EXAMPLES[pipeline_task(export)], _OPTIMUM_PROCESSORS[task.takes]
    pair = f'{_query(export)}, "I loved it."'
    inputs = f"processor({pair if export.is_reranker else example.processor_arguments}"
    if _is_chat(export):
        before = _OPTIMUM_CHAT.format(content=_chat_content(export))
        inputs = "processor.apply_chat_template(chat, add_generation_prompt=True, return_dict=True"
    return _OPTIMUM.format(
        model=f"ORTModelFor{example.optimum_class}",
        processor=processor,
        repository=REPOSITORY,
        files="" if export.precision == FP32 else keywords,
        before=before,
        inputs=inputs,
        call=call if task.can_generate else "model(**inputs)",
    )
