"""The ways in which one layer can be stored and computed."""

from __future__ import annotations

from dataclasses import dataclass

SIDE_CHANNELS = 16


@dataclass(frozen=True)
class Form:
    bits: int = 8
    """Of each stored weight."""
    integer: bool = False
    """Whether the arithmetic is on integers. If not, the weights are widened to fp32."""
    balanced: bool = True
    """Each input channel is divided by a factor, and its weights are multiplied by it."""
    by_row: bool = False
    """Each row of the input, such as a token, gets a scale of its own. If not, each item does."""
    rotated: bool = False
    """Blocks of input channels are mixed, so that one large value spreads over its block."""
    side: bool = False
    """The widest input channels go through a small fp32 product."""
    blocks: bool = False
    """Each 32 weights have a step of their own. The kernel rounds the input to 8 bits, with a step
    for each 32 values on x86, each 128 on WebGPU, and each row with ARM's KleidiAI."""

    @property
    def replaces_product(self) -> bool:
        """If not, the layer's own op stays, and only its weights change."""
        return self.integer or self.blocks

    @property
    def name(self) -> str:
        if self.blocks:
            return f"int{self.bits} in blocks{', rotated' * self.rotated}"
        if not self.integer:
            return "fp32" if self.bits == 32 else f"fp32, stored in {self.bits} bits"
        extras = {
            "balanced": self.balanced,
            "scaled by row": self.by_row,
            "rotated": self.rotated,
            f"{SIDE_CHANNELS} channels in fp32": self.side,
        }
        return ", ".join(["int8", *(text for text, used in extras.items() if used)])


EXACT = Form(32)
STORED_IN_16 = Form(16)
STORED_IN_12 = Form(12)
STORED_IN_10 = Form(10)
STORED_IN_8 = Form(8)
FLOAT_FORMS = (STORED_IN_8, STORED_IN_10, STORED_IN_12, STORED_IN_16, EXACT)
PLAIN = Form(integer=True, balanced=False)
BALANCED = Form(integer=True)
BY_ROW = Form(integer=True, by_row=True)
ROTATED = Form(integer=True, rotated=True)
ROTATED_BY_ROW = Form(integer=True, by_row=True, rotated=True)
WITH_SIDE = Form(integer=True, rotated=True, side=True)
BLOCKS_OF_4 = Form(4, blocks=True)
ROTATED_BLOCKS_OF_4 = Form(4, rotated=True, blocks=True)
BLOCKS_OF_8 = Form(8, blocks=True)
WITH_SIDE_BY_ROW = Form(integer=True, by_row=True, rotated=True, side=True)
