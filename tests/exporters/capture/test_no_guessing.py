"""Code that a trace would follow down one path only is exported whole, or refused."""

import contextlib
import math

import numpy as np
import pytest
import torch
from helpers import Function, assert_close, exported, run
from torch import nn
from torch.compiler import is_compiling
from torch.export import Dim

import export_model
from export_model import ExportError, InputError
from export_model.exporters import failures

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*nested tensors")
ROWS = ({0: Dim("rows")},)


def matches(call, module, *inputs):
    with torch.no_grad():
        expected = module(*(x.clone() for x in inputs))
    np.testing.assert_allclose(call(*inputs), expected, atol=1e-5)


def refusal(folder, function, x=None, kind=InputError, **options):
    with pytest.raises(kind) as caught:
        exported(function, torch.randn(4, 8) if x is None else x, folder / "out", **options)
    assert not isinstance(caught.value, export_model.ValidationError)
    return caught.value.cause


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1 if 0 in x else x * 2,
        pytest.param(lambda x: x + 1 if torch.allclose(x, x.abs()) else x * 2, marks=slow),
    ],
)
def test_a_branch_on_values_is_refused(tmp_path, function):
    assert "values" in refusal(tmp_path, function, kind=ExportError)


@slow
def test_a_size_that_is_looked_up_is_not_specialized(tmp_path):
    def forward(x):
        return x * 2 if x.shape[0] in {224, 256} else x + 1

    refusal(tmp_path, forward, kind=ExportError, dynamic_shapes=ROWS)


def test_writes_through_data_are_captured(tmp_path):
    def forward(x):
        y, z = x * 2, x + 1
        y.data.masked_fill_(x > 50, 0)
        z.data = z.data.clamp(max=70)
        z.data += y.data
        return y + z

    matches(exported(forward, torch.randn(4, 8), tmp_path / "o"), forward, torch.randn(4, 8) * 99)


@slow
def test_numpy_is_followed_with_its_guards(tmp_path):
    def forward(x):
        y = torch.from_numpy(x.numpy() - np.arange(8, dtype="f4"))
        return y * 2 if x.shape[0] > 32 else y

    call = exported(forward, torch.randn(4, 8), tmp_path / "out", dynamic_shapes=ROWS)
    matches(call, forward, torch.randn(9, 8))
    with pytest.raises(InputError):
        export_model.load(tmp_path / "out")({call.report.inputs[0].name: torch.randn(40, 8)})


def numpy_and_data(x):
    y = torch.from_numpy(x.numpy() * 2)
    y.data.clamp_(max=50)
    return y


def numpy_and_flag(x):
    y = torch.from_numpy(x.numpy() * 2)
    return y if is_compiling() else y.clamp(max=50)


@pytest.mark.parametrize("function", [numpy_and_data, numpy_and_flag])
def test_dynamo_is_not_used_where_it_would_drop_a_step(tmp_path, function):
    assert "numpy" in refusal(tmp_path, function, kind=ExportError)


def test_a_sparse_tensor_is_refused(tmp_path):
    adjacency = torch.eye(4).to_sparse()
    assert "sparse" in refusal(tmp_path, lambda x: adjacency @ x)


def jitter(x):
    try:
        return torch.linalg.cholesky(x @ x.T)
    except (KeyError, torch.linalg.LinAlgError):
        return x[:, :4]


def suppressed(x):
    with contextlib.suppress(RuntimeError):
        x = (lambda: torch.inverse(x @ x.T))()
    return x


@contextlib.contextmanager
def forgiving():
    try:
        yield
    except IndexError:
        print("skipped")


def looked_up(x):
    with forgiving():
        x = x[x[0].long().clamp(-3, 3)]
    return x


def renamed(x):
    try:
        try:
            return torch.linalg.solve(x @ x.T, x)
        except RuntimeError as error:
            raise KeyError from error
    except KeyError:
        return x


def asserted(x):
    try:
        if x.abs().max() > 50:
            x = x / 50
    except Exception:
        pass
    return x + 1


def maybe_empty(x):
    chosen = x[x > 0]
    try:
        return chosen.max()
    except RuntimeError:
        return x.sum()


