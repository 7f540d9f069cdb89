"""Loading the PyTorch model that an export was made from, without tracing it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping

import numpy as np
import torch

from export_model.data.dataset import Dataset
from export_model.exporters.spec import CaptureSpec
from export_model.exporters.state.preserving import preserved
from export_model.exporters.torch_source import TorchSource
from export_model.folder.layout import ENCODER
from export_model.inference.tensors import as_tensors
from export_model.kinds import TRANSFORMERS, Request
from export_model.models import lookup
from export_model.models.custom import user_module
from export_model.models.family import Family
from export_model.models.opening import open_checkpoint
from export_model.shapes.arrays import Arrays
from export_model.validation.reference import ReferenceModel

_MOST_NEW_TOKENS = 224


def reopen_checkpoint(request: Request, saved_inputs: Arrays) -> ReferenceModel:
    """Load a library's model. `saved_inputs` is a sample that the export takes."""
    if request.kind == TRANSFORMERS:
        return _reopen_transformers(request)
    # As for a pipeline's component, the sample decides the sizes and the optional inputs.
    request = dataclasses.replace(request, samples=[saved_inputs], in_pipeline=True)
    spec = lookup.specify(request)
    source = TorchSource(spec)
    reference = ReferenceModel({"": source.reference}, source.release, spec.sha256)
    if request.kind == "diffusers-text-encoder":
        from export_model.models.diffusers.text_encoder import tokenizer_folder

        reference.processor_folder = tokenizer_folder(open_checkpoint(request, "text_encoder"))
    return reference


def _reopen_transformers(request: Request) -> ReferenceModel:
    from export_model.models.transformers.selection import select

    selection = select(request)
    family, checkpoint = selection.family, selection.family.checkpoint

    def source_of(part: Family) -> TorchSource:
        dataset = Dataset([], [], {})
        return TorchSource(CaptureSpec("", request.kind, part.module, part.call, {}, {}, dataset))

    family.module.get()
    graphs = {"": source_of(family).reference}
    reference = ReferenceModel(graphs, family.module.release, checkpoint.sha256, checkpoint.folder)
    if selection.encoder is not None:
        graphs[ENCODER] = source_of(selection.encoder).reference
        reference.generate = lambda inputs: _generate(family, inputs)
    return reference


def _generate(decoder: Family, inputs: Arrays) -> np.ndarray:
    """Generate greedily. The last token is left out, since the decoder never reads it."""
    model, limit = decoder.module.get(), decoder.axes["sequence"].limit or 2 * _MOST_NEW_TOKENS
    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    with torch.no_grad(), preserved(model):
        result = model.generate(
            **as_tensors(inputs),
            **greedy,
            max_new_tokens=min(_MOST_NEW_TOKENS, limit // 2),
            return_dict_in_generate=True,  # or Whisper leaves out its prompt
        )
    return result["sequences"][:, :-1].numpy()


def reopen_users_model(
    model: object,
    saved_inputs: Arrays,
    outputs: Collection[str],
    is_random: bool,
    undo: contextlib.ExitStack,
) -> ReferenceModel:
    """Load the user's own model. `undo` gets the steps that leave a module as it was.

    `model` is a request for a file, what a factory returns, or a module alone. That is called with
    one tensor for each of the export's inputs.
    """
    if isinstance(model, Request):
        spec = lookup.specify(model)
    else:
        parts = model if isinstance(model, tuple) else (model,)
        module, given, shapes = (*parts, None, None)[:3]
        given = tuple(as_tensors(saved_inputs).values()) if given is None else given
        args, kwargs = ((), given) if isinstance(given, Mapping) else (given, {})
        spec = user_module.specify(module, args, kwargs, shapes, Request("module"), None, undo)
    source = TorchSource(spec)
    source.is_random = is_random
    if not source.reference(spec.dataset.test[0]).keys() >= set(outputs):
        source.trace()  # that shows which of the numbers in its result are outputs
    graphs = {"": source.reference}
    return ReferenceModel(
        graphs,
        source.release,
        capture=lambda: source.capture().model,
        with_rounding=source.reference_with_rounding,
    )
