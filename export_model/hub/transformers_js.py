"""What transformers.js can run. An export that it cannot run is not packaged."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx_ir as ir
import tokenizers

from export_model.errors import InputError
from export_model.folder.layout import ENCODER
from export_model.graph import ops
from export_model.graph import query as q
from export_model.hub import configs, hybrids, sentence_transformers, vision_language
from export_model.hub import transformers_js_names as names
from export_model.hub.exports import Export
from export_model.hub.merged_decoder import ENCODER_MASK, ENCODER_OUTPUT, STATES, USE_CACHE
from export_model.runtime.text import tokenizer
from export_model.shapes.decoder import EMBEDS, LOGITS, PAST, PRESENT, is_state
from export_model.shapes.vision_language import GRID
from export_model.targets.lookup import target_named
from export_model.tasks import (
    IMAGE_FEATURES,
    IMAGE_TEXT_TO_TEXT,
    SENTENCE_EMBEDDING,
    TASKS,
    TEXT_FEATURES,
    TEXT_GENERATION,
)

TITLE = f"transformers.js {names.VERSION}"
_ONNXRUNTIME = "its onnxruntime for Node.js, 1.30,"
_IR_VERSION, _OPSET = 13, 26
_CONTRIB_OPS = ops.contrib(
    "Attention BiasGelu DynamicQuantizeLSTM DynamicQuantizeMatMul FastGelu FusedConv FusedGemm "
    "FusedMatMul GatherBlockQuantized Gelu GroupQueryAttention MatMulIntegerToFloat MatMulNBits "
    "CausalConvWithState LinearAttention "
    "MultiHeadAttention QuickGelu RotaryEmbedding SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization"
)
"""Those that our passes may emit, and that its onnxruntime has a CPU kernel for."""

SPEECH, SEQ2SEQ = "automatic-speech-recognition", "text2text-generation"
_PAIR_TASKS = ("text-classification", "zero-shot-classification", "question-answering")
_OUTPUTS = {
    **dict.fromkeys((TEXT_FEATURES, IMAGE_FEATURES), (ENCODER_OUTPUT,)),
    **dict.fromkeys((*_PAIR_TASKS, "token-classification", "fill-mask"), (LOGITS,)),
    **dict.fromkeys(
        ("image-classification", TEXT_GENERATION, IMAGE_TEXT_TO_TEXT, SPEECH), (LOGITS,)
    ),
    "question-answering": ("start_logits", "end_logits"),
}
"""The tasks that can be packaged, each with the outputs that the clients read."""
_INPUTS = {
    "text": ("input_ids", "attention_mask", "token_type_ids"),
    "image": ("pixel_values",),
    "audio": ("input_features",),
}
_DECODER_INPUTS = ("input_ids", "attention_mask", "position_ids", ENCODER_MASK, STATES, USE_CACHE)
_GRIDS = (GRID, vision_language.OLDER_GRID)
_AS_IT_IS = "The export itself still works with load() and onnxruntime."
Obstacle = tuple[str, str]
"""A reason, and its remedy."""


def pipeline_task(export: Export) -> str:
    """Return the name that transformers.js has for the export's task."""
    return SEQ2SEQ if export.task == TEXT_GENERATION and export.has_encoder else export.task


def needs_own_truncation(export: Export) -> bool:
    """Tell whether the model needs a long text's last tokens, which transformers.js drops."""
    keeps_end = export.read_json(tokenizer.CONFIG).get("truncation_side") == "left"
    return keeps_end or sentence_transformers.pools_last_token(export)


def require_model(export: Export) -> None:
    """Refuse a task, an architecture or a preprocessor that it cannot run."""
    if (what := _without_layout(export)) is not None:
        raise InputError(
            f"{export.folder} is for {what}, which cannot be packaged.",
            f"These tasks can: {', '.join(_OUTPUTS)} (from a spectrogram, with a decoder). "
            f"{_AS_IT_IS}",
        )
    _refuse(export, _model_obstacles(export))
    if TASKS[export.task].needs_tokenizer:
        _refuse(export, _tokenizer_obstacles(export))


def _without_layout(export: Export) -> str | None:
    """Name the export's job if `package` has no file layout for that, whatever the client has."""
    report = export.report
    if export.task not in _OUTPUTS:
        return export.task
    if export.task == SPEECH and not export.has_encoder:
        return "speech recognition with CTC"
    if export.task == SPEECH and report.components[ENCODER].inputs[0].name == "input_values":
        return "speech recognition from a waveform"
    outputs = report.source_outputs or [port.name for port in report.outputs]
    is_half = {"text_embeds", "image_embeds"} & set(outputs) and ENCODER_OUTPUT not in outputs
    return "the embeddings of a dual encoder" if is_half else None


def require_graphs(export: Export, graphs: Mapping[str, ir.Model]) -> None:
    """Refuse a graph that it cannot open or call. An encoder is the first of `graphs`."""
    for index, model in enumerate(graphs.values()):
        is_decoder = TASKS[export.task].can_generate and index == len(graphs) - 1
        known = _DECODER_INPUTS if is_decoder else _INPUTS[TASKS[export.task].takes]
        if export.has_vision:
            known = (*known, vision_language.PIXEL_MASK, *_GRIDS, "input_ids", EMBEDS)
        _refuse(export, _op_obstacles(model))
        _refuse(export, _port_obstacles(model, (*known, *hybrids.client_names(export).values())))


