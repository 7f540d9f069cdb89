"""Running a pipeline on its PyTorch models, and recording each call to one of them."""

from __future__ import annotations

import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline

from export_model.errors import ExportError, InputError, first_line, missing_package
from export_model.exporters.nesting import replace_leaves
from export_model.inference.diffusers import edits, generation, proxy_pipeline, results, signatures
from export_model.inference.diffusers.binding import share_a_loop
from export_model.inference.pytree import KeyPath, leaves
from export_model.models.diffusers.pipeline import PipelineCheckpoint
from export_model.models.diffusers.recording import runs
from export_model.models.diffusers.recording.runs import Call, EntryPoint
from export_model.shapes.arrays import Arrays

_METADATA_FUNCTIONS = ("__get__", "dim", "is_floating_point", "numel", "size")


def make_recorder(checkpoint: PipelineCheckpoint, folder: Path) -> CallRecorder:
    """Build a pipeline of proxy modules from the shared files in `folder`, and its recorder."""
    name, models = checkpoint.repository.name, checkpoint.checkpoints
    configs = {owner: model.config for owner, model in models.items()}
    splittable = [owner for owner in models if not checkpoint.has_any_family(owner)]

    def handler(*call: Any) -> object:
        return recorder.handle_call(*call)

    try:
        pipeline = proxy_pipeline.assemble(folder, configs, handler, splittable)
    except ExportError:
        raise
    except (ImportError, NameError) as error:
        raise missing_package(name, error) from error
    except Exception as error:  # the libraries raise any class, for a config that they refuse
        cause = f"{name} cannot be built from its configs: {first_line(error)}"
        raise InputError(cause, "Check that diffusers' own from_pretrained() loads it.") from error
    pipeline.set_progress_bar_config(disable=True)
    recorder = CallRecorder(checkpoint, pipeline, folder)
    return recorder


