"""A mapped weight against the ordinary fp32 tensor with the same values."""

import copy
import os

import numpy as np
import pytest
import torch
from torch.nn import functional

from export_model.exporters import mapped_weights
from export_model.exporters.capture.call_log import CallLog
from export_model.exporters.mapped_weights import MappedWeight, as_plain, keeping_weights_mapped


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def weights(request, monkeypatch):
    """A mapped parameter from the middle of a larger tensor, and an ordinary one."""
    monkeypatch.setattr(mapped_weights, "_LARGEST_COPIED", 0)
    monkeypatch.setattr(mapped_weights, "_CHUNK_PER_ROW", 20)
    file = torch.randn(3, 10, 8).to(request.param)
    before = file.clone()
    with keeping_weights_mapped():
        mapped = torch.nn.Parameter(file[1].to("cpu", torch.float32))
    assert isinstance(mapped, MappedWeight)
    assert mapped.stored().data_ptr() == file[1].data_ptr()
    yield mapped, torch.nn.Parameter(file[1].float())
    assert torch.equal(file, before)


def ramp(*shape):
    return torch.linspace(-1, 1, int(np.prod(shape))).reshape(shape)


PRODUCTS = {
    "linear": lambda w: functional.linear(ramp(1, 1, 8), w),
    "bias": lambda w: functional.linear(ramp(2, 8), w, w[:, 0]),
    "no rows": lambda w: functional.linear(ramp(0, 8), w),
    "addmm": lambda w: torch.addmm(ramp(2, 1), ramp(2, 10), w, beta=0.5, alpha=3),
    "itself": lambda w: w[:2] @ w.T,
    "batched": lambda w: ramp(2, 3, 5) @ w.view(2, 5, 8),
}
READS = {
    "embedding": lambda w: functional.embedding(torch.tensor([[9, 0, 9]]), w),
    "index": lambda w: w[2:, torch.tensor([1, 7])],
    "conv": lambda w: functional.conv1d(ramp(1, 2, 9), w.view(10, 2, 4)),
    "sum": lambda w: w.sum(0),
    "scalar": lambda w: w[3, 4] * ramp(2),
    "cat": lambda w: torch.cat(w.chunk(2, 1)),
    "reshape": lambda w: w.T.reshape(-1),
    "expand": lambda w: w[1:2].expand(3, -1),
    "as_strided": lambda w: w.as_strided((2, 2), (1, 3), 5),
    "bits": lambda w: w.detach().view(torch.int32),
    "complex": lambda w: torch.view_as_complex(w.view(40, 2)),
    "double": lambda w: w.to(torch.float64),
    "new": lambda w: w.new_ones(2) / 3,
    "equal": lambda w: torch.tensor([torch.equal(w, w.data), torch.equal(w[0], w[1])]),
    "numpy": lambda w: torch.from_numpy(np.array(w.detach().numpy()[1:])),
    "list": lambda w: torch.tensor(w[1].tolist()),
    "deepcopy": copy.deepcopy,
}
WRITES = {
    "fill": lambda w: w.fill_(1 / 3),
    "view": lambda w: w.T[2:4].mul_(1 / 3),
    "item": lambda w: w.__setitem__((1, 2), 1 / 3),
    "data": lambda w: w.data.add_(1 / 3),
    "out": lambda w: torch.mul(ramp(10, 8), 2, out=w.data),
    "list": lambda w: torch._foreach_add_([w], 1 / 3),
    "reshaped view": lambda w: w[1].unsqueeze_(0).t_()[3].add_(1 / 3),
    "renorm": lambda w: functional.embedding(torch.tensor([1]), w, max_norm=0.1),
    "new data": lambda w: setattr(w, "data", ramp(4, 3)[1:]),
    "own data": lambda w: setattr(w, "data", w.data[2:].T),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_op_reads_the_fp32_values(weights, mode):
    with mode():
        for name, read in (PRODUCTS | READS).items():
            actual, expected = map(read, weights)
            limit = 2e-6 if name in PRODUCTS else 0
            torch.testing.assert_close(as_plain(actual), expected, rtol=0, atol=limit, msg=name)


@pytest.mark.parametrize("write", WRITES)
def test_a_write_keeps_every_bit_and_reaches_earlier_views(weights, write):
    with torch.no_grad():
        views = [weight[1:] for weight in weights]
        for weight in weights:
            WRITES[write](weight)
    for actual, expected in (weights, views):
        assert torch.equal(as_plain(actual), expected)


def test_the_checksum_covers_names_shapes_and_integers():
    def checksum(**tensors):
        module = torch.nn.Module()
        for name, tensor in tensors.items():
            module.register_buffer(name, tensor)
        return mapped_weights.weights_checksum(module, missing=["unset"])

    a, b, ids = torch.ones(2, 3), torch.zeros(2, 3), torch.tensor([2**40, 1])
    usual = checksum(start=a, end=b, ids=ids)
    assert checksum(ids=ids, end=b.bfloat16(), start=a, unset=a) == usual
    assert checksum(start=b, end=a, ids=ids) != usual
    assert checksum(start=a.T, end=b, ids=ids) != usual
    assert checksum(start=a, end=b, ids=ids + torch.tensor([1, 0])) != usual


def test_other_casts_and_the_environment_are_left_alone():
    large, environment = torch.ones(300, 300, dtype=torch.bfloat16), dict(os.environ)
    with keeping_weights_mapped():
        assert type(large.to(torch.float32)) is MappedWeight
        others = (
            large.to(torch.float64),
            large.to("meta", torch.float32),
            large[0].to(torch.float32),
        )
    assert {type(x) for x in (*others, large.to(torch.float32))} == {torch.Tensor}
    assert os.environ == environment


def test_a_module_that_is_cast_while_loading_gets_real_weights():
    layer = torch.nn.Linear(300, 300, dtype=torch.bfloat16)
    expected = layer.weight.float()
    with keeping_weights_mapped():
        layer.to(torch.float32)
    assert torch.equal(layer.weight, expected)


def test_upcasting_is_not_among_the_models_calls(weights):
    """Guards are resolved by comparing an eager run's calls with those of the trace."""
    logs = [CallLog(), CallLog()]
    for log, weight in zip(logs, weights, strict=True):
        with log.recording(torch.nn.Module(), {"weight": weight}):
            for read in (*PRODUCTS.values(), READS["embedding"], READS["conv"]):
                read(weight.data)
    assert logs[0].calls == logs[1].calls != []
