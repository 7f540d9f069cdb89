"""The scripts behind `make bench`, on tiny stand-ins. NNCF and llama.cpp are in the bench extra."""

import importlib
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tiny_transformers
import torch
import transformers as tf

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def script(monkeypatch, tmp_path):
    """Imports a script, which keeps its files in this test's folder: `script("chart")`."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[1] / "benchmarks")])
    for name in ("CI", "NNCF_CI"):  # importing the peers sets these for the whole process
        monkeypatch.setenv(name, "true")

    def load(name):
        module = importlib.import_module(name)
        for each in filter(sys.modules.__contains__, ("storage", "workloads")):
            monkeypatch.setattr(sys.modules[each], "WORK", tmp_path)
        return module

    return load


def test_a_graph_is_built_once_and_again_only_after_an_interruption(script):
    kept, builds = script("storage").kept, []

    def build(folder):
        builds.append(list(folder.iterdir()))
        (folder / "model.onnx").write_text(f"build {len(builds)}")
        if len(builds) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kept("peer", build)
    assert [(kept("peer", build) / "model.onnx").read_text() for _ in range(2)] == ["build 2"] * 2
    assert builds == [[], []]


def test_our_export_is_made_again_when_the_code_changes_or_on_request(
    script, tmp_path, monkeypatch, capsys
):
    storage, folder = script("storage"), tmp_path / "ours"
    folder.mkdir()

    def exports_after(rebuild, option="--int8"):
        program = f"open({str(folder / 'report.json')!r}, 'a').write('x')"
        storage.kept_export(folder, [sys.executable, "-S", "-c", program, option], rebuild)
        return len((folder / "report.json").read_text())

    assert [exports_after(x) for x in ("never", "if changed", "always")] == [1, 1, 2]
    assert exports_after("if changed", "--int4") == 3
    monkeypatch.setattr("export_model.folder.caches._OUR_CODE", b"edited")
    assert "reused" not in capsys.readouterr().out
    assert exports_after("never", "--int4") == 3
    assert "reused" in capsys.readouterr().out
    assert exports_after("if changed", "--int4") == 4


def test_the_chart_has_a_bar_for_every_contender(script):
    vit = {
        "stock": {"seconds": 0.2, "snr": 120},
        "a <fast> peer": {"seconds": 0.05, "snr": 6},
        "ours, int8": {"seconds": 0.1, "snr": 31.24},
    }
    svg = ElementTree.fromstring(script("chart").chart({"vit": vit}, "a processor"))
    texts = {text.text for text in svg.iter(f"{SVG}text")}
    assert {"a <fast> peer", "export-model, int8", "1.00", "4.00, 6.0 dB", "2.00, 31.2 dB"} <= texts
    bars = list(svg.iter(f"{SVG}rect"))[1:]
    widths = np.array([float(bar.get("width")) for bar in bars])
    np.testing.assert_allclose(widths / widths[0], [1, 4, 2], rtol=0.01)
    assert [float(bar.get("opacity")) < 1 for bar in bars] == [False, True, False]


def test_the_snr_is_that_of_the_worst_output(script):
    """The mean of 100 is not signal."""
    snr, x = script("real_inputs").snr, np.float32([99, 101, 99, 101])
    assert snr([x + 0.001, x + 0.1], [x, x]) == pytest.approx(20, abs=0.01)
    assert np.isnan(snr([x, np.nan * x], [x, x]))


@pytest.fixture
def encoder(script, tmp_path):
    for part in (tiny_transformers.bert(tf.BertForMaskedLM), tiny_transformers.tokenizer()):
        part.save_pretrained(tmp_path / "bert")
    source, shape = str(tmp_path / "bert"), {"batch": 1, "sequence": 32}
    return script("workloads").Workload("tiny", "transformers", source, shape, without_head=True)


def test_a_workload_without_its_head_is_the_base_model(encoder):
    config = json.loads(Path(encoder.checkpoint(), "config.json").read_text())
    assert config["architectures"] == ["BertModel"]


@pytest.mark.slow
@pytest.mark.parametrize(("minutes", "ending"), [(10, "finished"), (0, "was stopped")])
def test_nncf_meets_our_threshold_unless_it_is_stopped(script, encoder, minutes, ending):
    peers = script("peers")
    pytest.importorskip("nncf")
    _, outcome = peers.by_nncf_with_accuracy_control(encoder, minutes)
    assert outcome.startswith(ending)
    assert (float(outcome.split(" at ")[1].split()[0]) >= 30) == (ending == "finished")


@pytest.fixture
def llama(script, tmp_path):
    """The peer's module, and a tiny model that it has written to "fp32"."""
    pytest.importorskip("llama_cpp")
    config = tf.LlamaConfig(**tiny_transformers.DECODER | {"hidden_size": 128})
    peer, model = script("llama_peer"), tf.LlamaForCausalLM(config).eval().requires_grad_(False)
    model.model.layers[0].input_layernorm.weight[::32] = 4  # as a trained model's outliers
    peer.write_gguf(model, tmp_path / "fp32")
    return peer, model


def test_llama_cpp_computes_what_pytorch_does(llama, tmp_path):
    (peer, model), tokens = llama, torch.randint(260, (1, 40))
    runtime, expected = peer.LlamaCpp(tmp_path / "fp32", 1), model(tokens).logits[0].numpy()
    for method in (runtime.logits_as_prompt, runtime.logits_by_step):
        error = np.linalg.norm(method(tokens[0].tolist()) - expected) / np.linalg.norm(expected)
        assert error < 0.02  # its cache is in fp16


def test_the_importance_matrix_lowers_a_layers_error(llama, tmp_path):
    gguf = pytest.importorskip("gguf")
    (peer, model), tokens = llama, torch.randint(260, (4, 64))
    layer, name = model.model.layers[0], "blk.0.attn_v.weight"
    inputs = layer.input_layernorm(model.model.embed_tokens(tokens)).flatten(0, 1).numpy()
    matrix = peer.importance_matrix(model, tokens)
    np.testing.assert_allclose(matrix[name], np.mean(inputs**2, 0), rtol=1e-4)

    def error(file, matrix):
        peer.quantize(tmp_path / "fp32", tmp_path / file, "Q4_0", matrix)
        (tensor,) = (x for x in gguf.GGUFReader(tmp_path / file).tensors if x.name == name)
        weight = gguf.dequantize(tensor.data, tensor.tensor_type)
        return np.linalg.norm(inputs @ (weight - layer.self_attn.v_proj.weight.numpy()).T)

    assert error("weighted", matrix) < 0.95 * error("plain", {})
