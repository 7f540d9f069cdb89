"""transformers' recurrent and convolutional layers, captured for a sequence of any length."""

import pytest
import torch
from helpers import assert_close, exported, op_counts
from tiny_mixers import LAYERS, WIDTH, Mixer

from export_model.errors import ExportError
from export_model.exporters.patches.mixers import continuing_from_state, patched_mixers


def tokens(batch, length):
    return torch.randn(batch, length, WIDTH, generator=torch.Generator().manual_seed(length))


def state_after_a_prompt(mixer, batch):
    return mixer(tokens(batch, 6))[1:]


def assert_all_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 2e-5)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("length", [1, 2, 70])
def test_the_patches_give_what_the_layer_gives(name, length):
    mixer, x = Mixer(name), tokens(2, length)
    state = state_after_a_prompt(mixer, 2)
    with continuing_from_state(mixer):
        first, later = mixer(x), mixer(x, *state)
    with patched_mixers(mixer):
        assert_all_close(mixer(x), first)
        assert_all_close(mixer(x, *map(torch.zeros_like, state)), first)
        assert_all_close(mixer(x, *state), later)
        assert_close(mixer.layer(x), first[0], 2e-5)


@pytest.mark.parametrize("name", ["jamba", "zamba"])
def test_the_reference_of_mamba_1_continues_from_its_state(name):
    mixer, x = Mixer(name), tokens(2, 9)
    whole, *last = mixer(x)
    with continuing_from_state(mixer):
        assert_all_close(mixer(x[:, 4:], *mixer(x[:, :4])[1:]), [whole[:, 4:], *last])


def test_a_state_that_no_scan_takes_is_not_dropped():
    mixer = Mixer("qwen3_5")
    state = state_after_a_prompt(mixer, 1)
    mixer.layer.forward = lambda x, cache: cache.get_recurrent_state(0)
    with pytest.raises(ExportError, match="gives it to no scan"), patched_mixers(mixer):
        mixer(tokens(1, 3), *state)


def case(name, target, expected, *marks):
    return pytest.param(name, target, expected, marks=marks, id=f"{name}-{target}")


FUSED, STANDARD = {"CausalConvWithState", "LinearAttention"}, {"Conv", "Scan"}


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        case("qwen3_5", "cpu", FUSED),
        case("mamba2", "portable", STANDARD, pytest.mark.slow),
        case("jamba", "cpu", {"CausalConvWithState", "Scan"}, pytest.mark.slow),
        *(
            case(*each, pytest.mark.slow, pytest.mark.exhaustive)
            for each in [
                ("granitemoehybrid", "cpu", FUSED),
                ("kimi_linear", "cpu", FUSED),
                ("lfm2", "cpu", {"CausalConvWithState"}),
                ("zamba", "portable", STANDARD),
            ]
        ),
    ],
)
def test_one_graph_takes_any_length(tmp_path, name, target, expected):
    mixer = Mixer(name)
    state = state_after_a_prompt(mixer, 2)
    axes = ({0: "batch", 1: "sequence"}, *({0: "batch"} for _ in state))
    call = exported(
        mixer, (tokens(2, 5), *state), tmp_path / "out", dynamic_shapes=axes, optimize_for=target
    )
    assert op_counts(tmp_path / "out").keys() & (FUSED | STANDARD) == expected
    for batch, length in ((1, 1), (3, 1), (3, 150)):
        inputs = tokens(batch, length), *state_after_a_prompt(mixer, batch)
        with continuing_from_state(mixer):
            assert_all_close(call(*inputs), mixer(*inputs))


@pytest.mark.slow
def test_coreml_takes_a_recurrence_at_static_shapes(tmp_path):
    mixer, x = Mixer("qwen3_5"), tokens(2, 5)
    call = exported(mixer, (x,), tmp_path / "out", optimize_for="coreml")
    assert_all_close(call(x), mixer(x))
