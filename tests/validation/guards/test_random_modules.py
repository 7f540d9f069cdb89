"""Seeded modules with branches, state, masks and special values. Whatever `load` or the file in
plain onnxruntime answers must be what PyTorch gives."""

import copy
import math

import numpy as np
import pytest
import torch
from helpers import answer, snr
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import export_model

WIDTH = 16
BRANCHES = {
    "none": lambda x: x,
    "contiguous": lambda x: x.contiguous() if x.shape[1] > 12 else x,
    "clipped": lambda x: x.clamp(max=30) if x.shape[1] > 12 else x,
    "window": lambda x: x + x[:, : 12 if x.shape[1] > 12 else x.shape[1]].amax(1, keepdim=True),
    "odd": lambda x: x.flip(1) if x.shape[1] % 2 else x,
}
STEPS = {
    "softmax": lambda x: x.softmax(-1),
    "angle": lambda x: torch.atan2(x, x.flip(-1)),
    "tail": lambda x: -torch.log(torch.sigmoid(x.clamp(-60, 60))),
    "unit": lambda x: x / x.norm(dim=-1, keepdim=True),
    "energy": lambda x: x.square().add(1).log(),
    "peak": lambda x: x - x.amax(-1, keepdim=True),
}
MASKS = {
    "pooled": lambda x, keep: (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True),
    "largest": lambda x, keep: x.masked_fill(~keep[..., None], -math.inf).amax(1),
    "attended": lambda x, keep: (
        (x @ x.transpose(1, 2) / 16).masked_fill(~keep[:, None], -1e9).softmax(-1) @ x
    )[:, 0],
}
STATES = ("none", "unread", "written into an input", "previous call")


class Random(nn.Module):
    def __init__(self, branch, step, mask, state):
        super().__init__()
        self.parts, self.state, self.kept = (branch, step, mask), state, None
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, keep, total):
        branch, step, mask = self.parts
        y = self.linear(MASKS[mask](BRANCHES[branch](STEPS[step](x)), keep))
        if self.state == "written into an input":
            y = total.add_(y) * 1
        if self.state == "previous call" and self.kept is not None:
            y = (y + self.kept) / 2
        if self.state in ("unread", "previous call"):
            self.kept = y
        return y


def calls():
    """Each call's inputs, at several lengths. The first is like the example."""
    for length in (8, 1, 7, 12, 14, 40):
        x, keep = torch.randn(2, length, WIDTH), torch.ones(2, length, dtype=torch.bool)
        padded = torch.arange(length) < torch.tensor([[length], [(length + 1) // 2]])
        with_nan = x.clone()
        with_nan[1, -1, 3] = math.nan
        yield x, keep
        yield from (
            (each, keep) for each in (x * 40, x * 3000, x / 1000, x.round(), x * 0, with_nan)
        )
        yield from ((each, padded) for each in (x, x * padded[..., None], with_nan))


def assert_right(actual, expected, threshold):
    finite = np.isfinite(expected)
    assert np.array_equal(np.isfinite(actual), finite)
    if finite.any() and not np.array_equal(actual[finite], expected[finite]):
        assert snr(actual[finite], expected[finite]) > threshold


@pytest.mark.parametrize(
    "choices",
    [
        ("window", "unit", "attended", "written into an input", False),
        ("clipped", "energy", "pooled", "unread", True),
        ("contiguous", "angle", "largest", "previous call", False),
    ],
    ids=lambda choices: choices[0],
)
def test_a_chosen_module_is_right_or_refuses(tmp_path, choices):
    assert_right_or_refused(tmp_path / "out", *choices)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.tuples(*(st.sampled_from(list(x)) for x in (BRANCHES, STEPS, MASKS, STATES))), st.booleans()
)
def test_a_random_module_is_right_or_refuses(tmp_path_factory, choices, fp16):
    assert_right_or_refused(tmp_path_factory.mktemp("random") / "out", *choices, fp16)


def assert_right_or_refused(folder, branch, step, mask, state, fp16):
    torch.manual_seed(0)
    module = Random(branch, step, mask, state).eval()
    axis = {1: torch.export.Dim("n")}
    arguments = (*next(calls()), torch.randn(2, WIDTH))
    try:
        export_model.export(module, arguments, folder, dynamic_shapes=(axis, axis, None), fp16=fp16)
    except export_model.InputError as error:
        assert state == "previous call" and "state" in error.cause
        return
    assert state != "previous call"
    model, answered = export_model.load(folder, "cpu"), []
    for x, keep in calls():
        total = torch.randn(2, WIDTH)
        written = total.clone()
        expected = copy.deepcopy(module)(x, keep, written).detach().numpy()
        plain = answer(folder / "model.onnx", x, keep, total)
        try:
            outputs = model(x=x, keep=keep, total=total)
        except export_model.InputError:
            assert plain.startswith("Requires: ")
            answered.append(False)
            continue
        answered.append(True)
        for actual in (outputs["output"], plain):
            assert_right(actual, expected, 20 if fp16 else 60)
        if state == "written into an input":
            assert_right(outputs["out_total"], written.detach().numpy(), 20 if fp16 else 60)
    assert answered[0] and (branch not in ("none", "contiguous") or answered[-10])
