"""Reading what earlier releases wrote. This is the one module that knows how their reports differ.

A field that was added later needs nothing here if its default is true of the earlier folders.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from export_model.report.notes import add_note
from export_model.report.schema import Report

_MIN_SNR_BY_DEFAULT_PSNR = {80.0: 60.0, 35.0: 30.0}
"""The default thresholds on PSNR, in fp32 and in fp16, and those on SNR that now go with them."""
_MIN_CHANNEL_SNR = 30.0


def upgrade_json(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a report.json as this release would have written it."""
    # The first reports have no `scheme`, and hold the `fp16` keyword as it was given: 1 or null.
    upgraded = saved | ({"fp16": True, "scheme": "fp16"} if saved["fp16"] else {"fp16": False})
    components = dict(saved.get("components", {}))
    return upgraded | {"components": {name: upgrade_json(x) for name, x in components.items()}}


def upgrade_thresholds(saved: Report) -> Report:
    """Return a copy with the thresholds that `validate` applies, including any added since."""
    min_snr = saved.min_snr
    if not saved.checksums:  # from before SNR was checked: a default PSNR implies today's SNR
        min_snr = _MIN_SNR_BY_DEFAULT_PSNR.get(saved.floor_db, min_snr)
        add_note(
            "An earlier release wrote this export. It has no checksums, and no record of the "
            "shapes that it supports. Export again to get both."
        )
    min_channel_snr = saved.min_channel_snr or _MIN_CHANNEL_SNR
    return dataclasses.replace(saved, min_snr=min_snr, min_channel_snr=min_channel_snr)
