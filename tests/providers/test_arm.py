"""Exports that are planned for ARM CPUs, or only predicted for them, on the real kernels."""

import emulated_arm
import numpy as np
import pytest
import torch
from helpers import Function, assert_close, interface, parse, run, snr

import export_model
from export_model.data.cases import read_cases
from export_model.execution.reference_cpu import in_standard_ops
from export_model.folder.reports import read_report
from export_model.graph.files import load_graph, serialize
from export_model.options import Options
from export_model.precision.lookup import fp32_fallback
from export_model.precision.mixed.emulation import ComputeInFp32
from export_model.providers import processors
from export_model.validation import forecasts
from export_model.workflow.recipe import Recipe


@pytest.fixture
def arm_host(monkeypatch):
    """This process takes its CPU for one that sums in fp16."""
    monkeypatch.setattr(processors, "sums_in_fp16", lambda: True)


def cancelling():
    """The running sum reaches 100,000, and the result is small."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(2048, 64, bias=False)
    signs = torch.tensor([1.0, -1]).repeat_interleave(1024)
    layer.weight.data = signs * 2.0 ** torch.randint(0, 2, (64, 1))
    return Function(lambda m, x: m.layer(100 + 10 * x.tanh()), layer=layer), (torch.randn(4, 2048),)


def forecast(report):
    (found,) = (each for each in report.forecasts if each.provider == "arm")
    return found


def real_snr(on_arm, folder, graph=None):
    """The lowest on the export's first two references."""
    found = []
    for case in read_cases(folder, read_report(folder))[:2]:
        outputs = on_arm(graph or folder / "model.onnx", case.sample.inputs)
        found += [snr(outputs[name], expected) for name, expected in case.expected.items()]
    return np.min(found)


@pytest.fixture(scope="module")
def unplanned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unplanned") / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processors, "sums_in_fp16", lambda: False)
        return folder, export_model.export(*cancelling(), folder, fp16=True)


@pytest.mark.arm
def test_a_sum_that_cancels_is_predicted_to_fail_and_does(unplanned, on_arm):
    folder, report = unplanned
    assert report.validation.passed and forecast(report).holds is False
    assert not np.isfinite(real_snr(on_arm, folder))


@pytest.mark.arm
def test_it_is_right_in_fp32(unplanned, on_arm, arm_host):
    folder, report = unplanned
    graph = load_graph(folder / "model.onnx")
    widened = folder / "widened.onnx"
    widened.write_bytes(serialize(in_standard_ops(graph, fp32_fallback(graph, report))))
    assert real_snr(on_arm, folder, widened) > 60


def test_load_computes_it_in_fp32_on_such_a_cpu(unplanned, arm_host):
    with pytest.warns(UserWarning, match="--processor arm"):
        model = export_model.load(unplanned[0], "cpu")
    module, (x,) = cancelling()
    (y,) = model({model.inputs[0].name: x.numpy()}).values()
    assert snr(y, module(x).detach()) > 60


@pytest.mark.arm
@pytest.mark.parametrize("options", [{"processor": "arm"}, {"optimize_for": "cpu"}], ids=str)
def test_a_plan_for_arm_and_fp16_weights_alone_hold(options, on_arm, tmp_path):
    export_model.export(*cancelling(), tmp_path / "out", fp16=True, **options)
    assert real_snr(on_arm, tmp_path / "out") > 30


@pytest.mark.arm
def test_an_fp16_pool_does_not_load_and_the_plan_avoids_it(on_arm, tmp_path):
    module = torch.nn.Sequential(
        torch.nn.Conv2d(4, 4, 3), torch.nn.AvgPool2d(2), torch.nn.Conv2d(4, 4, 1)
    )
    args = (torch.randn(1, 4, 12, 12),)
    report = export_model.export(module, args, tmp_path / "any", fp16=True)
    assert (forecast(report).holds, "AveragePool" in forecast(report).reason) == (False, True)
    with pytest.raises(emulated_arm.Failure, match="AveragePool"):
        real_snr(on_arm, tmp_path / "any")
    export_model.export(module, args, tmp_path / "arm", fp16=True, processor="arm")
    assert real_snr(on_arm, tmp_path / "arm") > 45
    checks = export_model.validate(tmp_path / "arm").validation.checks
    assert [check.kernels_of for check in checks if check.emulated] == ["arm"]


