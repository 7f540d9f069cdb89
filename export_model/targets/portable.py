"""Standard ops only, for any provider and any runtime."""

from export_model.targets.target import Target


class PortableTarget(Target):
    provider = "cuda"
    runs_anywhere = True
    predicted_providers = ("cuda", "coreml")
