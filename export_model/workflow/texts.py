"""The size of the text that a decoder's predictions are judged on."""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import decoder
from export_model.graph import query as q
from export_model.kinds import LOGITS
from export_model.report.schema import FULL_TEXT
from export_model.samples.conforming import AxisRules
from export_model.samples.expressions import Sizes

_MOST_TOKENS = 1024
_MOST_LOGITS = 1 << 26


def long_text(model: ir.Model, rules: AxisRules) -> Sizes:
    """Fewer tokens where the vocabulary is large, but always enough for the limits to hold."""
    logits = decoder.port(model, LOGITS)
    vocabulary = (q.dims(logits) or [None])[-1] if logits else None
    fitting = _MOST_LOGITS // vocabulary if isinstance(vocabulary, int) else _MOST_TOKENS
    tokens = max(2 * FULL_TEXT, min(_MOST_TOKENS, fitting))
    length = min(FULL_TEXT, rules.get("sequence", {}).get("limit", 2 * FULL_TEXT) // 2)
    return {"batch": tokens // length, "sequence": length, "past": 0}
