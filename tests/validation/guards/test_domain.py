"""An export is right at every size that `load` accepts. PyTorch is the oracle throughout."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from helpers import Function, assert_close, assert_refused, cli, export_json
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import export_model
from export_model.kinds import Request
from export_model.models.custom import user_module
from export_model.options import Options
from export_model.workflow import jobs
from export_model.workflow.recipe import Recipe

Dim = torch.export.Dim
DIMS = {"named": Dim("n"), "dynamic": Dim.DYNAMIC, "auto": Dim.AUTO, "text": "n"}


def accepted(folder, module, inputs, tolerance=1e-5):
    """For each input, whether `load` takes it. Where it does, the result must be PyTorch's."""
    model, found = export_model.load(folder, "cpu"), []
    for x in inputs:
        try:
            actual = next(iter(model({model.inputs[0].name: x}).values()))
        except export_model.InputError:
            found.append(False)
        else:
            assert_close(actual, module(x).detach(), tolerance)
            found.append(True)
    return found


def along_axis_1(function, tmp_path, sizes, dim=DIMS["named"], example=None, **options):
    module, example = Function(function), torch.randn(2, 8) if example is None else example
    report = export_model.export(
        module, (example,), tmp_path / "out", dynamic_shapes=({1: dim},), **options
    )
    inputs = [torch.randn(2, size) for size in sizes]
    return report, accepted(tmp_path / "out", module, inputs, 2e-3 if report.fp16 else 1e-5)


def branch(x):
    return x * 2 if x.shape[1] > 32 else x + 1


@pytest.mark.parametrize("dim", DIMS.values(), ids=DIMS)
def test_a_branch_on_a_length_becomes_a_limit(tmp_path, dim):
    report, found = along_axis_1(branch, tmp_path, [1, 31, 32, 33, 64], dim)
    assert found == [True, True, True, False, False]
    assert list(report.axis_rules.values()) == [{"limit": 32}]


@pytest.mark.parametrize(
    "options",
    [{"example": torch.ones(2, 8)}, {"validate": False}, {"fp16": True}],
    ids=["branches agree on the example", "not validated", "fp16"],
)
def test_the_limit_is_found_in_any_case(tmp_path, options):
    assert along_axis_1(branch, tmp_path, [5, 32, 33], **options)[1] == [True, True, False]


def test_the_summary_the_page_and_the_commands_know_the_domain(tmp_path):
    along_axis_1(lambda x: x + x.shape[1] % 2 if x.shape[1] % 2 else -x, tmp_path, [])
    folder = tmp_path / "out"
    assert "only if  n % 2 == 0" in cli("validate", folder).stdout
    assert "n % 2 == 0" in (folder / "report.html").read_text()
    np.save(tmp_path / "odd.npy", np.ones((2, 7)))
    result = cli("run", folder, "--inputs", tmp_path / "odd.npy", "-o", tmp_path / "y.npz")
    assert_refused(result, "n=7", "only if n % 2 == 0")
    export_model.optimize(folder, tmp_path / "again", fp16=True)
    with pytest.raises(export_model.InputError, match="n % 2 == 0"):
        export_model.load(tmp_path / "again")(input_0=np.ones((2, 7)))
    assert_refused(cli("optimize", folder, "--shape=n=7", "-o", tmp_path / "x"), "n % 2 == 0")


def test_a_branch_that_changes_nothing_is_no_limit(tmp_path):
    def function(x):
        return (x.contiguous() if x.shape[1] >= 64 else x) * 2

    report, found = along_axis_1(function, tmp_path, [1, 63, 64, 500])
    assert (found, report.axis_rules, report.domain.conditions) == ([True] * 4, {}, [])


@pytest.mark.parametrize("inner", [lambda n: n > 3000, lambda n: n == 100], ids=["far", "one size"])
def test_a_branch_nested_in_a_harmless_one_is_found(tmp_path, inner):
    def function(x):
        return x * 2 if x.shape[1] > 32 and inner(x.shape[1]) else x + 1

    assert along_axis_1(function, tmp_path, [32, 100, 3001])[1][0]


def test_a_branch_that_cannot_be_traced_keeps_its_guard(tmp_path):
    def function(x):
        if x.shape[1] > 32 and x.sum().item() < 1e9 and x.shape[1] == 77:
            return -x
        return x + 1

    assert along_axis_1(function, tmp_path, [32, 77])[1] == [True, False]


