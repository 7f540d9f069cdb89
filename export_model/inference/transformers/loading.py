"""`load_pipeline`: the ordinary transformers pipeline, with onnxruntime behind its model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from export_model import remote_code
from export_model.errors import InputError
from export_model.folder.layout import EMBEDDING, ENCODER, VISION
from export_model.folder.reports import read_report, refuse_failed, require_files
from export_model.inference.proxy import proxy_module, redirect_methods
from export_model.inference.transformers import binding, remote_classes
from export_model.inference.transformers.decoder_step import DecoderStep
from export_model.inference.transformers.image_text_step import ImageTextStep
from export_model.runtime.model import Model
from export_model.runtime.text.sentence_config import SentenceConfig
from export_model.shapes.decoder import DecoderSpec
from export_model.tasks import (
    IMAGE_TEXT_TO_TEXT,
    IMAGE_TO_TEXT,
    SENTENCE_EMBEDDING,
    TASKS,
    TEXT_FEATURES,
    TEXT_GENERATION,
    task_named,
)

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "prophetnet.tokenizer")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_NOT_READ_AFTER_A_HEAD = ("hidden_state", "hidden_states", "_embeds", "_per_text")


def has_files(folder: Path, patterns: tuple[str, ...]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def classes_for(task: str, config: PreTrainedConfig) -> Iterator[type[PreTrainedModel]]:
    """Yield this architecture's classes for a task, from transformers' auto mappings."""
    if remote_classes.are_used(config):
        yield from remote_classes.for_heads(TASKS[task].heads, config)
        return
    mappings = [getattr(transformers, f"MODEL_FOR_{head}_MAPPING") for head in TASKS[task].heads]
    for mapping in mappings or [transformers.MODEL_MAPPING]:
        classes = mapping.get(type(config), ())
        yield from classes if isinstance(classes, tuple) else [classes]


def why_no_pipeline(
    task: str | None, folder: Path, source_outputs: Sequence[str], kept: Collection[str]
) -> str | None:
    """Return the reason why a checkpoint or an export has no pipeline, or None if it has one.

    `source_outputs` is empty, unless the user has chosen which of them are `kept`.
    """
    if task is None or task == "question-answering":
        return "transformers has no pipeline for this model"
    if TASKS[task].needs_tokenizer and not has_files(folder, TOKENIZER_FILES):
        return "the checkpoint has no tokenizer"
    if TASKS[task].takes != "text" and not has_files(folder, PROCESSOR_FILES):
        return "the checkpoint has no processor"
    for name in _outputs_read(task, folder, source_outputs):
        if name not in kept:
            return f"the pipeline reads '{name}', which --outputs leaves out"
    return None


def _outputs_read(task: str, folder: Path, outputs: Sequence[str]) -> Sequence[str]:
    """Name those of a model's outputs that its pipeline reads."""
    if TASKS[task].heads:
        return [name for name in outputs if not name.endswith(_NOT_READ_AFTER_A_HEAD)]
    if task == TEXT_FEATURES and SentenceConfig(folder).has_head:
        return [name for name in outputs if name == SENTENCE_EMBEDDING]
    return outputs[:1]


def pipeline_arguments(task: str, folder: Path) -> dict[str, object]:
    """Return the arguments of `transformers.pipeline` for a folder's tokenizer and processor."""
    if task == IMAGE_TEXT_TO_TEXT:
        from export_model.inference.transformers.multimodal_processor import load_processor

        processor = load_processor(folder)
        processor.tokenizer.padding_side = "left"
        return {"task": task, "processor": processor, "device": -1, "trust_remote_code": False}
    extractor = None
    if TASKS[task].takes == "audio":  # given a path, the pipeline would look for a hub model too
        extractor = transformers.AutoFeatureExtractor.from_pretrained(
            folder, trust_remote_code=remote_code.is_trusted()
        )
    return {
        "task": IMAGE_TEXT_TO_TEXT if task == IMAGE_TO_TEXT else task,
        "tokenizer": str(folder) if TASKS[task].needs_tokenizer else None,
        "image_processor": str(folder) if TASKS[task].takes == "image" else None,
        "feature_extractor": extractor,
        "device": -1,
        "trust_remote_code": remote_code.is_trusted(),
    }


