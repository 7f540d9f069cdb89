import zipfile

import numpy as np
import pytest
import tiny
import torch
import transformers
from helpers import assert_close, assert_refused, cli, export_json

import export_model

CODE = """
import torch
from neighbour_of_my_model import WIDTH

class Net(torch.nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.layer, self.branch = torch.nn.Linear(WIDTH, 2), branch

    def forward(self, x):
        if self.branch and x.sum() > 0:
            return x
        return self.layer(x)

def build():
    return Net(False), (torch.randn(1, WIDTH),), {"x": {0: torch.export.Dim("batch")}}

def branching():
    return Net(True), {"x": torch.randn(1, WIDTH)}

def broken():
    return Net(1 / 0)

def bare():
    return Net(False)
"""


@pytest.fixture
def code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "neighbour_of_my_model.py").write_text("WIDTH = 4")
    (tmp_path / "my model.py").write_text(CODE)
    return "my model.py"


def test_a_factory(code):
    report = export_json(f"{code}:build", "--fp16")
    assert report["folder"].endswith("onnx/my-model-build-fp16")
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 4]}]
    assert export_json(f"{code}:build", "--shape", "batch=5")["outputs"][0]["shape"] == [5, 2]


@pytest.mark.parametrize(
    ("suffix", "status", "phrases"),
    [
        (":branching", 1, ["my model.py, line 11", "x.sum() > 0", "torch.cond"]),
        (":broken", 2, ["ZeroDivisionError", "return Net(1 / 0)"]),
        (":bare", 2, ["Return (module, example_args)"]),
        (":biuld", 2, ["Did you mean 'build'"]),
        ("", 2, ["names no function"]),
    ],
)
def test_faults_in_the_users_code_take_a_few_lines(code, suffix, status, phrases):
    result = cli(code + suffix)
    assert_refused(result, *phrases, status=status)
    assert len(result.stderr.splitlines()) <= 7


def test_a_saved_program_keeps_its_dynamic_axes(tmp_path):
    layer = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Tanh())
    program = torch.export.export(
        layer, (torch.randn(2, 4),), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    torch.export.save(program, tmp_path / "net.pt2")
    export_json(tmp_path / "net.pt2", "-o", tmp_path / "out")
    x = torch.randn(7, 4)
    assert_close(export_model.load(tmp_path / "out")(input=x)["output"], layer(x).detach())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return np.save, (str(self.path), [1])


def test_a_saved_program_cannot_run_pickled_code(tmp_path):
    torch.export.save(
        torch.export.export(torch.nn.Linear(4, 2), (torch.randn(2, 4),)), tmp_path / "good.pt2"
    )
    torch.save(Trap(tmp_path / "ran.npy"), tmp_path / "trap")
    with (
        zipfile.ZipFile(tmp_path / "good.pt2") as good,
        zipfile.ZipFile(tmp_path / "bad.pt2", "w") as bad,
    ):
        for name in good.namelist():
            bad.writestr(
                name,
                (tmp_path / "trap").read_bytes() if "sample_inputs" in name else good.read(name),
            )
    assert_refused(cli(tmp_path / "bad.pt2", "-o", tmp_path / "out"), "pickled")
    assert not (tmp_path / "ran.npy").exists()


SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}


def test_a_transformers_text_model_keeps_its_head_and_its_limit(tmp_path):
    config = transformers.BertConfig(
        vocab_size=64, max_position_embeddings=48, num_labels=3, **SMALL
    )
    folder = tiny.saved(transformers.BertForTokenClassification(config), tmp_path / "model")
    report = export_json("transformers", "--model", folder, "--fp16", "-o", tmp_path / "out")
    assert [port["name"] for port in report["inputs"] + report["outputs"]] == [
        "input_ids",
        "attention_mask",
        "logits",
    ]
    assert "random tokens" in report["notes"][0]
    assert_refused(
        cli("transformers", "--model", folder, "--shape", "sequence=49", "-o", tmp_path / "out"),
        "at most 48",
    )


def test_a_stated_limit_holds_at_run_time_too(tmp_path):
    shapes = ({0: torch.export.Dim("rows", max=4)},)
    export_model.export(torch.nn.Tanh(), (torch.ones(2),), tmp_path / "out", dynamic_shapes=shapes)
    np.savez(tmp_path / "in.npz", input=np.ones(5))
    assert_refused(
        cli("run", tmp_path / "out", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "o.npz"),
        "rows is at most 4",
    )


@pytest.mark.slow
def test_a_transformers_audio_model_takes_any_length(tmp_path):
    convolutions = {
        "conv_dim": (8, 8),
        "conv_stride": (20, 16),
        "conv_kernel": (20, 16),
        "num_conv_pos_embedding_groups": 2,
    }
    folder = tiny.saved(
        transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SMALL, **convolutions)),
        tmp_path / "model",
    )
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    report = export_json("transformers", "--model", folder, "-o", tmp_path / "out")
    assert report["inputs"][0]["shape"] == ["batch", "sequence"]