def test_a_branch_beyond_the_budget_keeps_its_guard(tmp_path):
    def function(x):
        return -x if x.shape[1] > 300_000_000 else x + 1

    report, _ = along_axis_1(function, tmp_path, [])
    with pytest.raises(export_model.InputError, match="300000000"):
        export_model.load(report.folder)(input_0=np.broadcast_to(np.float32(0), (2, 300_000_001)))


def test_a_declared_minimum_holds(tmp_path):
    _, found = along_axis_1(torch.tanh, tmp_path, [8, 33, 90], Dim("n", min=33), torch.ones(2, 40))
    assert found == [False, True, True]


def test_both_ends_of_a_range_and_a_prime_are_tried_or_named(tmp_path):
    report, _ = along_axis_1(torch.tanh, tmp_path, [], Dim("n", min=3, max=5000))
    assert {3, 11, 5000} <= set(report.domain.tried["n"])
    report, _ = along_axis_1(lambda x: (x.T @ x).amax(0), tmp_path, [], Dim("n", max=100_000))
    assert report.domain.untried == ["n=100000: it is over the budget"]


def test_a_derived_axis_keeps_its_form(tmp_path):
    def pairs(x):
        return x.view(2, -1, 2).sum(-1)

    report, found = along_axis_1(pairs, tmp_path, [2, 7, 20, 22], 2 * Dim("half", max=10))
    assert (report.inputs[0].shape, found) == ([2, "2*half"], [True, False, True, False])


@pytest.mark.parametrize("dim", [Dim.AUTO, Dim("side", max=60), 7 * Dim("k", max=20)], ids=str)
def test_adaptive_pooling(tmp_path, dim):
    pool, inputs = nn.AdaptiveAvgPool2d(7), [torch.randn(1, 2, n, n) for n in (28, 14, 29, 56)]
    export_model.export(pool, inputs[:1], tmp_path / "out", dynamic_shapes=({2: dim, 3: dim},))
    assert accepted(tmp_path / "out", pool, inputs) == [True, True, str(dim) != "7*k", True]


def export_as_a_librarys(module, example, axes, folder):
    spec = user_module.specify(module, example, None, (axes,), Request("module"))
    spec.architecture = "a library's"
    jobs.export_spec(lambda: spec, Recipe.from_options(Options(cache=False)), folder)


def test_a_librarys_branch_is_found_though_both_sides_agree_at_its_edge(tmp_path):
    module = Function(lambda x: x * (x.shape[1] if x.shape[1] > x.shape[0] else x.shape[0]))
    export_as_a_librarys(module, torch.randn(3, 8), {0: "a", 1: "b"}, tmp_path / "out")
    inputs = [torch.randn(2, 9), torch.randn(9, 2)]
    assert accepted(tmp_path / "out", module, inputs) == [True, False]


@pytest.mark.parametrize("other", [lambda n: n > 50, lambda n: n % 2], ids=["limit", "odd sizes"])
@pytest.mark.parametrize("is_harmless", [False, True])
def test_another_branch_does_not_hide_what_lies_past_an_edge(tmp_path, other, is_harmless):
    def function(x):
        n = x.shape[1]
        x = -x if other(n) else x
        return x * (20 if n < 20 or is_harmless else n)

    module = Function(function)
    export_as_a_librarys(module, torch.randn(2, 8), {1: "n"}, tmp_path / "out")
    inputs = [torch.randn(2, n) for n in (18, 30, 51)]
    assert accepted(tmp_path / "out", module, inputs) == [True, is_harmless, False]


def test_a_saved_programs_own_range_holds(tmp_path):
    module = Function(branch)
    shapes = (({1: Dim("n", max=32)},),)
    program = torch.export.export(module, (torch.randn(2, 8),), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "net.pt2")
    export_json(tmp_path / "net.pt2", "-o", tmp_path / "out")
    inputs = [torch.randn(2, n) for n in (5, 32, 64)]
    assert accepted(tmp_path / "out", module, inputs) == [True, True, False]


