"""What the tests share: graphs from text, one check for every pass, and the command."""

import json
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from click.testing import CliRunner

import export_model
from export_model.cli.main import main
from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q

HEADER = '<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1, "export_model": 1]>\ngraph '


def parse(text, **weights):
    """A model from ONNX text. A weight is an array, or the shape of a random one."""
    proto = onnx.parser.parse_model(HEADER + text)
    rng = np.random.default_rng(0)
    for name, data in weights.items():
        array = (
            rng.standard_normal(data, np.float32) if isinstance(data, tuple) else np.asarray(data)
        )
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto, strict_mode=True, data_prop=True))


def feeds(model, **sizes):
    rng = np.random.default_rng(1)
    arrays = {}
    for value in model.graph.inputs:
        shape = [dim if isinstance(dim, int) else sizes.get(dim, 3) for dim in q.dims(value)]
        data = np.asarray(rng.standard_normal(shape))
        arrays[value.name] = np.asarray(
            data > 0 if value.dtype == q.BOOL else data.astype(value.dtype.numpy())
        )
    return arrays


def run(model, inputs):
    """With onnxruntime's optimizer off, so that it cannot do the rewrite under test."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    source = ir.to_proto(model).SerializeToString() if isinstance(model, ir.Model) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(
        None, inputs
    )


def answer(path, *inputs):
    """From onnxruntime as it comes. If the file refuses the inputs, the reason that it gives."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    session = ort.InferenceSession(path, options)
    try:
        feed = {
            port.name: np.asarray(x) for port, x in zip(session.get_inputs(), inputs, strict=True)
        }
        return session.run(None, feed)[0]
    except Exception as error:
        return str(error).partition("Name:'")[2].partition("'")[0]


def ops(model):
    return [node.op_type for node in model.graph.all_nodes()]


def op_counts(folder):
    return Counter(ops(ir.load(folder / "model.onnx")))


def interface(model):
    return [(value.name, value.dtype) for value in (*model.graph.inputs, *model.graph.outputs)]


def assert_close(actual, expected, tolerance=1e-6):
    """The largest error is at most `tolerance` of the largest finite value. NaN fails."""
    actual, expected = np.asarray(actual).astype(float), np.asarray(expected).astype(float)
    assert actual.shape == expected.shape
    peak = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * peak, equal_nan=False)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def psnr(actual, expected):
    """By the textbook's formula, and not through the code under test. NaN fails any comparison."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.max(expected**2) / np.mean((actual - expected) ** 2))


def snr(actual, expected):
    """The reference's power over the error's, in decibels. NaN fails any comparison."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.mean(expected**2) / np.mean((actual - expected) ** 2))


def check_pass(make, model, expected=None, *, tolerance=1e-6, inputs=None, **sizes):
    """The pass fires, keeps the interface and the values, leaves a valid graph, and is then done."""
    inputs = inputs or feeds(model, **sizes)
    before, names = run(in_standard_ops(model), inputs), interface(model)
    step = make()
    assert step(model).modified
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert interface(model) == names
    if expected is not None:
        assert ops(model) == expected.split()
    for actual, wanted in zip(run(in_standard_ops(model), inputs), before, strict=True):
        assert_close(actual, wanted, tolerance)
    assert not make()(model).modified
    return step


def check_untouched(make, model, reason=None):
    before, step = ir.to_proto(model), make()
    assert not step(model).modified
    assert ir.to_proto(model) == before
    if reason is not None:
        assert [reason in decision.reason for decision in step.decisions] == [True]


class Function(torch.nn.Module):
    """A function of tensors as a module. Its inputs are named input_0, input_1 and so on."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.takes_self = bool(members)

    def forward(self, *inputs):
        return self.function(self, *inputs) if self.takes_self else self.function(*inputs)


def exported(function, args, folder, **options):
    """Export, and return a function that runs the file on tensors with the optimizer off."""
    module = function if isinstance(function, torch.nn.Module) else Function(function)
    report = export_model.export(module, args, folder, **options)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)

    def call(*tensors):
        inputs = {port.name: np.asarray(x) for port, x in zip(report.inputs, tensors, strict=True)}
        outputs = run(folder / "model.onnx", inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    call.report = report
    return call


def cli(*args):
    return CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


def export_json(*args):
    result = cli(*args, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def assert_refused(result, *phrases, status=2):
    assert result.exit_code == status, result.stderr
    assert "Traceback" not in result.stderr
    for phrase in phrases:
        assert phrase in result.stderr


def lowest_psnr(report):
    return min(
        each["psnr"] for check in report["validation"]["checks"] for each in check["comparisons"]
    )


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
