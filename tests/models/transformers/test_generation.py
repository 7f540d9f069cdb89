"""Models that generate text. The oracle is always transformers' own `generate`, in PyTorch."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tiny_transformers
import torch
import transformers
from helpers import assert_refused, cli
from text_generation import CPU, IMAGE, OPTIONS, PROMPTS, SLOW, TEXT, image, in_pytorch

import export_model


def batch(name, source):
    if name == "trocr":
        return tiny_transformers.image_processor()([image(0), image(1)], return_tensors="pt")
    side = "right" if name == "bart" else "left"
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side=side)
    return tokenizer(PROMPTS, padding=True, return_tensors="pt")


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, ()) for name in ("qwen3", "gemma3", "bart", "trocr")),
        *((name, CPU) for name in ("llama", "gemma3")),
        *(pytest.param(name, (), marks=SLOW) for name in ("mistral", "phi3", "experts")),
        pytest.param("bart", CPU, marks=SLOW),
    ],
)
def test_greedy_and_beam_search_give_the_same_tokens_in_a_padded_batch(tiny_export, name, target):
    source, folder, report = tiny_export(name, *OPTIONS.get(name, ()), *target)
    assert ("com.microsoft.GroupQueryAttention" in report["after"]["ops"]) == bool(target)
    assert report["example"]["exported"] == report["example"]["original"]
    ours, theirs = export_model.load_pipeline(folder).model, in_pytorch(source)
    for beams in (1, 3):
        settings = {"max_new_tokens": 14, "min_new_tokens": 14, "num_beams": beams}
        settings |= {"output_logits": True, "return_dict_in_generate": True}
        actual, expected = (x.generate(**batch(name, source), **settings) for x in (ours, theirs))
        assert actual.sequences.tolist() == expected.sequences.tolist()
        torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=0)


def test_a_decoder_has_optimums_names_and_takes_an_empty_past(tiny_export):
    source, folder, report = tiny_export("qwen3")
    pasts = [f"past_key_values.{i}.{part}" for i in (0, 1) for part in ("key", "value")]
    model, ids = export_model.load(folder, threads=1), np.array([[5, 9, 77]])
    assert [x.name for x in model.inputs] == ["input_ids", "attention_mask", "position_ids", *pasts]
    empty = dict.fromkeys(pasts, np.zeros((1, 2, 0, 16), np.float32))
    outputs = model(empty, input_ids=ids, attention_mask=[[1, 1, 1]], position_ids=[[0, 1, 2]])
    assert outputs["present.1.value"].shape == (1, 2, 3, 16)
    expected = in_pytorch(source)(torch.tensor(ids)).logits.detach()
    np.testing.assert_allclose(outputs["logits"], expected, atol=1e-4)
    assert model.session.get_session_options().intra_op_num_threads == 1
    assert {0, 127} <= set(report["domain"]["tried"]["past"])


def test_a_text_longer_than_the_models_positions_is_refused(tiny_export):
    model = export_model.load_pipeline(tiny_export("qwen3")[1]).model
    with pytest.raises(export_model.InputError, match=r"at most 127|<= 128"):
        model.generate(torch.full((1, 120), 7), max_new_tokens=20, min_new_tokens=20)


@pytest.mark.parametrize("name", ["qwen3", "bart"])
def test_tied_weights_are_stored_once(tiny_export, name):
    source, folder, _ = tiny_export(name, *OPTIONS.get(name, ()))
    table = in_pytorch(source).get_input_embeddings().weight.detach().numpy()
    data = b"".join(path.read_bytes() for path in folder.rglob("*.onnx*"))
    assert data.count(table[5:7].tobytes()) + data.count(table.T[5].tobytes()) == 1


@pytest.mark.parametrize("name", ["gemma3", pytest.param("mistral", marks=SLOW)])
def test_a_conversation_goes_on_from_its_cache(tiny_export, name):
    source, folder, _ = tiny_export(name)
    results = []
    for model in (export_model.load_pipeline(folder).model, in_pytorch(source)):
        first = model.generate(
            torch.arange(10, 25)[None], max_new_tokens=5, return_dict_in_generate=True
        )
        ids = torch.cat([first.sequences, torch.tensor([[40, 41, 42]])], 1)
        results.append(model.generate(ids, cache=first.cache, max_new_tokens=5).tolist())
    assert results[0] == results[1]


def test_pipelines_give_the_whole_answer_of_an_encoder_decoder(tiny_export):
    for name, given in (("bart", PROMPTS[1]), ("trocr", image(0))):
        source, folder, _ = tiny_export(name, *OPTIONS[name])
        pipeline = export_model.load_pipeline(folder)
        assert isinstance(pipeline, transformers.Pipeline)
        prepare = pipeline.tokenizer if name == "bart" else pipeline.image_processor
        settings = {"max_new_tokens": 8, "do_sample": False}
        tokens = in_pytorch(source).generate(**prepare(given, return_tensors="pt"), **settings)
        expected = pipeline.tokenizer.decode(tokens[0], skip_special_tokens=True)
        assert expected and pipeline(given, **settings) == [{"generated_text": expected}]


def test_what_a_graph_cannot_do_is_refused(tiny_export):
    model, ids = export_model.load_pipeline(tiny_export("qwen3")[1]).model, torch.tensor([[5, 6]])
    for phrase, call in {
        "output_attentions": lambda: model.generate(ids, output_attentions=True, max_length=4),
        "StaticCache": lambda: model.generate(ids, cache_implementation="static", max_length=4),
        "labels": lambda: model(ids, labels=ids),
        "no tokens": lambda: model(inputs_embeds=torch.zeros(1, 2, 32)),
    }.items():
        with pytest.raises(export_model.InputError, match=phrase):
            call()


@pytest.mark.parametrize("target", [(), CPU])
def test_onnxruntime_genai_runs_the_folder_without_torch(tiny_export, target):
    source, folder, _ = tiny_export("gemma3", *target)
    settings = json.loads((folder / "genai_config.json").read_text())["search"]
    assert settings["past_present_share_buffer"] == bool(target)
    script = """
