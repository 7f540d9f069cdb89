"""The cache that a pipeline keeps in the provider's memory. The oracle is the PyTorch model."""

import copy
import functools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers.cache_utils import DynamicLayer

import export_model
from export_model.providers import cache_buffers
from export_model.runtime import decoder

CPU, TEXT = ("--optimize-for", "cpu"), ("--task", "text-generation")
ON_WEBGPU = [pytest.mark.webgpu, pytest.mark.slow]
IN_PLACE = pytest.param(("gemma3", CPU, "cpu"), id="in-place")
CONCATENATED = pytest.param(("gemma3", (), "cpu"), id="concatenated")
OPENVINO = pytest.param(("gemma3", (), "openvino"), id="openvino", marks=pytest.mark.openvino)
WEBGPU = pytest.param(("qwen3", (), "webgpu"), id="webgpu", marks=ON_WEBGPU)
WEBGPU_IN_PLACE = pytest.param(
    ("qwen3", ("--optimize-for", "webgpu", "--provider", "cpu"), "webgpu"),
    id="webgpu-in-place",
    marks=ON_WEBGPU,
)
CUDA = pytest.param(("gemma3", (), "cuda"), id="cuda", marks=pytest.mark.cuda)
CUDA_IN_PLACE = pytest.param(
    ("llama", ("--fp16", "--optimize-for", "cuda"), "cuda"),
    id="cuda-in-place",
    marks=pytest.mark.cuda,
)
PROMPT = torch.arange(10, 21)[None]
PADDED = torch.tensor([[0, 0, 0, 7, 8, 9], [11, 12, 13, 14, 15, 16]])


@pytest.fixture(scope="module")
def both(tiny_export):
    """`both(name, options, provider)` gives the export's model and the PyTorch one."""

    @functools.cache
    def load(name, options, provider):
        source, folder, _ = tiny_export(name, *options)
        cls = json.loads((source / "config.json").read_text())["architectures"][0]
        original = getattr(transformers, cls).from_pretrained(source).requires_grad_(False)
        return export_model.load_pipeline(folder, provider=provider, threads=1).model, original

    return load


@pytest.fixture(params=[IN_PLACE, CONCATENATED, OPENVINO, WEBGPU, WEBGPU_IN_PLACE, CUDA])
def models(request, both):
    return both(*request.param)


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    """So that every text outgrows its buffers."""
    monkeypatch.setattr(cache_buffers, "_CAPACITY_STEP", 8)


@pytest.fixture
def copies(monkeypatch, both):
    """The length of each copy of a cache, with "host" for each tensor that is read."""
    both("gemma3", CPU, "cpu")  # an export generates text too, which must not be counted
    made, copy_all, read = [], cache_buffers.CacheCopier.copy, decoder.KVCache.read

    def counted(self, tensors, rows, length, capacity):
        made.append(length)
        return copy_all(self, tensors, rows, length, capacity)

    monkeypatch.setattr(cache_buffers.CacheCopier, "copy", counted)
    monkeypatch.setattr(decoder.KVCache, "read", lambda *x: made.append("host") or read(*x))
    return made


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


def step(model, cache, *tokens):
    return model(torch.tensor([tokens]), cache=cache).logits


def whole(model, *tokens):
    """The last token's logits, from one pass over the prompt and the tokens."""
    return model(torch.cat([PROMPT, torch.tensor([tokens])], 1)).logits[:, -1:]


@pytest.mark.parametrize(
    ("ids", "settings"),
    [
        (PADDED, {"do_sample": True}),
        (PADDED, {"num_beams": 3}),
        (torch.tensor([[5, 6, 7, 8, 5, 6, 7, 8, 5, 6]]), {"prompt_lookup_num_tokens": 3}),
    ],
    ids=["sampling", "beams", "lookup"],
)
def test_each_search_gives_pytorchs_text_and_never_reads_the_cache(models, copies, ids, settings):
    settings = settings | {"max_new_tokens": 12, "min_new_tokens": 12, "output_logits": True}
    results = []
    for model in models:
        torch.manual_seed(0)
        mask = (ids != 0).long()
        results.append(
            model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **settings)
        )
    assert results[0].sequences.tolist() == results[1].sequences.tolist()
    assert_close(results[0].logits, results[1].logits)
    assert "host" not in copies


