"""A package's model card. Whatever comes from a checkpoint or a report stays plain text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from export_model.hub.exports import Export
from export_model.hub.graphs import with_client_axes
from export_model.hub.manifest import Package
from export_model.hub.transformers_js import TITLE
from export_model.hub.usage import REPOSITORY, Client
from export_model.report import Source, wording
from export_model.shapes.decoder import DecoderSpec

CARD = "README.md"
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!@]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")
"""What Markdown could read as markup, a link or a formula. It leaves `a_name` as it is."""


def render(package: Package, exports: Sequence[Export], clients: Sequence[Client]) -> str:
    """Return the card, which is YAML metadata and then Markdown."""
    blocks = [
        _metadata(package, exports[0]),
        f"# {_text(package.source.name)} in ONNX",
        f"Exported for {package.task} by export-model, and validated against the PyTorch model.",
        *_source(package.source),
        *_files(package),
        *_usage(clients),
        *_domain(exports),
    ]
    if package.notes:
        blocks += ["## Notes", "\n".join(f"- {_text(note)}" for note in package.notes)]
    return "\n\n".join(blocks) + "\n"


def _printable(text: str) -> str:
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _printable(text))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = ([*map(_text, row), *[""] * (len(header) - len(row))] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells))


def _metadata(package: Package, export: Export) -> str:
    """Write each value as JSON, which YAML reads as the same strings."""
    source, is_sentence_model = package.source, export.is_sentence_model
    task = "text-ranking" if export.is_reranker else package.task
    entries = source.license | {
        "library_name": "transformers.js",
        "pipeline_tag": "sentence-similarity" if is_sentence_model else task,
        "tags": ["onnx", *["sentence-transformers"] * is_sentence_model],
    }
    if source.revision is not None:  # only a hub model has one
        # The Hub lists any conversion under this relation.
        entries |= {"base_model": source.name, "base_model_relation": "quantized"}
    lines = []
    for key, value in entries.items():
        plain = _printable(value) if isinstance(value, str) else list(map(_printable, value))
        name = key if re.fullmatch("[a-z_]+", key) else json.dumps(key)
        lines.append(f"{name}: {json.dumps(plain, ensure_ascii=False)}")
    return "\n".join(["---", *lines, "---"])


def _source(source: Source) -> Iterator[str]:
    terms = (x if isinstance(x, str) else ", ".join(x) for x in source.license.values())
    rows = [
        ("Model", source.name),
        ("Revision", source.revision),
        ("Base model", source.base_model),
        ("Subfolder", source.subfolder),
        ("Variant", source.variant),
        *(("Adapter", f"{x.file} at {x.scale:g}, SHA-256 {x.sha256}") for x in source.loras),
        ("Licence", "; ".join(terms) or "Unknown. The source model's terms apply."),
    ]
    yield "## Source"
    yield _table(("", ""), ((label, text) for label, text in rows if text))


def _files(package: Package) -> Iterator[str]:
    yield "## Files and validation"
    yield _table(
        ("Precision", "`dtype`", "Files", "Size", "Built for"),
        (
            (x.precision, x.dtype, ", ".join(x.files), wording.size(x.size), x.optimize_for)
            for x in package.exports
        ),
    )
    yield _table(
        ("Precision", "The export", "These files, on the export's saved samples"),
        ((x.precision, x.verdict, x.packaged_verdict) for x in package.exports),
    )
    yield (
        "Both ran in onnxruntime for Python. Each client has its own tokenizer, image resizing and "
        "decoding loop, which those figures do not cover."
    )


def _usage(clients: Sequence[Client]) -> Iterator[str]:
    yield "## Usage"
    yield (
        f"Replace `{REPOSITORY}` with this repository's id or folder. The code loads the first "
        f"precision above. In {TITLE} or later, the option `dtype` chooses another."
    )
    for client in clients:
        yield f"### {client.name}"
        if client.why_unsupported is None:
            yield f"```{client.language}\n{client.code}```"
        else:
            yield f"It cannot run this model: {_text(client.why_unsupported)}."


def _domain(exports: Sequence[Export]) -> Iterator[str]:
    yield "## Supported inputs"
    for export in exports:
        rows = []
        for part, report in (*export.report.components.items(), ("", export.report)):
            found = (*wording.supported_shapes(report), *wording.supported_values(report))
            if DecoderSpec.of(report) is not None:
                found = tuple(tuple(map(with_client_axes, row)) for row in found)
            rows += [(f"{part} {name}".strip(), *rest) for name, *rest in found]
        yield f"### {export.precision}"
        yield _table(("Axis or input", "Accepted", "Validation"), rows)