@pytest.mark.slow
def test_bigbird_is_limited_to_its_full_attention(tmp_path):
    config = transformers.BigBirdConfig(
        vocab_size=64,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=1024,
        initializer_range=0.5,
        sep_token_id=3,
    )
    folder = tiny.saved(transformers.BigBirdModel(config), tmp_path / "model")
    for _ in ("traced", "from the cache"):
        report = export_json("transformers", "--model", folder, "-o", tmp_path / "out")
        assert report["axis_rules"]["sequence"]["limit"] == 704
    model, ids = export_model.load(tmp_path / "out"), torch.randint(4, 64, (1, 768))
    with pytest.raises(export_model.InputError, match="sequence is at most 704"):
        model(input_ids=ids, attention_mask=ids > 0)
    expected = transformers.BigBirdModel.from_pretrained(folder)(ids[:, :700]).last_hidden_state
    actual = model(input_ids=ids[:, :700], attention_mask=ids[:, :700] > 0)["last_hidden_state"]
    assert_close(actual, expected.detach(), 1e-4)


@pytest.mark.slow
def test_a_unet_keeps_every_size_that_it_takes(unet_export):
    folder, report = unet_export("--fp16")
    assert report["domain"]["conditions"] == []
    assert {1, 64} <= set(report["domain"]["tried"]["batch"])
    x, text = torch.randn(70, 4, 6, 3), torch.randn(70, 2, 32)
    actual = export_model.load(folder, "cpu")(sample=x, timestep=7, encoder_hidden_states=text)
    assert_close(actual["out_sample"], tiny.conditional_unet()(x, 7, text).sample.detach(), 1e-2)


def test_padding_is_tried_even_if_the_example_has_none(tmp_path):
    def attend(x, mask):
        scores = (x @ x.transpose(1, 2)).masked_fill(mask[:, None] == 0, -1e9)
        return scores.masked_fill(mask[:, :, None] == 0, -1e9).softmax(-1) @ x

    x, padded = torch.randn(2, 6, 8), torch.tensor([[1.0, 1, 1, 1, 0, 0], [1, 0, 0, 0, 0, 0]])
    report = export_model.export(Function(attend), (x, torch.ones(2, 6)), tmp_path / "out")
    assert report.samples == ["the example", "the example, padded"]
    assert report.tallies() == {"written-out attentions": (1, 1)}
    actual = export_model.load(tmp_path / "out")(input_0=x, input_1=padded)["output"]
    assert_close(actual, attend(x, padded), 1e-5)


TESTS = st.one_of(
    st.integers(2, 300).map(lambda k: lambda n: n > k),
    st.integers(2, 40).map(lambda k: lambda n: n == k),
    st.integers(2, 5).map(lambda k: lambda n: n % k == 0),
    st.integers(4, 900).map(lambda k: lambda n: n * n < k),
)
STEPS = st.sampled_from(
    [
        lambda x: x,
        lambda x: x.contiguous(),
        lambda x: x * 1.5,
        lambda x: x.flip(1),
        lambda x: x[:, :20],
        lambda x: x.cumsum(1) / x.shape[1],
        lambda x: nn.functional.pad(x, (0, 1)),
        lambda x: x.masked_fill(x < 0, -1e9).softmax(1),
        lambda x: x - x.mean(1, keepdim=True) / 2,
    ]
)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(st.tuples(TESTS, STEPS, STEPS), min_size=1, max_size=3),
    st.sampled_from([*DIMS.values(), Dim("n", min=5, max=200)]),
    st.integers(6, 30),
)
def test_a_random_module_is_right_or_refused(tmp_path_factory, layers, dim, traced):
    def function(x):
        for test, then, otherwise in layers:
            x = then(x) if test(x.shape[1]) else otherwise(x)
        return x.tanh()

    torch.manual_seed(0)
    sizes, example = [traced, *range(1, 45), 97, 199, 301, 1000], torch.randn(2, traced)
    try:
        _, found = along_axis_1(function, tmp_path_factory.mktemp("random"), sizes, dim, example)
    except export_model.InputError as error:
        assert "cannot be dynamic" in error.cause
    else:
        assert found[0]


@pytest.mark.parametrize("name", ["my axis", "in", "a-b"])
def test_a_guard_is_never_lost_to_an_awkward_name(tmp_path, name):
    with pytest.raises(export_model.InputError, match="one plain word"):
        along_axis_1(branch, tmp_path, [], name)
    assert along_axis_1(torch.tanh, tmp_path, [3, 50], name)[1] == [True, True]


def test_sizes_that_only_the_graph_cannot_take_are_left_out(tmp_path):
    """PyTorch's CPU kernel does not notice keys and values of different lengths."""
    axes, attend = {2: Dim.DYNAMIC}, nn.functional.scaled_dot_product_attention
    report = export_model.export(
        Function(attend),
        tuple(torch.randn(3, 1, 2, 5, 8)),
        tmp_path / "out",
        dynamic_shapes=[axes] * 3,
    )
    assert "input_1_2 == input_2_2" in report.domain.conditions


