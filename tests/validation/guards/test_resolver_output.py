"""What the guard resolver logs, and what validation reports as progress."""

import logging

import torch
from helpers import Function

import export_model
from export_model import progress
from export_model.data.cases import read_cases


class Counts:
    def __init__(self):
        self.stages = []

    def start(self, name, total):
        self.stages.append({"name": name, "total": total, "done": 0})

    def advance(self):
        self.stages[-1]["done"] += 1


def test_guards_are_logged_and_runs_are_counted(tmp_path, caplog):
    def function(x):
        x = x.contiguous() if x.shape[1] > 12 else x
        return -x if x.shape[1] > 90 else x

    counts, axes = Counts(), ({1: torch.export.Dim("n")},)
    with caplog.at_level(logging.DEBUG, "export_model"), progress.reporting_to(counts):
        report = export_model.export(
            Function(function), (torch.randn(2, 8),), tmp_path / "out", dynamic_shapes=axes
        )
    assert "Keeping the guard n <= 90: the model's other path" in caplog.text
    assert "the guard n <= 12: " in caplog.text
    counted = {x["name"]: (x["done"], x["total"]) for x in counts.stages if x["total"]}
    assert {"Running the reference", "Validating on cpu"} <= counted.keys()
    assert all(done == total for done, total in counted.values())
    saved = read_cases(report.folder, report)
    assert [case.is_resized for case in saved] == [False] + [True] * (len(saved) - 1)
