"""Merging a PEFT adapter into a transformers model. peft builds its layers, and merges most.

The reference is the merged model too. So each merged layer is compared with the unmerged one here.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers.pytorch_utils import Conv1D

from export_model.errors import InputError, first_line
from export_model.exporters.mapped_weights import MappedWeight, as_plain, computed_weight
from export_model.models.checkpoints.adapter import PREFIX, RUN_UNMERGED, PeftAdapter

_NAME = "to_be_merged"
_REMEDY = "Use the base model that it was trained on, and leave out --task."
_PEFT_ERRORS = (ValueError, RuntimeError, LookupError, AttributeError, TypeError)
_LARGEST_ERROR = 1e-4
"""Of a merged layer's output, as a fraction of its size. Rounding in fp32 stays far below that."""
_PROBED_IDS = 256


def merge_adapter(adapter: PeftAdapter, model: Any) -> None:
    """Merge the adapter into the model's weights, in place."""
    config = _peft_config(adapter)
    tensors = _with_models_prefix(adapter.tensors(), model)
    if (moved := _in_language_model(tensors, model, config)) is not None:
        tensors = moved
        config.target_modules = {x.partition(".lora_A.")[0] for x in tensors if ".lora_A." in x}
    configs = model.config, model.config.get_text_config(decoder=True)
    tying = [each for each in configs if getattr(each, "tie_word_embeddings", False)]
    _resize_embeddings(model, tensors, _trainable_tokens(adapter.settings))
    try:
        config.base_model_name_or_path = None  # or peft warns that it has changed
        with torch.random.fork_rng(devices=[]):
            tuned = peft.get_peft_model(model, config, _NAME).eval()
        _load(adapter, tuned, tensors)
    except InputError:
        raise
    except _PEFT_ERRORS as error:
        how = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error, 200)
        raise _misfit(adapter, model, how) from error
    layers = {name: x for name, x in model.named_modules() if isinstance(x, BaseTunerLayer)}
    with torch.no_grad():
        for layer in layers.values():
            if isinstance(layer, lora.LoraLayer):
                layer.scale_layer(adapter.scale)
        _merge_and_compare(adapter, tuned, model, layers)
    _update_ties(model, tying)
    for table in filter(None, _embeddings(model)):
        if not isinstance(table.weight, MappedWeight) and table.weight[:, 0].isnan().any():
            raise InputError(
                f"{adapter.title} adds tokens, and lacks their weights in the embeddings or head.",
                "Save it with save_embedding_layers=True. If it has those already, train the head "
                "too, with modules_to_save.",
            )
    model.requires_grad_(True).eval()


def _misfit(adapter: PeftAdapter, model: Any, how: str) -> InputError:
    cause = f"{adapter.title} does not fit this {type(model).__name__}: {how.rstrip('.')}."
    return InputError(cause, _REMEDY)


def _peft_config(adapter: PeftAdapter) -> Any:
    """peft would drop a setting that it does not know, with a warning."""
    settings = adapter.settings
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[settings["peft_type"]]
    known = {field.name for field in dataclasses.fields(cls)}
    unknown = sorted(key for key, value in settings.items() if value and key not in known)
    if unknown:
        raise InputError(
            f"{adapter.title} sets {unknown[0]}, which peft {peft.__version__} does not know.",
            "Upgrade peft. If that setting changes no weight, remove it from a copy.",
        )
    settings = {key: value for key, value in settings.items() if key in known}
    if adapter.task is None:  # peft's classes for generation add nothing, and need a head
        settings["task_type"] = None
    try:
        return cls.from_peft_type(**settings | {"inference_mode": True})
    except _PEFT_ERRORS as error:
        cause = f"{adapter.title} has a faulty config: {first_line(error, 200)}"
        raise InputError(cause, "Download or save it again.") from error


