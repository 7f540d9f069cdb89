"""Packed sequences, against PyTorch at other sizes and lengths than the example's."""

import math

import onnx
import pytest
import torch
from helpers import Function, assert_close, exported, op_counts
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from export_model import InputError

BATCH, STEPS = Dim("batch"), Dim("steps")
slow = pytest.mark.slow


def check(folder, module, ordered=False):
    example = torch.randn(3, 6, 4), torch.tensor([6, 6, 6])
    call = exported(module, example, folder, dynamic_shapes=({0: BATCH, 1: STEPS}, {0: BATCH}))
    for steps, lengths in ((9, [2, 5, 1, 5]), (1, [1]), (7, [3, 7])):
        x = torch.randn(len(lengths), steps, 4)
        lengths = torch.tensor(sorted(lengths, reverse=True) if ordered else lengths)
        x[torch.arange(steps) >= lengths[:, None]] = 5  # padding must not count
        with torch.no_grad():
            expected = torch.utils._pytree.tree_leaves(module(x, lengths))
        actual = call(x, lengths)
        for ours, theirs in zip(actual if len(expected) > 1 else [actual], expected, strict=True):
            assert ours.shape == theirs.shape
            assert_close(ours, theirs, 1e-5)
    return call


def pack(x, lengths):
    return pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        pytest.param(nn.LSTM, {"num_layers": 2, "bidirectional": True}, marks=slow),
        pytest.param(nn.LSTM, {"proj_size": 3, "bidirectional": True}, marks=slow),
        pytest.param(nn.GRU, {"bias": False, "bidirectional": True}, marks=slow),
        pytest.param(nn.RNN, {"nonlinearity": "relu", "bidirectional": True}, marks=slow),
    ],
)
def test_steps_are_padded_to_the_longest_length(tmp_path, cls, options):
    def forward(self, x, lengths):
        steps, last = self.layer(pack(x, lengths))
        y, counts = pad_packed_sequence(steps, batch_first=True, padding_value=-1.0)
        return y, y.mean(1), counts, last

    check(tmp_path / "out", Function(forward, layer=cls(4, 5, **options)))
    assert not op_counts(tmp_path / "out")["NonZero"]
    nodes = onnx.load(tmp_path / "out/model.onnx").graph.node
    assert all(node.input[4] for node in nodes if node.op_type == cls.__name__)


def test_sorted_lengths_with_a_first_state_and_a_total_length(tmp_path):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x.transpose(0, 1), lengths)
        steps, last = self.layer(packed, x[None, :, 0])
        return pad_packed_sequence(steps, total_length=12)[0], last

    call = check(tmp_path / "out", Function(forward, layer=nn.GRU(4, 4)), ordered=True)
    for lengths in ([2, 5], [3, 0], [13, 2]):  # PyTorch raises for each
        with pytest.raises(Exception, match="out of data bounds"):
            call(torch.randn(2, 14, 4), torch.tensor(lengths))


@slow
def test_the_packed_contents_may_be_read_and_changed(tmp_path):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True)
        packed.data.mul_(2)
        steps, _ = self.layer(packed._replace(data=self.linear(packed.data)), (x[None, :, 0],) * 2)
        steps.data.data.add_(1)
        y = pad_packed_sequence(steps, batch_first=True, total_length=x.size(1))[0]
        return y, steps.data, steps.batch_sizes

    module = Function(forward, layer=nn.LSTM(4, 4), linear=nn.Linear(4, 4))
    check(tmp_path / "out", module, ordered=True)


@slow
def test_attention_that_masks_through_data(tmp_path):
    def forward(self, x, lengths):
        y = pad_packed_sequence(self.layer(pack(x, lengths))[0], batch_first=True)[0]
        scores = self.score(y).squeeze(-1)
        scores.data.masked_fill_(torch.arange(y.size(1)) >= lengths[:, None], -math.inf)
        return torch.bmm(scores.softmax(-1)[:, None], y), y[:, -1], y.max(1).values

    check(tmp_path / "out", Function(forward, layer=nn.LSTM(4, 4), score=nn.Linear(4, 1)))


@slow
def test_lengths_as_a_list(tmp_path):
    def forward(self, x, lengths):
        return self.layer(pack_padded_sequence(x, lengths.tolist(), enforce_sorted=False))[1]

    module = Function(forward, layer=nn.GRU(4, 4))
    call = exported(module, (torch.randn(5, 3, 4), torch.tensor([5, 2, 4])), tmp_path / "out")
    other = torch.randn(5, 3, 4), torch.tensor([1, 3, 2])
    assert_close(call(*other), module(*other).detach(), 1e-5)


def test_a_length_beyond_the_padded_one_is_refused(tmp_path):
    example = torch.randn(2, 3, 4), torch.tensor([5, 2])
    with pytest.raises(InputError, match="a length beyond the padded one"):
        exported(lambda x, lengths: pack(x, lengths).data, example, tmp_path / "o")