def build_pipeline(model: PreTrainedModel, task: str, folder: Path) -> transformers.Pipeline:
    """Put a model in its task's pipeline, with the tokenizer and the processor in `folder`."""
    from export_model.inference.transformers import pipelines  # it imports much of transformers

    if task == TEXT_FEATURES and SentenceConfig(folder).has_head:
        return pipelines.SentenceEmbedding(model, folder)
    seq2seq = {"text-generation": pipelines.TextToText, IMAGE_TO_TEXT: pipelines.ImageToText}
    cls = seq2seq.get(task) if model.config.is_encoder_decoder else None
    pipeline = transformers.pipeline(
        model=model, pipeline_class=cls, **pipeline_arguments(task, folder)
    )
    if model.can_generate() and model.generation_config.stop_strings:
        pipeline._forward_params["tokenizer"] = pipeline.tokenizer  # `generate` then needs it
    return pipeline


def proxy_model(
    graph: binding.Runnable, task: str, folder: Path, components: Mapping[str, Model] = {}
) -> PreTrainedModel:
    """Return a proxy module with the folder's config, whose `forward` runs the graphs."""
    config = remote_classes.without_hub_kernels(remote_classes.load_config(folder))
    named = config.architectures or []
    classes = list(classes_for(task, config)) or [
        remote_classes.named(config) or getattr(transformers, named[0])
    ]
    if task == TEXT_GENERATION:  # a vision-language model's text model keeps the whole class
        classes += classes_for(IMAGE_TEXT_TO_TEXT, config)
    cls = next((candidate for candidate in classes if candidate.__name__ in named), classes[0])

    def forward(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        arguments = binding.bind_arguments(method, args, kwargs, graph.inputs)
        return binding.model_output(binding.run(graph, arguments), kwargs)

    if not isinstance(graph, Model) or DecoderSpec.of(graph) is None:
        return proxy_module(lambda: cls(config), {"forward": forward})
    step, images = DecoderStep(graph, components.get(ENCODER)), None
    if VISION in components:
        images = ImageTextStep(step, graph, components[EMBEDDING], components[VISION])
    handlers = {"forward": (images or step).forward, "generate": step.generate}
    model = proxy_module(lambda: cls(config), handlers)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if images is not None:
        redirect_methods(model.base_model, {"get_image_features": images.image_features})
    if ENCODER in components:
        redirect_methods(model.get_encoder(), {"forward": step.encode})
    return model


def open_pipeline(
    folder: Path, task: str, open_model: Callable[[Path], Model]
) -> transformers.Pipeline:
    """Build an export's pipeline, on the graphs that `open_model` loads."""
    names = (name for name in (ENCODER, EMBEDDING, VISION) if (folder / name).is_dir())
    components = {name: open_model(folder / name) for name in names}
    return build_pipeline(proxy_model(open_model(folder), task, folder, components), task, folder)


def load_pipeline(
    folder: Path,
    provider: str | None,
    task: str | None,
    threads: int | None,
    trust_remote_code: bool = False,
) -> transformers.Pipeline:
    """Load an export's pipeline, for its own task or for another with the same head."""
    report = read_report(folder)
    refuse_failed(folder, report)
    require_files(folder, report)
    SentenceConfig(folder).require_exported_prompt(report)
    kept = [port.name for port in report.outputs]
    reason = why_no_pipeline(report.task, folder, report.source_outputs, kept)
    if report.task is None or reason is not None:
        older = ", or an earlier release wrote the export" if report.task is None else ""
        raise InputError(
            f"{folder} has no pipeline: {reason}{older}.",
            "Export again, or call the graph itself with export_model.load().",
        )
    task = report.task if task is None else task_named(task)
    wanted, exported = TASKS[task], TASKS[report.task]
    if (wanted.takes, wanted.heads) != (exported.takes, exported.heads):
        raise InputError(
            f"{folder} was exported for {report.task}, and cannot do {task}.",
            f"Export again with --task {task}.",
        )
    if task in (IMAGE_TO_TEXT, IMAGE_TEXT_TO_TEXT):
        task = report.task
    has_remote_code = report.source is not None and report.source.has_remote_code
    if has_remote_code and trust_remote_code is not True:
        raise InputError(
            f"{folder} was made from a checkpoint with code of its own, which its pipeline needs.",
            "If you trust that code, add --trust-remote-code, or trust_remote_code=True in Python. "
            "export_model.load() runs the graph without it.",
        )
    with remote_code.trusting(has_remote_code):
        return open_pipeline(folder, task, lambda path: Model(path, provider, threads=threads))
