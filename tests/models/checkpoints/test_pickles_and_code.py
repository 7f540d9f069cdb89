"""Pickled weights, and a checkpoint's own code. Neither runs anything unasked."""

import json
import os
import pickle
import shutil

import diffusers
import numpy as np
import pytest
import tiny
import tiny_transformers
import tiny_vision_language  # noqa: F401  (it adds to tiny_transformers.MODELS)
import torch
import transformers as tf
from helpers import assert_close, assert_refused, cli, edit_json, export_json
from safetensors.torch import load_file

import export_model
from export_model import InputError, remote_code
from export_model.exporters.mapped_weights import as_plain
from export_model.inference.transformers.multimodal_processor import load_processor
from export_model.kinds import Request
from export_model.models.opening import open_checkpoint
from export_model.models.transformers.bundle import specify

MARKER = "EXPORT_MODEL_TEST_CODE_RAN"
OWN_CODE = f"""
import os

import transformers

os.environ["{MARKER}"] = "1"


class OwnConfig(transformers.MistralConfig):
    model_type = "own"


class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    def __init__(self, *args, **kwargs):
        os.environ["{MARKER}"] = "1"
        super().__init__(*args, **kwargs)


class OwnForCausalLM(transformers.MistralForCausalLM):
    config_class = CONFIG

    def __init__(self, config):
        os.environ["{MARKER}"] = "1"
        super().__init__(config)
        self.model.norm = Reversed(self.model.norm)


class Reversed(transformers.models.mistral.modeling_mistral.MistralRMSNorm):
    def __init__(self, norm):
        super().__init__(len(norm.weight), norm.variance_epsilon)

    def forward(self, x):
        return FACTOR * super().forward(x)
"""


def loaded(folder, cls):
    checkpoint = open_checkpoint(Request("transformers", str(folder)))
    return checkpoint.load(cls), checkpoint.sha256


def take_weights(path):
    weights = {name: x.clone() for name, x in load_file(path).items()}
    path.unlink()
    return weights


@pytest.mark.parametrize("layout", ["one file", "shards", "oldest format"])
def test_pickled_weights_give_the_same_model(tmp_path, layout):
    tiny_transformers.saved("llama", tmp_path)
    expected, sha256 = loaded(tmp_path, tf.LlamaForCausalLM)
    weights = take_weights(tmp_path / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"]  # a pickle has both
    files = dict.fromkeys(weights, "pytorch_model.bin")
    if layout == "shards":
        files = {x: f"pytorch_model-0000{1 + i % 2}-of-00002.bin" for i, x in enumerate(weights)}
        index = {"metadata": {}, "weight_map": files}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    for file in set(files.values()):
        shard = {name: weights[name] for name in weights if files[name] == file}
        torch.save(shard, tmp_path / file, _use_new_zipfile_serialization=layout != "oldest format")
    actual, actual_sha256 = loaded(tmp_path, tf.LlamaForCausalLM)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert actual_sha256 == sha256


def test_a_diffusers_model_may_be_pickled_too(tmp_path):
    tiny.saved(expected := tiny.vae(), tmp_path)
    weights = take_weights(tmp_path / "diffusion_pytorch_model.safetensors")
    torch.save(weights, tmp_path / "diffusion_pytorch_model.bin")
    actual = loaded(tmp_path, diffusers.AutoencoderKL)[0].state_dict()
    torch.testing.assert_close({k: as_plain(x) for k, x in actual.items()}, expected.state_dict())


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda x, path: torch.save(x | {"a": MakesFolder(path.parent / "ran")}, path), "mkdir"),
        (lambda x, path: path.write_bytes(pickle.dumps(MakesFolder(path.parent / "ran"))), "plain"),
        (lambda x, path: torch.save({"state_dict": x, "epoch": 3}, path), "other than tensors"),
        (lambda x, path: torch.save(x | {"a.weight_scale": torch.ones(1)}, path), "is quantized"),
    ],
)
def test_a_pickle_of_more_than_weights_is_refused_even_with_trust(tmp_path, write, cause):
    folder = tiny_transformers.saved("llama", tmp_path / "model")
    write(take_weights(folder / "model.safetensors"), folder / "pytorch_model.bin")
    options = "--model", folder, "--trust-remote-code", "-o", tmp_path / "out"
    assert_refused(cli("transformers", *options), cause)
    assert not (folder / "ran").exists()


@pytest.fixture
def code_ran(monkeypatch, tmp_path):
    """Tell whether a checkpoint's code has run since the last call."""
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", [str(tmp_path / "modules"), *os.sys.path])
    yield lambda: os.environ.pop(MARKER, None) is not None
    os.environ.pop(MARKER, None)
    for name in [x for x in os.sys.modules if x.startswith("transformers_modules")]:
        del os.sys.modules[name]


def with_own_code(folder, is_known_type, factor=-1):
    """Save a Mistral whose code multiplies its logits by `factor`."""
    tiny_transformers.saved("mistral", folder)
    config = "transformers.MistralConfig" if is_known_type else "OwnConfig"
    (folder / "own.py").write_text(
        OWN_CODE.replace("CONFIG", config).replace("FACTOR", str(factor))
    )
    changes = {"auto_map": {"AutoModelForCausalLM": "own.OwnForCausalLM"}}
    if not is_known_type:
        changes["auto_map"]["AutoConfig"] = "own.OwnConfig"
        changes |= {"model_type": "own", "architectures": ["OwnForCausalLM"]}
        tokenizer = {"AutoTokenizer": [None, "own.OwnTokenizer"]}
        edit_json(
            folder / "tokenizer_config.json", auto_map=tokenizer, tokenizer_class="OwnTokenizer"
        )
    edit_json(folder / "config.json", **changes)
    return folder


