"""onnxruntime's WebGPU provider, which comes as a plugin."""

from __future__ import annotations

import functools
import importlib.util
import logging
import os
import sys
from collections.abc import Iterable

import onnx_ir as ir
import onnxruntime as ort

from export_model.errors import first_line
from export_model.graph import ops
from export_model.graph import query as q
from export_model.graph.decoder import one_query_attentions
from export_model.logs import quiet_drivers
from export_model.providers.kernels import Kernels
from export_model.providers.provider import GraphicsAdapter, Provider
from export_model.providers.webgpu import vulkan

logger = logging.getLogger(__name__)
_NAME = "WebGpuExecutionProvider"
_FAULTY = ops.contrib("Attention GroupQueryAttention MultiHeadAttention")
"""They share a shader in which, from 32 queries on, one tile's weights leak into the next."""


class WebGpuProvider(Provider):
    title = "WebGPU"
    onnxruntime_name = _NAME
    remedy = (
        "Run 'pip install onnxruntime-ep-webgpu', and install your GPU's driver. On Linux that is "
        "its Vulkan driver, or Mesa's lavapipe (26 or later) where there is no GPU."
    )
    device = "webgpu"
    has_fp32_group_query_attention = True

    @property
    def kernels(self) -> Kernels:
        from export_model.providers.webgpu.kernels import WebGpuKernels

        return WebGpuKernels()

    def why_missing(self) -> str | None:
        if (reason := _register_plugin()) is not None:
            return reason
        if sys.platform == "linux" and not vulkan.adapters():
            return "no Vulkan driver offers an adapter"
        return None if _devices() else "the WebGPU plugin finds no adapter"

    def plugin_library(self) -> str:
        import onnxruntime_ep_webgpu as plugin

        return str(plugin.get_library_path())

    def adapter(self) -> GraphicsAdapter | None:
        if sys.platform == "linux":  # onnxruntime lists any graphics chip, with a driver or not
            return next(iter(vulkan.adapters()), None)
        device = _devices()[0].device
        name = device.metadata.get("Description", device.vendor)
        return GraphicsAdapter(name, device.type != ort.OrtHardwareDeviceType.GPU)

    def settings(self, model: ir.Model) -> dict[str, str]:
        return {"preserveDevice": "1"}  # so that compiled shaders outlive a session

    def attach(self, options: ort.SessionOptions, settings: dict[str, str]) -> None:
        _register_plugin()
        options.add_provider_for_devices(_devices()[:1], settings)

    def known_fault(self, model: ir.Model) -> str | None:
        nodes = set(model.graph.all_nodes()) - one_query_attentions(model)
        faulty = sorted({node.op_type for node in nodes if q.kind(node) in _FAULTY})
        return f"its {faulty[0]} is known to be wrong on some adapters" if faulty else None

    def obstacles(self, model: ir.Model) -> Iterable[tuple[ir.Node, str]]:
        from export_model.providers import kernel_table

        return kernel_table.obstacles(model, __package__, self.title)


def _devices() -> list[ort.OrtEpDevice]:
    return [device for device in ort.get_ep_devices() if device.ep_name == _NAME]


@functools.cache
def _register_plugin() -> str | None:
    """Register the plugin, unless the calling program has. Returns why that failed, or None."""
    if _devices():
        return None
    if importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
        return "the onnxruntime-ep-webgpu package is not installed"
    import onnxruntime_ep_webgpu as plugin

    # This only lists a software adapter. `why_not_by_default` keeps it from being used unasked.
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    try:
        with quiet_drivers():
            ort.register_execution_provider_library("export-model", plugin.get_library_path())
    except Exception as error:
        logger.debug("The WebGPU plugin did not load", exc_info=True)
        return f"the WebGPU plugin does not load: {first_line(error).rstrip('.')}"
    return None