def _refuse(export: Export, obstacles: Iterator[Obstacle]) -> None:
    if (obstacle := next(obstacles, None)) is not None:
        reason, remedy = obstacle
        raise InputError(f"{TITLE} cannot run {export.folder}: {reason}.", remedy)


def _model_obstacles(export: Export) -> Iterator[Obstacle]:
    report, task, takes = export.report, pipeline_task(export), TASKS[export.task].takes
    if not target_named(report.optimize_for).can_be_packaged:
        remedy = "Export again without --optimize-for, or for cpu or webgpu."
        yield f"it is built for {report.optimize_for}", remedy
    config, model_type = export.config, export.model_type
    if export.has_vision:
        yield from ((reason, _AS_IT_IS) for reason in vision_language.obstacles(export))
    if task in names.MODEL_TYPES and model_type not in names.MODEL_TYPES[task].split():
        yield f"it has no {task} model of the type '{model_type}'", _AS_IT_IS
    if task not in names.MODEL_TYPES and model_type in names.SEVERAL_GRAPHS.split():
        yield f"for a model of the type '{model_type}', it needs more than one graph", _AS_IT_IS
    if task == TEXT_GENERATION and config.get("multi_query"):
        yield "it expects a multi-query model's keys and values in one tensor", _AS_IT_IS
    if (reason := hybrids.why_unsupported(export)) is not None:
        yield reason, _AS_IT_IS
    for output in (*_OUTPUTS[export.task], *[SENTENCE_EMBEDDING] * export.is_sentence_model):
        if output not in (port.name for port in report.outputs):
            remedy = "Export again without --outputs." if report.source_outputs else _AS_IT_IS
            yield f"it reads the output '{output}', which the graph does not have", remedy
    sentence = export.sentence_config
    if sentence.transformer_config.get("processing_kwargs") or sentence.uses_chat_template:
        yield "it does not apply a sentence model's chat template or processing_kwargs", _AS_IT_IS
    if takes != "text":
        if not any(name.endswith("processor_config.json") for name in report.files):
            yield "there is no processor", "Save a processor with the model, and export again."
        processor = configs.processor_config(export)
        name = processor.get("image_processor_type") or processor.get("feature_extractor_type")
        if name not in names.PROCESSORS.split():
            yield f"it has no {name}", _AS_IT_IS
        for setting in filter(processor.get, ("rescale_offset", "do_pan_and_scan")):
            yield f"it ignores the processor's {setting}", _AS_IT_IS


def _tokenizer_obstacles(export: Export) -> Iterator[Obstacle]:
    if tokenizer.CONFIG not in export.report.files:
        yield "there is no tokenizer", "Save a tokenizer with the model, and export again."
    name = configs.tokenizer_config(export).get("tokenizer_class", "").removesuffix("Fast")
    if tokenizer.FILE not in export.report.files:
        yield f"it needs a {tokenizer.FILE}, and {name} has no such form", _AS_IT_IS
    has_types = any(port.name == "token_type_ids" for port in export.report.inputs)
    if has_types and name not in names.TOKEN_TYPE_TOKENIZERS.split():
        backend = tokenizers.Tokenizer.from_file(str(export.folder / tokenizer.FILE))
        if any(backend.encode("a", "a" if export.task in _PAIR_TASKS else None).type_ids):
            yield (
                f"with a {name}, it would give the model zeros as token_type_ids",
                "Save the model's tokenizer in its own class, such as BertTokenizer, and export "
                "again.",
            )


def _op_obstacles(model: ir.Model) -> Iterator[Obstacle]:
    if model.ir_version > _IR_VERSION:
        yield f"{_ONNXRUNTIME} reads IR versions up to {_IR_VERSION}", "Export again."
    if model.opset_imports.get("", 0) > _OPSET:
        yield f"{_ONNXRUNTIME} has opsets up to {_OPSET}", "Export again without --opset."
    for node in model.graph.all_nodes():
        if node.domain and q.kind(node) not in _CONTRIB_OPS:
            remedy = "Export again without --optimize-for."
            yield f"{_ONNXRUNTIME} has no CPU kernel for {q.kind(node)}", remedy
        if any(value.dtype == ir.DataType.DOUBLE for value in node.outputs):
            yield f"a browser's onnxruntime has no float64, which {node.name} uses", _AS_IT_IS


def _port_obstacles(model: ir.Model, known_inputs: tuple[str, ...]) -> Iterator[Obstacle]:
    for value in model.graph.inputs:
        name, dims = q.name_of(value), q.dims(value) or []
        if name not in known_inputs and not is_state(name):
            yield f"it has no value for the input '{name}'", _AS_IT_IS
        free_axes = dims[: 2 if name == "input_ids" else 1]
        if name in (USE_CACHE, *_GRIDS) or (name == "position_ids" and len(dims) == 3):
            free_axes = []
        if any(isinstance(dim, int) for dim in free_axes):
            yield f"the shape of '{name}' is fixed, as {dims}", "Export again without --shape."
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.dtype == q.FLOAT16 and not q.name_of(value).startswith((PAST, PRESENT)):
            reason = f"its pipelines work in float32, and '{value.name}' is float16"
            yield reason, "Export again without --fp16-io."
