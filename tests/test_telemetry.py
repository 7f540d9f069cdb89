"""No library reports on the user's models."""

import os
import subprocess
import sys

OPEN_A_SESSION = """
from export_model.providers.processors import kernels_saturate
kernels_saturate()
"""


def test_onnxruntime_keeps_no_device_id_and_queues_no_events(tmp_path):
    """With telemetry on, it writes both under the cache folder."""
    kept = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA"], str(tmp_path))
    subprocess.run([sys.executable, "-c", OPEN_A_SESSION], env=kept | folders, check=True)
    assert not list(tmp_path.rglob("*"))
