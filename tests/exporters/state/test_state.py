"""State is found by what a call changes, and the module is left as it was."""

import collections
import copy
import io
import itertools
import queue
import threading
import types

import numpy as np
import pytest
import torch
from helpers import Function, assert_close, exported
from torch import nn

import export_model
from export_model.kinds import Request
from export_model.models.custom import user_module

STEPS = 0


def specify(module):
    """All that runs before tracing. An example of zeros makes every call's output the same."""
    user_module.specify(module, (torch.zeros(2, 4),), None, ({0: "n"},), Request("module"))


def previous_frame(m, x):
    before, m.state = x if m.state is None else m.state, x
    return x - before


def window(m, x):
    m.state.append(x)
    return torch.stack(list(m.state)).mean(0)


def delay_line(m, x):
    oldest = m.state.a
    m.state.a, m.state.b, m.state.c = m.state.b, m.state.c, x
    return x if oldest is None else x + oldest


def warm_up(m, x):
    m.state["calls"][0] += 1
    return x * 2 if m.state["calls"][0] > 1000 else x


def long_history(m, x):
    m.state.append(1)
    return x * 2 if len(m.state) > 1000 else x


def step_in_a_tensor(m, x):
    m.state += 1
    return torch.where(m.state > 1000, x * 2, x)


def peak_as_a_number(m, x):
    m.state = max(m.state, x.max().item())
    return x / m.state


def peak_in_numpy(m, x):
    m.state[:] = np.maximum(m.state, x.numpy().max())
    return x / torch.from_numpy(m.state)


def initialized_from_data(m, x):
    if not m.state.is_ready:
        m.state.bias.data.copy_(-x.mean(0))
        m.state.is_ready = True
    return x + m.state.bias


def first_call_differs(m, x):
    is_first, m.state = m.state, False
    return x.relu() if is_first else x


def first_size(m, x):
    m.state = m.state or x.shape[0]
    return x + m.state


def global_counter(m, x):
    global STEPS
    STEPS += 1
    return x * 2 if STEPS > 1000 else x


def through_a_queue(m, x):
    before = x if m.state.empty() else m.state.get()
    m.state.put(x)
    return x - before


def in_a_closure():
    last = None

    def forward(m, x):
        nonlocal last
        before, last = x if last is None else last, x
        return x - before

    return forward


class Slotted:
    __slots__ = ("a", "b", "c")

    def __init__(self):
        self.a = self.b = self.c = None


def layer_to_initialize():
    layer = nn.Linear(4, 4)
    layer.is_ready = False
    return layer


@pytest.mark.parametrize(
    ("forward", "make", "name"),
    [
        (previous_frame, lambda: None, "state"),
        (window, list, "state"),
        (window, lambda: collections.deque([torch.zeros(2, 4)] * 3, 3), "state"),
        (lambda m, x: window(types.SimpleNamespace(state=m.state[0]), x), lambda: ([],), "state"),
        (delay_line, lambda: types.SimpleNamespace(a=None, b=None, c=None), "state"),
        (delay_line, Slotted, "state"),
        (warm_up, lambda: {"calls": [0]}, "state.calls"),
        (warm_up, lambda: {"calls": np.zeros(1)}, "state.calls"),
        (long_history, list, "state"),
        (step_in_a_tensor, lambda: torch.zeros(()), "state"),
        (peak_as_a_number, lambda: -1.0, "state"),
        (peak_in_numpy, lambda: -np.ones(1, np.float32), "state"),
        (initialized_from_data, layer_to_initialize, "state.bias"),
        (first_call_differs, lambda: True, "state"),
        (first_size, lambda: None, "state"),
        (through_a_queue, queue.Queue, "a tensor"),
        (global_counter, lambda: None, "STEPS"),
        (in_a_closure(), lambda: None, "last"),
        (lambda m, x: x + next(m.state), itertools.count, "two calls"),
    ],
)
def test_state_that_a_later_call_reads_is_refused(forward, make, name):
    with pytest.raises(export_model.InputError, match=f"keeps state between calls.*{name}"):
        specify(Function(forward, state=make()))
    assert STEPS == 0


