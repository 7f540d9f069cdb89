"""Estimating an export's time, memory and disk before the work, and refusing what cannot fit.

There are two estimates from the same formulas. The first knows only the size of the weights, and
comes before any model runs. The second comes right after capture, and knows the graph too.

Memory is anonymous memory: a mapped file costs none, since the system can drop its pages. The disk
excludes the caches. `make bench-export` prints the estimates beside the measured figures.
"""

from __future__ import annotations

import dataclasses
import logging
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from export_model import progress
from export_model.errors import ExportError
from export_model.graph import query as q
from export_model.graph.analysis.experts import inactive_weights
from export_model.graph.analysis.workload import size_at
from export_model.graph.composite_ops import EXPERT_MATMUL
from export_model.shapes.axes import sizes_of
from export_model.shapes.decoder import is_fixed_state
from export_model.validation.guards.suite import ValidationSuite
from export_model.validation.runs import LARGEST_SESSION_BYTES
from export_model.workflow import machine
from export_model.workflow.recipe import Recipe

logger = logging.getLogger(__name__)

# Time. A pass is one fp32 run at the typical shapes, or for a decoder over this many tokens.
_TOKENS_PER_PASS = 1024
_SPEED_OF_MODELS = 0.8
"""How fast a whole model runs, as a share of the speed of one large matrix product."""
_SECONDS_PER_NODE, _SECONDS_PER_QUANTIZED_NODE = 0.005, 0.008
"""Python's work on each node of the captured graph."""
_BYTES_WRITTEN_PER_SECOND = 300e6
_VALIDATION_PASSES, _DECODER_VALIDATION_PASSES = 20, 5
"""PyTorch and onnxruntime each run every test case. Most of a decoder's cases are short."""
_CALIBRATION_PASSES, _DECODER_CALIBRATION_PASSES = 8, 1
"""Of mixed precision."""
_DECODER_SEARCH_PASSES, _GPTQ_PASSES = 24, 17
_FEWEST_SEARCH_PASSES, _MOST_SEARCH_PASSES, _SEARCH_MACS = 20, 300, 2e13
"""Any other model's search takes fewer samples, the more each one costs."""

# Memory.
_LIBRARY_BYTES = 0.9e9
_WIDENED_COPIES = 1.5
"""Of the largest weight, in fp32."""
_CALIBRATION_TOKENS, _ACTIVATIONS_PER_BLOCK = 8192, 2
"""A block's activations take as much as this many inputs of the widest layer."""
_HESSIAN_COPIES = 2
_QUANTIZED_SESSION_COPIES = 2.5
"""onnxruntime repacks quantized weights for its kernels."""
_LIVE_TENSORS = 3
"""A run holds as much as this many of its largest tensor."""
_DECODER_LARGEST_TENSOR = 1 << 25
"""In values. It is the logits of a long text."""

# Disk.
_QUANTIZED_OVERHEAD = 0.04
"""The scales, and the layers that keep more bits, as a share of the weights' size in fp32."""
_CANDIDATES = 2
"""The quantized weights among which the search chooses, as a multiple of those that it saves."""
_TOKENS_KEPT = 6000
"""A quantized decoder's reference outputs wait on disk for about this many tokens."""

# When to speak, and when to refuse.
_LONG_SECONDS = 30
_SLOW_MACS_PER_SECOND = 10e9
"""If the work is short even at this speed, the machine is not timed."""
_LARGE_WEIGHT_BYTES = 2e9
"""With less, the second estimate follows so soon that the first is not shown."""
_SURELY_NEEDED = 0.5
"""The share of the estimated memory without which an export clearly cannot finish."""
_LARGEST_GRAPH = 0.6
"""A pipeline's graphs take turns in memory. The largest has about this share of the weights."""


