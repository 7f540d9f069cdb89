"""The one table of targets, providers, precision schemes and quantization backends.

Each class is named as text, so that --help can list the names without importing onnx.
"""

from __future__ import annotations

from collections import ChainMap
from typing import NamedTuple


class SchemeEntry(NamedTuple):
    location: str
    help: str
    """The help text of its flag. A scheme's name is both a flag and a Python keyword."""


TARGETS = {
    "portable": "export_model.targets.portable:PortableTarget",
    "cpu": "export_model.targets.cpu.target:CpuTarget",
    "cuda": "export_model.targets.cuda.target:CudaTarget",
    "coreml": "export_model.targets.coreml.target:CoreMLTarget",
    "webgpu": "export_model.targets.webgpu.target:WebGpuTarget",
    "openvino": "export_model.targets.openvino.target:OpenVinoTarget",
}
DEFAULT_TARGET = "portable"

PROVIDERS = {
    "cpu": "export_model.providers.cpu.provider:CpuProvider",
    "cuda": "export_model.providers.cuda.provider:CudaProvider",
    "coreml": "export_model.providers.coreml.provider:CoreMLProvider",
    "webgpu": "export_model.providers.webgpu.provider:WebGpuProvider",
    "openvino": "export_model.providers.openvino.provider:OpenVinoProvider",
}

ARM = "arm"
EMULATED = ChainMap({ARM: "export_model.providers.cpu.provider:ArmProvider"}, PROVIDERS)
"""The providers whose rounding can be planned for and emulated. ARM CPUs round unlike x86."""

SCHEMES = {
    "fp16": SchemeEntry(
        "export_model.precision.mixed.fp16:Fp16", "Mixed precision, chosen by measurement."
    ),
    "int8": SchemeEntry(
        "export_model.precision.quantization.schemes:Int8",
        "8-bit weights and arithmetic, wherever the threshold allows.",
    ),
    "int4": SchemeEntry(
        "export_model.precision.quantization.schemes:Int4",
        "4-bit weights, with 8 bits for the layers that need them.",
    ),
    "bf16": SchemeEntry(
        "export_model.precision.mixed.bf16:Bf16",
        "bf16 layers, for the openvino target. With --int8, those that are not int8.",
    ),
}

QUANTIZATION_BACKENDS = {
    "onnxruntime": "export_model.precision.quantization.backends.onnxruntime.backend:OrtBackend",
    "qdq": "export_model.precision.quantization.backends.qdq.backend:QdqBackend",
}
"""`Target.quantization_backend` names one."""

PROCESSORS = ("avx2", "vnni", ARM)
"""The kinds of CPU that `providers/processors.py` describes."""
