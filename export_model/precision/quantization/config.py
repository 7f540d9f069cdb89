"""How one layer's weights are stored, and how the layer is computed."""

from __future__ import annotations

from dataclasses import dataclass, replace

OUTLIER_CHANNELS = 16
GROUP_SIZE = 32


@dataclass(frozen=True)
class QuantizationConfig:
    """The defaults give weight-only int8, with one scale for each output channel."""

    bits: int = 8
    """The width of each stored weight."""
    integer: bool = False
    """Whether the input is quantized too, so that the arithmetic is on integers."""
    smooth: bool = True
    """SmoothQuant: each input channel is divided by a factor, and its weights are multiplied."""
    per_token: bool = False
    """Whether each row of the input has its own scale. If not, each item of the batch has."""
    hadamard: bool = False
    """Whether a Hadamard rotation spreads each large value over a block of input channels."""
    outliers: bool = False
    """Whether the input channels with the widest ranges go through a small fp32 MatMul."""
    per_group: bool = False
    """Whether each `GROUP_SIZE` weights have their own scale. The kernel quantizes the input."""
    dynamic_bias: bool = False
    """Whether bias correction is done at run time, from the means of the input's channels."""
    prequantized: bool = False
    """Whether the weights are the checkpoint's own integers, in its own groups."""
    fp32_input: bool = False
    """Whether a per-group kernel leaves its input in fp32."""

    @property
    def is_exact(self) -> bool:
        """Whether it computes what the fp32 graph does."""
        return self.bits == 32 or (self.prequantized and self.fp32_input)

    @property
    def replaces_op(self) -> bool:
        """Whether another kernel computes the layer. If not, its op reads dequantized weights."""
        return self.integer or self.per_group

    @property
    def bits_with_scales(self) -> int:
        """The bits in the file for each weight. A group's fp32 scale adds one."""
        return self.bits + self.per_group

    @property
    def name(self) -> str:
        """What plans and reports call it. The candidates of one layer have different names."""
        if self.prequantized:
            return "int4 as in the checkpoint" + ", int8 input" * (not self.fp32_input)
        if self.per_group:
            changes = ", Hadamard" * self.hadamard + ", no SmoothQuant" * (not self.smooth)
            return f"int{self.bits} per-group{changes}"
        if not self.integer:
            return "fp32" if self.bits == 32 else f"fp32, weight-only int{self.bits}"
        extras = {
            "SmoothQuant": self.smooth,
            "per-token": self.per_token,
            "Hadamard": self.hadamard,
            f"{OUTLIER_CHANNELS} outlier channels": self.outliers,
            "dynamic bias correction": self.dynamic_bias,
        }
        return ", ".join(["int8", *(text for text, is_used in extras.items() if is_used)])


FP32 = QuantizationConfig(32)
WEIGHT_ONLY_INT8 = QuantizationConfig(8)
PLAIN = QuantizationConfig(integer=True, smooth=False)
SMOOTH = QuantizationConfig(integer=True)
PER_TOKEN = QuantizationConfig(integer=True, per_token=True)
HADAMARD = QuantizationConfig(integer=True, hadamard=True)
HADAMARD_PER_TOKEN = QuantizationConfig(integer=True, per_token=True, hadamard=True)
OUTLIERS = QuantizationConfig(integer=True, hadamard=True, outliers=True)
OUTLIERS_PER_TOKEN = QuantizationConfig(integer=True, per_token=True, hadamard=True, outliers=True)
PLAIN_DYNAMIC_BIAS = QuantizationConfig(integer=True, smooth=False, dynamic_bias=True)
DYNAMIC_BIAS = QuantizationConfig(integer=True, dynamic_bias=True)
PLAIN_INT8_GROUPS = QuantizationConfig(8, smooth=False, per_group=True)
INT8_GROUPS = QuantizationConfig(8, per_group=True)
INT4_GROUPS = QuantizationConfig(4, per_group=True)
INT4_GROUPS_HADAMARD = QuantizationConfig(4, per_group=True, hadamard=True)
PREQUANTIZED_INT8_INPUT = QuantizationConfig(4, smooth=False, per_group=True, prequantized=True)
PREQUANTIZED = replace(PREQUANTIZED_INT8_INPUT, fp32_input=True)
