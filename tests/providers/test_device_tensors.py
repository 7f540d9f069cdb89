"""Outputs that stay with the provider must outlive later runs, of any kind."""

import numpy as np
import pytest
from helpers import parse

from export_model.providers import device_tensors, sessions
from export_model.providers.lookup import provider_named

OTHERS = [pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("openvino", "webgpu", "cuda")]


@pytest.mark.parametrize("name", ["cpu", *OTHERS])
def test_a_later_run_leaves_kept_tensors_as_they_were(name):
    provider, one = provider_named(name), np.ones((1, 64), np.float32)
    graph = "(float[n,64] x, float[1,64] new) => (float[m,64] y) { y = Concat<axis=0>(x, new) }"
    session, kept = sessions.open_session(parse(graph), provider), [0 * one]
    for value in (1, 2, 3):
        inputs = {"x": kept[-1], "new": value * one}
        kept.append(device_tensors.run(session, provider, inputs, ["y"])["y"])
        plain = sessions.run(session, {"x": -one, "new": -one}, provider.device)
        assert (plain["y"] == -1).all()
    for length, tensor in enumerate(kept, 1):
        assert device_tensors.to_host(tensor)[:, 0].tolist() == list(range(length))