@dataclass(frozen=True)
class ModelSize:
    """What an export's cost depends on. What is not known before capture is 0."""

    fp32_bytes: int
    stored_bytes: int
    """The weights' size in the types that the checkpoint has. A quantized one counts as fp32."""
    is_decoder: bool = False
    has_several_graphs: bool = False
    nodes: int = 0
    macs: int = 0
    """Of one run at the typical shapes. A decoder's follow from its weights instead."""
    largest_weight: int = 0
    largest_tensor: int = 0
    """Both in values. The tensor is one that a run at the typical shapes computes."""
    widest_input: int = 0
    """The most input channels that a linear layer has."""
    values_per_token: int = 0
    """What a decoder outputs for each token: its logits, and its entries in the cache."""
    inactive_weights: int = 0
    """How many weights belong to the experts that a token does not choose."""

    @classmethod
    def of_graph(cls, suite: ValidationSuite, is_decoder: bool) -> ModelSize:
        source, graph = suite.source, suite.model.graph
        typical = sizes_of(source.dataset.typical_shapes, suite.ports)
        weights = filter(None, (value.const_value for value in graph.initializers.values()))
        products = (q.operands(node)[:2] for node in graph if q.kind(node) in ("Gemm", "MatMul"))
        inputs = (q.dims(x) for x, weight in products if q.is_weight(q.behind(weight, "Transpose")))
        rows = (q.dims(q.operand(node, 0)) for node in graph if q.kind(node) == EXPERT_MATMUL)
        widths = [dims[-1] for dims in (*inputs, *rows) if dims]
        one_token = dict.fromkeys(typical, 1) | {"past": 0}
        per_token = (x for x in graph.outputs if not is_fixed_state(q.name_of(x)))
        outputs = ([size_at(dim, one_token) or 1 for dim in q.dims(x) or []] for x in per_token)
        return cls(
            fp32_bytes=source.weight_bytes(),
            stored_bytes=source.stored_weight_bytes(),
            is_decoder=is_decoder,
            nodes=sum(1 for _ in graph.all_nodes()),
            macs=suite.workload.macs(typical),
            largest_weight=max((weight.size for weight in weights), default=0),
            largest_tensor=suite.workload.largest_tensor(typical),
            widest_input=max((width for width in widths if isinstance(width, int)), default=0),
            values_per_token=sum(map(math.prod, outputs)) if is_decoder else 0,
            inactive_weights=inactive_weights(graph),
        )


@dataclass(frozen=True)
class Estimate:
    """The cost of exporting a model of this size, from an empty cache and with no repair."""

    size: ModelSize
    recipe: Recipe

    @property
    def _quantizes(self) -> bool:
        return self.recipe.scheme is not None and self.recipe.scheme.trades_accuracy

    @property
    def _uses_gptq(self) -> bool:
        """GPTQ is for weights of fewer than 8 bits."""
        return self.recipe.scheme is not None and 0 < self.recipe.scheme.smallest_size < 8 / 32

    @property
    def _calibrates(self) -> bool:
        scheme = self.recipe.scheme
        return scheme is not None and scheme.needs_calibration(self.recipe.target)

    @property
    def _saved_bytes(self) -> float:
        size, recipe = self.size, self.recipe
        if recipe.scheme is not None:
            overhead = _QUANTIZED_OVERHEAD if self._quantizes else 0
            return ((recipe.scheme.smallest_size or 1) + overhead) * size.fp32_bytes
        # Only the algorithms of convolutions enlarge the weights.
        added = recipe.target.added_bytes(size.fp32_bytes, recipe.options.max_weight_growth)
        return size.fp32_bytes + (0 if size.is_decoder else added)

    @property
    def disk_bytes(self) -> float:
        """The export, and in the scratch folder a copy of the weights and their candidates."""
        size = self.size
        # A target runs a decoder before it fuses the attention, to see whether that is causal.
        runs_graph = self._calibrates or (size.is_decoder and not self.recipe.target.runs_anywhere)
        copy = size.stored_bytes if runs_graph else 0
        search = _CANDIDATES * self._saved_bytes + 4 * _TOKENS_KEPT * size.values_per_token
        return self._saved_bytes + copy + (search if self._quantizes else 0)

    @property
    def memory_bytes(self) -> float:
        """The libraries, and the larger of what building and validation hold."""
        size = self.size
        largest_tensor = _DECODER_LARGEST_TENSOR if size.is_decoder else size.largest_tensor
        run = 4 * _LIVE_TENSORS * largest_tensor
        building = 4 * _WIDENED_COPIES * size.largest_weight
        if self._quantizes:
            building += 4 * _ACTIVATIONS_PER_BLOCK * _CALIBRATION_TOKENS * size.widest_input
        if self._uses_gptq:
            building += 4 * _HESSIAN_COPIES * size.widest_input**2
        session = self._session_bytes if self.recipe.options.validate else 0
        return _LIBRARY_BYTES + max(building, session + run)

    @property
    def _session_bytes(self) -> float:
        share = _LARGEST_GRAPH if self.size.has_several_graphs else 1
        if self._quantizes:
            return share * _QUANTIZED_SESSION_COPIES * self._saved_bytes
        # Weights that are only stored in a lower precision are widened as the session opens.
        widened = 0 if self._calibrates else self.size.fp32_bytes
        whole = share * max(self._saved_bytes, widened)
        # A larger graph is validated in blocks, but an end-to-end check has to open it whole.
        runs_whole = self.size.is_decoder or self.size.has_several_graphs
        return whole if runs_whole else min(whole, LARGEST_SESSION_BYTES)

    def seconds(self, macs_per_second: float) -> float:
        """The arithmetic, Python's work on the graph, and writing the files."""
        size = self.size
        active_weights = size.fp32_bytes // 4 - size.inactive_weights
        macs = active_weights * _TOKENS_PER_PASS if size.is_decoder else size.macs
        arithmetic = self._passes * macs / (_SPEED_OF_MODELS * macs_per_second)
        per_node = _SECONDS_PER_QUANTIZED_NODE if self._quantizes else _SECONDS_PER_NODE
        return arithmetic + per_node * size.nodes + self.disk_bytes / _BYTES_WRITTEN_PER_SECOND

    @property
    def _passes(self) -> float:
        search: float
        if self.size.is_decoder:
            validation, calibration = _DECODER_VALIDATION_PASSES, _DECODER_CALIBRATION_PASSES
            search = _DECODER_SEARCH_PASSES
        else:
            validation, calibration = _VALIDATION_PASSES, _CALIBRATION_PASSES
            affordable = _SEARCH_MACS / max(self.size.macs, 1)
            search = min(max(affordable, _FEWEST_SEARCH_PASSES), _MOST_SEARCH_PASSES)
        passes = validation if self.recipe.options.validate else 1
        if self._quantizes:
            return passes + search + (_GPTQ_PASSES if self._uses_gptq else 0)
        return passes + (calibration if self._calibrates else 0)

    def describe(self) -> str:
        """Such as "4 min, 2.1 GB of memory and 850 MB of disk". It times this machine."""
        room = f"{_amount(self.memory_bytes)} of memory and {_amount(self.disk_bytes)} of disk"
        if not (self.size.is_decoder or self.size.nodes):  # the arithmetic is not known yet
            return room
        return f"{_duration(self.seconds(machine.macs_per_second()))}, {room}"


