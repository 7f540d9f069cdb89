"""A transformers model as a bundle: its graph, those that run before it, and its pipeline."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from export_model.data.corpus import Corpus, extract_corpus
from export_model.errors import ExportError, InputError
from export_model.exporters.patches.layers import patch_notes
from export_model.exporters.spec import CaptureSpec
from export_model.exporters.torch_source import TorchSource
from export_model.folder.layout import ENCODER, VISION
from export_model.inference.transformers.loading import open_pipeline
from export_model.inference.transformers.multimodal_processor import load_processor
from export_model.kinds import Request
from export_model.models.bundle import ReferenceRun
from export_model.models.transformers import companion_files, parity
from export_model.models.transformers.encoder import IMAGE_BATCH
from export_model.models.transformers.selection import Selection, select
from export_model.models.transformers.vision_language.genai import GenaiFiles
from export_model.models.transformers.vision_language.parts import TEXT_ONLY_REMEDY
from export_model.providers.lookup import host
from export_model.providers.provider import Provider
from export_model.report import Example, Report
from export_model.report.notes import add_note
from export_model.runtime.model import Model
from export_model.shapes.arrays import Arrays


def specify(request: Request) -> CaptureSpec:
    """Return the spec of the graph at the top of the folder."""
    return load_bundle(request, host()).spec


def load_bundle(
    request: Request, provider: Provider, outputs: Sequence[str] = ()
) -> TransformersBundle:
    """Load a checkpoint, to export it as graphs that are built for `provider`.

    With `outputs`, the graph keeps only those.
    """
    selection = select(request)
    if outputs and selection.generates_text:
        raise InputError(
            "--outputs does not apply to a model that generates text: it needs its logits and all "
            "of its cache to go on to the next token.",
            "Drop it. For the hidden states, use --task feature-extraction.",
        )
    if outputs and selection.is_sentence_model and "last_hidden_state" not in outputs:
        add_note(
            "The graph has no 'last_hidden_state', which sentence-transformers and the pipeline "
            "of transformers.js need."
        )
    samples, shape = request.samples, request.shape
    if selection.encoder is not None:  # the user's tensors are the encoder's, but both use a corpus
        samples = [extract_corpus(samples)[1]]
    if selection.before_decoder and (extract_corpus(samples)[0] or request.calibration):
        raise InputError(
            "Tensors cannot be given to a vision-language model, whose graphs each take others.",
            "Give --inputs images, texts, or both.",
        )
    if IMAGE_BATCH in selection.family.axes and "batch" in shape:
        shape = {IMAGE_BATCH: shape["batch"], **shape}
    spec = selection.family.specify(dataclasses.replace(request, samples=samples, shape=shape))
    companion_files.add_to(spec, selection, provider)
    add_note(*patch_notes(spec.module.get()))
    return TransformersBundle(request, selection, spec, provider, outputs)


class TransformersBundle:
    """Implements `Bundle`. Its end-to-end check is one real input through the task's pipeline."""

    top_level: str | None = "decoder"
    main_component = "decoder"

    def __init__(
        self,
        request: Request,
        selection: Selection,
        spec: CaptureSpec,
        provider: Provider,
        outputs: Sequence[str],
    ) -> None:
        self._request, self._selection, self.spec = request, selection, spec
        self._provider, self._outputs = provider, outputs
        self._genai: GenaiFiles | None = None
        if selection.before_decoder:
            processor = load_processor(selection.family.checkpoint.folder)
            self._genai = GenaiFiles.plan(spec.module.get(), processor, spec.example)
        self.name, self.kind, self.provenance = spec.name, spec.kind, spec.provenance
        self.components = [ENCODER] if selection.encoder else list(selection.before_decoder)
        self.generates_text = selection.generates_text
        self._seeds, self._folder = itertools.count(), Path()
        self._check: parity.ParityCheck | None = None
        self._example: Example | None = None

    def write_shared_files(self, folder: Path) -> None:
        """Keep the folder. The tokenizer and the configs are written with the top-level graph."""
        self._folder = folder

    def weight_bytes(self) -> int:
        return self.spec.module.weight_bytes()

    def stored_weight_bytes(self) -> int:
        return self.spec.module.stored_weight_bytes()

    def run_reference(self, calibrating: bool, validating: bool) -> ReferenceRun | None:
        if not validating:
            return None
        has_fixed_sizes = bool(self._request.shape or self._request.static)
        seed = next(self._seeds)
        check = parity.run_reference(
            self._selection,
            self.spec,
            self._outputs,
            has_fixed_sizes,
            seed,
            flips_ties=not calibrating,
        )
        self._check, self._example = check, None
        if check is None:
            return None
        expected = check.logits(check.outputs)
        return ReferenceRun(
            "each step of a generated text", expected, True, check.with_ties_flipped
        )

    def open(self, component: str) -> TorchSource:
        request, families = self._request, {ENCODER: self._selection.encoder}
        if component in self._selection.before_decoder:
            families = dict(self._selection.before_decoder)
            images = extract_corpus(request.samples)[1].images if component == VISION else ()
            request = dataclasses.replace(request, samples=[Corpus(images=images)])
        family = families.get(component)
        spec = self.spec if family is None else family.specify(request)
        source = TorchSource(spec, request.cache, self._outputs)
        if component == VISION:
            try:
                source.trace()
            except ExportError as error:  # its own remedy is for the user's code
                cause = f"The model's vision tower cannot be made into one graph. {error.cause}"
                raise InputError(cause, TEXT_ONLY_REMEDY) from error
        return source

    def split_component(self, component: str) -> bool:
        return False

    def write_derived_files(self, report: Report) -> None:
        if self._genai is not None:
            self._genai.write(self._folder, self._provider, report)

    def fill_report(self, report: Report) -> None:
        report.task, report.example = self._selection.task, self._example

    def run_export(self, open_model: Callable[[Path], Model]) -> Arrays:
        assert self._check is not None
        call = self._check.call
        self._example = self._example or Example(call.description, self._check.answer, "")
        pipeline = open_pipeline(self._folder, call.task, open_model)
        outputs = self._check.run_teacher_forced(pipeline)
        if not self._example.exported:
            self._example.exported, self._example.difference = self._check.run_freely(pipeline)
        return outputs

    def save_example(self, outputs: Arrays, runtime: str) -> None:
        """The example is from the first `run_export`, which also ran without teacher forcing."""
        assert self._example is not None
        self._example.runtime = self._example.runtime or runtime
