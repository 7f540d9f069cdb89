import collections

import numpy as np
import pytest
import torch
from helpers import Function, assert_close, exported

import export_model
from export_model.exporters.torch_internals import translating
from export_model.inference.tensors import as_tensors

Dim = torch.export.Dim


def test_an_axis_whose_example_size_is_one_stays_dynamic(tmp_path):
    layer = torch.nn.Linear(4, 2)
    model = exported(
        layer, (torch.randn(1, 4),), tmp_path / "out", dynamic_shapes={"input": {0: Dim("batch")}}
    )
    assert model.report.inputs[0].shape == ["batch", 4]
    x = torch.randn(5, 4)
    assert_close(model(x), layer(x).detach())


def test_an_op_that_fixes_an_axis_is_named_with_the_line_that_calls_it(tmp_path):
    module = Function(lambda x: torch.tril_indices(x.shape[0], 4))
    with pytest.raises(
        export_model.InputError, match=r"tril_indices\(\) .*\n.*test_capture.py, line"
    ):
        export_model.export(module, (torch.ones(3),), tmp_path / "out", dynamic_shapes=({0: "n"},))


@pytest.mark.parametrize("dim", [Dim("rows"), Dim.DYNAMIC, "rows"], ids=["named", "hint", "text"])
def test_an_axis_that_the_code_fixes_is_named(tmp_path, dim):
    with pytest.raises(
        export_model.InputError, match=r"Axis '(rows|0)' of input 'input_0' cannot be dynamic"
    ):
        export_model.export(
            Function(lambda x: x.reshape(12) * 2),
            (torch.randn(3, 4),),
            tmp_path / "out",
            dynamic_shapes=({0: dim},),
        )


def test_a_branch_on_a_size_fails_on_a_sample_that_the_user_gave(tmp_path):
    module = Function(lambda x: x + 1 if x.shape[0] > 2 else x - 1)
    with pytest.raises(export_model.InputError, match=r"another branch .* only if n > 2"):
        export_model.export(
            module,
            (torch.randn(4, 2),),
            tmp_path / "out",
            dynamic_shapes=({0: Dim("n")},),
            samples=[(torch.randn(1, 2),)],
        )


def test_nested_arguments_and_results_get_flat_names(tmp_path):
    Result = collections.namedtuple("Result", "total x")

    class Nested(torch.nn.Module):
        def forward(self, x, parts, *, extra, factor=1):
            return Result(x + parts[0] * parts[1] + extra["bias"] * factor, x)

    x = torch.randn(2)
    report = export_model.export(
        Nested(), (x, [x, x]), tmp_path / "out", kwargs={"extra": {"bias": x}, "factor": 3}
    )
    assert [port.name for port in report.inputs] == ["x", "parts_0", "parts_1", "extra_bias"]
    ones = np.ones(2)
    outputs = export_model.load(tmp_path / "out")(
        x=ones, parts_0=2 * ones, parts_1=5 * ones, extra_bias=ones
    )
    assert {name: list(array) for name, array in outputs.items()} == {
        "total": [14, 14],
        "out_x": [1, 1],
    }


def test_the_module_is_exported_in_eval_mode_and_left_as_it_was(tmp_path):
    module = torch.nn.Sequential(
        torch.nn.Conv2d(2, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.Dropout(0.5)
    )
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    assert export_model.export(
        module, (torch.randn(2, 2, 3, 3),), tmp_path / "out", fp16=True
    ).passed
    assert all(each.training for each in module.modules())
    assert all(torch.equal(tensor, before[name]) for name, tensor in module.state_dict().items())


def test_mixed_types_and_mutation_match_pytorch(tmp_path):
    def function(x, count):
        y = (x * count + count / 2).to(torch.float32)
        y[0] += 1
        return y, count > 1.5, (x.double() ** 2).sum()

    assert exported(
        function, (torch.randn(3), torch.arange(3)), tmp_path / "out", min_psnr=120
    ).report.passed


def test_only_graphs_that_need_it_are_traced_again():
    def needs(function):
        return translating.needs_decomposing(
            torch.export.export(Function(function), (torch.ones(2),)), {}
        )

    assert not needs(lambda x: x.sin() + 1)
    assert needs(lambda x: x.sin().add_(1))
    assert needs(lambda x: torch.nn.functional.rms_norm(x, [2]))


def test_control_flow_on_values_shows_the_users_line(tmp_path):
    class Branching(torch.nn.Module):
        def forward(self, x):
            if x.sum() > 0:
                return x
            return -x

    with pytest.raises(export_model.ExportError) as caught:
        export_model.export(Branching(), (torch.ones(2),), tmp_path / "out")
    assert "if x.sum() > 0:" in str(caught.value)
    assert "torch.cond" in caught.value.remedy
    assert len(str(caught.value).splitlines()) <= 5


def test_an_op_without_a_translation_is_named(tmp_path):
    with pytest.raises(export_model.ExportError, match=r"could not be translated.*eigh"):
        export_model.export(
            Function(lambda x: torch.linalg.eigh(x)[0]), (torch.eye(2),), tmp_path / "out"
        )


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (torch.nn.Linear(2, 2, device="meta"), "module.cpu"),
        (Function(lambda x: (x - 2).sqrt()), "itself gives NaN"),
        (lambda x: x, "torch.nn.Module"),
    ],
)
def test_models_that_cannot_be_a_reference_are_refused(tmp_path, module, message):
    with pytest.raises(export_model.InputError, match=message):
        export_model.export(module, (torch.ones(2),), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_model_cannot_change_the_samples():
    arrays = {"x": np.ones(2)}
    as_tensors(arrays)["x"].zero_()
    assert arrays["x"].all()
