"""Input past a limit is refused at once, and ordinary input in any usual form works."""

import codecs
import json
import os
import shutil
import subprocess
import sys
import zipfile

import huggingface_hub
import numpy as np
import onnx_ir as ir
import pytest
import tiny
import transformers
from helpers import assert_refused, cli, export_json, parse
from huggingface_hub.utils import httpx

from export_model.models.checkpoints import hub


@pytest.mark.slow
def test_sizes_past_the_limits(unet_folder, small_export, tmp_path):
    unet = "diffusers-unet", "--model", unet_folder, "-o", tmp_path / "out"
    assert_refused(cli(*unet, "--shape=height=100000"), "limit, which is 1 to 16,384")
    assert_refused(cli(*unet, "--shape=height=16000,width=16000"), "the limit is 268,435,456")
    assert_refused(cli(*unet, "--shape=height=640,width=640"), "one tensor inside the model")
    for command in (["bench"], ["optimize", "-o", tmp_path / "out"]):
        assert_refused(cli(*command, small_export, "--shape=batch=10000000"), "1 to 65,536")


@pytest.mark.parametrize(("shape", "dtype"), [((10**6, 10**6), "<f4"), ((4,), "<U500000000")])
def test_a_header_that_claims_a_huge_array(small_export, tmp_path, shape, dtype):
    with (
        zipfile.ZipFile(tmp_path / "in.npz", "w") as archive,
        archive.open("input.npy", "w") as file,
    ):
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
    result = cli("run", small_export, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "y.npz")
    assert_refused(result, "in.npz", "the limit is 268,435,456")


def test_a_pattern_that_overflows(small_export, tmp_path):
    pattern = "a{99999999999999999999}"
    result = cli("optimize", small_export, "--fp16", "--keep-fp32", pattern, "-o", tmp_path / "x")
    assert_refused(result, "is not a regular expression")


@pytest.mark.parametrize("arrays", [{}, {"output": np.zeros((0, 16), np.float32)}], ids=str)
def test_an_empty_reference(small_export, arrays):
    for path in small_export.glob("reference/outputs_*.npz"):
        np.savez(path, **arrays)
    assert_refused(cli("validate", small_export), "are empty")


@pytest.mark.parametrize(
    "changes",
    [{"domain": {"conditions": ["__import__('os')"]}}, {"axis_rules": {"batch": {"multiple": 0}}}],
)
def test_a_domain_that_is_damaged(small_export, changes):
    path = small_export / "report.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    assert_refused(cli("validate", small_export), "is damaged")


def test_samples_with_no_item_prove_nothing(small_export, tmp_path):
    np.savez(tmp_path / "in.npz", input=np.zeros((0, 32)))
    result = cli("optimize", small_export, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "x")
    assert_refused(result, "is empty in every sample")


def test_a_lone_array_serves_a_model_with_one_input(small_export, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, 32)))
    given = "--inputs", tmp_path / "x.npy"
    assert export_json("run", small_export, *given, "-o", tmp_path / "y.npz")["outputs"] == {
        "output": [3, 16]
    }
    assert (
        export_json("optimize", small_export, *given, "-o", tmp_path / "z")["samples"][0] == "x.npy"
    )
    model = parse("(float[2] a, float[2] b) => (float[2] y) { y = Add(a, b) }")
    ir.save(model, tmp_path / "add.onnx")
    result = cli("run", tmp_path / "add.onnx", *given, "-o", tmp_path / "y.npz")
    assert_refused(result, "the model has several inputs")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_reader_that_leaves_early(small_export, flags):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "export_model", "inspect", small_export, *flags]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_escape_in_a_name_is_shown_as_text(tmp_path):
    model = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.graph.inputs[0].name, model.graph.outputs[0].name = "x\x1b[2J", "y\x9b\r"
    ir.save(model, tmp_path / "in.onnx")
    np.savez(tmp_path / "in.npz", other=1)
    for arguments in (
        ["inspect"],
        ["optimize", "-o", tmp_path / "out"],
        ["bench", "--inputs", tmp_path / "in.npz"],
    ):
        result = cli(*arguments, tmp_path / "in.onnx")
        assert not set("\x1b\x9b\r") & set(result.output)
        assert r"x\x1b[2J" in result.output or r"y\x9b\r" in result.output


def bert(tmp_path, **options):
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
    )
    return tiny.saved(transformers.BertModel(config), tmp_path / "model", **options)


@pytest.mark.parametrize("kind", ["diffusers-unet", "transformers"])
def test_a_byte_order_mark_in_a_config_is_named(unet_folder, tmp_path, kind):
    folder = (
        bert(tmp_path) if kind == "transformers" else shutil.copytree(unet_folder, tmp_path / "m")
    )
    (folder / "config.json").write_bytes(codecs.BOM_UTF8 + (folder / "config.json").read_bytes())
    assert_refused(cli(kind, "--model", folder, "-o", tmp_path / "out"), "a byte-order mark")


def test_shards_have_the_names_that_the_index_gives_them(tmp_path):
    folder = bert(tmp_path, max_shard_size="20KB")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-0', '"model.safetensors-0'))
    for shard in folder.glob("model-0*"):
        shard.rename(folder / shard.name.replace("model-", "model.safetensors-"))
    assert export_json("transformers", "--model", folder, "-o", tmp_path / "out")["validation"][
        "passed"
    ]


@pytest.mark.slow
def test_xlnet_has_no_limit_on_its_length(tmp_path):
    config = transformers.XLNetConfig(vocab_size=50, d_model=16, n_layer=1, n_head=2, d_inner=16)
    folder = tiny.saved(transformers.XLNetModel(config), tmp_path / "model")
    report = export_json("transformers", "--model", folder, "-o", tmp_path / "out")
    assert "limit" not in report["axis_rules"]["sequence"]


def proxy_refusal():
    response = httpx.Response(407, request=httpx.Request("GET", "http://localhost"))
    return huggingface_hub.errors.HfHubHTTPError("407", response=response)


@pytest.mark.parametrize(
    "error",
    [
        httpx.RemoteProtocolError("dropped"),
        httpx.ProxyError("407"),
        OSError("short"),
        proxy_refusal(),
    ],
    ids=["dropped", "tunnel", "short file", "407"],
)
@pytest.mark.parametrize("failures", [2, 3])
def test_a_failed_download_is_tried_three_times(
    unet_folder, tmp_path, monkeypatch, error, failures
):
    calls = []

    def download(*_, **__):
        calls.append(1)
        if len(calls) <= failures:
            raise error
        return unet_folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(hub.time, "sleep", lambda seconds: None)
    result = cli("diffusers-unet", "--model", "a/b", "--no-validate", "-o", tmp_path / "out")
    if failures == 2:
        assert result.exit_code == 0, result.stderr
    else:
        assert_refused(result, "cannot be reached")


@pytest.mark.pretrained
def test_offline_on_a_cache_that_holds_only_what_diffusers_needs(tmp_path):
    cache = tmp_path / "hub"
    needed = ["config.json", "diffusion_pytorch_model.safetensors"]
    root = huggingface_hub.snapshot_download(
        "google/ddpm-cifar10-32", cache_dir=cache, allow_patterns=needed
    )
    done = subprocess.run(
        [sys.executable, "-m", "export_model", "diffusers-unet", "--no-validate", "--json"],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache)},
        cwd=tmp_path,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert root.endswith(json.loads(done.stdout)["source"]["revision"])
