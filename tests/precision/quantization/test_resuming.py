"""The search's cache. A job that reuses it must give the bytes of one that starts from nothing."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import contents
from torch import nn

import export_model
from export_model import progress
from export_model.graph import blocks
from export_model.precision.quantization import calibration, tuning

MEASURING = ("Comparing each layer's configs", "Measuring each layer's sensitivity")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(4)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """ONNX files of two checkpoints. The second differs in one weight of its last layer."""
    torch.manual_seed(0)
    folder, module = tmp_path_factory.mktemp("stock"), Residual().eval()
    for name in ("a.onnx", "b.onnx"):
        arguments = module, (torch.randn(48, 64),), folder / name
        torch.onnx.export(*arguments, input_names=["x"], verbose=False)
        module.layers[3][2].weight.data[0, 0] += 1
    return folder


@pytest.fixture
def export(stock, tmp_path, monkeypatch):
    """Returns the saved files, and the stages that the job went through."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(blocks, "FEWEST_WEIGHTS", 20_000)
    monkeypatch.setattr(calibration, "_SECONDS_BETWEEN_CHECKPOINTS", 0)

    def export(file="a.onnx", seed=0, **options):
        stages, generator = [], torch.Generator().manual_seed(seed)
        monkeypatch.setattr(progress, "stage", lambda name, total=None: stages.append(name))
        samples = [(torch.randn(48, 64, generator=generator),) for _ in range(3)]
        options = {"int4": True, "min_snr": 30, "processor": "vnni", "samples": samples} | options
        export_model.optimize(stock / file, tmp_path / "out", **options)
        return contents(tmp_path / "out"), stages

    return export


def interrupt(monkeypatch, owner, name, after):
    original, calls = getattr(owner, name), []

    def counting(*arguments):
        calls.append(name)
        if len(calls) == after + 1:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, counting)
    return calls


def test_an_interrupted_export_goes_on_and_gives_the_same_bytes(export, monkeypatch, caplog):
    whole, _ = export(cache=False)
    layers = interrupt(monkeypatch, calibration, "gptq_per_group", after=5)
    interrupt(monkeypatch, tuning.Tuner, "try_plan", after=2)
    with caplog.at_level(logging.DEBUG, "export_model.precision"):
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                export()
    assert len(layers) == 8 + 1 and "Calibration goes on from block" in caplog.text
    resumed, stages = export()
    assert resumed == whole
    search = stages[: stages.index("Building the portable graph")]  # a repair measures a new sample
    assert "Trying plan 3" in search and not {*MEASURING, "Trying plan 2"} & set(search)


@pytest.mark.slow
def test_another_threshold_or_target_measures_nothing_again(export, monkeypatch):
    first, stages = export()
    assert set(MEASURING) <= set(stages)
    other = {"min_snr": 36, "optimize_for": "cpu"}
    from_nothing, _ = export(cache=False, **other)
    interrupt(monkeypatch, calibration, "gptq_per_group", after=0)
    second, stages = export(**other)
    assert second == from_nothing != first
    assert not set(MEASURING) & set(stages)


@pytest.mark.parametrize("change", [{"file": "b.onnx"}, {"seed": 1}])
@pytest.mark.slow
def test_other_weights_or_samples_share_nothing(export, monkeypatch, change):
    export()
    layers = interrupt(monkeypatch, calibration, "gptq_per_group", after=100)
    assert set(MEASURING) <= set(export(**change)[1]) and len(layers) == 8


@pytest.mark.slow
def test_activations_wait_beside_the_output(export, monkeypatch, tmp_path):
    in_memory, folders, save = export(cache=False)[0], set(), np.save

    def recording(path, *arguments, **keywords):
        if isinstance(path, Path):
            folders.add(path.parent.parent)
        save(path, *arguments, **keywords)

    monkeypatch.setattr("export_model.execution.blocks._MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(np, "save", recording)
    assert export(cache=False)[0] == in_memory
    assert folders == {tmp_path.resolve() / ".out.partial" / "scratch"}


@pytest.mark.slow
def test_layers_are_not_taken_from_a_graph_that_observed_others(export, monkeypatch):
    export(keep_fp32=["layers.3.2"])
    layers = interrupt(monkeypatch, calibration, "gptq_per_group", after=100)
    export()
    assert len(layers) == 8
