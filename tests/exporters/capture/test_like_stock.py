"""What `torch.onnx.export` gets right, in either of its modes, and true causes for the rest."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import Function, assert_close, assert_refused, cli, exported, op_counts, snr
from onnxscript import opset20 as op
from torch import nn
from torch.export import Dim

import export_model
from export_model import ExportError


def matches(call, module, *inputs, tolerance=1e-5):
    with torch.no_grad():
        expected = torch.utils._pytree.tree_leaves(module(*inputs))
    actual = call(*inputs)
    for ours, theirs in zip(
        actual if isinstance(actual, list) else [actual], expected, strict=True
    ):
        assert_close(ours, theirs.float() if theirs.is_floating_point() else theirs, tolerance)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        (nn.LSTM, {"proj_size": 3, "bidirectional": True}),
        (nn.GRU, {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_a_recurrent_layer_takes_any_length(tmp_path, cls, options):
    layer, axes = cls(4, 6, **options), ({0: Dim("a"), 1: Dim("b")},)
    call = exported(layer, torch.randn(3, 5, 4), tmp_path / "out", dynamic_shapes=axes)
    assert op_counts(tmp_path / "out")[cls.__name__] and call.report.conditions == []
    for shape in ((1, 1, 4), (40, 2, 4), (2, 40, 4)):
        matches(call, layer, torch.randn(shape))


def test_code_may_ask_whether_it_is_being_exported(tmp_path):
    def forward(x):
        return x.sort().values if torch.onnx.is_in_onnx_export() else torch.tensor(np.sort(x))

    matches(exported(forward, torch.randn(5), tmp_path / "out"), forward, torch.randn(5))
    assert not torch.onnx.is_in_onnx_export()


class Starred(nn.Module):
    def forward(self, *args):
        return args[0] * 2


def collection(x):
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: Dim("n")}
    return shapes


@pytest.mark.parametrize(
    "shapes",
    [
        lambda x: (({0: Dim("n")},),),
        lambda x: {"args": ({0: Dim("n")},)},
        lambda x: ({0: Dim("n")},),
        lambda x: (((Dim.AUTO, None),),),
        lambda x: [[[Dim.DYNAMIC, Dim.STATIC]]],
        collection,
    ],
)
def test_each_form_of_dynamic_shapes(tmp_path, shapes):
    x = torch.randn(3, 2)
    call = exported(Starred(), (x,), tmp_path / "out", dynamic_shapes=shapes(x))
    matches(call, Starred(), torch.randn(7, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_module_in_16_bits_exports_and_is_left_as_it_was(tmp_path, dtype):
    module = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(dtype)
    x = torch.randn(4, 8, dtype=dtype)
    call = exported(module, x, tmp_path / "out")
    assert module[0].weight.dtype == dtype and "16 bits" in call.report.notes[0]
    assert snr(call(x.float()), module(x).detach().float()) > 40
    matches(call, module.float(), x.float())


def test_autocast_is_turned_off_and_that_is_said(tmp_path):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.layer(x)

    module, x = Function(forward, layer=nn.Linear(8, 8)), torch.randn(4, 8)
    call = exported(module, x, tmp_path / "out")
    assert "autocast" in call.report.notes[0]
    matches(call, module.layer, x)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        for _ in range(x.shape[0]):
            x = self.layer(x) if x.sum() > 0 else x + 1
        return x


def halved(x):
    return x / 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.jit.script(Branching()),
        lambda x: torch.jit.trace(nn.Linear(4, 4), x),
        lambda x: nn.Sequential(nn.ReLU(), torch.jit.script(nn.Linear(4, 4))),
        lambda x: torch.jit.script(halved),
        lambda x: torch.export.export(nn.Linear(4, 4), (x,), dynamic_shapes=({0: Dim("n")},)),
    ],
)
def test_torchscript_and_exported_programs(tmp_path, make):
    model = make(x := torch.randn(3, 4))
    export_model.export(model, x, tmp_path / "out", dynamic_shapes=({0: Dim("n")},))
    loaded = export_model.load(tmp_path / "out")
    eager = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    for other in (torch.rand(5, 4), -torch.rand(2, 4)):
        matches(lambda x: [*loaded({loaded.inputs[0].name: x}).values()], eager, other)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (5, 8)),
        (lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.InstanceNorm2d(4), nn.Flatten()), (2, 5, 5)),
    ],
)
def test_an_example_of_batch_1_keeps_a_dynamic_batch(tmp_path, make, shape):
    module = make().eval()
    call = exported(module, torch.randn(1, *shape), tmp_path / "o", dynamic_shapes=({0: Dim("b")},))
    assert call.report.axis_rules == {}
    for batch in (1, 3):
        matches(call, module, torch.randn(batch, *shape))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.squeeze(1) * 2,
        lambda x: x.squeeze() * 2,
        lambda x: x.sin().topk(3),
        lambda x: x.sin().sort(descending=True),
        lambda x: x.unsafe_chunk(2, 2),
    ],
)
def test_every_axis_may_be_left_to_the_exporter(tmp_path, function):
    axes = (dict.fromkeys(range(3), Dim.AUTO),)
    call = exported(function, torch.randn(3, 1, 8), tmp_path / "out", dynamic_shapes=axes)
    matches(call, function, torch.randn(5, 1, 12))


def test_an_encoder_with_a_mask_applies_whichever_mask_it_is_given(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    module = Function(lambda self, x, mask: self.encoder(x, mask=mask), encoder=encoder).eval()
    causal, n = nn.Transformer.generate_square_subsequent_mask(5), Dim("n")
    axes = ({1: n}, {0: n, 1: n})
    call = exported(module, (torch.randn(2, 5, 8), causal), tmp_path / "out", dynamic_shapes=axes)
    matches(call, module, torch.randn(2, 7, 8), torch.full((7, 7), -torch.inf).tril(-2))


def test_a_loop_over_a_size_is_not_unrolled_by_another_exporter(tmp_path):
    def steps(x):
        return sum(x[i] * i for i in range(x.shape[0]))

    with pytest.raises(export_model.InputError, match="the model's code fixes it at 3"):
        exported(
            steps, torch.ones(3, 2), tmp_path / "o", dynamic_shapes=({0: "n"},), validate=False
        )


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)


def test_a_missing_op_is_named_with_its_line_and_the_remedy_works(tmp_path):
    def forward(x):
        return cube(x) + 1

    x = torch.randn(6)
    with pytest.raises(ExportError, match=r"tests\.cube\.default has no translation") as caught:
        exported(forward, x, tmp_path / "out")
    assert "return cube(x) + 1" in caught.value.cause
    assert "translations={torch.ops.tests.cube.default: function}" in caught.value.remedy
    own = {torch.ops.tests.cube.default: lambda x: op.Mul(x, op.Mul(x, x))}
    matches(exported(forward, x, tmp_path / "out", translations=own), forward, torch.randn(6))


def test_a_translation_of_the_users_comes_before_ours_and_is_checked(tmp_path):
    own = {torch.ops.aten.cumprod: lambda x, dim: op.CumSum(x, dim)}
    with pytest.raises(export_model.ValidationError):
        exported(lambda x: x.cumprod(0), torch.randn(6), tmp_path / "out", translations=own)
    with pytest.raises(export_model.InputError, match="translations has 'cumprod'"):
        exported(torch.relu, torch.randn(6), tmp_path / "out", translations={"cumprod": abs})


@pytest.mark.slow
def test_a_failed_capture_prints_the_line_and_no_graph(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x + 1 if x.sum() > 0 else x\n"
        "def make():\n"
        "    return Net(), (torch.ones(3),)\n"
    )
    command = [sys.executable, "-m", "export_model", "net.py:make"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "torch.where" in done.stderr and "line 4" in done.stderr
    assert "aten" not in done.stdout + done.stderr and len(done.stderr.splitlines()) < 12


def test_a_pickled_checkpoint_as_the_kind_gets_a_remedy(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt")
    assert_refused(cli(tmp_path / "weights.pt"), "never loaded", "FILE.py:FUNCTION")


@pytest.mark.parametrize("rows", [2, 3])
def test_an_auto_axis_that_is_broadcast_is_fixed_at_1(tmp_path, rows):
    """With 2 rows, a trace on an enlarged example would succeed, and exclude the example."""
    shapes = (dict.fromkeys(range(2), Dim.AUTO),) * 2
    example = torch.randn(rows, 5), torch.randn(1, 5)
    call = exported(torch.add, example, tmp_path, dynamic_shapes=shapes)
    assert any("axis 0 of 'input_1'" in note for note in call.report.notes)
    x, mask = torch.randn(7, 4), torch.randn(1, 4)
    assert_close(call(x, mask), x + mask)
