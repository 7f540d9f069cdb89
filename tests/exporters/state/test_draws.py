"""Random numbers from Python, numpy or a generator of the module's own, which a graph cannot draw."""

import contextlib
import functools
import gc
import logging
import random
import secrets
import sys
import threading
import types
from random import uniform

import numpy as np
import pytest
import torch
from helpers import Function
from torch import nn

import export_model

RARE = 1e-9
X = torch.tensor([1.0, -2.0, 3.0, 0.5])
TORCHS, PYTHONS, NUMPYS = torch.Generator(), random.Random(0), np.random.default_rng(0)
WEIGHTS = torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([2.0, 1.0, 3.0, 1.0])
BOUND = functools.partial(random.randrange, 10**9)
PYTHON, NUMPY, SYSTEM = "Python's random module", "numpy.random", "the operating system"


def run_export(folder):
    model = export_model.load(folder)
    return model({model.inputs[0].name: X.numpy()}).values()


@functools.cache
def cached():
    return np.random.default_rng(0)


def shuffled(x):
    signs = [1] * 100_000 + [-1]
    random.shuffle(signs)
    return x * signs[0]


def caught(x):
    with contextlib.suppress(TypeError):
        return x * (1 - int(random.random() + RARE))
    return x


@pytest.mark.parametrize(
    ("function", "source"),
    [
        (lambda x: x + np.random.rand(), NUMPY),
        (lambda x: -x if random.random() < RARE else x, PYTHON),
        (lambda x: -x if np.random.uniform() > 1 - RARE else x, NUMPY),
        (lambda x: -x if 0.5 < random.random() < 0.5 + RARE else x, PYTHON),
        (lambda x: -x if random.random() < RARE and random.random() > RARE else x, PYTHON),
        (lambda x: -x if 100 * uniform(0, 1) > 100 - RARE else x, PYTHON),
        (lambda x: -x if random.randint(0, 10**9) == 42 else x, PYTHON),
        (lambda x: x * random.choices([1, -1], [1, RARE])[0], PYTHON),
        (lambda x: x.clone().add_(np.random.binomial(1, RARE)), NUMPY),
        (lambda x: x * torch.from_numpy(np.random.rand(4) > RARE), NUMPY),
        (lambda x: x.clamp(-1e9, 1e9) if random.random() < RARE else x + 0, PYTHON),
        (lambda x: -x if random.choices([None, 1], [RARE, 1])[0] is None else x, PYTHON),
        (lambda x: -x if random.choice([1, 2, 3, None, 4]) is None else x, PYTHON),
        (lambda x: (x * WEIGHTS[random.random() < RARE]).argmax(), PYTHON),
        (lambda x: -x if cached().random() < RARE else x, NUMPY),
        (lambda x: -x if NUMPYS.spawn(1)[0].random() < RARE else x, NUMPY),
        (lambda x: -x if random.random() < (len(x) - 16) * RARE else x, PYTHON),
        (shuffled, PYTHON),
        (caught, PYTHON),
        (lambda x: -x if BOUND() == 42 else x, PYTHON),
        (lambda x: -x if PYTHONS.random() < RARE else x, PYTHON),
        (lambda x: -x if NUMPYS.random() < RARE else x, NUMPY),
        (lambda x: -x if np.random.default_rng().random() < RARE else x, SYSTEM),
        (lambda x: -x if np.random.RandomState().rand() < RARE else x, SYSTEM),
        (lambda x: -x if random.Random().random() < RARE else x, SYSTEM),
        (lambda x: -x if secrets.randbelow(10**9) == 42 else x, SYSTEM),
        (lambda x: x + torch.randn(4, generator=TORCHS), "a torch.Generator"),
        (lambda x: x + torch.randn(4, generator=TORCHS.manual_seed(0)), "a torch.Generator"),
    ],
)
def test_a_draw_that_can_change_the_result_is_refused_however_rarely(tmp_path, function, source):
    with pytest.raises(export_model.InputError, match=f"draws random numbers from {source}"):
        export_model.export(Function(function), (X,), tmp_path / "out")
    assert isinstance(random.random(), float)
    assert uniform == random.uniform


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_in_another_module_is_found(tmp_path, monkeypatch, make):
    utilities = types.ModuleType("utilities")
    utilities.generators = (make(0),)
    monkeypatch.setitem(sys.modules, "utilities", utilities)
    module = Function(lambda x: -x if utilities.generators[0].random() < RARE else x)
    with pytest.raises(export_model.InputError, match="draws random numbers"):
        export_model.export(module, (X,), tmp_path / "out")