@pytest.mark.parametrize("offset", [0, 1500])
def test_a_large_model_shares_one_emulation_only_if_that_holds(offset, monkeypatch, tmp_path):
    """ARM's sum starts from the bias, and so loses the small terms that WebGPU's keeps."""
    layer, runs = torch.nn.Linear(512, 64), []
    layer.weight.data *= 30
    layer.bias.data += offset
    module = Function(lambda m, x: m.layer(x) - offset, layer=layer)
    real = forecasts.run_check
    monkeypatch.setattr(forecasts, "run_check", lambda *x: runs.append(x) or real(*x))
    monkeypatch.setattr(forecasts, "_MOST_MACS_FOR_EVERY_CASE", 0)
    monkeypatch.setattr(processors, "sums_in_fp16", lambda: False)
    args, thresholds = (torch.randn(4, 512),), {"min_snr": 20, "min_psnr": 20}
    report = export_model.export(module, args, tmp_path / "out", fp16=True, **thresholds)
    holds = {each.provider: each.holds for each in report.forecasts}
    assert (holds["webgpu"], holds["arm"], len(runs)) == (True, not offset, 3 if offset else 1)


@pytest.mark.arm
@pytest.mark.slow
def test_the_prediction_for_a_unet_is_close(unet_export, on_arm):
    folder, _ = unet_export("--fp16")
    report = read_report(folder)
    case = min(read_cases(folder, report), key=lambda x: x.sample.inputs["sample"].size)
    real = on_arm(folder / "model.onnx", case.sample.inputs)["out_sample"]
    assert forecast(report).holds
    assert forecast(report).snr == pytest.approx(snr(real, case.expected["out_sample"]), abs=5)


@pytest.mark.arm
@pytest.mark.slow
def test_repair_brings_a_unet_to_a_high_threshold_on_arm(unet_export, on_arm):
    folder, _ = unet_export("--fp16", "--processor", "arm", "--min-snr", "48")
    report = read_report(folder)
    case = min(read_cases(folder, report), key=lambda x: x.sample.inputs["sample"].size)
    real = on_arm(folder / "model.onnx", case.sample.inputs)["out_sample"]
    assert report.precision.repairs
    assert snr(real, case.expected["out_sample"]) > 48


@pytest.mark.arm
@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize(
    "cpu",
    ["neoverse-n1", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cortex-a53", "max"))],
)
def test_integer_exports_meet_their_threshold(scheme, cpu, on_arm, tmp_path):
    nn = torch.nn
    module = nn.Sequential(
        nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Flatten(2), nn.Linear(256, 256), nn.GELU()
    )
    samples = [(torch.randn(1, 32, 18, 18),) for _ in range(4)]
    options = {scheme: True, "processor": "arm", "samples": samples, "min_snr": 15, "min_psnr": 20}
    report = export_model.export(module, samples[0], tmp_path / "out", **options)
    assert any(layer.form.startswith(scheme) for layer in report.precision.layers)
    if cpu == "neoverse-n1":
        found = real_snr(on_arm, tmp_path / "out")
    else:
        with emulated_arm.processor(cpu) as run_graph:
            found = real_snr(run_graph, tmp_path / "out")
    assert found > max(15, report.validation.snr - 3)


@pytest.mark.parametrize(
    ("options", "planned"),
    [
        ({}, "arm"),
        ({"providers": ["cpu"]}, "arm"),
        ({"providers": ["cuda"]}, "cuda"),
        ({"optimize_for": "coreml"}, "coreml"),
    ],
    ids=str,
)
def test_an_arm_host_plans_for_itself_unless_told_otherwise(options, planned, arm_host):
    assert Recipe.from_options(Options("fp16", **options)).emulated.name == planned


def test_attention_over_a_dynamic_length_stays_in_fp32(tmp_path):
    module = Function(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    options = {"processor": "arm", "dynamic_shapes": (({2: torch.export.Dim.AUTO},),)}
    args = (torch.randn(1, 2, 6, 8),)
    report = export_model.export(module, args, tmp_path / "out", fp16=True, **options)
    assert [region.kind for region in report.precision.regions] == ["sum"]


def test_a_plan_for_arm_is_not_for_a_gpu():
    with pytest.raises(export_model.InputError, match="plans for a CPU"):
        Recipe.from_options(Options("fp16", processor="arm", optimize_for="cuda"))


@pytest.mark.parametrize(("keys", "widened"), [("64", False), ("4096", True), ("keys", True)])
def test_a_prediction_does_not_cover_a_sum_that_may_be_long(keys, widened, unplanned, arm_host):
    text = f"(float16[4,{keys}] p, float16[{keys},8] v) => (float16[4,8] y) {{ y = MatMul(p, v) }}"
    report = read_report(unplanned[0])
    forecast(report).holds = True
    assert (fp32_fallback(parse(text), report) is not None) == widened


def test_computing_in_fp32_keeps_the_types_of_inputs_and_outputs():
    model = parse("(float16[4] x) => (float16[4] y) { a = Mul(x, x) y = Div(a, x) }")
    widened, x = in_standard_ops(model, ComputeInFp32()), np.full(4, 1000, np.float16)
    assert interface(widened) == interface(model)
    assert [node.outputs[0].dtype.name for node in widened.graph if node.op_type == "Mul"] == [
        "FLOAT"
    ]
    assert_close(run(widened, {"x": x})[0], x)
