"""The kind `transformers`, on checkpoints whose config says more than their weights hold."""

import json

import pytest
import safetensors.torch
import tiny
import transformers
from helpers import assert_refused, cli, export_json

CONFIG = transformers.BertConfig(
    vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
)


def saved(model, tmp_path, **changes):
    folder = tiny.saved(model, tmp_path / "model")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


def arguments(folder):
    return "transformers", "--model", folder, "-o", folder.with_name("out")


def test_a_model_saved_without_its_head_or_pooler_is_exported_as_saved(tmp_path):
    bare = transformers.BertModel(CONFIG, add_pooling_layer=False)
    report = export_json(*arguments(saved(bare, tmp_path, architectures=["BertForMaskedLM"])))
    assert [port["name"] for port in report["outputs"]] == ["last_hidden_state"]
    assert "those of BertModel" in " ".join(report["notes"])
    assert "no pooler_output" in " ".join(report["notes"])


def test_checkpoints_with_and_without_a_pooler_do_not_share_a_cached_graph(tmp_path):
    for pooled in (True, False):
        folder = saved(transformers.BertModel(CONFIG, add_pooling_layer=pooled), tmp_path)
        assert len(export_json(*arguments(folder), "--no-validate")["outputs"]) == 1 + pooled


@pytest.mark.parametrize("lost", ["classifier", "bert.pooler", "bert.encoder.layer.0.output"])
def test_a_classifier_that_lacks_weights_is_refused(tmp_path, lost):
    folder = saved(transformers.BertForSequenceClassification(CONFIG), tmp_path)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {name: x.clone() for name, x in weights.items() if not name.startswith(lost)}
    safetensors.torch.save_file(kept, folder / "model.safetensors", {"format": "pt"})
    assert_refused(cli(*arguments(folder)), "does not match its weights", lost)


@pytest.mark.parametrize("changes", [{"hidden_size": "wide"}, {"num_attention_heads": 0}])
def test_a_config_that_cannot_be_built_is_refused(tmp_path, changes):
    folder = saved(transformers.BertModel(CONFIG), tmp_path, **changes)
    assert_refused(cli(*arguments(folder)), "config.json")


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    def build(*_, **__):
        raise ImportError("\nThis requires the timm library.\nInstall it.")

    folder = saved(transformers.BertModel(CONFIG), tmp_path)
    monkeypatch.setattr(transformers.BertModel, "__init__", build)
    assert_refused(cli(*arguments(folder)), "not installed", "timm")
