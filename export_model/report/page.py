"""`report.html`: one self-contained page, with no script."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from export_model.report import validation_wording, wording
from export_model.report.charts import plot_ranges, plot_tradeoffs
from export_model.report.precision import Precision
from export_model.report.schema import Report

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5d6778; --line: #d9dee7; --page: #fff;
  --half: #2b6cb0; --full: #d9730d; --good: #1a7f4b; --bad: #c0362c }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #9aa4b5; --line: #343c4a;
  --page: #14181f; --half: #6aa9f0; --full: #f5a344; --good: #54c98a; --bad: #f2776e } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin: 2rem 0 .4rem }
table { border-collapse: collapse; margin: .5rem 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25rem 1.4rem .25rem 0;
  border-bottom: 1px solid var(--line); white-space: pre-wrap; min-width: 4.5rem }
th, small, summary, figcaption { color: var(--soft) } summary { cursor: pointer }
.verdict { font-size: 1.15rem; font-weight: 600; padding: .6rem 1rem; border-left: 5px solid }
.True { color: var(--good) } .False { color: var(--bad) } .None { color: var(--soft) }
pre { overflow-x: auto; padding: .6rem 1rem; border: 1px solid var(--line) }
svg { width: 100% } svg text { fill: var(--soft); font-size: 12px }
figure { display: inline-block; margin: 0 1rem 0 0 }
img { width: 18rem; image-rendering: pixelated }
"""
IMAGE_FILES = {
    name: f"reference/{name.lower()}.png" for name in ("PyTorch", "onnxruntime", "OpenVINO")
}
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


