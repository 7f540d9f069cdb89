"""Capture with dynamic height and width does little more work than with static ones."""

import logging
import math
import random

import pytest
import sympy
import torch
from helpers import Function, assert_close, exported
from torch import nn
from torch.utils._sympy.functions import CeilToInt, FloorDiv, IntTrueDiv, Max, PythonMod

from export_model.exporters.capture import strategies
from export_model.exporters.capture.periodic_sizes import shortened
from export_model.kinds import Request
from export_model.models.custom import user_module

N = sympy.Symbol("n", integer=True, nonnegative=True)
AXES = ({2: torch.export.Dim("height"), 3: torch.export.Dim("width")},)


class SameConv(nn.Conv2d):
    """Pads as TensorFlow does, by an amount that depends on the size."""

    def forward(self, x):
        kernel, stride, widths = self.kernel_size[0], self.stride[0], []
        for size in x.shape[:1:-1]:
            total = max((math.ceil(size / stride) - 1) * stride + kernel - size, 0)
            widths += [total // 2, total - total // 2]
        return super().forward(nn.functional.pad(x, widths))


def stages(count):
    layers = (
        (SameConv(2, 2, 3 + 2 * (index % 2), 2), nn.BatchNorm2d(2), nn.ReLU6(inplace=True))
        for index in range(count)
    )
    return nn.Sequential(*(layer for stage in layers for layer in stage)).eval()


def test_sizes_stay_short_and_one_trace_is_enough(caplog):
    spec = user_module.specify(
        stages(4), (torch.randn(1, 2, 64, 64),), None, AXES, Request("module")
    )
    with caplog.at_level(logging.DEBUG, "export_model"):
        model, guards, _ = strategies.capture(spec)
    assert [str(dim) for dim in model.graph.outputs[0].shape[2:]] == [
        "((height + 15)//16)",
        "((width + 15)//16)",
    ]
    assert max(map(len, guards.conditions)) < 100
    assert "Tracing again" not in caplog.text


@pytest.mark.slow
def test_the_graph_is_right_at_every_remainder(tmp_path):
    module = stages(2)
    call = exported(module, (torch.randn(1, 2, 32, 32),), tmp_path, dynamic_shapes=AXES)
    for size in range(1, 10):
        x = torch.randn(1, 2, size, 40 - size)
        assert_close(call(x), module(x).detach(), 1e-4)


def test_a_shortened_size_has_the_same_value_at_every_size():
    rng, changed = random.Random(0), 0

    def expression(depth):
        if not depth:
            return N + rng.randint(0, 3)
        x, k = expression(depth - 1), rng.randint(2, 4)
        return rng.choice(
            [
                lambda: FloorDiv(x + rng.randint(-3, 3), k),
                lambda: k * CeilToInt(IntTrueDiv(x, k)),
                lambda: x + PythonMod(-x, k),
                lambda: x + Max(0, k * FloorDiv(x, k) - x + rng.randint(0, 3)),
                lambda: Max(x, k),
            ]
        )()

    for _ in range(30):
        long = expression(2)
        short = shortened(long, FloorDiv)
        changed += short != long
        for size in (*range(13), 1001) if short != long else ():
            assert short.subs(N, size) == long.subs(N, size), long
    assert changed >= 8


@pytest.mark.parametrize(
    "size",
    [
        Max(FloorDiv(N, 2) + FloorDiv(N + 1, 2), 100),  # the larger one changes after many periods
        FloorDiv(N - 1, 2) + 1,
        FloorDiv(N, 2) + FloorDiv(N, 3),
        FloorDiv(N + sympy.Symbol("m", integer=True), 2),
    ],
)
def test_other_sizes_stay_as_they_are(size):
    assert shortened(size, FloorDiv) == size


def test_a_write_that_another_reader_sees_stays_in_place(tmp_path):
    def function(x):
        y = x * 2
        row = y[0]
        return y.relu_() + row

    x = torch.randn(3, 4)
    assert_close(exported(function, (x,), tmp_path, validate=False)(x), Function(function)(x))


def test_an_image_that_is_one_patch_wide(tmp_path):
    """torch's advice on the declared ranges raises an error of its own there."""

    def function(m, x):
        x = m.conv(x)
        rows, columns = (math.ceil(size / 2) * 2 // 2 for size in x.shape[2:])
        if (2 * rows, 2 * columns) != x.shape[2:]:
            x = nn.functional.interpolate(x, (2 * rows, 2 * columns))
        patches = x.reshape(-1, 2, columns, 2).transpose(1, 2)
        return patches.reshape(8, rows * columns, 4).softmax(1)

    module, x = Function(function, conv=nn.Conv2d(3, 8, 3, 4, 1)), torch.randn(1, 3, 16, 7)
    axes = ({axis: torch.export.Dim(name, min=4, max=64) for axis, name in ((2, "h"), (3, "w"))},)
    model = exported(module, (torch.randn(1, 3, 32, 8),), tmp_path, dynamic_shapes=axes)
    assert_close(model(x), module(x).detach())