def estimate_from_weights(size: ModelSize, recipe: Recipe, folder: Path) -> None:
    """Refuse a job that cannot fit, before any model runs, and tell what a large one needs."""
    estimate = Estimate(size, recipe)
    _require_disk(estimate, folder)
    _require_memory(estimate)
    if size.fp32_bytes >= _LARGE_WEIGHT_BYTES:
        _announce("From the weights alone, expect", estimate)


def estimate_from_graph(size: ModelSize, recipe: Recipe, folder: Path) -> None:
    """Refuse a captured graph that cannot fit, and tell what it needs if the work is long."""
    estimate = Estimate(size, recipe)
    logger.debug("Estimating for %s", size)
    _require_disk(estimate, folder)
    _require_memory(estimate)
    may_be_long = estimate.seconds(_SLOW_MACS_PER_SECOND) > _LONG_SECONDS
    if may_be_long and estimate.seconds(machine.macs_per_second()) > _LONG_SECONDS:
        _announce("Expect", estimate)


def _announce(opening: str, estimate: Estimate) -> None:
    line, available = f"{opening} about {estimate.describe()}.", machine.memory().available
    if available < estimate.memory_bytes:
        line += f" Only {_amount(available)} of memory is available, so it may swap or be killed."
    progress.announce(line)


def _require_disk(estimate: Estimate, folder: Path) -> None:
    free = shutil.disk_usage(folder).free
    if free < estimate.disk_bytes:
        raise ExportError(
            f"This export needs about {_amount(estimate.disk_bytes)} of disk space, and "
            f"{_amount(free)} is free.",
            "Free some space, or choose another disk with -o.",
        )


def _require_memory(estimate: Estimate) -> None:
    """Compare with the limit, and not with what other programs happen to leave free."""
    memory, recipe = machine.memory(), estimate.recipe
    # A fused kernel may never hold the largest tensor, such as attention's scores.
    sure = Estimate(dataclasses.replace(estimate.size, largest_tensor=0), recipe)
    needed = _SURELY_NEEDED * sure.memory_bytes
    if needed <= memory.limit or needed <= machine.limit_with_swap():
        return
    if memory.is_cgroup_limit:
        owner, remedy = "its container or cgroup allows", "Raise that limit"
    else:
        owner, remedy = "this machine has", "Use a machine with more memory"
    options = dataclasses.replace(recipe.options, validate=False)
    unvalidated = Estimate(estimate.size, dataclasses.replace(recipe, options=options))
    if unvalidated.memory_bytes <= memory.limit:
        remedy += ", or pass --no-validate and run `export-model validate` on a larger machine"
    raise ExportError(
        f"This export needs about {_amount(estimate.memory_bytes)} of memory, and {owner} "
        f"{_amount(memory.limit)}.",
        f"{remedy}.",
    )


def _amount(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{round(seconds, -1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
