"""Decoders whose layers keep other state than keys and values, or none. The oracle is PyTorch."""

import copy
import functools
import json
import pickle

import numpy as np
import onnx_ir as ir
import pytest
import tiny_transformers
import torch
import transformers as tf
from helpers import assert_refused, cli, parse

import export_model
from export_model.graph.analysis.state import can_overwrite_states, recurrent_states, state_updates
from export_model.inference.transformers import kv_cache
from export_model.models.transformers import genai
from export_model.models.transformers.decoder_state import StatelessStep
from export_model.shapes.decoder import PRESENT, is_fixed_state

CPU = ("--optimize-for", "cpu")
SLOW, EXHAUSTIVE = pytest.mark.slow, [pytest.mark.slow, pytest.mark.exhaustive]
PROMPTS = ["Why?", "A longer prompt, past any window or chunk.", "One more one"]
PROMPT = torch.arange(10, 21)[None]
IN_PLACE = pytest.param(("qwen3_5", CPU), id="in-place")
WITHOUT_KEYS = pytest.param(("mamba2", ()), id="without-keys", marks=SLOW)
BOTH_IN_A_LAYER = pytest.param(("falcon_h1", CPU), id="both-in-a-layer", marks=EXHAUSTIVE)
EXPORTS = [
    pytest.param("qwen3_5", CPU),
    *(pytest.param(name, (), marks=SLOW) for name in ("lfm2", "mamba2")),
    *(pytest.param(name, CPU, marks=SLOW) for name in ("granite", "gemma4")),
    *(pytest.param(name, (), marks=EXHAUSTIVE) for name in ("qwen3_5", "granite", "gemma4")),
    *(pytest.param(x, CPU, marks=EXHAUSTIVE) for x in ("lfm2", "mamba2", "mamba", "falcon_h1")),
]


@pytest.fixture(scope="module")
def both(tiny_export):
    """`both(name, options)` gives the export's model and the PyTorch one."""

    @functools.cache
    def load(name, options):
        source, folder, _ = tiny_export(name, *options)
        original = tf.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
        return export_model.load_pipeline(folder, provider="cpu", threads=1).model, original

    return load


@pytest.fixture(params=[IN_PLACE, WITHOUT_KEYS, BOTH_IN_A_LAYER])
def models(request, both):
    return both(*request.param)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def step(model, cache, *tokens):
    return model(torch.tensor([tokens]), cache=cache).logits


def whole(model, *tokens):
    """The logits of the tokens, from one pass over the prompt and them."""
    return model(torch.cat([PROMPT, torch.tensor([tokens])], 1)).logits[:, -len(tokens) :]


@pytest.mark.parametrize(("name", "options"), EXPORTS)
def test_greedy_and_beam_search_give_the_same_tokens_in_a_padded_batch(both, name, options):
    batch = tiny_transformers.tokenizer(padding_side="left")(
        PROMPTS, padding=True, return_tensors="pt"
    )
    for beams in (1, 3):
        settings = {"max_new_tokens": 14, "min_new_tokens": 14, "num_beams": beams}
        settings |= {"output_logits": True, "return_dict_in_generate": True}
        actual, expected = (x.generate(**batch, **settings) for x in both(name, options))
        assert actual.sequences.tolist() == expected.sequences.tolist()
        assert_close(actual.logits, expected.logits)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "granite", "mamba2"])
@torch.no_grad()
def test_each_state_matters_to_the_seeded_models_tokens(name):
    torch.manual_seed(0)
    model = tiny_transformers.MODELS[name]()[0].eval()
    ids = torch.arange(10, 170).view(16, 10)
    cache = model(ids).cache
    expected = model(ids[:, :1], cache=copy.deepcopy(cache)).logits.argmax(2)
    for state in filter(is_fixed_state, kv_cache.flatten(cache, PRESENT)):
        kv_cache.flatten(spoiled := copy.deepcopy(cache), PRESENT)[state].zero_()
        assert (model(ids[:, :1], cache=spoiled).logits.argmax(2) != expected).any(), state


