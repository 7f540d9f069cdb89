"""The files with which onnxruntime-genai runs a vision-language export, if it can.

It has its own image processors, prompt expansion and positions, for a fixed list of model types.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
from PIL.Image import Resampling
from transformers import PreTrainedModel, ProcessorMixin

from export_model import progress
from export_model.folder.layout import EMBEDDING, GENAI_PREFIX, MODEL, VISION
from export_model.graph import query as q
from export_model.graph.files import external_tensors, load_graph, serialize
from export_model.graph.fingerprint import record_fingerprint
from export_model.models.transformers import genai
from export_model.models.transformers.vision_language.genai_parity import DECODER, GenaiParity
from export_model.passes import packed_embeddings
from export_model.passes.packed_embeddings import Packing
from export_model.providers.provider import Provider
from export_model.report import Report
from export_model.report.notes import add_note
from export_model.shapes.arrays import Arrays
from export_model.shapes.decoder import EMBEDS
from export_model.shapes.vision_language import FEATURES, GRID, PIXELS

_PROCESSOR_FILE = f"{GENAI_PREFIX}processor.json"
_INTERPOLATIONS = {
    Resampling.BILINEAR: "LINEAR",
    Resampling.BICUBIC: "CUBIC",
    Resampling.LANCZOS: "LANCZOS",
}
_GEMMA3_IMAGE_TOKENS = 256
_SUBFOLDERS = {VISION: VISION, EMBEDDING: EMBEDDING, DECODER: ""}
_FIRST_PROMPT_ONLY = "images in a generator's first prompt only. Start a new one on the whole chat"
"""genai runs no vision graph for a later prompt, and would answer as if it had seen the image."""
_Steps = dict[str, dict[str, Any]]
"""The operations of onnxruntime-extensions that follow the decoding of an image, with settings."""


def _scaling(images: Any) -> _Steps:
    mean, std = (list(map(float, values)) for values in (images.image_mean, images.image_std))
    rescale = {"rescale_factor": float(images.rescale_factor)}
    return {"Rescale": rescale, "Normalize": {"mean": mean, "std": std}}


def _qwen_steps(images: Any) -> _Steps:
    patches = {"patch_size": images.patch_size, "merge_size": images.merge_size}
    limits = {"min_pixels": images.size["shortest_edge"], "max_pixels": images.size["longest_edge"]}
    resize = {"smart_resize": 1, "interpolation": _INTERPOLATIONS[images.resample]}
    steps = {"Resize": resize | limits | patches} | _scaling(images)
    return steps | {"PatchImage": patches | {"temporal_patch_size": images.temporal_patch_size}}


def _gemma3_steps(images: Any) -> _Steps:
    resize = {side: images.size[side] for side in ("height", "width")}
    resize["interpolation"] = _INTERPOLATIONS[images.resample]
    return {"Resize": resize} | _scaling(images) | {"Permute3D": {"dims": [2, 0, 1]}}


def _gemma4_steps(images: Any) -> _Steps:
    names = ("patch_size", "max_soft_tokens", "pooling_kernel_size")
    return {"Gemma4ImageTransform": {name: getattr(images, name) for name in names}}


class _Processor(NamedTuple):
    """One of genai's processors, and what it takes for granted."""

    image_processor: str
    settings: Mapping[str, object]
    """Those of transformers' image processor that cannot be configured."""
    tokens: tuple[str, str, str]
    """Before an image, in it, and after it."""
    steps: Callable[[Any], _Steps]
    inputs: dict[str, str]
    """For each of its results, the vision graph's input."""
    difference: str = ""
    """What it is known to do otherwise than transformers."""


