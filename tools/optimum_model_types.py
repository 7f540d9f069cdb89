"""Rewrite export_model/hub/optimum_model_types.txt from the transformers that optimum installs.

Run `make optimum` first, whenever the tested release changes.
"""

import subprocess
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
TABLE = ROOT / "export_model" / "hub" / "optimum_model_types.txt"
SCRIPT = "import transformers; print(*sorted(transformers.CONFIG_MAPPING))"

if __name__ == "__main__":
    command = [str(ROOT / ".venv-optimum" / "bin" / "python"), "-I", "-c", SCRIPT]
    names = subprocess.check_output(command, text=True)
    TABLE.write_text(textwrap.fill(names, 100, break_on_hyphens=False) + "\n", "utf-8")