def test_the_state_has_names_by_layer_and_starts_as_zeros(tiny_export, both):
    _, folder, report = tiny_export("qwen3_5", *CPU)
    model = export_model.load(folder, threads=1)
    assert {x.name: x.shape for x in model.inputs[3:]} == {
        "past_key_values.0.conv_state": ["batch", 96, 3],
        "past_key_values.0.recurrent_state": ["batch", 4, 8, 16],
        "past_key_values.1.key": ["batch", 2, "past", 32],
        "past_key_values.1.value": ["batch", 2, "past", 32],
    }
    sizes = {"batch": 1, "past": 0}
    start = {x.name: np.zeros([sizes.get(n, n) for n in x.shape], "f") for x in model.inputs[3:]}
    outputs = model(start, input_ids=[[5]], attention_mask=[[1]], position_ids=[[0]])
    expected = both("qwen3_5", CPU)[1](torch.tensor([[5]]))
    assert_close(torch.tensor(outputs["logits"]), expected.logits)
    state = torch.tensor(outputs["present.0.recurrent_state"])
    assert_close(state, expected.cache.layers[0].recurrent_states[0])
    check = report["validation"]["checks"][0]
    in_place = {x["output"] for x in check["comparisons"] if x["in_place"]}
    assert in_place == outputs.keys()


@torch.no_grad()
def test_the_reference_takes_pytorchs_own_path_at_the_start_of_a_text(monkeypatch):
    model = tiny_transformers.MODELS["mamba2"]()[0].eval()
    step, found, real = StatelessStep.of(model), [], tf.Cache.get_recurrent_state
    inputs = {"input_ids": PROMPT, "attention_mask": torch.ones_like(PROMPT)}
    state = step.call(model, inputs)
    past = {x.replace(PRESENT, "past_key_values"): state[x] for x in filter(is_fixed_state, state)}
    monkeypatch.setattr(
        tf.Cache, "get_recurrent_state", lambda *x, **y: found.append(real(*x, **y)) or found[-1]
    )
    step.call(model, inputs | {name: torch.zeros_like(x) for name, x in past.items()})
    step.call(model, inputs | past)
    assert [x is None for x in found] == [True, True, False, False]


def test_copies_of_a_cache_go_their_own_ways_by_one_token_or_several(models):
    ours, theirs = models
    first = ours(PROMPT).cache
    second = copy.deepcopy(first)
    assert_close(step(ours, first, 30), whole(theirs, 30))
    assert_close(step(ours, second, 40, 41, 42), whole(theirs, 40, 41, 42))
    assert_close(step(ours, first, 31, 32), whole(theirs, 30, 31, 32)[:, 1:])
    assert second.get_seq_length() == PROMPT.shape[1] + 3


def test_a_conversation_goes_on_from_its_cache(models):
    ours, theirs = models
    first = ours.generate(PROMPT, max_new_tokens=5, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, torch.tensor([[40, 41, 42]])], 1)
    actual = ours.generate(ids, cache=first.cache, max_new_tokens=5)
    assert actual.tolist() == theirs.generate(ids, max_new_tokens=5).tolist()


def test_a_cache_passes_to_and_from_pytorch_and_may_be_changed(models):
    ours, theirs = models
    cache = theirs(PROMPT).cache
    step(ours, cache, 30)
    step(theirs, cache, 31)
    step(ours, cache, 32)
    cache = pickle.loads(pickle.dumps(cache))
    assert_close(step(ours, cache, 33), whole(theirs, 30, 31, 32, 33)[:, 3:])
    caches = [model(PROMPT).cache for model in models]
    for each in caches:
        each.layers[0].recurrent_states[0] *= 3
    assert_close(step(ours, caches[0], 30), step(theirs, caches[1], 30))
    caches[0].reset()
    assert_close(ours(PROMPT, cache=caches[0]).logits, theirs(PROMPT).logits)


@pytest.mark.parametrize("models", [WITHOUT_KEYS], indirect=True)
def test_a_mask_for_the_new_tokens_alone_keeps_the_caches_length(models):
    ours, theirs = models
    cache, tokens = theirs(PROMPT).cache, torch.tensor([[30, 31]])
    logits = ours(tokens, attention_mask=torch.ones_like(tokens), cache=cache).logits
    assert_close(logits, whole(theirs, 30, 31))
    assert cache.get_seq_length() == PROMPT.shape[1] + 2