_USUAL = {"do_resize": True, "do_rescale": True, "do_normalize": True}
_QWEN = _Processor(
    "Qwen2VLImageProcessor",
    _USUAL,
    ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    _qwen_steps,
    {PIXELS: PIXELS, GRID: GRID},
    " It rounds a side up that lies halfway between two sizes, where transformers may round down.",
)
_GEMMA3 = _Processor(
    "Gemma3ImageProcessor",
    _USUAL | {"do_pan_and_scan": False},
    ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    _gemma3_steps,
    {PIXELS: PIXELS},
)
_GEMMA4 = _Processor(
    "Gemma4ImageProcessor",
    _USUAL | {"do_normalize": False, "resample": Resampling.BICUBIC, "rescale_factor": 1 / 255},
    ("<|image>", "<|image|>", "<image|>"),
    _gemma4_steps,
    {PIXELS: PIXELS, "pixel_position_ids": "image_position_ids"},
    " It puts two line breaks before and after each image, which transformers does not.",
)
_TYPES = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), ("qwen2_5_vl", _QWEN)),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), ("qwen3_vl", _QWEN)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), ("qwen3_5", _QWEN)),
    "gemma3": ("gemma3", _GEMMA3),
    "gemma4": ("gemma4", _GEMMA4),
}
"""For each type in transformers, genai's name for it, and its processor."""
_NOT_CONFIGURED = ("lfm2_vl", "mistral3", "phi4_multimodal")
"""genai has processors for these too."""


class GenaiFiles(NamedTuple):
    """What is known before the graphs are built."""

    config: dict[str, Any]
    processor: _Processor
    steps: _Steps

    @classmethod
    def plan(
        cls, model: PreTrainedModel, processor: ProcessorMixin, example: Arrays
    ) -> GenaiFiles | None:
        """Describe a model, or return None with a note if genai cannot run it as PyTorch does."""
        if (obstacle := _obstacle(model.config.model_type, processor)) is not None:
            _add_refusal(obstacle)
            return None
        config = genai.config_for(model, processor.tokenizer, example)
        if config is None:
            return None
        name, own = _TYPES[model.config.model_type]
        vision = {"config_filename": _PROCESSOR_FILE, "inputs": own.inputs}
        vision["outputs"] = {FEATURES: FEATURES}
        embedding = {"inputs": {x: x for x in ("input_ids", FEATURES)}, "outputs": {EMBEDS: EMBEDS}}
        section: dict[str, Any] = {"type": name, "vision": vision, "embedding": embedding}
        section["image_token_id"] = model.config.image_token_id
        if own is _QWEN:
            for key in ("video_token_id", "vision_start_token_id"):
                section[key] = getattr(model.config, key)
            for key in ("patch_size", "spatial_merge_size"):
                vision[key] = getattr(model.config.vision_config, key)
        if own is _GEMMA4:  # by default, it would look for an audio tower
            section["speech"] = {"config_filename": ""}
        config["model"] |= section
        return cls(config, own, own.steps(processor.image_processor))

    def write(self, folder: Path, provider: Provider, report: Report) -> None:
        """Add genai's own graphs and its configs to a finished export."""
        graphs = {name: load_graph(folder / x / MODEL) for name, x in _SUBFOLDERS.items()}
        if not external_tensors(graphs[DECODER]):
            obstacle = "it needs graphs of its own, and --single-file cannot share weights"
            _add_refusal(obstacle, "Export without that option.")
            return
        config = json.loads(genai.to_json(self.config, graphs[DECODER], provider))
        section, packing = config["model"], Packing.of(graphs[DECODER])
        paths = self._write_graphs(folder, graphs, packing)
        if report.passed and not self._keep_if_right(folder, report, paths, packing):
            return
        for name, path in paths.items():
            section[name]["filename"] = path
        section["decoder"]["hidden_size"] = packing.width
        for packed in {*packing.shapes, packing.token_types} - {EMBEDS}:
            section["decoder"]["inputs"].pop(packed, None)
        steps = {"DecodeImage": {"color_space": "RGB"}} | self.steps
        transforms = [{"operation": {"name": x, "type": x, "attrs": steps[x]}} for x in steps]
        processor = {"processor": {"name": section["type"], "transforms": transforms}}
        for name, content in ((genai.FILE, config), (_PROCESSOR_FILE, processor)):
            (folder / name).write_bytes((json.dumps(content, indent=2) + "\n").encode())
        add_note(
            "onnxruntime-genai reads and resizes images with its own code, which validation does "
            f"not run.{self.processor.difference} Give it upright RGB images, one prompt at a time."
        )

    @property
    def _is_batched(self) -> bool:
        """Whether genai gives the vision graph all images at once, and not each in turn."""
        return self.processor is _GEMMA3

    def _write_graphs(
        self, folder: Path, graphs: dict[str, ir.Model], packing: Packing
    ) -> dict[str, str]:
        """Edit and save the graphs, and return their files' names."""
        self._pack(graphs, packing)
        paths = {name: f"{GENAI_PREFIX}{name}.onnx" for name in graphs}
        for name, graph in graphs.items():
            _refer_from_above(graph, Path(_SUBFOLDERS[name]))
            record_fingerprint(graph, folder)
            (folder / paths[name]).write_bytes(serialize(graph))
        return paths

    def _keep_if_right(
        self, folder: Path, report: Report, paths: dict[str, str], packing: Packing
    ) -> bool:
        """Compare the edited graphs with the validated ones, and delete all if one differs."""
        progress.stage("Checking the graphs for onnxruntime-genai")
        parity = GenaiParity(packing, self.config["model"]["image_token_id"], self._is_batched)
        fault = parity.first_fault(folder, report, paths)
        if fault is not None:
            for path in paths.values():
                (folder / path).unlink()
            obstacle = f"its own graphs were left out, since {fault}"
            _add_refusal(obstacle, "Please report this bug.")
        return fault is None

    def _pack(self, graphs: dict[str, ir.Model], packing: Packing) -> None:
        is_batched = self._is_batched
        packed_embeddings.pack_features(graphs[VISION], packing)
        if is_batched:
            packed_embeddings.take_batches(graphs[VISION], ["images"])
        image_token_id = self.config["model"]["image_token_id"]
        packed_embeddings.pack_embeddings(graphs[EMBEDDING], packing, image_token_id, is_batched)
        packed_embeddings.require_features(
            graphs[EMBEDDING], packing, image_token_id, _FIRST_PROMPT_ONLY
        )
        packed_embeddings.unpack_embeddings(graphs[DECODER], packing)