def _with_models_prefix(tensors: Mapping[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    """Add or remove the prefix that the names have in a model with a head."""
    prefix = f"{model.base_model_prefix}."
    has_prefix = any(name.startswith(prefix) for name in tensors)
    if model.base_model is model:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    children = dict(model.base_model.named_children()).keys() - dict(model.named_children()).keys()
    if not has_prefix and all(name.partition(".")[0] in children for name in tensors):
        return {prefix + name: tensor for name, tensor in tensors.items()}
    return dict(tensors)


def _in_language_model(
    tensors: Mapping[str, torch.Tensor], model: Any, config: Any
) -> dict[str, torch.Tensor] | None:
    """Rename a LoRA that was trained on a multimodal model's text class. Any other gives None.

    Patterns of ranks and alphas would no longer match, so such a LoRA is left to be refused.
    """
    prefix, decoder = f"{model.base_model_prefix}.", model.get_decoder()
    path = next((name for name, module in model.named_modules() if module is decoder), "")
    is_plain = isinstance(config, peft.LoraConfig) and not (
        config.rank_pattern or config.alpha_pattern or config.target_parameters
    )
    inner = dict(decoder.named_children()).keys() - dict(model.base_model.named_children()).keys()
    starts = tuple(f"{prefix}{child}." for child in inner)
    moved = {x: f"{path}.{x.removeprefix(prefix)}" for x in tensors if x.startswith(starts)}
    if not (is_plain and moved and "text_config" in model.config.sub_configs):
        return None
    return {moved.get(name, name): tensor for name, tensor in tensors.items()}


def _embeddings(model: Any) -> tuple[Any, Any]:
    """Return the table of tokens and the head that predicts them, where the model has those."""
    try:
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        return None, None
    if not isinstance(table, torch.nn.Embedding):
        return None, None
    return table, head if isinstance(head, torch.nn.Linear) else None


def _trainable_tokens(settings: Mapping[str, Any]) -> list[int]:
    """Return the ids for which the adapter has whole rows of its own."""
    given = settings.get("trainable_token_indices") or settings.get("token_indices") or []
    lists = given.values() if isinstance(given, dict) else [given]
    return [x for ids in lists if isinstance(ids, list) for x in ids if isinstance(x, int)]


def _resize_embeddings(model: Any, tensors: Mapping[str, torch.Tensor], tokens: list[int]) -> None:
    """Give the model the adapter's number of tokens. New rows are NaN until it fills them.

    Without a saved table, that follows from the trainable `tokens` beyond the model's own.
    """
    table = _embeddings(model)[0]
    if table is None:
        return
    before = len(table.weight)
    paths = [name for name, x in model.named_modules(remove_duplicate=False) if x is table]
    endings = ("weight", "base_layer.weight", "token_adapter.base_layer.weight")
    names = [f"{path}.{ending}" for path in paths for ending in endings]
    count = next((len(tensors[name]) for name in names if name in tensors), None)
    count = count or max(before, max(tokens, default=0) + 1)
    if count == before:
        return
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(count, mean_resizing=False)
    for layer in filter(None, _embeddings(model)):
        layer.weight.data[before:] = torch.nan


def _load(adapter: PeftAdapter, tuned: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    """Load the adapter's tensors, and refuse any that peft would skip or leave random."""
    model = tuned.get_base_model()
    # With added tokens, peft saves an embedding in `modules_to_save` under a second name too.
    copies = {
        x
        for x in tensors
        if ".modules_to_save." in x and x.replace(".modules_to_save.", ".") in tensors
    }
    copies |= _tied_token_copies(model, tensors)
    state = {PREFIX + name: tensor for name, tensor in tensors.items() if name not in copies}
    try:
        result = peft.set_peft_model_state_dict(tuned, state, _NAME)
    except RuntimeError as error:
        name = str(error).partition("size mismatch for ")[2].partition(":")[0]
        if not name:
            raise
        raise _misfit(adapter, model, f"'{_shown(name)}' has another shape") from error
    parameters, missing = dict(tuned.named_parameters(remove_duplicate=False)), result.missing_keys
    loaded = {id(parameters[name]) for name in parameters.keys() - missing}
    unset = [
        x for x in missing if _NAME in x and x in parameters and id(parameters[x]) not in loaded
    ]
    if result.unexpected_keys:
        raise _misfit(adapter, model, f"'{_shown(min(result.unexpected_keys))}' matches no layer")
    if unset:
        raise _misfit(adapter, model, f"it lacks '{_shown(min(unset))}'")


def _tied_token_copies(model: Any, tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """Name a tied head's copy of the trainable tokens, which peft saves and does not load."""
    copies, ending = set(), ".trainable_tokens_delta"
    for path, layer in model.named_modules():
        table = getattr(layer, "tied_adapter", None)
        if table is not None and path + ending in tensors:
            own = next(name for name, x in model.named_modules() if x is table) + ending
            if own in tensors and torch.equal(tensors[own], tensors[path + ending]):
                copies.add(path + ending)
    return copies


def _shown(name: str) -> str:
    return name.removeprefix(PREFIX).replace(f".{_NAME}", "")


def _merge_and_compare(
    adapter: PeftAdapter, tuned: Any, model: Any, layers: Mapping[str, Any]
) -> None:
    probes = {name: _probe(layer.get_base_layer()) for name, layer in layers.items()}
    expected = {name: layers[name](x) for name, x in probes.items() if x is not None}
    bases = {name: layer.get_base_layer() for name, layer in layers.items()}
    _untie(model, list(bases.values()))
    for name, layer in layers.items():
        if _can_stay_mapped(layer):
            _merge_lazily(layer)
            model.set_submodule(name, layer.base_layer)
    try:
        tuned.merge_and_unload()
    except _PEFT_ERRORS as error:
        cause = f"{adapter.title} cannot be merged: {first_line(error, 200)}"
        raise InputError(cause, RUN_UNMERGED) from error
    for name, unmerged in expected.items():
        error_norm = (bases[name](probes[name]) - unmerged).nan_to_num().norm()
        if error_norm > _LARGEST_ERROR * unmerged.nan_to_num().norm():
            cause = f"{adapter.title} cannot be merged: '{name}' then computes something else."
            raise InputError(cause, RUN_UNMERGED)


def _probe(layer: torch.nn.Module) -> torch.Tensor | None:
    """Return an input for a layer, if it is of a kind whose inputs are known."""
    if isinstance(layer, torch.nn.Embedding):
        return torch.linspace(0, layer.num_embeddings - 1, _PROBED_IDS).long()[None]
    if not isinstance(layer, torch.nn.Linear | Conv1D) or (
        type(layer).forward not in (torch.nn.Linear.forward, Conv1D.forward)
    ):
        return None
    width = layer.weight.shape[0 if isinstance(layer, Conv1D) else 1]
    return torch.randn(1, 2, width, generator=torch.Generator().manual_seed(0))


def _untie(model: Any, layers: list[Any]) -> None:
    """Give each layer its own weight. Unmerged, its adapter reaches no layer that shares it."""
    owned = (x for module in model.modules() for x in module.parameters(recurse=False))
    owners = Counter(map(id, owned))
    for layer in dict.fromkeys(layers):
        weight = getattr(layer, "weight", None)
        if isinstance(weight, torch.Tensor) and owners[id(weight)] > 1:
            layer.weight = torch.nn.Parameter(weight.detach().clone())


def _update_ties(model: Any, tying: list[Any]) -> None:
    """Tie the head to the embeddings again if they are equal, and tell the `tying` configs."""
    table, head = _embeddings(model)
    if table is None or head is None or not tying:
        return
    if head.weight is not table.weight and torch.equal(
        as_plain(head.weight), as_plain(table.weight)
    ):
        head.weight = table.weight
    for config in tying:
        config.tie_word_embeddings = head.weight is table.weight


def _can_stay_mapped(layer: Any) -> bool:
    is_plain = type(layer) is lora.Linear and not layer.lora_variant and not layer.lora_bias[_NAME]
    base = layer.base_layer
    return is_plain and type(base) is torch.nn.Linear and isinstance(base.weight, MappedWeight)


def _merge_lazily(layer: Any) -> None:
    """Add the update whenever the weight is read. Merged at once, it would be held in fp32."""
    weight, down = layer.base_layer.weight.detach(), layer.lora_A[_NAME].weight.detach()
    up = layer.lora_B[_NAME].weight.detach() * layer.scaling[_NAME]

    def merged(rows: slice) -> torch.Tensor:
        return torch.addmm(as_plain(weight[rows]), up[rows], down)

    layer.base_layer.weight = torch.nn.Parameter(computed_weight(weight.shape, merged))