def library_logits(ids):
    torch.manual_seed(0)
    return (
        tiny_transformers.MODELS["mistral"]()[0].eval()(torch.tensor(ids)).logits.detach().numpy()
    )


@pytest.mark.parametrize("is_known_type", [True, False])
def test_own_code_runs_only_when_it_is_trusted(tmp_path, code_ran, is_known_type):
    folder = with_own_code(tmp_path / "model", is_known_type)
    result = cli("transformers", "--model", folder, "-o", tmp_path / "out")
    assert_refused(result, "code of its own", "--trust-remote-code")
    assert not code_ran()
    with remote_code.trusting(True):
        spec = specify(Request("transformers", str(folder)))
    logits = spec.module.get()(torch.tensor([[5, 6, 7]])).logits.detach().numpy()
    assert_close(logits, -library_logits([[5, 6, 7]]), 1e-4)
    assert code_ran()
    assert spec.architecture is None, "a cached graph would outlive an edit of the code"
    plain = specify(
        Request("transformers", str(tiny_transformers.saved("mistral", tmp_path / "b")))
    )
    assert type(plain.module.get()) is tf.MistralForCausalLM
    assert not code_ran()


@pytest.mark.parametrize(
    ("chosen", "used"),
    [("someone/kernel", "sdpa"), ("flash_attention_2", "sdpa"), ("eager", "eager")],
)
def test_a_config_cannot_have_a_kernel_fetched(tmp_path, monkeypatch, chosen, used):
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", None, raising=False)
    edit_json(
        tiny_transformers.saved("llama", tmp_path) / "config.json", attn_implementation=chosen
    )
    model = open_checkpoint(Request("transformers", str(tmp_path))).load(tf.LlamaForCausalLM)
    assert model.config._attn_implementation == used


def test_a_processors_code_is_found_and_used(tmp_path, code_ran):
    folder = tiny_transformers.saved("llava", tmp_path / "model")
    path, request = folder / "processor_config.json", Request("transformers", str(folder))
    saved = json.loads(path.read_text())["image_processor"]
    edit_json(path, image_processor=saved | {"auto_map": {"AutoImageProcessor": "own.Images"}})
    with pytest.raises(InputError, match="code of its own"):
        open_checkpoint(request)
    edit_json(path, image_processor=saved, auto_map={"AutoProcessor": "own.Own"})
    (folder / "own.py").write_text(
        "import transformers\nclass Own(transformers.LlavaProcessor): ..."
    )
    with remote_code.trusting(True):
        assert type(load_processor(folder)).__name__ == "Own"


def test_no_class_of_the_library_stands_in_for_one_that_the_code_lacks(tmp_path, code_ran):
    folder = with_own_code(tmp_path / "model", is_known_type=True)
    options = "--trust-remote-code", "--task", "feature-extraction", "-o", tmp_path / "out"
    assert_refused(cli("transformers", "--model", folder, *options), "no head for")
    assert_refused(cli("diffusers-unet", "--trust-remote-code"), "does not apply")


@pytest.mark.slow
def test_an_export_runs_no_code_until_the_flag_is_given_again(tmp_path, code_ran):
    folder, out = with_own_code(tmp_path / "model", is_known_type=False), tmp_path / "out"
    (folder / "train.py").write_text("TOKEN = 'private'")
    report = export_json("transformers", "--model", folder, "--trust-remote-code", "-o", out)
    assert [path.name for path in out.glob("*.py")] == ["own.py"]
    assert report["source"]["has_remote_code"]
    assert code_ran()
    (tmp_path / "texts.txt").write_text("Hello there.\n")
    on_data = "validate", out, "--inputs", tmp_path / "texts.txt"
    generating = "generate", out, "--prompt", "Hi", "--max-tokens", "3", "--json"
    assert_refused(cli(*generating), "--trust-remote-code")
    assert_refused(cli(*on_data, "--model", folder), "--trust-remote-code")
    assert_refused(cli(*on_data, "--trust-remote-code"), "needs --model")
    assert_refused(cli("package", out, "-o", tmp_path / "repo"), "code of its own")
    assert cli("validate", out).exit_code == 0
    forged = shutil.copytree(out, tmp_path / "forged")
    edit_json(forged / "report.json", source=report["source"] | {"has_remote_code": False})
    with pytest.raises((InputError, ValueError)):
        export_model.load_pipeline(forged)
    assert not code_ran()

    assert cli(*on_data, "--model", folder, "--trust-remote-code").exit_code == 0
    shutil.rmtree(folder)
    assert cli(*generating, "--trust-remote-code").exit_code == 0
    pipeline = export_model.load_pipeline(out, trust_remote_code=True)
    logits = pipeline.model(torch.tensor([[5, 6, 7]])).logits
    assert_close(np.asarray(logits), -library_logits([[5, 6, 7]]), 1e-4)