import sys, onnxruntime_genai as og
model = og.Model(sys.argv[1])
settings = og.GeneratorParams(model)
settings.set_search_options(max_length=24, do_sample=False)
generator = og.Generator(model, settings)
generator.append_tokens(list(range(10, 20)))
while not generator.is_done():
    generator.generate_next_token()
assert "torch" not in sys.modules
print(generator.get_sequence(0).tolist())
"""
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
    expected = in_pytorch(source).generate(torch.arange(10, 20)[None], max_length=24)
    assert done.stdout.strip() == str(expected[0].tolist()), done.stderr


def test_onnxruntime_genai_takes_a_ragged_batch_and_a_second_turn_on_one_buffer(tiny_export):
    genai = pytest.importorskip("onnxruntime_genai")
    source, folder, report = tiny_export("llama", *CPU)
    assert not {"com.microsoft.RotaryEmbedding", "Split"} & report["after"]["ops"].keys()
    model, original = genai.Model(str(folder)), in_pytorch(source)

    def written(*turns):
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=64, batch_size=len(turns[0]), do_sample=False)
        generator = genai.Generator(model, settings)
        for turn in turns:
            generator.append_tokens(np.array(turn))
            for _ in range(6):
                generator.generate_next_token()
            generator.get_logits()  # or genai would never pass the last token to the model
        return [generator.get_sequence(row).tolist() for row in range(len(turns[0]))]

    def expected(ids):
        return original.generate(torch.tensor([ids]), max_new_tokens=6)[0, -6:].tolist()

    long, short = list(range(10, 20)), [30, 31, 32]
    batch = written([long, short + [0] * 7])
    assert [row[-6:] for row in batch] == [expected(long), expected(short)]
    (both,) = written([long], [short])
    assert both[-6:] == expected(long + expected(long) + short)


def test_a_graph_that_scores_the_last_token_still_gives_every_position_when_called(tiny_export):
    source, folder, report = tiny_export("llama", *CPU)
    assert report["outputs"][0] == {
        "name": "logits",
        "dtype": "float32",
        "shape": ["batch", 1, 260],
    }
    ids = torch.tensor([[5, 9, 77, 8], [4, 6, 0, 0]])
    ours, theirs = export_model.load_pipeline(folder).model, in_pytorch(source)
    for keep in (0, 1, 2):
        actual, expected = (
            x(ids, attention_mask=ids != 0, logits_to_keep=keep).logits for x in (ours, theirs)
        )
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    assert_refused(
        cli("optimize", folder, "-o", folder.with_name("again")), "for its target already"
    )
    assert "all_logits" not in [port.name for port in export_model.load(folder).outputs]


def test_generate_uses_the_chat_template_unless_told_not_to(tiny_export):
    source, folder, _ = tiny_export("qwen3")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(source), in_pytorch(source)
    for flags, text in (
        (("--system", "Be brief"), "[system] Be brief\n[user] Why?\n[assistant] "),
        (("--raw",), "Why?"),
    ):
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        written = model.generate(ids, max_new_tokens=9)[0, ids.shape[1] :]
        result = cli("generate", folder, "--prompt", "Why?", "--max-tokens", 9, "--json", *flags)
        expected = tokenizer.decode(written, skip_special_tokens=True)
        assert json.loads(result.stdout) == {"text": expected}
        assert "cut off" in result.stderr


def test_generate_refuses_what_does_not_suit_the_model(tiny_export, tmp_path):
    writer, reader = tiny_export("qwen3")[1], tiny_export("trocr", *IMAGE)[1]
    (tmp_path / "not.png").write_text("text")
    assert_refused(cli("generate", writer), "--prompt")
    assert_refused(cli("generate", writer, "--prompt", "x" * 200), "128 in all")
    assert_refused(cli("generate", writer, "--prompt", "a", "--steps", 3), "--steps")
    assert_refused(cli("generate", reader, "--prompt", "a"), "--image")
    assert_refused(cli("generate", reader, "--image", tmp_path / "not.png"), "as an image")


def test_bench_gives_tokens_per_second(tiny_export):
    for folder in (tiny_export("qwen3")[1], tiny_export("bart", *TEXT)[1]):
        result = cli("bench", folder, "--runs", 1, "--shape", "sequence=20", "--json")
        facts = json.loads(result.stdout)
        assert (facts["prompt_tokens"], facts["generated_tokens"]) == (20, 64)
        assert facts["prompt_tokens_per_second"] > 0 < facts["generation_tokens_per_second"]


@SLOW
def test_loading_a_pipeline_imports_no_exporter(tiny_export):
    script = """
