"""The runtime-only install: what it holds, what runs in it, and what it says about the rest."""

import json
import re
import shlex
import shutil

import numpy as np
import onnx_ir as ir
import pytest
from helpers import assert_refused, export_json, parse
from packaging.requirements import Requirement
from released.stored_exports import copy_of
from runtime_only import ROOT, Environment, project, with_their_dependencies

import export_model

RELEASED = ROOT / "tests" / "released" / "format-1"
FULL, RUNTIME = project(ROOT), project(ROOT / "runtime")


def test_the_lists_of_dependencies_are_in_step():
    only_runtime = set(RUNTIME["dependencies"]) - set(FULL["dependencies"])
    assert [Requirement(text).name for text in only_runtime] == ["onnxruntime-genai"]
    assert RUNTIME["version"] == f"{export_model.__version__}+runtime"
    for key in ("name", "license", "requires-python", "scripts"):
        assert RUNTIME[key] == FULL[key]
    for name, extra in RUNTIME["optional-dependencies"].items():
        assert extra == FULL["optional-dependencies"][name]
    names = {Requirement(text).name for text in RUNTIME["dependencies"]}
    listed = re.findall(r"^\w\S*", (ROOT / "requirements-runtime.txt").read_text(), re.MULTILINE)
    assert set(listed) == names - {"onnxruntime", "onnxruntime-genai"} | {"networkx", "onnxscript"}
    installed = with_their_dependencies(RUNTIME["dependencies"])
    assert not installed.keys() & {"torch", "transformers", "onnxscript", "networkx"}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("venv"))


@pytest.mark.slow
def test_exports_validate_run_and_are_measured(environment, tmp_path):
    classifier, sample, result = (
        RELEASED / "classifier-int8",
        tmp_path / "in.npz",
        tmp_path / "o.npz",
    )
    inputs = {"input_ids": np.array([[5, 6, 7]]), "attention_mask": np.ones((1, 3), np.int64)}
    np.savez(sample, **inputs)
    decoder = copy_of("decoder-int4", tmp_path)
    *others, inspected, failed = environment.commands(
        ["validate", copy_of("unet-cuda", tmp_path)],  # in emulated fp16, with expanded ops
        ["validate", decoder],
        ["bench", decoder, "--runs", "1"],
        ["run", classifier, "--inputs", sample, "-o", result],
        ["inspect", classifier, "--json"],
        ["validate", copy_of("classifier-int8", tmp_path), "--min-snr", "100"],
    )
    assert [each.exit_code for each in others] == [0] * 4, others
    with np.load(result) as outputs:
        assert np.array_equal(outputs["logits"], export_model.load(classifier)(inputs)["logits"])
    assert json.loads(inspected.stdout)["macs"] == export_json("inspect", classifier)["macs"]
    assert_refused(failed, "threshold", status=1)


def test_a_random_model_is_validated_with_the_noise_of_its_export(environment, tmp_path):
    text = "(float[n,4] x) => (float[n,4] y) { noise = RandomNormalLike(x) y = Mul(x, noise) }"
    ir.save(parse(text), tmp_path / "theirs.onnx")
    export_model.optimize(tmp_path / "theirs.onnx", tmp_path / "out")
    (result,) = environment.commands(["validate", tmp_path / "out"])
    assert result.exit_code == 0, result


def test_a_command_that_needs_more_names_the_package(environment, tmp_path):
    output, full = ["-o", str(tmp_path / "out")], ("torch package", "pip install .")
    decoder = ["generate", RELEASED / "decoder-int4", "--prompt", "a"]
    cases = [
        (["diffusers-unet", *output], full),
        (["transformers", "--model", str(tmp_path), *output], full),
        (["model.py:build", *output], full),
        (
            [
                "validate",
                RELEASED / "classifier-int8",
                "--inputs",
                ROOT / "requirements-runtime.txt",
                "--model",
                tmp_path,
            ],
            full,
        ),
        (["generate", RELEASED / "encoder-decoder", "--prompt", "a"], full),
        (["generate", RELEASED / "pipeline", *output], full),
        ([*decoder, "--beams", "2"], ("num_beams=2 needs the transformers", "pip install .")),
        ([*decoder, "--steps", "2"], ("--steps does not apply",)),
        (["optimize", RELEASED / "unet-fp16", *output], ("pip install onnxscript networkx",)),
    ]
    results = environment.commands(*(command for command, _ in cases))
    for result, (_, phrases) in zip(results, cases, strict=True):
        assert_refused(result, *phrases)
    assert not list(tmp_path.iterdir())


def test_a_function_that_needs_more_names_the_package(environment):
    script = """
import sys, export_model
sys.modules["tokenizers"] = None
for call in (
    lambda: export_model.export(None, (), "out"),
    lambda: export_model.load_pipeline(sys.argv[1]),
    lambda: export_model.optimize(sys.argv[1], "out"),
    lambda: export_model.Classifier(sys.argv[1]),
):
    try:
        call()
    except export_model.InputError as error:
        print(error.remedy.split("'")[1])
"""
    assert environment.python(script, RELEASED / "classifier-int8").splitlines() == [
        "pip install .",
        "pip install .",
        "pip install onnxscript networkx",
        "pip install tokenizers",
    ]


@pytest.mark.slow
def test_each_install_replaces_the_other(tmp_path):
    """pip downloads only the build backends, since the dependencies are there."""
    clone, environment = tmp_path / "clone", Environment(tmp_path / "venv", False, ["pip"])
    for name in ("export_model", "runtime"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    line = re.search("^pip install .*", (ROOT / "docs/how-to/runtime.md").read_text(), re.MULTILINE)

    def after(command):
        environment.run("python", "-m", *shlex.split(command), cwd=clone)
        versions = [path.name for path in environment.packages.glob("export_model-*.dist-info")]
        files = (path for path in (environment.packages / "export_model").rglob("*.*"))
        return versions, {path for path in files if path.suffix != ".pyc"}

    name = f"export_model-{export_model.__version__}"
    versions, runtime_files = after(f"{line[0]} --no-compile")
    assert versions == [f"{name}+runtime.dist-info"]
    environment.run("python", "-m", "pip", "check")
    assert export_model.__version__ in environment.run("export-model", "--version")
    versions, full_files = after("pip install --no-deps --no-compile .")
    assert versions == [f"{name}.dist-info"]
    assert full_files == runtime_files
    assert after("pip uninstall --yes export-model") == ([], set())