def test_everything_is_put_back_at_any_depth():
    def forward(m, x):
        m.state.log["seen"].append(x)
        m.state.log["kinds"].add(len(m.state.log["kinds"]))
        m.state.counts += 1
        m.state.sums[0][0].add_(1)
        m.state.extra = x
        return x

    log = {"seen": collections.deque(), "kinds": set()}
    state = types.SimpleNamespace(log=log, counts=np.zeros(2), sums=[(torch.zeros(1),)])
    before = repr(state)
    with pytest.raises(export_model.InputError):
        specify(Function(forward, state=state))
    assert repr(state) == before


class Harmless(nn.Module):
    """Each line changes the module, and none changes a later result."""

    def __init__(self):
        super().__init__()
        self.normed = nn.utils.weight_norm(nn.Linear(4, 4))
        self.tables, self.calls, self.history, self.features = {}, 0, [], []
        self.counts = collections.Counter()
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("scratch", torch.zeros(4))

    def forward(self, x):
        if "sine" not in self.tables:
            self.tables["sine"] = torch.arange(4).sin()
        self.last_attention = self.normed(x).softmax(-1)
        self.calls += 1
        self.counts["forward"] += 1
        self.steps += 1
        self.history.append(x.mean())
        self.features.clear()
        self.features.append(x.cos())
        self.scratch.copy_(x[0])
        return self.last_attention + self.features[0] + self.tables["sine"] + self.scratch


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_changes_that_no_later_call_reads_export(tmp_path):
    module = Harmless()
    before = copy.deepcopy(module.state_dict())
    call = exported(module, torch.randn(2, 4), tmp_path / "out", dynamic_shapes=({0: "n"},))
    assert (module.tables, module.calls, module.history, module.counts) == ({}, 0, [], {})
    assert all(torch.equal(x, before[name]) for name, x in module.state_dict().items())
    for x in (torch.randn(3, 4), torch.randn(1, 4)):
        assert_close(call(x), module(x).detach(), 1e-5)


def test_weights_that_each_call_limits_are_exported_so_and_put_back(tmp_path):
    def forward(m, x):
        m.layer.weight.data = m.layer.weight.data.clamp(-0.1, 0.1)
        return m.layer(x)

    module, x = Function(forward, layer=nn.Linear(4, 4)), torch.randn(2, 4)
    weight = module.layer.weight.detach().clone()
    call = exported(module, x, tmp_path / "out")
    assert torch.equal(module.layer.weight, weight)
    assert_close(call(x), module(x).detach(), 1e-5)


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * 2 if self.calls > 1000 else x


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_modules_state_is_found_too():
    module = torch.jit.script(Scripted())
    with pytest.raises(export_model.InputError, match="changes 'calls'"):
        specify(module)
    assert module.calls == 0


class Merging(nn.Linear):
    """Like loralib's layers, it adds its update to the weight in eval mode."""

    is_merged = False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += -100 if mode else 100
            self.is_merged = not mode
        return super().train(mode)


def test_a_layers_own_change_of_mode_is_undone_exactly(tmp_path):
    module, x = nn.Sequential(Merging(4, 4), nn.Dropout().eval()), torch.randn(2, 4)
    weight = module[0].weight.detach().clone()
    call = exported(module, x, tmp_path / "out")
    assert [each.training for each in module.modules()] == [True, True, False]
    assert not module[0].is_merged and torch.equal(module[0].weight, weight)
    assert_close(call(x), module.eval()(x).detach(), 1e-5)


def test_autocast_still_works_in_other_threads():
    def multiply():
        with torch.autocast("cpu"):
            print((torch.ones(2, 2) @ torch.ones(2, 2)).dtype, file=output)

    def forward(x):
        thread = threading.Thread(target=multiply)
        thread.start()
        thread.join()
        multiply()
        return x

    output = io.StringIO()
    specify(Function(forward))
    assert output.getvalue().split()[:2] == ["torch.bfloat16", "torch.float32"]


def test_a_lazy_layer_is_refused():
    with pytest.raises(export_model.InputError, match="Call the module once"):
        specify(nn.LazyLinear(4))
