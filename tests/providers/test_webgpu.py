"""The WebGPU provider, on its real kernels. A software adapter will do."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import tiny
import torch
from helpers import (
    Function,
    assert_close,
    assert_refused,
    cli,
    export_json,
    feeds,
    parse,
    psnr,
    run,
)
from torch import nn

import export_model
from export_model.execution.reference_cpu import in_standard_ops
from export_model.passes.lowering.fused_ops import ExpandFusedOps
from export_model.providers import sessions
from export_model.providers.fit import predict_for
from export_model.providers.lookup import provider_named
from export_model.providers.placement import find_placement

WEBGPU = provider_named("webgpu")
HEAVY = ("Conv", "Gemm", "MatMul", "Norm", "Softmax")
needs_adapter = pytest.mark.webgpu


def on_webgpu(model, inputs):
    return list(sessions.run(sessions.open_session(model, WEBGPU), inputs).values())


def check_on_webgpu(report):
    return next(each for each in report["validation"]["checks"] if each["provider"] == "webgpu")


def in_another_process(*args, before="", **environment):
    script = f"import sys; {before}\nfrom export_model.cli.main import main; main()"
    command = [sys.executable, "-c", script, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def cancelling():
    """Each result is near 0, after a running sum of over 100,000."""
    layer = nn.Linear(2048, 8, bias=False)
    layer.weight.data = torch.tensor([1.0, -1]).repeat_interleave(1024).repeat(8, 1)
    return layer, (100 + torch.randn(16, 2048).mul(16).round() / 16,)


def test_a_missing_plugin_is_exit_3_with_the_remedy(small_export):
    hidden = "sys.modules['onnxruntime_ep_webgpu'] = None"
    done = in_another_process("validate", small_export, "--provider", "webgpu", before=hidden)
    assert (done.returncode, done.stdout) == (3, "")
    assert "is not installed" in done.stderr and "pip install onnxruntime-ep-webgpu" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Vulkan is used on Linux")
def test_a_missing_driver_is_exit_3_with_the_remedy(small_export, tmp_path):
    none = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    done = in_another_process("bench", small_export, "--provider", "webgpu", **none)
    assert done.returncode == 3
    assert "no Vulkan driver" in done.stderr and "lavapipe" in done.stderr


@needs_adapter
@pytest.mark.slow
def test_the_adapter_is_named_and_the_driver_is_silent(small_export):
    done = in_another_process("validate", small_export, "--provider", "webgpu", "--json")
    check = check_on_webgpu(json.loads(done.stdout))
    assert (check["status"], check["adapter"], check["software"]) == ("passed", *WEBGPU.adapter())
    assert check["adapter"] and check["software"] == ("llvmpipe" in check["adapter"])
    assert all(line.startswith("Validating") for line in done.stderr.splitlines())
    text = " ".join(cli("validate", small_export, "--provider", "webgpu").stdout.split())
    assert check["adapter"] in text
    assert ("no real GPU" in text) == check["software"]


@needs_adapter
def test_a_software_adapter_is_used_only_when_asked_for(tmp_path, monkeypatch):
    folder, x = tmp_path / "out", torch.randn(2, 32)
    report = export_model.export(nn.Linear(32, 16), (x,), folder, fp16=True, optimize_for="webgpu")
    assert check_on_webgpu(json.loads(report.to_json()))["status"] == "passed"
    software = WEBGPU.adapter()._replace(is_software=True)
    monkeypatch.setattr(type(WEBGPU), "adapter", lambda self: software)
    check = check_on_webgpu(export_json("validate", folder))
    assert (check["status"], "--provider webgpu" in check["reason"]) == ("not run", True)
    with pytest.warns(UserWarning, match="runs on the CPU.*software"):
        assert export_model.load(folder).provider == "cpu"
    monkeypatch.setattr(type(WEBGPU), "adapter", lambda self: software._replace(is_software=False))
    assert export_model.load(folder).provider == "webgpu"


@needs_adapter
def test_run_and_bench(small_export, tmp_path):
    inputs, output = small_export / "reference" / "inputs_0.npz", tmp_path / "out.npz"
    ran = export_json("run", small_export, "--provider", "webgpu", "--inputs", inputs, "-o", output)
    assert ran["provider"] == "webgpu"
    expected = np.load(small_export / "reference" / "outputs_0.npz")["output"]
    assert_close(np.load(output)["output"], expected, 1e-5)
    timed = export_json("bench", small_export, "--provider", "webgpu", "--runs=1")
    assert (timed["provider"], timed["adapter"]) == ("webgpu", WEBGPU.adapter().name)
    assert "Gemm" in [each["op"] for each in timed["slowest_ops"]]


@needs_adapter
def test_io_binding_takes_any_type_layout_and_size():
    model = parse(
        "(float16[n,4] x, int64[n] i, bool[n] m) => (float16[n,4] y, int64[n] j, bool[n] k) { y = Relu(x) j = Add(i, i) k = Not(m) }"
    )
    session = sessions.open_session(model, WEBGPU)
    for size in (5, 1, 0):
        x, i = np.asfortranarray(feeds(model, n=size)["x"]), np.arange(size) << 40
        found = sessions.run(session, {"x": x, "i": i, "m": i > 0}, WEBGPU.device)
        for actual, expected in zip(found.values(), (x.clip(0), 2 * i, i == 0), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@needs_adapter
def test_what_it_leaves_on_the_cpu_is_reported_and_was_predicted():
    model = parse(
        "(float[2,4] x) => (float[2,4] y) { [product] a = MatMul(x, w) [round] b = Round(a) [relu] y = Relu(b) }",
        w=(4, 4),
    )
    found = find_placement(sessions.open_session(model, WEBGPU), WEBGPU)
    assert (found.left_on_cpu, found.fault) == (["round (Round)"], "")
    assert found.taken == {"MatMul": 1, "Relu": 1}
    predicted = predict_for(model, WEBGPU)
    assert ([each.node for each in predicted.fallbacks], predicted.partitions) == (["round"], 2)


@needs_adapter
def test_a_result_from_the_cpu_is_no_pass(tmp_path):
    module = Function(lambda x: (x.double() @ x.double()).float())
    export_model.export(module, (torch.randn(4, 4),), tmp_path / "out")
    result = cli("validate", tmp_path / "out", "--provider", "webgpu")
    assert_refused(result, "took no real work", status=1)
    with pytest.raises(export_model.ProviderError, match="none of the real work"):
        export_model.load(tmp_path / "out", "webgpu")


@needs_adapter
def test_a_cancelling_sum_is_predicted_to_fail_and_diagnosed(tmp_path):
    report = export_model.export(*cancelling(), tmp_path / "out", fp16=True, providers=["cpu"])
    assert {each.provider: each.holds for each in report.forecasts} == {
        "cuda": True,
        "coreml": True,
        "webgpu": False,
        "arm": False,
    }
    result = cli("validate", tmp_path / "out", "--provider", "webgpu")
    assert_refused(result, "Stage at fault: provider", "(Gemm", "inside its kernel", status=1)


@needs_adapter
@pytest.mark.parametrize(
    "options",
    [{"optimize_for": "webgpu", "providers": ["cpu"]}, {"providers": ["webgpu"]}],
    ids=["planned with no adapter", "portable, and asked for by name"],
)
def test_a_cancelling_sum_is_planned_for(tmp_path, options):
    layer, args = cancelling()
    report = export_model.export(layer, args, tmp_path / "out", fp16=True, **options)
    assert "running sum" in report.precision.regions[0].reason
    actual = export_model.load(report.folder, "webgpu")(input=args[0])["output"]
    assert psnr(actual, layer(*args).detach()) > 60


@needs_adapter
@pytest.mark.parametrize(
    ("function", "example", "unseen"),
    [
        (lambda x: x.mean(-1), torch.rand(2, 8), 30 + torch.rand(2, 9000)),
        (lambda x: x[:, :256].cumsum(-1), torch.rand(2, 8), 3 + torch.rand(2, 9000)),
        (lambda x: x.logsumexp(-1), torch.rand(2, 8), 500 + torch.rand(2, 8)),
        (lambda x: x.log_softmax(-1), torch.rand(2, 8), torch.zeros(2, 70_000)),
        (lambda x: x.softmax(-1), torch.rand(2, 8), torch.zeros(2, 70_000)),
        (
            lambda x: nn.functional.layer_norm(x[:, :4], [4], eps=1e-12) + 1,
            torch.rand(2, 8),
            torch.zeros(2, 8),
        ),
        (
            lambda x: nn.functional.scaled_dot_product_attention(
                x[:, None, :8, None], *[x[:, None, :, None].expand(-1, -1, -1, 1)] * 2, scale=0.01
            ),
            torch.randn(2, 12) + 3,
            torch.randn(2, 8192) + 3,
        ),
    ],
    ids=["mean", "cumsum", "logsumexp", "log softmax", "softmax", "constant row", "many keys"],
)
def test_hazards_that_no_sample_showed(tmp_path, function, example, unseen):
    export_model.export(
        Function(function),
        (example,),
        tmp_path / "out",
        dynamic_shapes=({1: torch.export.Dim("n", min=8)},),
        fp16=True,
        optimize_for="webgpu",
        providers=["cpu"],
    )
    actual = export_model.load(tmp_path / "out", "webgpu")(input_0=unseen)["output"]
    assert psnr(actual, function(unseen)) > 50


@needs_adapter
@pytest.mark.parametrize(
    "function",
    [lambda x: nn.functional.interpolate(x, scale_factor=2, mode="bicubic"), torch.sinh],
    ids=["a shader that does not compile", "one that cancels"],
)
def test_faulty_fp16_kernels_are_avoided(tmp_path, function):
    module = Function(lambda m, x: m.conv(function(m.conv(x))), conv=nn.Conv2d(4, 4, 1, bias=False))
    x = torch.randn(1, 4, 6, 6) / 300
    report = export_model.export(module, (x,), tmp_path / "out", fp16=True, optimize_for="webgpu")
    assert [region.kind for region in report.precision.regions] == ["kernel"]
    actual = export_model.load(report.folder, "webgpu")(input_0=x)["output"]
    assert psnr(actual, module(x).detach()) > 55


@needs_adapter
@pytest.mark.parametrize(
    ("inputs", "call", "outputs"),
    [
        ("float[2,3,8] x, float[8] b, float[2,3,8] s", "BiasAdd(x, b, s)", "y"),
        ("float[2,3,2560] x, float[2560] b", "BiasSplitGelu(x, b)", "y"),
        ("float[2,3,8] x, float[2,3,8] s, float[8] g, float[8] b, float[8] c", "SkipLayerNormalization<epsilon=0.1>(x, s, g, b, c)", "y, , , t"),
        ("float[2,5,16] x, float[2,70,16] k, float[2,70,16] v", "MultiHeadAttention<num_heads=2>(x, k, v)", "y"),
        ("float[2,40,12] x, float[2,7,12] k, float[2,7,8] v, float[2,1,40,7] b", "MultiHeadAttention<num_heads=2, scale=0.3>(x, k, v, , , b)", "y"),
    ],
)  # fmt: skip
def test_our_expansions_match_its_fused_kernels(inputs, call, outputs):
    results = ", ".join(f"float[] {name}" for name in outputs.replace(",", " ").split())
    model = parse(f"({inputs}) => ({results}) {{ {outputs} = com.microsoft.{call} }}")
    assert not find_placement(sessions.open_session(model, WEBGPU), WEBGPU).left_on_cpu
    fused = on_webgpu(model, feeds(model))
    assert ExpandFusedOps()(model).modified
    for actual, expected in zip(run(model, feeds(model)), fused, strict=True):
        assert_close(actual, expected, 1e-5)


@needs_adapter
def test_the_fused_kernels_that_we_avoid_are_still_faulty():
    """When this fails, a new release of the plugin may have made them worth emitting."""
    geglu = parse("(float16[1,2,64] x, float16[64] b) => (float16[] y) { y = com.microsoft.BiasSplitGelu(x, b) }")  # fmt: skip
    # Its fp16 shader does not compile. After an fp32 one has run, that is used in its place.
    with contextlib.suppress(sessions.SessionError):
        expected = run(in_standard_ops(geglu), feeds(geglu))[0]
        assert not psnr(on_webgpu(geglu, feeds(geglu))[0], expected) > 20
    attention = parse("(float[1,32,8] x, float[1,32,8] k) => (float[] y) { y = com.microsoft.MultiHeadAttention<num_heads=1>(x, k, k) }")  # fmt: skip
    figure = psnr(on_webgpu(attention, feeds(attention))[0], run(attention, feeds(attention))[0])
    assert figure < 50 or not WEBGPU.adapter().is_software


@needs_adapter
def test_a_graph_with_the_faulty_attention_is_not_trusted(unet_export, monkeypatch):
    folder, _ = unet_export("--fp16", "--optimize-for", "cpu")
    with pytest.raises(export_model.ProviderError, match="MultiHeadAttention is known to be wrong"):
        export_model.load(folder, "webgpu")
    hardware = WEBGPU.adapter()._replace(is_software=False)
    monkeypatch.setattr(type(WEBGPU), "adapter", lambda self: hardware)
    check = check_on_webgpu(export_json("validate", folder))
    assert (check["status"], "known to be wrong" in check["reason"]) == ("not run", True)


@needs_adapter
def test_repair_with_no_adapter_promotes_the_sum_that_costs_most(tmp_path):
    """The middle layer's terms cancel. That is no overflow, and plain rounding would not show it."""
    middle, x = nn.Linear(1024, 32, bias=False), torch.randn(16, 32)
    middle.weight.data = torch.tensor([1.0, -1]).repeat_interleave(512) + torch.randn(32, 1024) / 4
    module = Function(
        lambda m, x: m.last(m.middle(m.first(x) + 1)).relu(),
        first=nn.Linear(32, 1024),
        middle=middle,
        last=nn.Linear(32, 32),
    )
    options = {"fp16": True, "providers": ["cpu"], "min_snr": 45}
    assert not export_model.export(module, (x,), tmp_path / "a", **options).precision.repairs
    report = export_model.export(module, (x,), tmp_path / "b", optimize_for="webgpu", **options)
    assert [region.kind for region in report.precision.regions] == ["repair"]
    assert 0.4 < report.precision.fp16_share < 0.6
    assert export_model.validate(tmp_path / "b", ["webgpu"]).passed
    with pytest.raises(export_model.ValidationError, match="round more than"):
        export_model.validate(tmp_path / "a", ["webgpu"])


