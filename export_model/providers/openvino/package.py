"""The `openvino` package, imported without its telemetry, which would report the import."""

import sys

__all__ = ["NodeFactory", "op", "openvino"]
_TELEMETRY = "openvino_telemetry"

sys.modules.setdefault(_TELEMETRY, None)  # type: ignore[arg-type]
try:
    import openvino
    import openvino.opset13 as op
    import openvino.passes
    from openvino.utils.node_factory import NodeFactory
finally:
    if sys.modules[_TELEMETRY] is None:
        del sys.modules[_TELEMETRY]
