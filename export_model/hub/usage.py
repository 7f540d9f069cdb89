"""The lines with which each client uses a packaged model."""

from __future__ import annotations

import json
from dataclasses import dataclass

from export_model.hub import sentence_modules
from export_model.hub.configs import CONFIG
from export_model.hub.exports import FP32, Export
from export_model.hub.optimum import why_not_in_optimum
from export_model.hub.transformers_js import SEQ2SEQ, SPEECH, pipeline_task
from export_model.tasks import IMAGE_FEATURES, TASKS, TEXT_FEATURES, TEXT_GENERATION

REPOSITORY = "USER/REPOSITORY"
"""Stands for the repository's id, which is chosen only when it is uploaded."""
_TEXTS = '["I loved it.", "The plot was slow, but the acting was good."]'
_PROMPT = '"Why is the sky blue?"'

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
const result = (await model(tokens)).{output}.tolist();
"""
_JS_ARGUMENTS = {
    TEXT_FEATURES: _TEXTS,
    IMAGE_FEATURES: '"photo.png"',
    "text-classification": _TEXTS,
    "zero-shot-classification": '"I loved it.", ["film", "food"]',
    "token-classification": '"Ada Lovelace lived in London."',
    "fill-mask": "`The sky is ${pipe.tokenizer.mask_token}.`",
    "question-answering": '"Where did she live?", "Ada Lovelace lived in London."',
    "image-classification": '"photo.png"',
    TEXT_GENERATION: f"{_PROMPT}, {{ max_new_tokens: 20 }}",
    SEQ2SEQ: f"{_PROMPT}, {{ max_new_tokens: 20 }}",
    SPEECH: "samples",
}
_JS_CHAT = f'[{{ role: "user", content: {_PROMPT} }}], {{ max_new_tokens: 20 }}'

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
inputs = processor({arguments}, return_tensors="pt")
result = {call}
"""
_OPTIMUM_CLASSES = {
    TEXT_FEATURES: "ORTModelForFeatureExtraction",
    IMAGE_FEATURES: "ORTModelForFeatureExtraction",
    "text-classification": "ORTModelForSequenceClassification",
    "zero-shot-classification": "ORTModelForSequenceClassification",
    "token-classification": "ORTModelForTokenClassification",
    "fill-mask": "ORTModelForMaskedLM",
    "question-answering": "ORTModelForQuestionAnswering",
    "image-classification": "ORTModelForImageClassification",
    TEXT_GENERATION: "ORTModelForCausalLM",
    SEQ2SEQ: "ORTModelForSeq2SeqLM",
    SPEECH: "ORTModelForSpeechSeq2Seq",
}
_OPTIMUM_PROCESSORS = {
    "text": ("AutoTokenizer", _PROMPT),
    "image": ("AutoImageProcessor", "image"),
    "audio": ("AutoProcessor", "samples, sampling_rate=16000"),
}


@dataclass
class Client:
    """A library that loads models from the hub."""

    name: str
    language: str
    code: str
    """The lines that use the package. They leave their result in `result`."""
    obstacle: str | None = None
    """Why it cannot run this model, if it cannot. Then there is no `code`."""


def clients_of(export: Export) -> list[Client]:
    """Return the clients that apply to a model, with the lines that load this export's files."""
    clients = [Client("transformers.js", "js", _transformers_js(export))]
    obstacle = why_not_in_optimum(export)
    if sentence_modules.is_sentence_model(export):
        reason = sentence_modules.why_not_in_release_5(export)
        code = "" if reason else _sentence_transformers(export)
        return [*clients, Client("sentence-transformers", "python", code, reason)]
    return [
        *clients,
        Client("optimum-onnx", "python", "" if obstacle else _optimum(export), obstacle),
    ]


def _transformers_js(export: Export) -> str:
    task = pipeline_task(export)
    if sentence_modules.is_sentence_model(export):  # its pipeline would pool by itself
        prompt = sentence_modules.default_prompt(export)
        texts = f"texts.map((text) => {json.dumps(prompt)} + text)" if prompt else "texts"
        return _js_model("AutoModel", f"{texts}, {{ ", sentence_modules.EMBEDDING)
    if task == "text-classification" and len(export.read_json(CONFIG).get("id2label", ())) == 1:
        # A reranker. The pipeline takes no pairs, and its softmax of one score is always 1.
        pairs = 'texts.map(() => "Was it good?"), { text_pair: texts, '
        return _js_model("AutoModelForSequenceClassification", pairs, "logits")
    is_chat = task == TEXT_GENERATION and "chat_template.jinja" in export.report.files
    return _JS_PIPELINE.format(
        task=task,
        repository=REPOSITORY,
        before="// samples is a Float32Array of mono sound at 16 kHz.\n" * (task == SPEECH),
        arguments=_JS_CHAT if is_chat else _JS_ARGUMENTS[task],
    )


def _js_model(model: str, arguments: str, output: str) -> str:
    return _JS_MODEL.format(
        model=model, repository=REPOSITORY, texts=_TEXTS, arguments=arguments, output=output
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
    processor, arguments = _OPTIMUM_PROCESSORS[task.takes]
    return _OPTIMUM.format(
        model=_OPTIMUM_CLASSES[pipeline_task(export)],
        processor=processor,
        repository=REPOSITORY,
        files="" if export.precision == FP32 else keywords,
        arguments=arguments,
        call=call if task.can_generate else "model(**inputs)",
    )
