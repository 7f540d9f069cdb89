"""`load_pipeline`: the ordinary transformers pipeline, with onnxruntime behind its model."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from export_model.errors import InputError
from export_model.folder.layout import ENCODER
from export_model.folder.reports import read_report, require_files
from export_model.inference.proxy import hand_over, proxy_module
from export_model.inference.transformers import binding
from export_model.inference.transformers.binding import Graph
from export_model.inference.transformers.decoder_step import Stepper
from export_model.inference.transformers.sentence_texts import has_sentence_modules
from export_model.inference.transformers.tasks import TASKS, classes_for
from export_model.kinds import task_named
from export_model.runtime.model import Model
from export_model.shapes.decoder import PAST

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "prophetnet.tokenizer")
TRANSFORMERS_NAMES = {"image-to-text": "image-text-to-text"}
"""Of the tasks that transformers calls otherwise."""
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def holds(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def why_no_pipeline(task: str | None, folder: Path) -> str | None:
    """`folder` is a checkpoint or an export."""
    if task is None or task == "question-answering":
        return "transformers has no pipeline for this model"
    if TASKS[task].needs_tokenizer and not holds(folder, TOKENIZER_FILES):
        return "the checkpoint has no tokenizer"
    if TASKS[task].takes != "text" and not holds(folder, PROCESSOR_FILES):
        return "the checkpoint has no processor"
    return None


def pipeline_parts(task: str, folder: Path) -> dict[str, Any]:
    """The arguments of `transformers.pipeline` for the tokenizer and the processor in `folder`."""
    extractor = None
    if TASKS[task].takes == "sound":  # given a path, the pipeline would look for a hub model too
        extractor = transformers.AutoFeatureExtractor.from_pretrained(
            folder, trust_remote_code=False
        )
    return {
        "tokenizer": str(folder) if TASKS[task].needs_tokenizer else None,
        "image_processor": str(folder) if TASKS[task].takes == "image" else None,
        "feature_extractor": extractor,
        "device": -1,
        "trust_remote_code": False,
    }


def pipeline_around(model: Any, task: str, folder: Path) -> Any:
    """With the tokenizer and the processor that are in `folder`."""
    # Our own pipelines are imported late, since they import much of transformers.
    if task == "feature-extraction" and has_sentence_modules(folder):
        from export_model.inference.transformers.sentence_pipeline import SentenceEmbedding

        return SentenceEmbedding(model, folder)
    own = None
    if model.config.is_encoder_decoder and task in ("text-generation", "image-to-text"):
        from export_model.inference.transformers import seq2seq_pipelines

        own = (
            seq2seq_pipelines.TextToText
            if task == "text-generation"
            else seq2seq_pipelines.ImageToText
        )
    name, parts = TRANSFORMERS_NAMES.get(task, task), pipeline_parts(task, folder)
    pipeline = transformers.pipeline(name, model=model, pipeline_class=own, **parts)
    if model.can_generate() and model.generation_config.stop_strings:
        pipeline._forward_params["tokenizer"] = pipeline.tokenizer  # `generate` then needs it
    return pipeline


def model_around(graph: Graph, encoder: Graph | None, task: str, folder: Path) -> Any:
    """A hollow model of the folder's config."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    named = config.architectures or []
    classes = list(classes_for(task, config)) or [getattr(transformers, named[0])]
    cls = next((each for each in classes if each.__name__ in named), classes[0])

    def forward(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = binding.arguments(method, args, kwargs, graph.inputs)
        return binding.result(binding.run(graph, given), kwargs)

    if not any(port.name.startswith(PAST) for port in graph.inputs):
        return proxy_module(lambda: cls(config), {"forward": forward})
    assert isinstance(graph, Model)
    stepper = Stepper(graph, encoder)
    model = proxy_module(lambda: cls(config), {"forward": stepper.forward})
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if encoder is not None:
        hand_over(model.get_encoder(), {"forward": stepper.encode})
    return model


def assemble(folder: Path, task: str, open_model: Callable[[Path], Model]) -> Any:
    encoder = open_model(folder / ENCODER) if (folder / ENCODER).is_dir() else None
    return pipeline_around(model_around(open_model(folder), encoder, task, folder), task, folder)


def load_pipeline(folder: Path, provider: str | None, task: str | None, threads: int | None) -> Any:
    report = read_report(folder)
    require_files(folder, report)
    if (reason := why_no_pipeline(report.task, folder)) is not None:
        raise InputError(
            f"{folder} has no pipeline: {reason}, or an earlier release wrote the export."
            if report.task is None
            else f"{folder} has no pipeline: {reason}.",
            "Export again, or call the graph itself with export_model.load().",
        )
    assert report.task is not None
    chosen = report.task if task is None else task_named(task)
    wanted, held = TASKS[chosen], TASKS[report.task]
    if (wanted.takes, wanted.heads) != (held.takes, held.heads):
        raise InputError(
            f"{folder} was exported for {report.task}, and cannot do {chosen}.",
            f"Export again with --task {chosen}.",
        )
    return assemble(folder, chosen, lambda path: Model(path, provider, threads=threads))
