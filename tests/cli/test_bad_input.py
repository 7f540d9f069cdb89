import shutil

import huggingface_hub
import numpy as np
import onnx
import pytest
from helpers import assert_refused, cli, edit_json

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"
WEIGHTS = "diffusion_pytorch_model.safetensors"


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda folder: truncate(folder / WEIGHTS), "truncated"),
        (lambda folder: (folder / WEIGHTS).write_bytes(POINTER), "Git LFS pointer"),
        (
            lambda folder: (folder / WEIGHTS).rename(folder / "diffusion_pytorch_model.bin"),
            "not a file of plain tensors",
        ),
        (lambda folder: truncate(folder / "config.json"), "not valid JSON"),
        (
            lambda folder: edit_json(folder / "config.json", cross_attention_dim=48),
            "does not match its weights",
        ),
        (
            lambda folder: edit_json(folder / "config.json", layers_per_block=2),
            "does not match its weights",
        ),
        (
            lambda folder: edit_json(folder / "config.json", mid_block_type=None),
            "does not match its weights",
        ),
    ],
)
def test_a_damaged_checkpoint(unet_folder, tmp_path, damage, phrase):
    damage(shutil.copytree(unet_folder, tmp_path / "model"))
    assert_refused(
        cli("diffusers-unet", "--model", tmp_path / "model", "-o", tmp_path / "out"), phrase
    )


def point_outside(folder, location):
    shutil.copy(folder / "model.onnx.data", folder.parent / "secret")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def link_outside(folder):
    (folder / "model.onnx.data").rename(folder.parent / "secret")
    (folder / "model.onnx.data").symlink_to(folder.parent / "secret")


@pytest.mark.parametrize("command", ["optimize", "validate", "inspect"])
@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda folder: truncate(folder / "model.onnx"), "truncated"),
        (lambda folder: (folder / "model.onnx").write_bytes(b""), "empty"),
        (lambda folder: (folder / "model.onnx").write_bytes(POINTER), "Git LFS pointer"),
        (lambda folder: (folder / "model.onnx.data").unlink(), "is missing"),
        (lambda folder: truncate(folder / "model.onnx.data"), "truncated"),
        (lambda folder: (folder / "model.onnx.data").write_bytes(POINTER), "Git LFS pointer"),
        (lambda folder: point_outside(folder, "../secret"), "outside the model's folder"),
        (
            lambda folder: point_outside(folder, str(folder.parent / "secret")),
            "outside the model's folder",
        ),
        (link_outside, "outside the model's folder"),
    ],
)
def test_a_damaged_onnx_file(small_export, tmp_path, command, damage, phrase):
    damage(small_export)
    assert_refused(
        cli(command, small_export, *["-o", tmp_path / "out"] * (command == "optimize")), phrase
    )


@pytest.mark.parametrize(
    ("arrays", "phrase"),
    [
        ({"inptu": np.ones((1, 32))}, "lacks 'input' and has 'inptu'"),
        ({"input": np.ones(32)}, "rank must be 2"),
        ({"input": np.array([{"a": 1}])}, "pickled objects"),
        ({"input": np.full((1, 32), "one")}, "cannot hold"),
        ({"input": np.full((1, 32), 1e300)}, "cannot hold"),
    ],
)
@pytest.mark.parametrize("command", ["optimize", "run"])
def test_wrong_samples(small_export, tmp_path, command, arrays, phrase):
    np.savez(tmp_path / "in.npz", **arrays)
    assert_refused(
        cli(command, small_export, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out"),
        "in.npz",
        phrase,
    )


def test_a_newer_format_is_neither_read_nor_replaced(small_export, unet_folder):
    edit_json(small_export / "report.json", format_version=2)
    for args in (
        ["validate"],
        ["inspect"],
        ["bench"],
        ["diffusers-unet", "--model", unet_folder, "-o"],
    ):
        assert_refused(cli(*args, small_export), "format_version 2", "Upgrade")


@pytest.mark.parametrize(
    ("error", "phrase"),
    [
        ("GatedRepoError", "Accept its terms"),
        ("RevisionNotFoundError", "no revision 'v9'"),
        ("RepositoryNotFoundError", "Check the spelling"),
    ],
)
def test_the_hubs_refusals(tmp_path, monkeypatch, error, phrase):
    def refuse(*args, **options):
        kind = getattr(huggingface_hub.errors, error)
        raise kind.__new__(kind)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    assert_refused(
        cli(
            "diffusers-unet", "--model", "someone/model", "--revision", "v9", "-o", tmp_path / "out"
        ),
        phrase,
    )
