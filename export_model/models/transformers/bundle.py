"""A transformers checkpoint with all that it ships with: its graphs, its files and its pipeline."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
import transformers

from export_model import progress
from export_model.data.corpus import separate
from export_model.errors import ExportError, InputError, first_line
from export_model.exporters.patches.layers import notes_on
from export_model.exporters.spec import CaptureSpec, LazyModule
from export_model.exporters.state.preserving import preserved
from export_model.exporters.torch_source import TorchSource
from export_model.folder.layout import ENCODER, portable_json
from export_model.inference.transformers import loading as backend
from export_model.inference.transformers.decoder_step import POSITIONS
from export_model.inference.transformers.sentence_texts import TextSettings
from export_model.inference.transformers.tasks import TASKS, tasks_of
from export_model.kinds import Request
from export_model.models.bundle import ReferenceRun
from export_model.models.checkpoint import open_checkpoint
from export_model.models.family import Family
from export_model.models.transformers import (
    companion_files,
    decoder,
    encoder,
    genai,
    heads,
    preprocessing,
    sentence,
)
from export_model.models.transformers.parity import Rehearsal, fails_by_itself
from export_model.providers.lookup import host
from export_model.providers.provider import Provider
from export_model.report import Example, Report
from export_model.report.notes import add_note
from export_model.runtime.model import Model
from export_model.shapes import input_checks
from export_model.shapes.arrays import Arrays, Sample

_WRITING = [name for name, task in TASKS.items() if task.can_write]
_FEATURES = "feature-extraction"
_BARE = {"input_ids": _FEATURES, "pixel_values": "image-feature-extraction"}
_UNLIMITED = 1 << 20
_MOST_INPUTS_BEFORE_1_32 = 16
"""Of GroupQueryAttention, in onnxruntime."""


def specify(request: Request) -> CaptureSpec:
    """Of the graph at the top of the folder."""
    return TransformersBundle(request).spec


class TransformersBundle:
    task: str | None
    _encoder: Family | None = None
    _genai: genai.GenaiConfig | None = None

    top_level: str | None = "decoder"
    main_component = "decoder"
    _folder: Path
    _parity: Rehearsal | None = None
    _answer = ""

    def __init__(self, request: Request, provider: Provider | None = None) -> None:
        """`provider` is the one that the graphs are built for."""
        self._provider, self._seeds = provider or host(), itertools.count()
        self._request, self._checkpoint = request, open_checkpoint(request)
        checkpoint, self.task = self._checkpoint, request.task
        config = heads.config_of(checkpoint)
        # With the task of another head, the user asks for that head and not for the embedding.
        self._is_sentence_model = self.task in (None, _FEATURES) and sentence.is_sentence_model(
            checkpoint
        )
        self.task = _FEATURES if self._is_sentence_model else self.task
        stated = heads.stated_class(checkpoint, config, self.task is not None)
        if self.task is None and stated.can_generate() and not config.is_encoder_decoder:
            self.task = "text-generation"
        cls = stated
        if self.task is not None and (TASKS[self.task].heads or not _is_encoder(stated, config)):
            cls = heads.class_for(self.task, stated, config, checkpoint.repository.name)
        self.generates_text = self.task in _WRITING and cls.can_generate()
        checkpoint.asked_head = None if cls is stated else request.task
        self._family = (
            self._writing(cls, config) if self.generates_text else self._one_pass(cls, config)
        )
        self.spec = self._specify(self._family, self._encoder is None)
        self.spec.files |= self._files()
        add_note(*notes_on(self.spec.module.get()))
        self.name, self.kind, self.provenance = self.spec.name, self.spec.kind, self.spec.provenance
        self.components = [] if self._encoder is None else [ENCODER]

    def _specify(self, family: Family, takes_samples: bool) -> CaptureSpec:
        request = self._request
        if not takes_samples:  # whole samples are the encoder's, but both draw from the material
            request = dataclasses.replace(request, samples=[separate(request.samples)[1]])
        if encoder.IMAGE_BATCH in family.axes and "batch" in request.shape:
            shape = {encoder.IMAGE_BATCH: request.shape["batch"], **request.shape}
            request = dataclasses.replace(request, shape=shape)
        return family.specify(request)

    def _writing(self, cls: Any, config: Any) -> Family:
        if self._request.static or self._request.shape:
            raise InputError(
                "Generation needs sizes that grow, and --shape or this target fixes them.",
                "Leave out --shape, or choose another --optimize-for.",
            )
        if self.task != "text-generation" and not config.is_encoder_decoder:
            raise InputError(
                f"{cls.__name__} mixes sounds or images into its tokens. Only models with a "
                f"separate encoder can be exported for {self.task}.",
                "Use --task text-generation for its text model alone.",
            )
        decoder.refuse_other_caches(cls, config)
        module = self._checkpoint.on_demand(cls)
        if not config.is_encoder_decoder:
            if {"pixel_values", "input_features"} & set(encoder.accepted_by(cls.forward)):
                self._checkpoint.notes.append(f"Only the text model of {cls.__name__} is exported.")
            return decoder.decoder_only(self._checkpoint, module)
        self._encoder, step = decoder.encoder_and_decoder(self._checkpoint, module)
        return step

    def _one_pass(self, cls: Any, config: Any) -> Family:
        checkpoint, task = self._checkpoint, self.task
        module = checkpoint.on_demand(cls)
        if self._is_sentence_model and (encoder.has_towers(cls) or _is_bart_like(cls, config)):
            raise sentence.unsupported(checkpoint, f"its transformer is a whole {cls.__name__}")
        if task in encoder.TOWERS and encoder.has_towers(cls):
            return encoder.tower(checkpoint, module, task)
        if cls.can_generate() and config.is_encoder_decoder and task in (None, *_BARE.values()):
            writing = [each for each in tasks_of(cls, config) if each in _WRITING]
            more = f" Add --task {writing[0]} for the whole model." if writing else ""
            checkpoint.notes.append(f"Only the encoder of {cls.__name__} is exported.{more}")
            module = LazyModule(lambda: checkpoint.load(cls).get_encoder())
        elif task is None and _was_saved_bare(checkpoint, module.get()):
            bare = type(module.get().base_model)
            checkpoint.notes.append(
                f"The config names {cls.__name__}, but the weights are those of {bare.__name__}. "
                "That is what is exported."
            )
            module = checkpoint.on_demand(bare)
        model = module.get()
        own = tasks_of(type(model), config)
        plain = [each for name, each in _BARE.items() if name in encoder.accepted_by(model.forward)]
        if task is not None and task in _BARE.values() and task not in plain:
            raise InputError(
                f"{cls.__name__} takes no {TASKS[task].takes}, and so cannot do {task}.",
                "Leave out --task.",
            )
        is_bare = encoder.is_bare(model)
        self.task = task or next(iter(own or (plain if is_bare and len(plain) == 1 else [])), None)
        if self._is_sentence_model:
            return encoder.with_sentence_embedding(checkpoint, module)
        return encoder.whole(checkpoint, module)

    def _files(self) -> dict[str, str | bytes]:
        checkpoint = self._checkpoint
        tokenizer = preprocessing.saved_tokenizer(checkpoint.folder)
        if tokenizer is None and "input_ids" in self.spec.example:
            add_note("The checkpoint has no tokenizer, so the folder has none. Copy yours in.")
        is_edited = False
        if tokenizer is not None and self._is_sentence_model:
            settings = TextSettings(checkpoint.folder)
            tokenizer = settings.tokenizer()
            is_edited = bool(settings.of_transformer.get("do_lower_case"))
            add_note(*sentence.notes_on_texts(settings))
        files = companion_files.preprocessing_files(checkpoint.folder, tokenizer, is_edited)
        if self._is_sentence_model or self.task == "text-classification":
            files |= sentence.module_files(checkpoint)
        if self.generates_text:
            model = self.spec.module.get()
            files["generation_config.json"] = companion_files.generation_config(model)
            if self._encoder is None:
                limit = decoder.most_tokens(model.config)
                self._genai = genai.describe(model, tokenizer, self.spec.example, limit)
                add_note(*self._genai.notes)
                files |= self._config_with_positions(model)
        return files

    def _config_with_positions(self, model: Any) -> dict[str, str]:
        if not {"position_ids", "attention_mask"} <= self.spec.example.keys():
            return {}
        if (rule := decoder.default_positions(model)) == "index":
            return {}
        config = json.loads(self.spec.files["config.json"]) | {POSITIONS: rule}
        return {"config.json": portable_json(json.dumps(config))}

    def write_shared_files(self, folder: Path) -> None:
        """The tokenizer and the configs are written with the top-level graph."""
        self._folder = folder

    def weight_bytes(self) -> int:
        return self.spec.module.weight_bytes()

    def open(self, component: str) -> TorchSource:
        if component == ENCODER and self._encoder is not None:
            return TorchSource(self._specify(self._encoder, True), self._request.cache)
        self.spec.graph_files = self._graph_files
        return TorchSource(self.spec, self._request.cache)

    def _graph_files(self, final: ir.Model) -> dict[str, str]:
        cached = (node for node in final.graph if node.op_type == "GroupQueryAttention")
        if any(len(node.inputs) > _MOST_INPUTS_BEFORE_1_32 for node in cached):
            add_note("This graph needs onnxruntime 1.32 or later, also under onnxruntime-genai.")
        return {} if self._genai is None else {genai.FILE: self._genai.text(final, self._provider)}

    def split_component(self, component: str) -> bool:
        return False

    def run_reference(self, calibrating: bool, validating: bool) -> ReferenceRun | None:
        if not validating:
            return None
        progress.stage("Running the PyTorch pipeline")
        self._parity, self._answer = self._rehearse(next(self._seeds)), ""
        if self._parity is None:
            return None
        label = "each step of a generated text"
        return ReferenceRun(label, self._parity.expected, are_logits=True)

    def _rehearse(self, seed: int) -> Rehearsal | None:
        """Run the PyTorch pipeline. If there is none to run, a note says why."""
        folder, spec = self._checkpoint.folder, self.spec
        if (reason := backend.why_no_pipeline(self.task, folder)) is None:
            assert self.task is not None
            model, in_pytorch = spec.module.get(), _InPyTorch(spec)
            most = (
                (decoder.most_tokens(model.config) or _UNLIMITED) if self.generates_text else None
            )
            try:
                with preserved(model):
                    called = model
                    if not self.generates_text:
                        called = backend.model_around(in_pytorch, None, self.task, folder)
                    pipeline = backend.pipeline_around(called, self.task, folder)
                    rehearsal = Rehearsal(pipeline, self.task, most, seed)
                earlier = [x for x in spec.dataset.test if x.label != _REAL]
                spec.dataset.test = earlier + in_pytorch.samples
                return rehearsal
            except _DoesNotFit as error:
                if not (self._request.shape or self._request.static):
                    raise InputError(
                        f"The export would not take what its processor gives: {error}",
                        "Give that size with --shape.",
                    ) from error
                reason = f"its sizes are fixed, and the pipeline gives others ({error})"
            except InputError as error:
                raise InputError(
                    f"The graph cannot follow the model's own pipeline. {error.cause}",
                    "Export the model as FILE.py:FACTORY, with example inputs of your own.",
                ) from error
            except Exception as error:  # pipelines raise errors of any class
                with preserved(model):
                    own = fails_by_itself(model, self.task, folder, most, seed)
                if own is None or repr(own) != repr(error):
                    raise ExportError(
                        f"The check through the pipeline could not run: {type(error).__name__}: "
                        f"{first_line(error)}",
                        "transformers' own pipeline does not fail so. Please report this, with -v.",
                    ) from error
                reason = f"transformers' own pipeline fails too ({first_line(error, 200)})"
        add_note(f"No input went through a whole pipeline: {reason}.")
        return None

    def fill_report(self, report: Report) -> None:
        report.task = self.task
        if self._parity is not None and self._answer:
            report.example = Example(self._parity.description, self._parity.answer, self._answer)

    def run_export(self, open_model: Callable[[Path], Model]) -> Arrays:
        assert self.task is not None and self._parity is not None
        pipeline = backend.assemble(self._folder, self.task, open_model)
        outputs = self._parity.repeat(pipeline)
        self._answer = self._answer or self._parity.answer_of(pipeline)
        return outputs

    def save_example(self, outputs: Arrays) -> None:
        """The example is the text of the first run, which `run_export` has kept."""


_REAL = "the pipeline's input"


class _DoesNotFit(Exception):
    pass


class _InPyTorch:
    """Stands in for the graph, and keeps what it was called with as samples."""

    def __init__(self, spec: CaptureSpec) -> None:
        self._spec, self.inputs = spec, spec.ports
        self.samples: list[Sample] = []

    def __call__(self, inputs: Mapping[str, Any], /) -> Arrays:
        spec = self._spec
        with torch.no_grad():  # first, since what the model refuses is no fault of the graph
            outputs = spec.call(spec.module.get(), dict(inputs))
        try:
            arrays = input_checks.conform(inputs, self.inputs, "The call", spec.axis_rules)
        except InputError as error:
            raise _DoesNotFit(error.cause.rstrip(".")) from error
        self.samples.append(Sample(_REAL, arrays, always_saved=False))
        return {name: tensor.numpy() for name, tensor in outputs.items()}


def _is_encoder(cls: Any, config: Any) -> bool:
    """Whether this class gives features, whole or through its encoder, with no head to take off."""
    has_head = "For" in cls.__name__ or tasks_of(cls, config)
    return bool(config.is_encoder_decoder and cls.can_generate()) or not has_head


def _is_bart_like(cls: Any, config: Any) -> bool:
    """Whether we would take its encoder, and sentence-transformers pools its decoder's states."""
    is_whole = config.is_encoder_decoder and cls.can_generate()
    return bool(is_whole and type(config) not in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING)


def _was_saved_bare(checkpoint: Any, model: Any) -> bool:
    """sentence-transformers saves a model without its head, under the config of the whole."""
    prefix = f"{model.base_model_prefix}."
    if encoder.is_bare(model) or not checkpoint.missing:
        return False
    return not any(name.startswith(prefix) for name in (*checkpoint.saved, *checkpoint.missing))
