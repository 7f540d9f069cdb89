import json
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from helpers import Function, assert_refused, cli, contents, export_json, parse, psnr

import export_model
from export_model.providers.availability import why_unavailable
from export_model.providers.lookup import all_providers
from export_model.validation.criteria import Criteria

ABSENT = [provider.name for provider in all_providers() if why_unavailable(provider)]


def test_psnr_is_against_the_largest_reference_value():
    found = Criteria(39, None).compare(np.array([10.1, -0.1]), np.array([10.0, 0.0]))
    assert (found.psnr, found.max_error, found.passed) == (40, 0.1, True)
    assert not Criteria(41, None).compare(np.array([10.1, -0.1]), np.array([10.0, 0.0])).passed


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        ([1, np.nan], [1.0, 2], "has NaN"),
        ([1.0, 2], [1, np.nan], "has a number where the reference has NaN"),
        ([1, np.inf], [1.0, 2], "has infinities that differ from the reference's"),
        ([[1.0, 2]], [1.0, 2], "has shape [1, 2] in place of [2]"),
        ([1, 3], [1, 2], "differs in 1 of 2 values"),
    ],
)
def test_these_fail_at_any_threshold(actual, expected, problem):
    found = Criteria(-1000).compare(np.array(actual), np.array(expected))
    assert not found.passed
    assert found.problem == problem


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
    missing = {"cuda": "onnxruntime-gpu", "coreml": "Mac", "webgpu": "onnxruntime-ep-webgpu"}[
        provider
    ]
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
    with pytest.raises(
        export_model.ProviderError, match=f"(?s){provider} cannot run here.*{missing}"
    ):
        export_model.load(small_export, provider)
    checks = {
        check["provider"]: check
        for check in export_json("validate", small_export)["validation"]["checks"]
    }
    assert (checks["cpu"]["status"], checks[provider]["status"]) == ("passed", "not run")


def test_coremls_cache_key_follows_the_weights(tmp_path):
    def key(layer):
        export_model.export(
            layer, (torch.ones(1, 32),), tmp_path / "out", optimize_for="coreml", validate=False
        )
        return ir.load(tmp_path / "out" / "model.onnx").metadata_props["COREML_CACHE_KEY"]

    first, second = torch.nn.Linear(32, 32, bias=False), torch.nn.Linear(32, 32, bias=False)
    assert key(first) == key(first) != key(second)
    assert key(first).isalnum() and len(key(first)) < 64
    # The key is inherited with the rest of the metadata, whichever the new target is.
    export_model.optimize(tmp_path / "out", tmp_path / "half", fp16=True)
    assert ir.load(tmp_path / "half" / "model.onnx").metadata_props["COREML_CACHE_KEY"] != key(
        first
    )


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


def test_the_reports_figures_are_those_of_the_saved_file(unet_export):
    folder, report = unet_export("--fp16", "--optimize-for", "cpu")
    comparisons = report["validation"]["checks"][0]["comparisons"]
    session = ort.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    assert len(comparisons) >= 3
    for index, found in enumerate(comparisons[:3]):
        (actual,) = session.run(None, dict(np.load(folder / "reference" / f"inputs_{index}.npz")))
        expected = np.load(folder / "reference" / f"outputs_{index}.npz")["out_sample"]
        assert found["psnr"] == pytest.approx(psnr(actual, expected), abs=0.01)
        assert found["max_error"] == pytest.approx(np.abs(actual - expected).max(), rel=1e-3)
