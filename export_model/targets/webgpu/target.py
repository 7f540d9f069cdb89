from export_model.targets.target import Target


class WebGpuTarget(Target):
    provider = "webgpu"
