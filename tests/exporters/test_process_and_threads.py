"""An export leaves the process as it was, and other threads do not notice it."""

import builtins
import concurrent.futures
import logging
import math
import os
import random
import sys
import threading
import warnings

import numpy as np
import torch
from helpers import Function
from torch import nn

import export_model
from export_model.logs import quiet_drivers, quiet_libraries


def process():
    return [
        *(builtins.max, builtins.min, math.sqrt, math.pow, sys.stderr, os.fstat(2).st_ino),
        *(logging.root.manager.disable, logging.Logger.isEnabledFor, list(warnings.filters)),
        *(nn.Module.__call__, nn.LSTM.forward, nn.TransformerEncoder.forward),
        *(torch.compiler.is_compiling.__code__, list(sys.path), dict(os.environ), sys.gettrace()),
        *(torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        *flags(),
    ]


def flags():
    return [
        torch.onnx.is_in_onnx_export(),
        torch.compiler.is_compiling(),
        torch.compiler.is_exporting(),
        torch.backends.mkldnn.enabled,
        torch.backends.mha.get_fastpath_enabled(),
        repr(math.pow(2, 3)),
        logging.getLogger("app").isEnabledFor(logging.ERROR),
    ]


def in_another_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_exports_in_several_threads_leave_the_process_as_it_was(tmp_path):
    layer, x = nn.Linear(8, 4), torch.randn(2, 8)

    def job(number):
        export_model.export(layer, (x,), tmp_path / str(number), dynamic_shapes=({0: "batch"},))
        return export_model.load(tmp_path / str(number))(input=x)["output"]

    job(0)
    before = process()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(job, range(1, 4)))
    assert process() == before and layer.training
    np.testing.assert_allclose(results, [layer(x).detach()] * 3, atol=1e-6)


def test_another_thread_computes_as_usual_in_the_middle_of_a_trace(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, script = nn.TransformerEncoder(layer, 1).eval(), torch.jit.script(nn.Linear(8, 8))
    x, padding = torch.randn(2, 3, 8), torch.arange(3) >= torch.tensor([[3], [1]])

    def work():
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return [*flags(), script(encoder(x, src_key_padding_mask=padding)).tolist()]

    def forward(x):
        if type(x) is not torch.Tensor:  # a fake one
            assert in_another_thread(work) == expected
            checked.set()
        return x + 1

    expected, checked = work(), threading.Event()
    export_model.export(Function(forward), (x,), tmp_path / "out")
    assert checked.is_set()


def test_only_our_own_thread_is_silenced(capfd, caplog, recwarn):
    def speak(who):
        print(who, file=sys.stderr)
        logging.getLogger("app").error(who)
        warnings.warn(who, stacklevel=1)
        warnings.filterwarnings("ignore", who)

    def other():
        with quiet_drivers():
            os.write(2, b"native\n")
        speak("other")

    with quiet_libraries(printing=False):
        speak("ours")
        in_another_thread(other)
    assert sorted(capfd.readouterr().err.split()) == ["native", "other"]
    assert caplog.messages == [str(each.message) for each in recwarn] == ["other"]
    assert {"ours", "other"} & {x[1].pattern for x in warnings.filters if x[1]} == {"other"}
