"""A new target, provider and scheme need their own files, and one line each in catalog.py."""

import json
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
}
X = {"x": np.random.default_rng(5).standard_normal((1, 32), np.float32)}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the package with the toys added, beside a model whose `sum` must stay in fp32."""
    root = tmp_path_factory.mktemp("extended")
    package = shutil.copytree(Path(export_model.__file__).parent, root / "export_model")
    shutil.copy(TOYS / "toy_target.py", package / "targets")
    shutil.copy(TOYS / "toy_scheme.py", package / "precision")
    table = (package / "catalog.py").read_text()
    for name, line in NEW_LINES.items():
        table = table.replace(f"\n{name} = {{\n", f"\n{name} = {{\n    {line}\n")
    (package / "catalog.py").write_text(table)
    text = """(float[batch,32] x) => (float[batch,32] y, float[batch,32] z) {
        a = MatMul(x, w) b = Relu(a) sum = Add(b, offset) c = Sub(sum, offset) y = MatMul(c, w)
        large = Mul(x, gain) z = Neg(large) }"""
    model = parse(text, w=(32, 32), offset=np.float32(3000), gain=np.float32(1e6))
    ir.save(model, root / "net.onnx")
    return root


def python(project, *args):
    return subprocess.run([sys.executable, *args], cwd=project, capture_output=True, text=True)


def command(project, line):
    return python(project, "-m", "export_model", *line.split())


@pytest.fixture(scope="module")
def toy_export(project):
    done = command(project, "optimize net.onnx --coarse --optimize-for toy")
    assert done.returncode == 0, done.stderr
    folder = project / "onnx" / "net-optimized-coarse"
    return folder, json.loads((folder / "report.json").read_bytes()), done.stdout


def test_the_command_offers_them(project):
    text = " ".join(command(project, "--help").stdout.split())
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


def test_the_scheme_is_calibrated_repaired_and_held_to_its_own_floor(project, toy_export):
    folder, report, _ = toy_export
    assert (report["scheme"], report["fp16"], report["floor_db"]) == ("coarse", False, 28)
    assert [region["kind"] for region in report["precision"]["regions"]] == ["repair", "large"]
    assert report["precision"]["repairs"][0].endswith("promoted to fp32: sum")
    (y, z), (exact_y, exact_z) = run(folder / "model.onnx", X), run(project / "net.onnx", X)
    assert 28 < psnr(y, exact_y) < 80
    assert_close(z, exact_z)


def test_a_form_is_chosen_once_however_often_the_graph_is_built(toy_export):
    _, report, _ = toy_export
    assert report["precision"]["repairs"]
    assert [decision["form"] for decision in report["decisions"]] == ["Max of 2"]


def test_the_other_commands_know_them(project, toy_export):
    folder = toy_export[0].relative_to(project)
    done = command(project, f"validate {folder}")
    assert (done.returncode, "threshold 28 dB" in done.stdout) == (0, True)
    assert "it needs a toy chip" in done.stdout
    done = command(project, f"validate {folder} --provider toy")
    assert (done.returncode, "Buy a toy chip." in done.stderr) == (3, True)
    done = command(project, f"run {folder} --inputs {folder}/reference/inputs_0.npz -o y.npz")
    assert (done.returncode, "built for toy but runs on the CPU" in done.stderr) == (0, True)


def test_repair_goes_on_until_nothing_is_rounded(project):
    chain = " ".join(f"x{index + 1} = Tanh(x{index})" for index in range(80))
    ir.save(parse(f"(float[64] x0) => (float[64] x80) {{ {chain} }}"), project / "chain.onnx")
    done = command(project, "optimize chain.onnx --coarse --min-psnr 100 -o strict")
    assert (done.returncode, done.stderr.count("Repairing precision") > 1) == (0, True)
    assert "Cast" not in ops(ir.load(project / "strict" / "model.onnx"))


def test_they_combine_with_the_others_through_python(project):
    script = """
import export_model as e
skipped = e.optimize("net.onnx", "a", fp16=True, optimize_for="toy", skip=["relu-as-max"])
pinned = e.optimize("net.onnx", "b", coarse=True, optimize_for="cuda", keep_fp32=["^node_2$"])
print([each.op for each in skipped.predicted_fit[0].fallbacks], pinned.precision.regions[0].kind)
e.optimize("net.onnx", "c", coarse=True, fp16=True)
"""
    done = python(project, "-c", script)
    assert done.stdout == "['Relu'] pinned\n", done.stderr
    assert "--coarse and --fp16 cannot be combined." in done.stderr


def test_a_release_without_the_target_says_so_and_can_still_run_the_file(toy_export):
    folder = toy_export[0]
    with pytest.raises(export_model.InputError, match="Unknown target 'toy'"):
        export_model.load(folder)
    assert export_model.load(folder, "cpu")(X)["y"].shape == (1, 32)