import sys, export_model
export_model.load_pipeline(sys.argv[1])
print([name for name in sys.modules if name.startswith("export_model.exporters")])
"""
    folder = tiny_export("bart", *TEXT)[1]
    done = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr


def test_what_cannot_generate_is_refused_before_its_weights_are_read(tmp_path):
    transformers.RwkvConfig(architectures=["RwkvForCausalLM"]).save_pretrained(tmp_path / "rwkv")
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path / "llama")
    for name, flags, phrase in (
        ("rwkv", (), "keeps its state"),
        ("llama", ("--optimize-for", "coreml"), "sizes that grow"),
        ("llama", IMAGE, "no head for image-to-text"),
        ("llama", ("--task", "text-generatoin"), "Did you mean 'text-generation'"),
    ):
        arguments = "transformers", "--model", tmp_path / name, "-o", tmp_path / "out", *flags
        assert_refused(cli(*arguments), phrase)


def test_a_short_context_still_has_a_dynamic_cache(tmp_path):
    config = transformers.GPT2Config(
        **tiny_transformers.IDS, n_embd=32, n_layer=1, n_head=4, n_positions=16
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    cli("transformers", "--model", tmp_path / "model", "-o", tmp_path / "out")
    shapes = {port.name: port.shape for port in export_model.load(tmp_path / "out").inputs}
    assert shapes["past_key_values.0.key"][2] == "past"