def test_a_branch_two_deep_on_another_axis_is_found(tmp_path):
    module = Function(
        lambda x: -x if x.shape[1] > 20 and x.shape[1] % 7 == 3 and x.shape[0] > 2 else x + 0
    )
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    export_model.export(module, (torch.randn(2, 12),), tmp_path / "out", dynamic_shapes=shapes)
    assert accepted(tmp_path / "out", module, [torch.randn(3, n) for n in (20, 24)]) == [
        True,
        False,
    ]


def test_a_size_of_one_that_no_guard_mentions_is_refused(tmp_path):
    _, found = along_axis_1(lambda x: x.squeeze(1).sum(-1), tmp_path, [1, 2, 9])
    assert found == [False, True, True]


@pytest.mark.slow
def test_a_width_at_which_pytorch_is_wrong_raises_the_minimum(tmp_path):
    """Where the result is one pixel wide, PyTorch's antialiasing repeats its first row."""
    module = Function(
        lambda x: nn.functional.interpolate(x, scale_factor=0.3, mode="bilinear", antialias=True)
    )
    axes = ({2: Dim("h"), 3: Dim("w")},)
    export_model.export(module, (torch.randn(1, 2, 24, 24),), tmp_path / "out", dynamic_shapes=axes)
    inputs = [torch.randn(1, 2, *size) for size in ((20, 6), (20, 7), (4, 15))]
    assert accepted(tmp_path / "out", module, inputs) == [False, True, True]


def wrong_where(condition):
    """A module that no graph follows at some shapes, with no guard to show it."""

    def function(x):
        is_eager = type(x.shape[1]) is int
        return -x if is_eager and condition(*x.shape) else x + 0

    return Function(function)


def test_a_failure_only_where_two_axes_are_small_leaves_each_alone(tmp_path):
    module, axes = wrong_where(lambda b, n: b < 3 and n < 3), ({0: Dim("b"), 1: Dim("n")},)
    export_model.export(module, (torch.randn(6, 8),), tmp_path / "out", dynamic_shapes=axes)
    inputs = [torch.randn(size) for size in ((1, 1), (2, 2), (1, 8), (6, 1), (3, 3))]
    assert accepted(tmp_path / "out", module, inputs) == [False, False, True, True, True]


def test_a_failure_at_an_ordinary_size_is_not_hidden_by_a_small_one(tmp_path):
    module = wrong_where(lambda _, n: n in (1, 11))
    with pytest.raises(export_model.ValidationError, match="n=11"):
        along_axis_1(module.function, tmp_path, [])


def test_a_probe_that_a_graph_module_refuses_prints_nothing(tmp_path, capfd):
    """torch.cond runs its branches as graph modules, which print an error before they raise it."""

    class Projection(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight)

    module = torch.fx.symbolic_trace(Projection(4, 4))
    export_model.export(module, (torch.randn(2, 4),), tmp_path / "out")
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_a_limit_that_two_axes_share_is_tried(tiny_export):
    report = tiny_export("qwen3")[2]
    limit = report["axis_rules"]["sequence"]["limit"]
    assert limit in report["domain"]["tried"]["sequence"]
    assert not any("refuses" in text for text in report["domain"]["untried"])


@pytest.mark.slow
def test_a_streams_first_step_has_one_frame_and_no_past(tmp_path):
    def step(m, frames, cache):
        keys = torch.cat([cache, m.keys(frames)], 1)
        q, k = (x.unflatten(-1, (2, 4)).transpose(1, 2) for x in (frames, keys))
        attended = nn.functional.scaled_dot_product_attention(q, k, k)
        return attended.transpose(1, 2).flatten(2), keys[:, -6:]

    module, axes = Function(step, keys=nn.Linear(8, 8)), ({1: Dim("time")}, {1: Dim("past")})
    example = torch.randn(2, 4, 8), torch.randn(2, 6, 8)
    export_model.export(module, example, tmp_path / "out", dynamic_shapes=axes)
    first = torch.randn(2, 1, 8), torch.randn(2, 0, 8)
    outputs = export_model.load(tmp_path / "out", "cpu")(input_0=first[0], input_1=first[1])
    assert_close(outputs["output_0"], module(*first)[0].detach(), 1e-5)
