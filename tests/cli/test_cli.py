import json
import os
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import tiny
import torch
from helpers import Function, assert_close, assert_refused, cli, export_json

import export_model


def command(*args, **environment):
    argv = [sys.executable, "-m", "export_model", *map(str, args)]
    return subprocess.run(argv, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    ("args", "phrases"),
    [
        (["diffuser-unet"], ["Unknown kind", "Did you mean 'diffusers-unet'"]),
        (["diffusers-unet", "--shape", "hieght=8"], ["Unknown axis", "Did you mean 'height'"]),
        (["diffusers-unet", "--shape", "batch=0"], ["at least 1"]),
        (["diffusers-unet", "--skip", "transpose"], ["Did you mean 'transposes'"]),
        (["diffusers-unet", "--skip", "lower-attention"], ["cannot be skipped"]),
        (["diffusers-unet", "--keep-fp32", "conv"], ["Add --fp16"]),
        (["diffusers-unet", "--fp16", "--keep-fp32", "("], ["not a regular expression"]),
        (["diffusers-unet", "--min-psnr", "nan"], ["decibels"]),
        (["diffusers-unet", "--max-weight-growth", "0.5"], ["at least 1"]),
        (["diffusers-unet", "--model", "./nowhere"], ["no folder './nowhere'"]),
        (["diffusers-unet", "--variant", "ema"], ["no 'ema' weights"]),
        (["diffusers-vae-decoder"], ["holds UNet2DConditionModel", "AutoencoderKL"]),
        (["transformers"], ["UNet2DConditionModel", "KIND"]),
    ],
)
def test_bad_arguments_exit_2_and_leave_nothing(unet_folder, tmp_path, args, phrases):
    assert_refused(cli("--model", unet_folder, "-o", tmp_path / "out", *args), *phrases)
    assert not list(tmp_path.iterdir())


def test_an_output_folder_with_other_files_is_refused(unet_folder, tmp_path):
    (tmp_path / "report.json").write_text("{}")
    assert_refused(
        cli("diffusers-unet", "--model", unet_folder, "-o", tmp_path),
        "report.json",
        "Nothing was changed",
    )
    assert (tmp_path / "report.json").read_text() == "{}"


def test_no_network_is_said_plainly(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    result = cli("diffusers-unet", "-o", tmp_path / "out", "--json")
    assert_refused(result)
    assert "cannot be reached" in json.loads(result.stdout)["error"]


def test_a_real_process_prints_stages_and_a_summary_and_no_noise(tmp_path):
    folder = tiny.saved(tiny.plain_unet(), tmp_path / "modèle [bold] un")
    options = ["--optimize-for", "CoreML", "--provider", "CPU", "--shape", "BATCH=2"]
    done = command(
        "DIFFUSERS-UNET",
        "--model",
        "~/modèle [bold] un/",
        "-o",
        "~/sortie é/",
        *options,
        HOME=str(tmp_path),
    )
    assert done.returncode == 0, done.stderr
    assert all(line.endswith(" s)") for line in done.stderr.splitlines())
    assert done.stderr.startswith("Loading the model")
    assert folder.name in done.stdout
    assert (tmp_path / "sortie é" / "model.onnx").is_file()


def test_run_writes_what_load_gives(small_export, tmp_path):
    x = np.arange(64, dtype=np.int32).reshape(2, 32)
    np.savez(tmp_path / "in.npz", input=x)
    assert (
        cli(
            "-v",
            "run",
            small_export,
            "--inputs",
            tmp_path / "in.npz",
            "-o",
            tmp_path / "new" / "out.npz",
        ).exit_code
        == 0
    )
    assert_close(
        np.load(tmp_path / "new" / "out.npz")["output"],
        export_model.load(small_export)(input=x)["output"],
    )
    assert_refused(
        cli("run", small_export, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "in.npz"),
        "the input file",
    )
    assert_refused(
        cli("run", tmp_path / "nowhere", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "x.npz"),
        "no folder",
    )


def test_inspect_and_bench_take_a_bare_onnx_file(small_export, tmp_path):
    for name in ("model.onnx", "model.onnx.data"):
        (small_export / name).rename(tmp_path / name)
    file = tmp_path / "model.onnx"
    assert export_json("inspect", file, "--shape", "batch=3")["flops"] == 2 * 3 * 32 * 16
    measured = export_json("bench", file, "--shape", "batch=3", "--runs", "2", "--provider", "cpu")
    assert (measured["runs"], measured["flops"], measured["slowest_ops"][0]["op"]) == (
        2,
        3072,
        "Gemm",
    )
    assert {"median_ms", "spread_ms", "peak_memory_bytes", "gflops", "matmul_gflops"} < set(
        measured
    )
    assert "Multiply-accumulates at input [1, 32]" in cli("inspect", file).stdout
    assert_refused(cli("inspect", file, "--shape", "width=3"), "Unknown dynamic axis")


def test_a_commands_options_may_come_before_its_name(small_export, tmp_path):
    assert export_json("--fp16", "-o", tmp_path / "out", "optimize", small_export)["fp16"]


def test_help_has_examples_and_imports_nothing_heavy():
    done = command("--help", PYTHONPROFILEIMPORTTIME="1")
    assert "export-model --fp16 diffusers-unet" in done.stdout
    assert not {"numpy", "onnx", "torch", "rich"} & {
        line.rpartition("|")[2].strip() for line in done.stderr.splitlines()
    }


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("diffusers-u", "diffusers-unet"),
        ("val", "validate"),
        ("--optimize-for co", "coreml"),
        ("validate x --min-p", "--min-psnr"),
    ],
)
def test_shell_completion(typed, offered):
    words = {"COMP_WORDS": f"export-model {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert command(_EXPORT_MODEL_COMPLETE="bash_complete", **words).stdout.split() == [
        f"plain,{offered}"
    ]


def test_run_refuses_integers_that_the_module_would_have_scaled(tmp_path):
    module = Function(lambda x: x * 1 if x.is_floating_point() else x / 255)
    export_model.export(module, (torch.rand(4, 8),), tmp_path / "out")
    np.savez(tmp_path / "in.npz", input_0=np.ones((4, 8), np.int64))
    result = cli("run", tmp_path / "out", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "y.npz")
    assert_refused(result, "treats otherwise")
