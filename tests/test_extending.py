"""A new target, provider, scheme or quantization backend needs a file, and a line in catalog.py."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from helpers import assert_close, ops, parse, psnr, run

import export_model

TOYS = Path(__file__).parent / "toys"
NEW_LINES = {
    "TARGETS": '"toy": "export_model.targets.toy_target:ToyTarget",',
    "PROVIDERS": '"toy": "export_model.targets.toy_target:ToyProvider",',
    "SCHEMES": '"coarse": SchemeEntry("export_model.precision.toy_scheme:ToyScheme", "A toy."),',
    "QUANTIZATION_BACKENDS": '"toy": "export_model.precision.toy_backend:ToyBackend",',
}
EXPORT = "onnx/net-optimized-coarse"
COMMANDS = {
    "help": "--help",
    "coarse": "optimize net.onnx --coarse --optimize-for toy",
    "validate": f"validate {EXPORT}",
    "validate on toy": f"validate {EXPORT} --provider toy",
    "run": f"run {EXPORT} --inputs {EXPORT}/reference/inputs_0.npz -o y.npz",
    "strict": "optimize chain.onnx --coarse --min-psnr 100 -o strict",
    "int8": "optimize linear.onnx --int8 --optimize-for toy -o int8",
}
X = {"x": np.random.default_rng(5).standard_normal((1, 32), np.float32)}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the package with the toys added, beside a model whose `sum` must stay in fp32."""
    root = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(export_model.__file__).parent, root / "export_model")
    shutil.copy(TOYS / "toy_target.py", package / "targets")
    shutil.copy(TOYS / "toy_scheme.py", package / "precision")
    shutil.copy(TOYS / "toy_backend.py", package / "precision")
    shutil.copy(TOYS / "toy_commands.py", root)
    table = (package / "catalog.py").read_text()
    for name, line in NEW_LINES.items():
        table = table.replace(f"\n{name} = {{\n", f"\n{name} = {{\n    {line}\n")
    (package / "catalog.py").write_text(table)
    text = """(float[batch,32] x) => (float[batch,32] y, float[batch,32] z) {
        a = MatMul(x, w) b = Relu(a) sum = Add(b, offset) c = Sub(sum, offset) y = MatMul(c, w)
        large = Mul(x, gain) z = Neg(large) }"""
    model = parse(text, w=(32, 32), offset=np.float32(3000), gain=np.float32(1e6))
    ir.save(model, root / "net.onnx")
    chain = " ".join(f"x{index + 1} = Tanh(x{index})" for index in range(80))
    ir.save(parse(f"(float[64] x0) => (float[64] x80) {{ {chain} }}"), root / "chain.onnx")
    linear = parse("(float[8,32] x) => (float[8,64] y) { y = MatMul(x, w) }", w=(32, 64))
    ir.save(linear, root / "linear.onnx")
    return root


@pytest.fixture(scope="module")
def results(project):
    """What `toy_commands.py` prints. A command's result is its exit status, stdout and stderr."""
    command = [sys.executable, "toy_commands.py", json.dumps(COMMANDS)]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def toy_export(project, results):
    status, summary, errors = results["coarse"]
    assert status == 0, errors
    return project / EXPORT, json.loads((project / EXPORT / "report.json").read_bytes()), summary


def test_the_command_offers_them(results):
    text = " ".join(results["help"][1].split())
    for phrase in ("--coarse A toy.", "--optimize-for [toy|portable|", "--provider [toy|cpu|"):
        assert phrase in text


def test_the_target_shapes_the_file(toy_export):
    folder, report, summary = toy_export
    model = ir.load(folder / "model.onnx")
    assert ("Relu" in ops(model), "Max" in ops(model)) == (False, True)
    assert model.metadata_props["toy"] == "4096 bytes"
    assert report["inputs"][0]["shape"] == [1, 32]
    assert report["predicted_fit"] == [{"provider": "toy", "partitions": 1, "fallbacks": []}]
    assert "net (onnx, coarse, toy)" in summary


def test_the_scheme_is_calibrated_repaired_and_held_to_its_own_threshold(project, toy_export):
    folder, report, _ = toy_export
    assert (report["scheme"], report["fp16"], report["floor_db"]) == ("coarse", False, 28)
    assert [region["kind"] for region in report["precision"]["regions"]] == ["repair", "large"]
    assert report["precision"]["repairs"][0].endswith("promoted to fp32: sum")
    (y, z), (exact_y, exact_z) = run(folder / "model.onnx", X), run(project / "net.onnx", X)
    assert 28 < psnr(y, exact_y) < 80
    assert_close(z, exact_z)


def test_an_algorithm_is_chosen_once_however_often_the_graph_is_built(toy_export):
    _, report, _ = toy_export
    assert report["precision"]["repairs"]
    assert [decision["form"] for decision in report["decisions"]] == ["Max of 2"]


def test_the_summary_gives_the_schemes_reasons_and_claims_no_fp16(toy_export):
    summary = toy_export[2]
    assert "Kept in fp32" in summary and "the toy stops at 100,000" in summary
    assert "fp16" not in summary


def test_the_backend_that_the_target_names_quantizes_and_the_summary_names_its_config(
    project, results
):
    status, summary, errors = results["int8"]
    assert status == 0, errors
    assert re.search(r"int8 for toy chips +1 layer +100\.0%", summary), summary
    found = ops(ir.load(project / "int8" / "model.onnx"))
    assert "DequantizeLinear" in found and "MatMulInteger" not in found
    (layer,) = json.loads((project / "int8" / "report.json").read_bytes())["precision"]["layers"]
    assert layer["reason"] == "predicted 4.0 times as fast as fp32"


def test_the_other_commands_know_them(results):
    status, stdout, _ = results["validate"]
    assert status == 0 and "threshold 28 dB" in stdout and "it needs a toy chip" in stdout
    status, _, stderr = results["validate on toy"]
    assert status == 3 and "Buy a toy chip." in stderr
    status, _, stderr = results["run"]
    assert status == 0 and "built for toy but runs on the CPU" in stderr


def test_repair_goes_on_until_nothing_is_rounded(project, results):
    status, _, stderr = results["strict"]
    assert status == 0 and stderr.count("Repairing precision") > 1
    assert "Cast" not in ops(ir.load(project / "strict" / "model.onnx"))


def test_they_combine_with_the_others_through_python(results):
    assert (results["fallbacks"], results["first region"]) == (["Relu"], "pinned")
    assert "--coarse and --fp16 cannot be combined." in results["refusal"]


def test_a_release_without_the_target_says_so_and_can_still_run_the_file(toy_export):
    folder = toy_export[0]
    with pytest.raises(export_model.InputError, match="Unknown target 'toy'"):
        export_model.load(folder)
    assert export_model.load(folder, "cpu")(X)["y"].shape == (1, 32)
