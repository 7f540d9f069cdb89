"""No tensor among a module's arguments is frozen, and none in its result is dropped."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from helpers import Function, assert_close, exported
from torch import nn

import export_model
from export_model.exporters.nesting import object_children, replace_leaves
from export_model.inference.pytree import leaves


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclasses.dataclass(frozen=True)
class Batch:
    image: torch.Tensor

    def __post_init__(self):
        object.__setattr__(self, "image", self.image / 255)
        object.__setattr__(self, "mask", self.image > 0)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Scaled(collections.UserDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value * 2)


def names(ports):
    return [port.name for port in ports]


@pytest.mark.parametrize(
    "make",
    [
        Batch,
        lambda x: Box(inner=[Box(x=x)], size=3),
        lambda x: Attributes(x=x),
        lambda x: Scaled(x=x),
        lambda x: collections.OrderedDict(x=x),
        lambda x: collections.defaultdict(list, x=x),
        lambda x: collections.deque([x], 2),
        lambda x: x.max(0),
    ],
)
def test_a_rebuilt_argument_keeps_its_class_and_holds_the_new_tensors(make):
    value = make(torch.ones(2))
    before = dict(leaves(value, object_children))
    new = {path: torch.rand(2) for path, x in before.items() if isinstance(x, torch.Tensor)}
    made = replace_leaves(value, new, objects=True)
    assert new and type(made) is type(value)
    assert all(x is (before | new)[path] for path, x in leaves(made, object_children))
    assert all(x is before[path] for path, x in leaves(value, object_children))


def test_tensors_in_objects_are_inputs_and_outputs(tmp_path):
    def forward(batch, graph):
        logits = graph.adjacency @ (batch.image * batch.mask) * graph.scale
        return torch.distributions.Categorical(logits=logits, validate_args=False), Box(v=-logits)

    def draw():
        return Batch(torch.randn(3, 4) * 255), Box(adjacency=torch.randn(3, 3), scale=2)

    call = exported(forward, draw(), tmp_path / "out")
    assert names(call.report.inputs) == ["input_0_image", "input_0_mask", "input_1_adjacency"]
    assert names(call.report.outputs) == ["output_0_logits", "output_1_v"]
    batch, graph = draw()
    policy, box = forward(batch, graph)
    logits, v = call(batch.image, batch.mask, graph.adjacency)
    assert_close(logits, policy.logits, 1e-5)
    assert_close(v, box.v, 1e-5)


class Step(nn.Module):
    def forward(self, x, cache, position, past):
        x /= 255
        cache.index_copy_(0, position, x)
        past.keys = torch.cat([past.keys, x])
        return cache.sum(0) + past.keys.sum(0), x.sum().item()


def test_changed_arguments_are_outputs_after_the_result(tmp_path):
    def draw(position):
        return torch.rand(1, 4), torch.rand(3, 4), torch.tensor([position]), torch.rand(2, 4)

    *example, keys = draw(0)
    x, past = example[0].clone(), Box(keys=keys)
    call = exported(Step(), (*example, past), tmp_path / "out")
    assert torch.equal(example[0], x) and past.keys is keys
    outputs = ["output_0", "output_1", "out_x", "out_cache", "out_past_keys"]
    assert names(call.report.outputs) == outputs
    x, cache, position, keys = draw(2)
    actual, past = call(x, cache, position, keys), Box(keys=keys)
    expected = [*Step()(x, cache, position, past), x, cache, past.keys]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 1e-5)


def test_a_changed_input_that_is_returned_is_one_output(tmp_path):
    call = exported(nn.ReLU(inplace=True), torch.randn(4), tmp_path / "out")
    assert_close(call(torch.tensor([-1.0, 2, -3, 4])), [0, 2, 0, 4])


def advance(x, cache):
    cache.position += 1
    return x * cache.position


@pytest.mark.parametrize(
    ("forward", "argument", "phrase"),
    [
        (lambda x, a: x * torch.from_numpy(a), np.ones(2), "'input_1' is a numpy array"),
        (lambda x, a: x * a.w[0], Box(w=np.ones(2)), "'input_1.w' is a numpy array"),
        (lambda x, a: x * next(iter(a)), {torch.ones(2)}, "tensor that cannot become an input"),
        (lambda x, a: a(x), nn.Linear(2, 2), "make it part of the module"),
        (lambda x, a: a @ x, torch.eye(2).to_sparse(), "sparse"),
        (advance, Box(position=0), "changes a Box in its arguments"),
        (advance, Box(position=0, keys=torch.ones(2)), "changes 'input_1.position'"),
        (lambda x, a: (x, x.numpy()), None, "numpy array, 'output'"),
        (lambda x, a: (x, f"{x.sum()}"), None, "a string that depends on its inputs"),
        (lambda x, a: (x, {x * 2}), None, "cannot become an output"),
    ],
)
def test_what_would_be_frozen_or_dropped_is_refused(tmp_path, forward, argument, phrase):
    with pytest.raises(export_model.InputError, match=phrase):
        export_model.export(Function(forward), (torch.ones(2), argument), tmp_path / "out")
    assert getattr(argument, "position", 0) == 0


def test_a_small_parameter_may_be_returned(tmp_path):
    log_std = nn.Parameter(torch.randn(3))
    module = Function(lambda s, x: (s.mean(x), s.log_std), mean=nn.Linear(6, 3), log_std=log_std)
    export_model.export(module, (torch.randn(2, 6),), tmp_path / "out")
    outputs = export_model.load(tmp_path / "out")(input_0=torch.randn(2, 6))
    np.testing.assert_array_equal(list(outputs.values())[1], log_std.detach())