class CallRecorder(torch.overrides.TorchFunctionMode):
    """Runs the proxy modules' calls on the source models, each loaded only while it is needed.

    As a mode, it also sees which tensors the pipeline's own code reads between those calls.
    """

    def __init__(
        self, checkpoint: PipelineCheckpoint, pipeline: DiffusionPipeline, folder: Path
    ) -> None:
        super().__init__()
        self.checkpoint, self._models = checkpoint, checkpoint.models
        self.pipeline, self.folder = pipeline, folder
        self.kept_tensors: dict[str, torch.Tensor] = {}
        """The weights and buffers that the pipeline read, by component and path."""
        self._used_outputs: dict[str, set[KeyPath]] = defaultdict(set)
        self._proxy_tensors = {
            id(tensor): f"{owner}.{path}"
            for owner in self._models
            for path, tensor in pipeline.components[owner].state_dict(keep_vars=True).items()
        }
        self._outputs: dict[int, tuple[torch.Tensor, str, list[KeyPath]]] = {}
        """Each output by id, with its entry point and paths. A last hidden state has two paths."""
        self._calls: list[Call] = []
        self._run, self._is_in_call, self._is_splitting = "", False, False
        self._decoded: torch.Tensor | None = None

    def entry_point(self, name: str) -> EntryPoint:
        owner, submodule, method = proxy_pipeline.locate(name, self._models)
        checkpoint, module = self.checkpoint.checkpoints[owner], self._models[owner]
        used = self._used_outputs[name]
        return EntryPoint(name, owner, submodule, method, checkpoint, module, used)

    def record(
        self, run: str, seeds: Sequence[int], arguments: dict[str, Any]
    ) -> tuple[Arrays, list[Call]]:
        """Run the pipeline, and return its outputs and a sample of its calls."""
        with self._recording(run):
            outputs = generation.run_pipeline(self.pipeline, seeds, arguments)
        if not all(np.isfinite(array).all() for array in outputs.values()):
            cause = "The PyTorch pipeline itself gives NaN."
            raise generation.RefusedError(cause, "Check its weights.")
        calls, decoded, self._decoded = self._sample_calls(), self._decoded, None
        was_encoded = any(call.entry == "vae_encoder" for call in calls)
        needs_encoding = outputs[generation.IMAGES].ndim == 4 and not was_encoded
        if decoded is not None and needs_encoding and hasattr(self.pipeline.vae, "encode"):
            image = decoded.clamp(-1, 1)  # encoding it makes image-to-image work too
            with self._recording(run), torch.no_grad():
                self._track_reads(results.tensors_by_path(self.pipeline.vae.encode(image)))
            calls += self._sample_calls()
        return outputs, calls

    def submodule_calls(self, entry: EntryPoint, outer: Call) -> list[Call]:
        """Run the entry point's own Python code, and return the calls to its submodules."""
        proxy = self.pipeline.components[entry.owner].get_submodule(entry.submodule)
        # A submodule's method is replaced on the instance, and a component's in a subclass.
        cls = type(proxy) if entry.submodule else type(proxy).__bases__[-1]
        method = getattr(cls, entry.method)
        entry.module.release()  # an earlier call may have left hooks or state in its layers
        arguments = runs.clone_arguments(outer.arguments)
        with (
            self._recording(outer.run, is_splitting=True),
            edits.applied(proxy, arguments.pop(edits.ARGUMENT, {})),
            torch.no_grad(),
        ):
            self._track_reads(results.tensors_by_path(method(proxy, **arguments)))
        calls = self._sample_calls()
        for call in calls:
            is_repeated = sum(other.entry == call.entry for other in self._calls) > 1
            call.is_chunk = is_repeated and entry.method in proxy_pipeline.AUTOENCODER_METHODS
        return calls

    @contextlib.contextmanager
    def _recording(self, run: str, is_splitting: bool = False) -> Iterator[None]:
        self._calls, self._run, self._is_splitting = [], run, is_splitting
        try:
            with self:
                yield
        finally:
            self._outputs.clear()
            for model in self._models.values():
                model.release()

    def _sample_calls(self) -> list[Call]:
        """Return the first, middle and last of each group of calls with the same shapes."""
        groups = runs.group_by(self._calls, lambda call: call.shapes)
        kept = {group[index] for group in groups for index in (0, len(group) // 2, -1)}
        return [call for call in self._calls if call in kept]

    def handle_call(
        self, name: str, method: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        entry = self.entry_point(name)
        arguments = self._track_reads(signatures.named_arguments(method, args, kwargs))
        self._is_in_call = True
        try:
            if not any(call.entry == name for call in self._calls):
                for owner, model in self._models.items():
                    if owner != entry.owner and not share_a_loop(name, [owner]):
                        model.release()
            call = Call(name, runs.clone_arguments(arguments), self._run)
            self._calls.append(call)
            with torch.random.fork_rng(devices=[]):  # loading uses random numbers, unlike a graph
                result = entry.invoke(entry.module.get(), arguments)
            tensors = results.tensors_by_path(result)
            call.scalars = frozenset(n for _, n in leaves(result) if isinstance(n, int | float))
        finally:
            self._is_in_call = False
        for tensor in tensors.values():
            paths = [path for path, other in tensors.items() if other is tensor]
            self._outputs[id(tensor)] = tensor, name, paths
        # A latent distribution is read through its mean and std, which are not tracked.
        self._used_outputs[name] |= {path for path in tensors if path[-1:] == ("parameters",)}
        if name == "vae_decoder":
            self._decoded = next(iter(tensors.values()))
        return results.apply_return_dict(result, kwargs)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        if not self._is_in_call:
            needs_values = getattr(func, "__name__", "") not in _METADATA_FUNCTIONS
            # A component's own code puts its tensors on the device of its weights.
            needs_values |= self._is_splitting and func == torch.Tensor.device.__get__
            args, kwargs = self._track_reads((args, kwargs), needs_values)
        return func(*args, **kwargs or {})

    def _track_reads(self, values: object, needs_values: bool = True) -> Any:
        """Mark the outputs in `values` as used, and swap in the real tensor for a proxy's."""
        real = {}
        for path, value in leaves(values):
            if id(value) in self._outputs:
                _, entry, paths = self._outputs[id(value)]
                self._used_outputs[entry].update(paths)
            elif id(value) in self._proxy_tensors and needs_values:
                real[path] = self._keep(self._proxy_tensors[id(value)])
        return replace_leaves(values, real) if real else values

    def _keep(self, key: str) -> torch.Tensor:
        if key not in self.kept_tensors:
            owner, _, path = key.partition(".")
            tensor = operator.attrgetter(path)(self._models[owner].get())
            self.kept_tensors[key] = tensor.data.clone()
        return self.kept_tensors[key]
