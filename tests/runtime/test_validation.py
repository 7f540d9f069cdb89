import json
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import Function, assert_refused, cli, contents, export_json, parse

import export_model
from export_model.report import Check
from export_model.sessions import opening
from export_model.validation.checks import record_placement
from export_model.validation.criteria import compare

ABSENT = [provider for provider in ("cuda", "coreml") if opening.why_unavailable(provider)]


def test_psnr_is_against_the_largest_reference_value():
    found = compare(np.array([10.1, -0.1]), np.array([10.0, 0.0]), floor=39)
    assert (found.psnr, found.max_error, found.passed) == (40, 0.1, True)
    assert not compare(np.array([10.1, -0.1]), np.array([10.0, 0.0]), floor=41).passed


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        ([1, np.nan], [1.0, 2], "NaN"),
        ([1, np.inf], [1.0, 2], "infinities"),
        ([[1.0, 2]], [1.0, 2], "shape"),
        ([1, 3], [1, 2], "differs"),
    ],
)
def test_these_fail_at_any_floor(actual, expected, problem):
    found = compare(np.array(actual), np.array(expected), floor=-1000)
    assert not found.passed
    assert problem in found.problem


def test_a_naive_fp16_graph_fails_and_the_tensor_is_named(tmp_path):
    folder = tmp_path / "out"
    export_model.export(
        Function(lambda x: x * x / x), (torch.full((4,), 1000.0),), folder, fp16=True
    )
    naive = "(float[4] input_0) => (float[4] output) { x = Cast<to=10>(input_0) square = Mul(x, x) y = Div(square, x) output = Cast<to=1>(y) }"
    ir.save(parse(naive), folder / "model.onnx")
    result = cli("validate", folder)
    assert_refused(
        result, "emulated", "Stage at fault: precision", "'square'", "overflows", "1e+06", status=1
    )


def test_damaged_weights_fail_and_the_folder_is_only_read(small_export):
    data = small_export / "model.onnx.data"
    data.write_bytes(bytes(data.stat().st_size))
    before = contents(small_export)
    result = cli("validate", small_export, "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["validation"]["diagnosis"]["stage"] == "graph"
    assert contents(small_export) == before


@pytest.mark.parametrize("provider", ABSENT)
def test_an_absent_provider_is_never_a_pass(small_export, unet_folder, tmp_path, provider):
    missing = {"cuda": "onnxruntime-gpu", "coreml": "Mac"}[provider]
    assert_refused(
        cli("validate", small_export, "--provider", "cpu", "--provider", provider.upper()),
        missing,
        status=3,
    )
    assert_refused(
        cli(
            "diffusers-unet", "--model", unet_folder, "--provider", provider, "-o", tmp_path / "new"
        ),
        missing,
        status=3,
    )
    with pytest.raises(export_model.ProviderError):
        export_model.load(small_export, provider)
    checks = {
        check["provider"]: check
        for check in export_json("validate", small_export)["validation"]["checks"]
    }
    assert (checks["cpu"]["status"], checks[provider]["status"]) == ("passed", "not run")


@pytest.mark.skipif("cuda" not in ABSENT, reason="needs a machine without CUDA")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_lands_on_the_cpu_is_refused(small_export):
    with pytest.raises(opening.SessionError):
        opening.open_session(small_export / "model.onnx", "cuda")


@pytest.mark.parametrize(
    ("taken", "fails"), [([], True), (["Transpose"], True), (["Relu"], True), (["Conv"], False)]
)
def test_a_provider_must_take_real_work(taken, fails):
    check = Check("coreml", "failed")
    record_placement(check, {"coreml": [("a", op) for op in taken], "cpu": [("b", "MatMul")]})
    assert bool(check.reason) == fails
    assert check.left_on_cpu == ["b (MatMul)"]


@pytest.mark.parametrize("provider", ["cuda", "coreml"])
def test_sessions_are_opened_with_the_right_options(small_export, monkeypatch, provider):
    seen = {}

    def refuse(model, options, **given):
        seen.update(given)
        raise RuntimeError("no device")

    monkeypatch.setattr(opening.ort, "InferenceSession", refuse)
    with pytest.raises(opening.SessionError, match="no device"):
        opening.open_session(small_export / "model.onnx", provider)
    assert seen["enable_fallback"] is False
    assert (
        seen["providers"][0][1]
        == {"cuda": {"use_tf32": "0"}, "coreml": {"ModelFormat": "MLProgram"}}[provider]
    )
    assert (seen["disabled_optimizers"] == ["MatMulAddFusion"]) == (provider == "coreml")


def test_io_binding_gives_the_same_outputs(small_export):
    session, inputs = (
        export_model.load(small_export, "cpu").session,
        {"input": np.ones((3, 32), np.float32)},
    )
    np.testing.assert_array_equal(
        opening.run_bound(session, inputs, "cpu")["output"],
        opening.run(session, inputs)["output"],
    )


def test_coremls_cache_key_follows_the_weights(tmp_path):
    def key(layer):
        export_model.export(
            layer, (torch.ones(1, 32),), tmp_path / "out", optimize_for="coreml", validate=False
        )
        return ir.load(tmp_path / "out" / "model.onnx").metadata_props["COREML_CACHE_KEY"]

    first, second = torch.nn.Linear(32, 32, bias=False), torch.nn.Linear(32, 32, bias=False)
    assert key(first) == key(first) != key(second)
    assert key(first).isalnum() and len(key(first)) < 64


def test_using_an_export_needs_no_torch(unet_export, tmp_path):
    folder, _ = unet_export("--fp16", "--optimize-for", "cuda")
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "diffusers", "transformers", "huggingface_hub"]))
from export_model.cli.main import main
folder, output = sys.argv[1:]
for command in (["validate"], ["inspect"], ["bench", "--runs=1"], ["run", "--inputs", folder + "/reference/inputs_0.npz", "-o", output]):
    main([*command, folder], standalone_mode=False)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, folder, tmp_path / "out.npz"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Passed" in done.stdout
    assert np.load(tmp_path / "out.npz")["out_sample"].shape == (1, 4, 16, 16)
    assert ("built for cuda but runs on the CPU" in done.stderr) == ("cuda" in ABSENT)