@pytest.mark.parametrize("generator", [random, np.random, PYTHONS, NUMPYS])
def test_a_frozen_heap_hides_no_generator_that_the_module_holds(tmp_path, generator):
    module = Function(lambda x: -x if generator.random() < RARE else x)
    gc.freeze()
    with pytest.raises(export_model.InputError, match="draws random numbers"):
        export_model.export(module, (X,), tmp_path / "out")


class Counting(nn.Module):
    def __init__(self, rate, step):
        super().__init__()
        self.rate, self.step, self.total = rate, step, 0

    def forward(self, x):
        self.total += 1
        y = x * self.total if self.step else x
        return -y if random.random() < self.rate else y


@pytest.mark.parametrize(
    ("module", "cause"),
    [(Counting(RARE, False), "draws random numbers"), (Counting(0, True), "keeps state")],
)
def test_draws_and_state_are_told_apart(tmp_path, module, cause):
    with pytest.raises(export_model.InputError, match=cause):
        export_model.export(module, (X,), tmp_path / "out")
    assert module.total == 0


class Harmless(nn.Module):
    """Each line is a way in which published models draw in eval mode."""

    def forward(self, x):
        skips = np.random.random()
        if not self.training or skips > 0.1:
            x = x + 1
        if random.random() < 0.1 and self.training:
            x = x * 0
        if uniform(0, 1) >= 0.0 and np.random.rand() < 1:
            x = x * 2
        for keeps in np.random.rand(2) >= 0.1:
            x = x - 1 if keeps or not self.training else x
        generator, scale = np.random.default_rng(), 2 ** random.randint(0, 2)
        x = x * generator.random() * scale if self.training else x
        if random.random() < 0.01:
            logging.debug("The mean is %s", x.mean())
        return x + random.choice([3]) * random.uniform(1, 1)


def test_draws_that_cannot_change_the_result_are_accepted(tmp_path):
    assert export_model.export(Harmless().eval(), (X,), tmp_path / "out").passed
    (y,) = run_export(tmp_path / "out")
    np.testing.assert_array_equal(y, 2 * (X.numpy() + 1) + 1)


def test_an_ignored_draw_in_an_installed_package(tmp_path, monkeypatch):
    package = types.ModuleType("package")
    monkeypatch.setitem(sys.modules, "package", package)
    code = "from random import random\nf = lambda x: (random() < 0.1, x.softmax(0)[1::4])[1]"
    exec(compile(code, f"{np.__path__[0]}_not/package.py", "exec"), vars(package))
    assert export_model.export(Function(package.f), (X,), tmp_path / "out").passed


def test_another_threads_draws_are_not_blamed_on_the_model(tmp_path):
    done = threading.Event()

    def draw():
        while not done.wait(0.001):
            random.random()

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        module = Function(lambda x: (done.wait(0.005), x + 1)[1])
        assert export_model.export(module, (X,), tmp_path / "out").passed
    finally:
        done.set()
        thread.join()


def test_sizes_at_which_a_branch_draws_are_outside_the_domain(tmp_path):
    module = Function(lambda x: x.flip(0) if x.shape[0] > 16 and random.random() < RARE else x + 0)
    shapes = ({0: torch.export.Dim("n")},)
    assert export_model.export(module, (X,), tmp_path / "out", dynamic_shapes=shapes).passed
    model = export_model.load(tmp_path / "out")
    model(input_0=np.ones(16, np.float32))
    with pytest.raises(export_model.InputError, match="16"):
        model(input_0=np.ones(17, np.float32))


def seeded(x):
    np.random.seed(1)
    own = np.random.RandomState(2).rand() + np.random.default_rng(3).random()
    return x * (np.random.rand() + own + random.Random(4).random())


def seeded_objects(x):
    return x * (np.random.RandomState(2).rand() + random.Random(4).random())


@pytest.mark.parametrize("function", [seeded, seeded_objects])
def test_draws_that_each_call_seeds_are_constants(tmp_path, function):
    assert export_model.export(Function(function), (X,), tmp_path / "out").passed
    (y,) = run_export(tmp_path / "out")
    np.testing.assert_allclose(y, function(X), rtol=1e-6)


def test_an_ignored_draw_beside_pytorchs_noise(tmp_path):
    module = Function(lambda x: x if random.random() < 0 else x * torch.rand_like(x))
    assert export_model.export(module, (X,), tmp_path / "out").passed
