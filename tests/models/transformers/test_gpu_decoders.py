"""Decoders that are built for CUDA and WebGPU. The oracle is transformers' own `generate`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from helpers import snr

import export_model
from export_model.logs import ExportWarning
from export_model.runtime.text.export import TextExport
from export_model.runtime.text.generator import GenaiGenerator

CUDA = ("llama", "--fp16", "--optimize-for", "cuda")
WEBGPU = ("qwen3", "--optimize-for", "webgpu", "--provider", "cpu")
PROMPTS = ["Why?", "A prompt that has more than thirty-two tokens.", "One more one"]
IN_GENAI = """
import json, sys, numpy as np, onnxruntime_genai as og
folder, provider, turns = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
config = og.Config(folder)
if provider == "cpu":
    config.clear_providers()
else:
    import onnxruntime_ep_webgpu as plugin
    og.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
model = og.Model(config)
settings = og.GeneratorParams(model)
settings.set_search_options(max_length=80, batch_size=len(turns[0]), do_sample=False)
generator = og.Generator(model, settings)
for turn in turns:
    generator.append_tokens(np.array(turn))
    for _ in range(5):
        generator.generate_next_token()
    generator.get_logits()
print([generator.get_sequence(row).tolist()[-5:] for row in range(len(turns[0]))])
"""

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("export", [CUDA, WEBGPU], ids=["cuda", "webgpu"])
def test_a_fused_decoder_names_the_onnxruntime_that_it_needs(tiny_export, export):
    assert any("onnxruntime 1.32 or later" in note for note in tiny_export(*export)[2]["notes"])


@pytest.mark.webgpu
def test_webgpu_refuses_an_id_above_the_vocabulary(tiny_export):
    model = export_model.load_pipeline(tiny_export(*WEBGPU)[1], provider="webgpu").model
    assert model(torch.tensor([[5, 259]])).logits.shape == (1, 2, 260)
    with pytest.raises(export_model.InputError, match="a value of 260, above 259"):
        model(torch.tensor([[5, 260]]))


def test_a_cuda_decoder_is_fused_throughout(tiny_export):
    _, folder, report = tiny_export(*CUDA)
    counts = {op.rpartition(".")[2]: count for op, count in report["after"]["ops"].items()}
    assert (counts["RotaryEmbedding"], counts["SkipSimplifiedLayerNormalization"]) == (4, 5)
    assert counts["GroupQueryAttention"] == 4 and not report["after"]["uncounted"]
    assert report["outputs"][0]["shape"] == ["batch", 1, 260]
    assert {port["dtype"] for port in report["inputs"][3:]} == {"float16"}
    assert all(x["shape_arithmetic"] for x in report["predicted_fit"][0]["fallbacks"])
    config = json.loads((folder / "genai_config.json").read_text())
    assert config["search"]["past_present_share_buffer"]


@pytest.mark.parametrize(
    ("export", "provider", "threshold"),
    [
        (CUDA, "cpu", 45),
        pytest.param(CUDA, "cuda", 45, marks=pytest.mark.cuda),
        pytest.param(WEBGPU, "webgpu", 80, marks=pytest.mark.webgpu),
    ],
    ids=["cuda on the CPU", "cuda", "webgpu"],
)
def test_a_padded_batch_and_beams_get_pytorchs_logits(tiny_export, export, provider, threshold):
    source, folder, _ = tiny_export(*export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    ours = export_model.load_pipeline(folder, provider=provider).model
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source)
    for prompts, beams in ((PROMPTS, 1), (PROMPTS, 2), (PROMPTS[1:2], 1)):
        settings = {"max_new_tokens": 4, "num_beams": beams, "return_dict_in_generate": True}
        settings |= tokenizer(prompts, padding=True, return_tensors="pt")
        actual, expected = (x.generate(**settings, output_logits=True) for x in (ours, theirs))
        assert actual.sequences.tolist() == expected.sequences.tolist()
        assert snr(np.stack(actual.logits), np.stack(expected.logits)) > threshold


@pytest.mark.parametrize(
    ("export", "provider"),
    [(CUDA, "cpu"), pytest.param(WEBGPU, "webgpu", marks=pytest.mark.webgpu)],
    ids=["cuda", "webgpu"],
)
def test_genai_takes_a_ragged_batch_and_a_second_turn(tiny_export, monkeypatch, export, provider):
    source, folder, _ = tiny_export(*export)
    original = transformers.AutoModelForCausalLM.from_pretrained(source)
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")

    def written(*turns):
        command = [sys.executable, "-c", IN_GENAI, folder, provider, json.dumps(turns)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def expected(ids):
        return original.generate(torch.tensor([ids]), max_new_tokens=5)[0, -5:].tolist()

    long, short = list(range(10, 50)), [30, 31, 32]
    assert written([long, short + [0] * 37]) == [expected(long), expected(short)]
    assert written([long], [short]) == [expected(long + expected(long) + short)]


@pytest.mark.webgpu
def test_the_runtimes_generate_runs_on_webgpu(tiny_export):
    source, folder, _ = tiny_export(*WEBGPU)
    pipeline = transformers.pipeline("text-generation", source)
    expected = pipeline("Why?", max_new_tokens=4, do_sample=False, return_full_text=False)
    generator = GenaiGenerator(TextExport.at(folder), "webgpu", 0, 4, temperature=0, raw=True)
    with pytest.warns(ExportWarning, match="cut off"):
        assert generator.complete("Why?", lambda _: None) == expected[0]["generated_text"]