def render(report: Report, folder: Path, processors: Collection[str] = ()) -> str:
    """Return the page of the export in `folder`. `processors` are the values of --processor."""
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(report.model)}</title><style>{_STYLE}</style>",
        f"<h1>{escape(wording.title(report))}</h1>",
        f'<p class="verdict {report.passed}">{escape(validation_wording.verdict(report))}</p>',
        *(f"<p>{escape(note)}</p>" for note in report.notes),
        *_images(folder),
        *_usage(report),
        *_validation(report, processors),
        *_domain(report),
        *_components(report),
        *_precision(report),
        *_graph(report),
        *_source(report),
        f"<p><small>{escape(versions)}</small></p></html>",
    ]
    return "\n".join(filter(None, parts)) + "\n"


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return an HTML table. Without rows it is empty, and so is a section around it."""

    def line(tag: str, cells: Sequence[object]) -> str:
        texts = ("" if cell is None else escape(str(cell)) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return body and f"<table>{line('th', head)}{body}</table>"


def _section(heading: str, content: str) -> str:
    return content and f"<h2>{escape(heading)}</h2>{content}"


def _collapsed(label: str, head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    table = _table(head, rows)
    return table and f"<details><summary>{escape(label)}</summary>{table}</details>"


def _images(folder: Path) -> Iterator[str]:
    for label, name in IMAGE_FILES.items():
        if (folder / name).is_file():
            data = base64.b64encode((folder / name).read_bytes()).decode()
            image = f'<img alt="{label}" src="data:image/png;base64,{data}">'
            yield f"<figure>{image}<figcaption>{label}</figcaption></figure>"


def _usage(report: Report) -> Iterator[str]:
    code = _usage_code(report)
    if report.passed is not False and code is not None:
        yield "<h2>Usage</h2><p>With this folder's path in <code>folder</code>:</p>"
        yield f"<pre>{escape(code)}</pre>"
    yield _section(f"Example of {report.task}", _table(("", ""), wording.example(report)))


def _usage_code(report: Report) -> str | None:
    """Return Python code that runs the export at `folder`, or None if it has no preprocessor."""
    if report.task is None or report.source_outputs:  # the code may read one that was left out
        return None
    if report.task == "question-answering":
        return _WITH_TOKENIZER if "tokenizer_config.json" in report.files else None
    preprocessors = "tokenizer_config.json", "processor_config.json"
    if not any(name.endswith(preprocessors) for name in report.files):
        return None
    return _WITH_PIPELINE.format(call=_CALLS.get(report.task, _IMAGE))


def _components(report: Report) -> Iterator[str]:
    if report.components:
        yield "<h2>Components</h2><ul>"
        for name, component in report.components.items():
            link = f'<a href="./{escape(name)}/report.html">{escape(name)}</a>'
            yield f"<li>{link}: {escape(validation_wording.verdict(component))}</li>"
        yield "</ul>"


def _domain(report: Report) -> Iterator[str]:
    if report.domain is None:
        return
    shapes, values = wording.supported_shapes(report), wording.supported_values(report)
    yield _section("Supported shapes", _table(("Axis", "Sizes", "Validation"), shapes))
    guards = report.domain.remote_conditions
    yield _collapsed("Guards that only extreme sizes violate", ("Guard",), zip(guards))
    yield _section("Supported values", _table(("Input", "Values"), values))
    yield _collapsed("Unusual values that passed", ("Variation",), zip(report.domain.probes))


def _source(report: Report) -> Iterator[str]:
    source = report.source
    if source is None:
        return
    rows = [("model", source.name), ("revision", source.revision)]
    rows += [("base model", source.base_model)]
    rows += [("subfolder", source.subfolder), ("variant", source.variant)]
    rows += [("LoRA", f"{x.file} at {x.scale:g}, SHA-256 {x.sha256}") for x in source.loras]
    yield _section("Source", _table(("", ""), [(label, text) for label, text in rows if text]))


def _validation(report: Report, processors: Collection[str]) -> Iterator[str]:
    validation = report.validation
    if validation is None:
        return
    if validation.diagnosis is not None:
        stage, message = escape(validation.diagnosis.stage), escape(validation.diagnosis.message)
        yield f"<p><b>Stage at fault: {stage}.</b> {message}</p>"
    results = validation_wording.validation_rows(validation)
    yield _section("Validation", _table(("Provider", "Status", "Worst result"), results))
    if any(check.emulated for check in validation.checks):
        dtype = escape(report.scheme or "low-precision")
        yield (
            f"<p><small>Emulated: the CPU rounded each tensor as {dtype} hardware would. "
            f"No {dtype} hardware took part.</small></p>"
        )
    predictions = wording.predictions(report, processors)
    yield _table(("Provider", "Predicted by emulation", ""), predictions)
    samples = [
        (check.label, x.sample, x.output, validation_wording.worst_metrics([x]), x.shortfall)
        for check in validation.checks
        for x in check.comparisons
    ]
    head = "Provider", "Sample", "Output", "Metrics", "Failure"
    yield _collapsed("Every sample", head, samples)
    for check in validation.checks:
        label = f"Nodes that {check.provider} left on the CPU"
        yield _collapsed(label, ("Node",), zip(check.left_on_cpu))


def _precision(report: Report) -> Iterator[str]:
    precision = report.precision
    if precision is None:
        return
    yield "<h2>Precision</h2>"
    if precision.int8_share is None and (share := wording.float_share(precision)):
        yield f"<p>In Conv, MatMul and attention, {share}.</p>"
    if precision.ranges:
        yield plot_ranges(precision.ranges)
    if precision.int8_share is not None:
        yield from _quantization(precision, report.min_snr)
    yield _table(("Kept in fp32", "Size", "Why"), wording.regions(precision.regions))
    yield from (f"<p>{escape(repair)}</p>" for repair in precision.repairs)


def _quantization(precision: Precision, threshold: float | None) -> Iterator[str]:
    yield f"<p>{escape(wording.quantized_share(precision))}.</p>"
    if precision.tradeoffs:
        yield plot_tradeoffs(precision.tradeoffs, threshold, timed=precision.processor is None)
    configs = wording.quantization_configs(precision.layers)
    yield _table(("Quantization config", "Used by", "Share of FLOPs", "Why"), configs)
    by_kl = any(layer.kl is not None for layer in precision.layers)
    rows = []
    for layer in precision.layers:
        macs = wording.amount(layer.macs) if layer.macs else ""
        error = layer.kl if by_kl else layer.snr
        rows.append((layer.module, layer.node, layer.form, macs, error, layer.reason))
    sensitivity = f"Estimated {'KL' if by_kl else 'SNR in dB'}, if quantized alone"
    head = "Module", "Node", "Config", "Multiply-accumulates", sensitivity, "Why"
    yield _collapsed("Each layer's precision", head, rows)


def _graph(report: Report) -> Iterator[str]:
    before, after = report.before, report.after
    if before is None or after is None:
        return
    totals = wording.before_and_after(before, after)
    yield _section("Before and after", _table(("", "Before", "After"), totals))
    ops = [(op, before.ops.get(op, 0), after.ops.get(op, 0)) for op in after.ops | before.ops]
    yield _collapsed("Every op", ("Op", "Before", "After"), ops)
    fusions = _table(("Layers", "How, or why not"), wording.fusions(report))
    yield _section(f"Built for {report.optimize_for}", fusions)
    decisions = [(x.module, x.form, x.reason) for x in report.decisions]
    yield _collapsed("Every layer", ("Module", "Rewritten as", "Why"), decisions)
    placements = _table(("Provider", "Prediction"), wording.placements(report.predicted_fit))
    yield _section(wording.PLACEMENT_HEADING, placements)
    fallbacks = [
        (fit.provider, fallback.node, fallback.op, fallback.reason)
        for fit in report.predicted_fit
        for fallback in fit.fallbacks
    ]
    yield _collapsed("Every predicted fallback", ("Provider", "Node", "Op", "Why"), fallbacks)
    ports = [("in", port.name, port.signature) for port in report.inputs]
    ports += [("out", port.name, port.signature) for port in report.outputs]
    yield _section("Inputs and outputs", _table(("", "Name", "Type"), ports))