def test_a_cache_is_copied_only_when_it_outgrows_its_buffers(both, copies):
    both("gemma3", CPU, "cpu")[0].generate(PROMPT, max_new_tokens=20, min_new_tokens=20)
    assert copies == [0, 16, 24]
    both("gemma3", (), "cpu")[0].generate(PROMPT, max_new_tokens=20, min_new_tokens=20)
    assert copies == [0, 16, 24]


def test_cropping_and_a_kept_prompt_cost_no_copy(both, copies):
    ours, theirs = both("gemma3", CPU, "cpu")
    prompt = ours(PROMPT).cache
    for token in (30, 31):
        cache = copy.deepcopy(prompt)
        step(ours, cache, 40, 41)
        cache.crop(-2)
        assert_close(step(ours, cache, token), whole(theirs, token))
        del cache
    assert copies == [0]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_of_a_cache_go_their_own_ways(models, duplicate):
    ours, theirs = models
    first = ours(PROMPT).cache
    second = duplicate(first)
    early = step(ours, first, 30)
    step(ours, second, 40)
    third = copy.deepcopy(first)
    third.crop(-1)
    assert_close(step(ours, third, 50), whole(theirs, 50))
    assert_close(step(ours, first, 31), whole(theirs, 30, 31))
    assert_close(step(ours, second, 41), whole(theirs, 40, 41))
    assert_close(early, whole(theirs, 30))


def test_the_caller_may_read_change_and_save_a_cache(models):
    ours, theirs = models
    expected = theirs(PROMPT, cache=transformers.DynamicCache()).cache
    cache = ours(PROMPT).cache
    saved = pickle.loads(pickle.dumps(cache))
    assert {type(layer) for layer in saved.layers} == {DynamicLayer}
    assert_close([x[:2] for x in saved], [x[:2] for x in expected])
    assert_close(step(theirs, saved, 30), whole(theirs, 30))
    for token in (30, 31):
        for each in (cache, expected):
            each.layers[1].values[:, :, -2:] *= 3
        assert_close(step(ours, cache, token), step(theirs, expected, token))
    cache.batch_repeat_interleave(2)
    twice = ours(torch.tensor([[32], [32]]), cache=cache).logits
    assert_close(twice[1:], step(theirs, expected, 32))
    cache.reset()
    assert_close(ours(PROMPT, cache=cache).logits, theirs(PROMPT).logits)


def test_a_cache_passes_between_pipelines_and_from_pytorch(both):
    (fused, theirs), (plain, _) = both("gemma3", CPU, "cpu"), both("gemma3", (), "cpu")
    cache = theirs(PROMPT, cache=transformers.DynamicCache()).cache
    given = cache.layers[0].keys
    before = given.clone()
    for model, token in ((fused, 30), (plain, 31), (fused, 32)):
        logits = step(model, cache, token)
    assert_close(logits, whole(theirs, 30, 31, 32))
    assert torch.equal(given, before)


def test_the_domain_holds_at_each_step_and_a_refused_step_changes_nothing(models):
    ours, theirs = models
    cache, one = ours(PROMPT).cache, torch.tensor([[30]])
    for phrase, call in {
        "does not fit its axes": lambda: ours(
            one, cache=cache, position_ids=one, attention_mask=torch.ones(1, 16).long()
        ),
        "batch 2": lambda: ours(one.repeat(2, 1), cache=cache),
        "<= 128": lambda: ours(one.repeat(1, 118), cache=cache),
        "under 0": lambda: ours(-one, cache=cache),
    }.items():
        with pytest.raises(export_model.ExportError, match=phrase):
            call()
    assert_close(step(ours, cache, 31), whole(theirs, 31))


def test_a_step_that_is_refused_changes_nothing(both):
    ours, theirs = both("gemma3", CPU, "cpu")
    cache = ours(PROMPT).cache
    with pytest.raises(export_model.InputError, match="a value of 1000"):
        step(ours, cache, 30, 1000)
    assert_close(step(ours, cache, 31), whole(theirs, 31))


@pytest.mark.parametrize(("name", "options"), [("gemma3", CPU), ("qwen3", ())])
def test_a_prompt_may_be_a_single_token(both, name, options):
    ours, theirs = both(name, options, "cpu")
    assert_close(ours(PROMPT[:1, :1]).logits, theirs(PROMPT[:1, :1]).logits.detach())


