"""The usage example that `report.html` shows for a transformers export."""

from __future__ import annotations

from export_model.report.schema import Report

_TEXT, _IMAGE, _AUDIO = '"I loved it."', '"photo.jpg"', '"speech.wav"'
_LABELS = ', candidate_labels=["a cat", "a dog"]'
_CALLS = {
    "audio-classification": _AUDIO,
    "automatic-speech-recognition": _AUDIO,
    "feature-extraction": _TEXT,
    "fill-mask": 'f"Paris is the {pipeline.tokenizer.mask_token} of France."',
    "text-classification": _TEXT,
    "text-generation": '"Why is the sky blue?", max_new_tokens=50',
    "token-classification": '"Ada lives in London."',
    "zero-shot-classification": _TEXT + _LABELS,
    "zero-shot-image-classification": _IMAGE + _LABELS,
}
"""What each task's pipeline is called with, if not with an image."""
_WITH_PIPELINE = """import export_model

pipeline = export_model.load_pipeline(folder)
print(pipeline({call}))
"""
_WITH_TOKENIZER = """import export_model
from transformers import AutoTokenizer

model, tokenizer = export_model.load(folder), AutoTokenizer.from_pretrained(folder)
tokens = tokenizer(["I loved it."], padding=True, truncation=True, return_tensors="np")
print(model({port.name: tokens[port.name] for port in model.inputs})["start_logits"])
"""


def usage(report: Report) -> str | None:
    """Return Python code that runs the export at `folder`, or None if it has no preprocessor."""
    if report.task is None:
        return None
    if report.task == "question-answering":
        return _WITH_TOKENIZER if "tokenizer_config.json" in report.files else None
    preprocessors = "tokenizer_config.json", "processor_config.json"
    if not any(name.endswith(preprocessors) for name in report.files):
        return None
    return _WITH_PIPELINE.format(call=_CALLS.get(report.task, _IMAGE))
