"""A seeded slice of benchmarks/operators.py, which PyTorch's own samples and comparison judge."""

import random
import re
from pathlib import Path

import operator_samples as samples
import pytest

DOCS = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
UNSUPPORTED = set(re.findall(r"`([\w.]+)`", DOCS.partition("## Unsupported")[2].partition("##")[0]))
SLICE = random.Random(0).sample(sorted(samples.operators().keys() - UNSUPPORTED), 48)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", range(0, len(SLICE), 12))
def test_operators_match_pytorch(tmp_path, start):
    calls = {name: x for name in SLICE[start : start + 12] for x in samples.calls_of(name, 1)}
    found = {name: samples.through_ours(call, tmp_path) for name, call in calls.items()}
    assert len(found) > 8
    assert {name: x for name, x in found.items() if x.outcome != samples.MATCHES} == {}


def test_an_unsupported_operator_is_refused(tmp_path):
    (call,) = samples.calls_of("igamma", 1)
    assert "igamma" in UNSUPPORTED
    assert samples.through_ours(call, tmp_path).outcome == samples.REFUSED
