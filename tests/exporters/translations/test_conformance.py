"""A seeded slice of benchmarks/operators.py, with PyTorch's own samples and comparison.

It has a process of its own, since importing those samples changes torch's and hypothesis' settings.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_operators_match_pytorch_or_are_listed_as_unsupported():
    options = ["--exporters=ours", "--choose=80", "--jobs=1"]
    command = [sys.executable, ROOT / "benchmarks" / "operators.py", *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    *remarks, total = done.stdout.splitlines()
    assert int(re.search(r"(\d+) matches", total)[1]) >= 70
    page = (ROOT / "docs" / "reference" / "models.md").read_text()
    listed = page.partition("### Unsupported operators")[2]
    for _, outcome, name, detail in (line.split(" | ", 3) for line in remarks):
        assert outcome == "matches" or (outcome == "refused" and f"`{name}`" in listed), detail
