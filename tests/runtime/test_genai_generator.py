"""Text from onnxruntime-genai, against that of transformers' `generate` on the same graph."""

import json
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import transformers as tf
from helpers import assert_refused, cli, export_json

from export_model import InputError
from export_model.graph.files import load_graph
from export_model.models.transformers import genai
from export_model.providers.lookup import all_providers
from export_model.runtime.text.export import TextExport
from export_model.runtime.text.genai_config import require_plain_config
from export_model.runtime.text.generator import GenaiGenerator

DECODER = Path(__file__).parents[1] / "released" / "format-1" / "decoder-int4"
PROMPT = "Où est la gare ?"


def generated(folder=DECODER, prompt=PROMPT, seed=0, **settings):
    """Return the text, and whether a warning said that it was cut off."""
    pieces, generator = [], GenaiGenerator(TextExport.at(folder), None, seed, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        text = generator.complete(prompt, pieces.append)
    assert "".join(pieces) == f"{text}\n"
    return text, any("cut off" in str(warning.message) for warning in caught)


def edited(tmp_path, generation, genai_model=(), genai_search=()):
    folder = shutil.copytree(DECODER, tmp_path / "decoder")
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"].update(genai_model)
    config["search"].update(genai_search)
    (folder / "genai_config.json").write_text(json.dumps(config))
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | generation))
    return folder


def expected(folder, *flags):
    return export_json("generate", folder, "--prompt", PROMPT, *flags)["text"]


@pytest.mark.parametrize(
    ("settings", "flags"),
    [({}, []), ({"raw": True}, ["--raw"]), ({"system": "Be brief."}, ["--system", "Be brief."])],
)
def test_greedy_text_is_the_same(settings, flags):
    assert generated(max_tokens=12, **settings) == (
        expected(DECODER, "--max-tokens", 12, *flags),
        True,
    )


def test_the_repetition_penalty_and_the_end_tokens_apply(tmp_path):
    penalty, ends = {"repetition_penalty": 3.0}, {"eos_token_id": list(range(40, 70))}
    folder = edited(tmp_path / "penalty", penalty, genai_search=penalty)
    assert generated(folder, max_tokens=30)[0] == expected(folder, "--max-tokens", 30)
    assert generated(folder, max_tokens=30) != generated(max_tokens=30)
    folder = edited(tmp_path / "ends", ends, genai_model=ends)
    assert generated(folder) == (expected(folder), False)


def test_an_edited_generation_config_applies(tmp_path):
    folder = edited(tmp_path, {"repetition_penalty": 3.0})
    assert generated(folder, max_tokens=30)[0] == expected(folder, "--max-tokens", 30)
    with pytest.raises(InputError, match="num_beams=3"):
        generated(edited(tmp_path / "beams", {}, genai_search={"num_beams": 3}))


def test_a_padding_token_in_the_prompt_is_text(tmp_path):
    ids = tf.AutoTokenizer.from_pretrained(DECODER)(PROMPT).input_ids
    folder = edited(tmp_path, {}, genai_model={"pad_token_id": ids[-1]})
    assert generated(folder, raw=True, max_tokens=12)[0] == expected(
        folder, "--raw", "--max-tokens", 12
    )


def test_top_p_applies_without_top_k(tmp_path):
    """The nucleus is one token, so sampling is greedy."""
    folder = edited(tmp_path, {}, genai_search={"do_sample": True, "top_k": 0, "top_p": 1e-4})
    assert generated(folder, max_tokens=12) == generated(max_tokens=12)


def test_sampling_follows_the_seed():
    first, again, other = (generated(seed=x, temperature=1.0, max_tokens=12) for x in (1, 1, 2))
    assert first == again != other


def test_the_context_limits_the_prompt_and_the_answer():
    assert generated(prompt="a" * 125, raw=True, max_tokens=50)[1]
    with pytest.raises(InputError, match="has 128 tokens"):
        generated(prompt="a" * 128, raw=True)


@pytest.mark.parametrize(
    "setting", [{"stop_strings": ["a"]}, {"forced_bos_token_id": 0}, {"min_p": 0.1}], ids=str
)
def test_a_setting_that_would_be_ignored_is_refused(tmp_path, setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))}=.* needs the transformers"):
        generated(edited(tmp_path, setting), temperature=1.0)


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ('"provider_options"', '"custom_ops_library": "a.so", "provider_options"', "custom_ops"),
        ('"model.onnx"', '"other.onnx"', "filename"),
        ('"filename"', '"filename": "other.onnx", "filename"', "filename"),
        ("[]", '[{"cuda": {"user_compute_stream": "1"}}]', "user_compute_stream"),
        ('"type": "decoder"', '"type": "whisper"', "type"),
        ('"type"', '"vision": {"filename": "model.onnx"}, "type"', "vision"),
    ],
)
def test_a_config_that_could_run_something_else_is_refused(tmp_path, old, new, key):
    path = edited(tmp_path, {}) / "genai_config.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"{key}.* which no export does"):
        generated(path.parent)


def test_the_config_that_is_written_for_each_provider_is_accepted(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, num_hidden_layers=1))
    example = {f"past_key_values.0.{part}": np.zeros((1, 2, 0, 4)) for part in ("key", "value")}
    graph, path = load_graph(DECODER / "model.onnx"), tmp_path / "genai_config.json"
    for provider in all_providers():
        path.write_text(genai.to_json(genai.config_for(model, None, example), graph, provider))
        require_plain_config(path, graph)


def test_the_engine_changes_only_for_a_missing_package_and_is_named(monkeypatch):
    command = "generate", DECODER, "--prompt", PROMPT, "--max-tokens", 2, "--json"
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "soxr", None)
        result = cli(*command)
    assert "Using onnxruntime-genai, since soxr is not installed" in result.stderr
    assert json.loads(result.stdout)["engine"] == "onnxruntime-genai"
    with monkeypatch.context() as patch:  # as if one of transformers' own imports failed
        patch.delitem(sys.modules, "export_model.cli.commands.generate_text", raising=False)
        patch.delitem(sys.modules, "export_model.inference.transformers.generation", raising=False)
        patch.setitem(sys.modules, "jinja2", None)
        assert_refused(cli(*command), "needs the jinja2 package")