def _obstacle(model_type: str, processor: ProcessorMixin) -> str | None:
    """Return why genai would not give this model what its own processor does."""
    if model_type in _NOT_CONFIGURED:
        return f"an export does not configure its image processor for the type '{model_type}'"
    if model_type not in _TYPES:
        return f"it has no image processor for the type '{model_type}'"
    own, images = _TYPES[model_type][1], processor.image_processor
    if not type(images).__name__.startswith(own.image_processor):
        return f"it has no {type(images).__name__}"
    for name, value in own.settings.items():
        if (getattr(images, name) or False) != value:
            return f"its image processor cannot have {name} set to {getattr(images, name)}"
    if images.resample not in _INTERPOLATIONS:
        return f"its image processor cannot have resample set to {images.resample}"
    if not processor.tokenizer.get_added_vocab().keys() >= set(own.tokens):
        return f"it marks an image with the tokens {' '.join(own.tokens)}"
    if own is _GEMMA3 and processor.image_seq_length != _GEMMA3_IMAGE_TOKENS:
        return f"it gives every image {_GEMMA3_IMAGE_TOKENS} tokens"
    return None


def _add_refusal(
    obstacle: str, remedy: str = "An export with --task text-generation has one."
) -> None:
    add_note(
        f"onnxruntime-genai cannot run this folder, which has no {genai.FILE}: {obstacle}. {remedy}"
    )


def _refer_from_above(model: ir.Model, subfolder: Path) -> None:
    """Make a graph from `subfolder` find its weights when it is saved in the export's folder."""
    for value in q.all_values(model):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            location = (subfolder / tensor.location).as_posix()
            place = location, tensor.offset, tensor.length, tensor.dtype
            value.const_value = ir.ExternalTensor(*place, shape=tensor.shape, name=q.name_of(value))