@pytest.mark.parametrize(
    "function", [jitter, suppressed, looked_up, renamed, asserted, maybe_empty]
)
def test_an_except_that_values_can_reach_is_refused(tmp_path, function):
    cause = refusal(tmp_path, function)
    assert "`except` branch" in cause and "test_no_guessing.py" in cause


def test_an_exception_that_only_tracing_raises_is_not_swallowed(tmp_path):
    def forward(x):
        try:
            scale = {64: 2}[x.shape[0]]
        except Exception:
            scale = 1
        return x * scale

    assert "only tracing raises" in refusal(tmp_path, forward, dynamic_shapes=ROWS)


def test_harmless_try_blocks_export(tmp_path):
    def forward(x):
        try:
            import no_such_package  # noqa: F401
        except ImportError:
            x = x + 1
        with contextlib.suppress(AttributeError):
            x = x.no_such_attribute
        try:
            x = x.relu()[torch.arange(4).flip(0)] + 1
        except Exception:
            x = x * 2
        try:
            with torch.no_grad():
                return torch.linalg.cholesky(x @ x.T + torch.eye(4))
        except KeyError:
            return x
        except RuntimeError as error:
            raise ValueError("not positive definite") from error
        finally:
            del x

    matches(exported(forward, torch.randn(4, 8), tmp_path / "out"), forward, torch.randn(4, 8))


def test_the_ordinary_path_is_captured_whatever_is_asked(tmp_path):
    def forward(x):
        asks = torch.onnx.is_in_onnx_export, is_compiling, torch.compiler.is_exporting
        return x * 1 if any(ask() for ask in (*asks, torch.jit.is_tracing)) else x.clamp(max=50)

    matches(exported(forward, torch.randn(4, 8), tmp_path / "o"), forward, torch.randn(4, 8) * 99)


@pytest.mark.parametrize(
    "ask", [pytest.param(torch.onnx.is_in_onnx_export, marks=slow), is_compiling]
)
def test_an_export_branch_does_not_hide_a_branch_on_values(tmp_path, ask):
    def forward(x):
        if not ask() and not x.isfinite().all():
            x = x.nan_to_num(0)
        return x.sum(1)

    assert f"{ask.__name__}() is not taken" in refusal(tmp_path, forward)


@slow
def test_an_export_branch_may_skip_a_check_and_a_loop_over_sizes(tmp_path):
    def forward(x):
        if torch.onnx.is_in_onnx_export():
            return x.cumsum(0)
        if x.isinf().any():
            raise ValueError("not finite")
        return torch.stack([x[: i + 1].sum(0) for i in range(len(x))])

    call = exported(forward, torch.randn(4, 8), tmp_path / "out", dynamic_shapes=ROWS)
    matches(call, forward, torch.randn(9, 8))
    assert any("is_in_onnx_export" in note for note in call.report.notes)


def test_a_size_counts_as_an_int(tmp_path):
    def forward(x):
        return x.clamp(max=50) if isinstance(x.shape[0], int) else x * 1

    call = exported(forward, torch.randn(4, 8), tmp_path / "out", dynamic_shapes=ROWS)
    matches(call, forward, torch.randn(9, 8) * 99)


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        y = self.norm(self.layer(x)).view(x.size(0) * 2, -1)
        return torch.cat([y, torch.ones(y.shape, dtype=y.dtype)], dim=1).softmax(-1)


class Halving(nn.Module):
    def forward(self, x, limit: float = 1.0):
        while x.abs().max() > limit:
            x = x / 2
        return x


@pytest.mark.parametrize(
    "make",
    [torch.jit.script, pytest.param(lambda x: torch.jit.trace(x, torch.randn(4, 8)), marks=slow)],
)
def test_python_around_a_scripted_part(tmp_path, make):
    module = Function(lambda self, x: self.part(x) + 1, part=make(Folding().eval()))
    call = exported(module, torch.randn(4, 8), tmp_path / "out", dynamic_shapes=ROWS)
    matches(call, module, torch.randn(9, 8))


