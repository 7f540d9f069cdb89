"""The real providers. Each test skips, with the reason, where its provider cannot run."""

import numpy as np
import pytest
from helpers import assert_close, export_json

import export_model

PROVIDERS = [
    pytest.param("cuda", marks=pytest.mark.cuda),
    pytest.param("coreml", marks=pytest.mark.coreml),
    pytest.param("webgpu", marks=pytest.mark.webgpu),
]


def built_for(provider):
    """A software adapter is slow, so WebGPU runs only in the tests' own validation."""
    return ["--optimize-for", provider, *(["--provider", "cpu"] if provider == "webgpu" else [])]


@pytest.mark.slow
@pytest.mark.parametrize("precision", [(), ("--fp16",)], ids=["fp32", "fp16"])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_provider_passes_and_takes_what_was_predicted(unet_export, provider, precision):
    folder, report = unet_export(*precision, *built_for(provider))
    (check,) = export_json("validate", folder, "--provider", provider)["validation"]["checks"]
    assert (check["status"], check["emulated"]) == ("passed", False)
    predicted = {each["op"] for each in report["predicted_fit"][0]["fallbacks"]}
    predicted |= {"Gather"} if provider == "webgpu" else set()  # it permutes shapes as it loads
    assert {name.rpartition("(")[2][:-1] for name in check["left_on_cpu"]} <= predicted


@pytest.mark.parametrize("provider", PROVIDERS)
def test_load_runs_on_the_provider(unet_export, provider):
    folder, _ = unet_export("--fp16", *built_for(provider))
    model = export_model.load(folder, provider)
    assert model.provider == provider
    actual = model(dict(np.load(folder / "reference" / "inputs_0.npz")))["out_sample"]
    assert_close(actual, np.load(folder / "reference" / "outputs_0.npz")["out_sample"], 2e-2)


@pytest.mark.slow
@pytest.mark.pretrained
@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_default_unet(tmp_path, provider):
    report = export_json(
        "diffusers-unet",
        "--fp16",
        "--optimize-for",
        provider,
        "--provider",
        provider,
        "-o",
        tmp_path / "out",
    )
    assert [check["status"] for check in report["validation"]["checks"]] == ["passed"]
    assert min(each["snr"] for each in report["validation"]["checks"][0]["comparisons"]) >= 40