def test_no_token_can_be_taken_back(models):
    ours, theirs = models
    cache = ours(PROMPT).cache
    for call in (
        lambda: cache.crop(-1),
        lambda: ours.generate(PROMPT, max_new_tokens=4, prompt_lookup_num_tokens=2),
        lambda: ours.generate(PROMPT, max_new_tokens=4, assistant_model=theirs),
        lambda: theirs.generate(PROMPT, max_new_tokens=4, assistant_model=ours),
    ):
        with pytest.raises(export_model.InputError, match="no token can be taken back"):
            call()
    assert_close(step(ours, cache, 30), whole(theirs, 30))


@pytest.mark.parametrize(("name", "options"), EXPORTS)
def test_onnxruntime_genai_gives_the_same_tokens_or_has_no_config(tiny_export, both, name, options):
    og = pytest.importorskip("onnxruntime_genai")
    _, folder, report = tiny_export(name, *options)
    if name.startswith("mamba"):
        assert not (folder / genai.FILE).exists()
        assert any("needs a layer with keys and values" in note for note in report["notes"])
        return
    search = json.loads((folder / genai.FILE).read_text())["search"]
    assert search["past_present_share_buffer"] == bool(options)
    model = og.Model(str(folder))
    settings = og.GeneratorParams(model)
    settings.set_search_options(max_length=24, min_length=24)
    generator = og.Generator(model, settings)
    generator.append_tokens(PROMPT[0].tolist())
    while not generator.is_done():
        generator.generate_next_token()
    expected = both(name, options)[1].generate(PROMPT, max_length=24, min_length=24)
    assert generator.get_sequence(0).tolist() == expected[0].tolist()


KEYS = {"key": (1, 2, 3, 8), "value": (1, 2, 3, 8)}
CONV = {"conv_state": (1, 8, 3)}


@pytest.mark.parametrize(
    ("layers", "phrase"),
    [
        ([KEYS | {"value": (1, 2, 3, 4)}], "the same size"),
        ([CONV, {"conv_state": (1, 4, 3)}, KEYS], "the same convolution"),
        ([CONV | {"conv_state_1": (1, 8, 3)}, KEYS], "one convolution state"),
        ([CONV | KEYS], "either a convolution state"),
        ([CONV, {}, KEYS], "either a convolution state"),
    ],
)
def test_a_state_that_onnxruntime_genai_cannot_hold_is_named(layers, phrase):
    assert phrase in genai._state_obstacle(layers)


@pytest.mark.parametrize(
    ("nodes", "is_safe"),
    [
        ("a = Neg(PAST)  PRESENT = Abs(a)  logits = Neg(a)", True),
        ("PRESENT = Transpose(PAST)  logits = Neg(PRESENT)", False),
        ("a = Neg(PAST)  PRESENT = Abs(a)  logits = Neg(PAST)", False),
        ("v = Flatten(PAST)  a = Neg(v)  PRESENT = Abs(a)  logits = Neg(v)", False),
    ],
)
def test_a_state_may_be_overwritten_only_after_all_has_read_it(nodes, is_safe):
    text = f"(float[2,2] PAST) => (float[2,2] logits, float[2,2] PRESENT) {{ {nodes} }}"
    for word, prefix in (("PAST", "past_key_values"), ("PRESENT", "present")):
        text = text.replace(word, f'"{prefix}.0.recurrent_state"')
    assert can_overwrite_states(parse(text)) == is_safe


@SLOW
def test_fp16_never_rounds_a_recurrent_state(tiny_export):
    source, folder, _ = tiny_export("mamba2", "--fp16", "--provider", "cpu")
    model = ir.load(folder / "model.onnx")
    assert any(x.dtype == ir.DataType.FLOAT16 for node in model.graph for x in node.outputs)
    for past, present in recurrent_states(model):
        nodes = state_updates(past, present)
        assert nodes and "Cast" not in {node.op_type for node in nodes}
    models = export_model.load_pipeline(folder).model, tf.Mamba2ForCausalLM.from_pretrained(source)
    ids, cache = torch.arange(10, 250)[None], None
    for token in ids[0].tolist():
        result = models[0](torch.tensor([[token]]), cache=cache)
        cache = result.cache
    expected = models[1](ids).logits[:, -1:].detach()
    assert (result.logits - expected).norm() < 0.01 * expected.norm()


def test_state_outside_the_cache_is_refused(tmp_path):
    source = tiny_transformers.saved("recurrent_gemma", tmp_path / "model")
    result = cli("transformers", "--model", source, "-o", tmp_path / "out")
    assert_refused(result, "keeps part of its state outside its cache")