@slow
def test_a_traced_function_is_exported_and_not_its_source(tmp_path):
    part = torch.jit.trace(lambda x: x * 2 if len(x.shape) == 1 else x + 1, torch.randn(3))
    matches(exported(lambda x: part(x), torch.randn(4, 8), tmp_path / "o"), part, torch.ones(4, 8))


@slow
def test_a_scripted_loop_is_kept_or_refused(tmp_path):
    module = nn.Sequential(nn.Linear(8, 8), torch.jit.script(Halving()))
    matches(exported(module, torch.randn(4, 8), tmp_path / "o"), module, torch.randn(4, 8) * 99)
    part = Function(lambda self, x: self.part(x), part=module[1])
    assert "partly TorchScript" in refusal(tmp_path, part)


def test_a_script_with_an_argument_that_is_no_tensor(tmp_path):
    script = torch.jit.script(Halving())
    call = exported(script, torch.randn(4, 8), tmp_path / "out", kwargs={"limit": 0.25})
    matches(call, lambda x: script(x, 0.25), torch.randn(4, 8) * 99)


@slow
def test_a_frozen_script(tmp_path):
    script = torch.jit.freeze(torch.jit.script(Folding().eval()))
    call = exported(script, torch.randn(4, 8), tmp_path / "out", dynamic_shapes=ROWS)
    matches(call, script, torch.randn(9, 8))


def largest(x):
    return x.amax(1)


def test_a_scripts_ops_are_corrected_like_any_others(tmp_path):
    report = export_model.export(torch.jit.script(largest), torch.randn(2, 8), tmp_path / "out")
    x = torch.ones(2, 8).index_put((torch.tensor(0), torch.tensor(3)), torch.tensor(math.nan))
    actual = run(tmp_path / "out/model.onnx", {report.inputs[0].name: x.numpy()})
    np.testing.assert_array_equal(actual[0], [math.nan, 1])


class Clamping(nn.Module):
    def forward(self, x):
        y = x * 2
        y.data.clamp_(max=50)
        return y


def test_a_write_that_torchscripts_exporter_would_drop_is_refused(tmp_path):
    assert "drop that write" in refusal(tmp_path, torch.jit.script(Clamping()))


@pytest.mark.parametrize(
    "options",
    [
        {"norm": nn.LayerNorm(8)},
        pytest.param({"mask_check": False}, marks=slow),
        pytest.param({"enable_nested_tensor": False}, marks=slow),
    ],
)
def test_an_encoder_gives_what_its_fast_path_gives(tmp_path, options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, **options)
    module = Function(
        lambda self, x, pad: self.net(x, src_key_padding_mask=pad), net=encoder
    ).eval()
    example = torch.randn(3, 3, 8), torch.arange(3) >= torch.tensor([[3], [2], [1]])
    call = exported(module, example, tmp_path / "out")
    for rows in ([[0, 0, 1], [0, 1, 1], [1, 1, 1]], [[0, 0, 1], [0, 1, 0], [0, 0, 0]]):
        matches(call, module, torch.randn(3, 3, 8), torch.tensor(rows).bool())


@slow
def test_dynamic_rotary_scaling_in_the_users_module(tmp_path):
    import transformers

    scaling = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    config = transformers.LlamaConfig(
        hidden_size=16, num_attention_heads=2, max_position_embeddings=64, rope_parameters=scaling
    )
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
    module = Function(lambda self, x: self.net(x, torch.arange(x.shape[0])[None])[1], net=rotary)
    call = exported(module, torch.randn(8), tmp_path / "out", dynamic_shapes=ROWS)
    for length in (30, 200):
        assert_close(call(x := torch.randn(length)), module(x), 1e-4)
    assert not math.isclose(rotary.inv_freq[1], rotary.original_inv_freq[1])


def test_a_file_of_the_users_is_not_taken_for_ours():
    assert failures.names_our_file(
        "\n  x = y  # export_model/exporters/capture/tracing.py:12 in forward"
    )
    assert not failures.names_our_file("\n  int(n)  # home/me/export_model.py:12 in forward")
    assert not failures.names_our_file("\n  int(n)  # home/export_model/net.py:12 in forward")