def assert_runs_on_the_gpu(report):
    check = check_on_webgpu(report)
    assert check["status"] == "passed"
    assert [
        x for x in check["left_on_cpu"] if any(op in x.rpartition("(")[2] for op in HEAVY)
    ] == []


@needs_adapter
@pytest.mark.slow
def test_a_pipeline_passes_and_generates(tmp_path):
    source, folder = tiny.saved(tiny.pipeline("sd"), tmp_path / "sd"), tmp_path / "out"
    report = export_json(
        "diffusers-pipeline", "--model", source, "--fp16", "--optimize-for", "webgpu", "-o", folder
    )
    assert_runs_on_the_gpu(report)
    assert all(part["precision"]["fp16_share"] >= 0.6 for part in report["components"].values())
    drawn = cli("generate", folder, "--provider", "webgpu", "--prompt", "a cat", "--steps=2", "-o", tmp_path / "a.png")  # fmt: skip
    assert drawn.exit_code == 0, drawn.stderr
    assert (tmp_path / "a.png").stat().st_size > 1000


@needs_adapter
@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google/flan-t5-small"])
def test_text_models_pass_as_predicted_and_never_wait_for_the_cpu(tmp_path, name):
    folder = tmp_path / "out"
    report = export_json("transformers", "--model", name, "--fp16", "--optimize-for", "webgpu", "-o", folder)  # fmt: skip
    assert_runs_on_the_gpu(report)
    assert report["precision"]["fp16_share"] >= 0.6
    emulated = next(check for check in report["validation"]["checks"] if check["emulated"])
    lowest = [min(x["snr"] for x in each["comparisons"]) for each in (emulated, check_on_webgpu(report))]  # fmt: skip
    assert lowest[0] == pytest.approx(lowest[1], abs=4)

    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "as-run.onnx")
    sessions.open_session(folder / "model.onnx", WEBGPU, options=options)
    assert "MemcpyToHost" not in {node.op_type for node in ir.load(tmp_path / "as-run.onnx").graph}
