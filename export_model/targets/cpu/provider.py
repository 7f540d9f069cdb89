"""onnxruntime's CPU provider."""

from export_model.targets.provider import Provider


class CpuProvider(Provider):
    title = "CPU"
    onnxruntime_name = "CPUExecutionProvider"
    is_host = True
    why_no_int8 = None
