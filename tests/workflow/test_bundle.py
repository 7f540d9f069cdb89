"""The bundle machinery, on two ONNX graphs that have nothing to do with diffusers."""

import json

import numpy as np
import onnx_ir as ir
import pytest
from helpers import assert_close, parse, run, snr

import export_model
from export_model.execution.isolation import IsolatedSession
from export_model.exporters.onnx_source import load_onnx_source
from export_model.models.bundle import ReferenceRun
from export_model.options import Options
from export_model.report.notes import add_note
from export_model.workflow.bundle import build_bundle
from export_model.workflow.jobs import run_job
from export_model.workflow.recipe import Recipe

X = np.random.default_rng(0).standard_normal((2, 32), np.float32)
LAYER = "(float[2,32] x) => (float[2,32] y) { a = MatMul(x, w) y = Tanh(a) }"


class Loop:
    """Encodes once, then applies `step` a number of times. The count is a shared file."""

    name, kind, top_level, generates_text = "loop", "toy", None, False
    components, main_component, provenance = ("encoder", "step"), "step", None

    def __init__(self, home, turns):
        self._home, self._turns, self.examples = home, turns, []
        for name in self.components:
            ir.save(parse(LAYER, w=(32, 32)), home / f"{name}.onnx")

    def write_shared_files(self, folder):
        self._folder = folder
        (folder / "turns.json").write_text(str(self._turns))

    def weight_bytes(self):
        return 2 * 4 * 32 * 32

    stored_weight_bytes = weight_bytes

    def run_reference(self, calibrating, validating):
        add_note("A toy.")
        outputs = self._run(lambda name: lambda x: run(self._home / f"{name}.onnx", {"x": x})[0])
        return ReferenceRun("one run", outputs)

    def fill_report(self, report):
        report.natural_shapes = {"x": [2, 32]}

    def open(self, component):
        return load_onnx_source(
            self._home / f"{component}.onnx", self._home, {}, False, [{"x": X}], True
        )

    def split_component(self, component):
        return False

    def run_export(self, open_model):
        models = {name: open_model(self._folder / name) for name in self.components}
        return self._run(lambda name: lambda x: models[name](x=x)["y"])

    def _run(self, part):
        state = part("encoder")(X)
        for _ in range(json.loads((self._folder / "turns.json").read_text())):
            state = part("step")(state)
        return {"state": state}

    def write_derived_files(self, report):
        pass

    def save_example(self, outputs, runtime):
        self.examples.append(outputs)


def export(bundle, folder, **options):
    recipe = Recipe.from_options(Options.from_keywords(providers=["cpu"], **options))
    return run_job(lambda stage: build_bundle(bundle, recipe, stage), recipe, folder)


def test_each_graph_and_the_whole_are_checked(tmp_path):
    report = export(Loop(tmp_path, turns=1), tmp_path / "out", fp16=True, keep_fp32=["nowhere"])
    assert [part.passed for part in report.components.values()] == [True, True]
    assert [(c.emulated, c.status, c.comparisons[0].output) for c in report.validation.checks] == [
        (False, "passed", "state"),
        (True, "passed", "state"),
    ]
    assert {"turns.json", "encoder/model.onnx", "step/model.onnx"} < set(report.files)
    assert report.notes[::3] == ["A toy.", "--keep-fp32 matched nothing in any component."]
    assert export_model.validate(tmp_path / "out").passed
    (expected,) = run(tmp_path / "step.onnx", {"x": X})
    assert_close(export_model.load(tmp_path / "out" / "step", "cpu")(x=X)["y"], expected, 2e-2)


def test_parts_that_pass_alone_can_fail_together(tmp_path):
    bundle = Loop(tmp_path, turns=1)
    outputs = bundle.run_export
    bundle.run_export = lambda open_model: {"state": 1.1 * outputs(open_model)["state"]}
    with pytest.raises(export_model.ValidationError, match="errors add up") as caught:
        export(bundle, tmp_path / "out", fp16=True)
    assert [part.passed for part in caught.value.report.components.values()] == [True, True]
    assert len(bundle.examples) == 3  # the first plan, and two more accurate ones
    assert not (tmp_path / "out").exists()
    with pytest.raises(export_model.ValidationError, match="failed its own, fuller validation"):
        export_model.validate(tmp_path / "out.failed")


@pytest.mark.parametrize(("scheme", "turns"), [("int8", 3), ("fp16", 60)])
@pytest.mark.slow
def test_parts_are_planned_again_when_their_errors_add_up(tmp_path, scheme, turns):
    bundle = Loop(tmp_path, turns)  # these weights make the loop chaotic
    report = export(bundle, tmp_path / "out", min_snr=20, **{scheme: True})
    assert any("errors added up" in note for note in report.notes)
    bundle.write_shared_files(tmp_path / "out")
    actual = bundle.run_export(export_model.load)
    assert snr(actual["state"], bundle.run_reference(False, True).outputs["state"]) > 20


def test_a_run_that_compares_nothing_is_no_pass(tmp_path):
    bundle = Loop(tmp_path, turns=1)
    bundle.run_reference = lambda calibrating, validating: ReferenceRun("no outputs", {})
    with pytest.raises(export_model.ValidationError, match="Validation failed on cpu"):
        export(bundle, tmp_path / "out")


def test_it_stops_at_the_first_part_that_fails(tmp_path):
    with pytest.raises(export_model.ValidationError, match=r"'encoder/y' .*\n.* In encoder: ") as e:
        export(Loop(tmp_path, turns=1), tmp_path / "out", fp16=True, min_psnr=301)
    assert list(e.value.report.components) == ["encoder"]


def test_every_components_fallbacks_reach_the_verdict(tmp_path, monkeypatch):
    start = IsolatedSession.__init__

    def with_a_fallback(self, *given, **named):
        start(self, *given, **named)
        self.placement.left_on_cpu = ["gather (Gather)"]

    monkeypatch.setattr(IsolatedSession, "__init__", with_a_fallback)
    report = export(Loop(tmp_path, turns=1), tmp_path / "out")
    for found in (report, export_model.validate(tmp_path / "out", ["cpu"])):
        (check,) = found.validation.checks
        assert check.left_on_cpu == ["encoder/gather (Gather)", "step/gather (Gather)"]
    assert "left 2 nodes on the CPU" in (tmp_path / "out" / "report.html").read_text()