def test_generate_leaves_the_cores_to_the_graph_and_then_gives_them_back(both):
    model, before, seen = both("gemma3", CPU, "cpu")[0], torch.get_num_threads(), []
    torch.set_num_threads(3)
    try:
        with model.register_forward_hook(lambda *_: seen.append(torch.get_num_threads())):
            model.generate(PROMPT, max_new_tokens=1)
            model(PROMPT)
    finally:
        torch.set_num_threads(before)
    assert seen == [1, 3]


def test_an_export_drafts_for_another_and_for_pytorch(both):
    (fused, theirs), (plain, _) = both("gemma3", CPU, "cpu"), both("qwen3", (), "cpu")
    expected = theirs.generate(PROMPT, max_new_tokens=12).tolist()
    for model, assistant in ((fused, plain), (theirs, fused)):
        assert (
            model.generate(PROMPT, assistant_model=assistant, max_new_tokens=12).tolist()
            == expected
        )


def test_threads_continue_one_prompt_at_once(models):
    ours, theirs = models
    prompt = ours(PROMPT).cache

    def write(model, token, cache=None):
        ids = torch.cat([PROMPT, torch.tensor([[token]])], 1)
        return model.generate(ids, cache=cache, max_new_tokens=6).tolist()

    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda x: write(ours, x, copy.deepcopy(prompt)), range(30, 33)))
    assert texts == [write(theirs, token) for token in range(30, 33)]


@pytest.mark.parametrize(
    "provider",
    ["cpu", pytest.param("webgpu", marks=ON_WEBGPU), pytest.param("cuda", marks=pytest.mark.cuda)],
)
def test_an_encoders_outputs_are_bound_once_and_again_if_they_change(both, copies, provider):
    ours, theirs = both("bart", TEXT, provider)
    settings = {"max_new_tokens": 5, "min_new_tokens": 5}
    assert (
        ours.generate(PROMPT, **settings).tolist() == theirs.generate(PROMPT, **settings).tolist()
    )
    assert copies == ([] if provider == "cpu" else [PROMPT.shape[1]])
    start = torch.tensor([[2]])
    cache, own = (x(PROMPT, decoder_input_ids=start).cache for x in (ours, theirs))
    own = transformers.EncoderDecoderCache(own.self_attention_cache, transformers.DynamicCache())
    actual = ours(PROMPT + 9, decoder_input_ids=start + 5, cache=cache).logits
    assert_close(actual, theirs(PROMPT + 9, decoder_input_ids=start + 5, cache=own).logits)


@pytest.mark.parametrize("models", [WEBGPU, WEBGPU_IN_PLACE, CUDA, CUDA_IN_PLACE], indirect=True)
def test_a_gpu_keeps_the_cache_through_steps_and_beams(models):
    result = models[0].generate(PROMPT, max_new_tokens=3, num_beams=2, return_dict_in_generate=True)
    tensors = result.cache.layers[0].resident.buffers.tensors.values()
    assert {tensor.value.device_name() for tensor in tensors} in ({"webgpu"}, {"cuda"})


def steps_in_place(report):
    (check,) = report.validation.checks
    return [x.sample for x in check.comparisons if x.in_place]


@pytest.mark.parametrize("export", [IN_PLACE, CONCATENATED, CUDA_IN_PLACE])
def test_validate_runs_the_cache_as_generation_does(tiny_export, export):
    name, options, provider = export
    folder = tiny_export(name, *options)[1]
    steps = " ".join(steps_in_place(export_model.validate(folder, [provider])))
    assert bool(steps) == export_model.load(folder, provider).updates_in_place == bool(options)
    for sizes in ("batch=1 sequence=1 past=3", "batch=1 sequence=2 past=3", "batch=2 sequence=1"):
        assert (sizes in steps) == bool(options)


@pytest.mark.slow
def test_optimize_runs_a_cache_that_it_fuses_in_place(tiny_export, tmp_path):
    options = {"optimize_for": "cpu", "providers": ["cpu"]}
    report = export_model.optimize(tiny_export("qwen3")[1], tmp_path / "out", **options)
    assert export_model.load(report.folder).updates_in_place
    assert any("input_ids [1, 1], attention_mask [1, 4]" in x for x in steps_in_place(report))
