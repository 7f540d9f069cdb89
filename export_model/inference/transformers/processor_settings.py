"""Reading every setting of an export's image processor or feature extractor."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import transformers


def processor_settings(folder: Path, takes: str) -> dict[str, Any]:
    """Return its saved settings, with its class and with the defaults that the file leaves out."""
    auto_class = transformers.AutoFeatureExtractor
    if takes == "image":
        auto_class = transformers.models.auto.image_processing_auto.AutoImageProcessor
    return json.loads(auto_class.from_pretrained(folder, trust_remote_code=False).to_json_string())
