"""Finding and calling the function that `FAMILIES` names for a kind."""

from __future__ import annotations

import pkgutil

from export_model.errors import needing_all_packages
from export_model.exporters.spec import CaptureSpec
from export_model.kinds import FAMILIES, Request


def specify(request: Request) -> CaptureSpec:
    with needing_all_packages():
        function = pkgutil.resolve_name(f"export_model.models.{FAMILIES[request.kind]}")
    return function(request)
