"""A program written against release 0.1.0. It may grow, but no line of it may change."""

import dataclasses
import json
import sys
import types
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import tiny
import torch
from helpers import assert_close, cli, export_json, ops, parse, run

import export_model
from export_model import errors, report
from export_model.graph.builder import Builder, replace
from export_model.kinds import FAMILIES
from export_model.models.family import Axis, Family
from export_model.models.opening import open_checkpoint
from export_model.passes.base import NodePass
from export_model.runtime.model import Model

PIPELINE = Path(__file__).parent / "format-1" / "pipeline"
BUILDING = (
    "-o --output --fp16 --fp16-io --keep-fp32 --optimize-for --max-weight-growth --shape --inputs "
    "--provider --min-psnr --validate --no-validate --skip"
)
FLAGS = {
    "": f"{BUILDING} --model --subfolder --revision --variant --config --lora --vae --controlnet "
    "--residuals --cache --no-cache --version",
    "optimize": BUILDING,
    "validate": "--provider --min-psnr",
    "inspect": "--shape --depth",
    "bench": "--shape --inputs --runs --provider",
    "run": "--inputs -o --output --provider",
    "generate": "-o --output --prompt --negative-prompt --steps --guidance --seed --size --count "
    "--grid --image --strength --mask --control-image --provider",
}
KINDS = (
    "diffusers-unet diffusers-vae-decoder diffusers-vae-encoder diffusers-text-encoder "
    "diffusers-transformer diffusers-controlnet transformers FILE.py:FACTORY FILE.pt2"
)
SKIPS = (
    "banded-group-norm channels-last coreml-ops deduplicate fast-conv fold-batch-norm "
    "fold-constants fold-weights fuse-attention fuse-geglu fuse-group-norm fuse-skip-layer-norm "
    "limit-rank no-ops raise-attention raise-gelu raise-group-norm raise-layer-norm raise-split "
    "reshapes split-projection transposes"
)
FIELDS = {
    "Port": "name dtype shape",
    "Stats": "nodes transposes weight_bytes ops macs uncounted",
    "Decision": "subject module applied form reason",
    "Region": "kind reason module nodes",
    "TensorRange": "name module largest fp32",
    "Precision": "fp16_share regions ranges repairs",
    "Comparison": "sample output psnr max_error passed problem",
    "Check": "provider status emulated expanded reason comparisons taken left_on_cpu",
    "Diagnosis": "stage message tensor module",
    "Validation": "passed floor_db checks diagnosis",
    "Fallback": "node op reason shape_arithmetic",
    "Fit": "provider partitions fallbacks",
    "Report": "model kind fp16 optimize_for floor_db versions format_version inputs outputs "
    "natural_shapes axis_rules samples before after decisions precision predicted_fit validation "
    "components notes files folder",
}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(8, 16, 3, padding=1), torch.nn.GroupNorm(2, 16)
        self.head = torch.nn.Linear(16, 32)

    def forward(self, x, gain):
        tokens = self.norm(self.conv(x)).flatten(2).transpose(1, 2)[:, None]
        return self.head(torch.nn.functional.scaled_dot_product_attention(*[tokens] * 3)) * gain


def sample(batch):
    return {"x": torch.randn(batch, 8, 4, 4), "gain": torch.rand(32)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    folder, net, example = tmp_path_factory.mktemp("released"), Net(), sample(2)
    np.savez(folder / "one.npz", **sample(1))
    result = export_model.export(
        module=net,
        args=(example["x"],),
        output=folder / "net",
        kwargs={"gain": example["gain"]},
        dynamic_shapes={"x": {0: torch.export.Dim("batch")}, "gain": None},
        fp16=False,
        optimize_for="portable",
        providers=["cpu"],
        samples=[sample(3), tuple(sample(2).values()), folder / "one.npz"],
        validate=True,
    )
    return net, result


def test_the_names_and_the_errors():
    released = "ExportError InputError ProviderError Report ValidationError export load load_pipeline optimize validate"
    assert set(released.split()) <= set(export_model.__all__)
    assert export_model.Report is report.Report
    for name, status in [("Export", 1), ("Validation", 1), ("Input", 2), ("Provider", 3)]:
        error = getattr(errors, f"{name}Error")
        assert error is getattr(export_model, f"{name}Error")
        assert (issubclass(error, errors.ExportError), error.exit_status) == (True, status)
    error = errors.InputError("cause", "remedy")
    assert (error.cause, error.remedy, isinstance(error, ValueError)) == ("cause", "remedy", True)


@pytest.mark.parametrize("name", FIELDS)
def test_the_reports_fields_keep_their_order(name):
    released = FIELDS[name].split()
    found = [field.name for field in dataclasses.fields(getattr(report, name))]
    assert found[: len(released)] == released


def test_export_returns_the_report_that_it_saved(exported):
    _, result = exported
    assert (result.passed, result.format_version, report.FORMAT_VERSION) == (True, 1, 1)
    assert result.samples[:3] == ["sample 1", "sample 2", "one.npz"]
    (check,) = result.validation.checks
    assert (check.label, check.worst.psnr) == ("cpu", result.validation.psnr)
    assert result.tallies() == {}
    saved = json.loads((result.folder / "report.json").read_bytes())
    assert result.to_dict() == json.loads(result.to_json()) == saved


def test_export_takes_the_further_options(tmp_path):
    result = export_model.export(
        Net(),
        tuple(sample(1).values()),
        str(tmp_path / "out"),
        fp16=True,
        fp16_io=True,
        keep_fp32=["conv"],
        skip=["transposes"],
        min_psnr=30,
        max_weight_growth=1,
    )
    assert (result.fp16, result.floor_db, result.outputs[0].dtype) == (True, 30, "float16")
    assert [each.module for each in result.precision.regions if each.kind == "pinned"] == ["conv"]
    with pytest.raises(TypeError, match="fp17"):
        export_model.export(Net(), tuple(sample(1).values()), tmp_path / "out", fp17=True)


@pytest.mark.parametrize("skip", [[], SKIPS.split()], ids=["every pass", "every skip"])
@pytest.mark.parametrize("target", ["portable", "cpu", "cuda", "coreml"])
@pytest.mark.filterwarnings("ignore:On the CPU")
def test_optimize_takes_every_keyword(exported, tmp_path, target, skip):
    (net, original), given = exported, sample(2)
    result = export_model.optimize(
        path=original.folder / "model.onnx",
        output=tmp_path / "out",
        fp16=True,
        optimize_for=target,
        providers=["cpu"],
        samples=[sample(2)],
        validate=True,
        shape={"batch": 2},
        fp16_io=False,
        keep_fp32=["head"],
        skip=skip,
        min_psnr=40,
        max_weight_growth=2,
    )
    assert (result.optimize_for, result.inputs[0].shape) == (target, [2, 8, 4, 4])
    assert bool(result.decisions) == (not skip)
    actual = export_model.load(tmp_path / "out", "cpu")(given)["output"]
    assert_close(actual, net(**given).detach(), 5e-3)


def test_validate(exported):
    folder = exported[1].folder
    assert export_model.validate(folder=folder, providers=["cpu"], min_psnr=90).floor_db == 90
    with pytest.raises(
        export_model.ValidationError, match="under the threshold of 299 dB"
    ) as caught:
        export_model.validate(str(folder), min_psnr=299)
    assert caught.value.report.passed is False


def test_a_loaded_model(exported):
    (net, result), given, options = exported, sample(5), ort.SessionOptions()
    options.intra_op_num_threads = 3
    direct = Model(path=result.folder, provider="cpu", session_options=options, emulate=False)
    assert direct.session.get_session_options().intra_op_num_threads == 3
    for model in (direct, export_model.load(folder=result.folder, provider="CPU")):
        assert (type(model), model.provider) == (Model, "cpu")
        assert (model.inputs, model.outputs) == (result.inputs, result.outputs)
        for outputs in (model(given), model(**given)):
            assert_close(outputs["output"], net(**given).detach(), 1e-5)


def test_a_loaded_model_can_emulate_fp16(tmp_path):
    text = "(float[1] x) => (float[1] y) { a = Cast<to=10>(x) b = Mul(a, a) c = Div(b, a) y = Cast<to=1>(c) }"
    ir.save(parse(text), tmp_path / "naive.onnx")
    assert Model(tmp_path / "naive.onnx", "cpu", emulate=True)(x=[1000])["y"] == np.inf


def test_load_pipeline():
    pipeline = export_model.load_pipeline(folder=PIPELINE, provider="cpu", task=None)
    assert pipeline(num_inference_steps=1).images[0].size == (8, 8)
    with pytest.raises(export_model.InputError, match="DDPMPipeline has no inpainting form"):
        export_model.load_pipeline(PIPELINE, task="inpainting")


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_offered(command):
    offered = cli(*command.split(), "--help").stdout.replace(",", " ").split()
    assert {*FLAGS[command].split(), "--json", "-v", "--verbose", "-h"} <= set(offered)


def test_the_main_command_takes_its_flags(tmp_path):
    tiny.saved(tiny.plain_unet(), tmp_path / "model" / "part", variant="ema")
    np.savez(tmp_path / "in.npz", sample=np.ones((2, 3, 8, 8)), timestep=5)
    found = export_json(
        *("diffusers-unet", "--model", tmp_path / "model", "--output", tmp_path / "out"),
        *("--subfolder", "part", "--variant", "ema", "--inputs", tmp_path / "in.npz"),
        *("--fp16", "--fp16-io", "--keep-fp32", "mid_block", "--shape", "batch=2"),
        *("--optimize-for", "cuda", "--max-weight-growth", 1, "--provider", "cpu"),
        *("--min-psnr", 45, "--validate", "--no-cache", "--verbose"),
        *(f"--skip={name}" for name in SKIPS.split()),
    )
    assert set(FIELDS["Report"].split()) <= set(found)
    assert (found["samples"][0], found["floor_db"], found["decisions"]) == ("in.npz", 45, [])
    assert list(found["inputs"][0].values()) == ["sample", "float16", [2, 3, "height", "width"]]
    assert found["validation"]["passed"]


def test_the_other_commands_keep_their_json_keys(exported, tmp_path):
    folder = exported[1].folder
    inputs = "--inputs", folder.parent / "one.npz"
    for arguments, keys in [
        (
            ("inspect", folder, "--shape", "batch=2", "--depth", 1),
            "inputs outputs opsets nodes transposes weight_bytes ops macs uncounted shapes flops macs_by_op macs_by_module fp16_share fp32_regions predicted_fit",
        ),
        (
            ("bench", folder, *inputs, "--runs", 1, "--provider", "cpu"),
            "shapes flops uncounted gflops provider runs median_ms spread_ms min_ms max_ms peak_memory_bytes slowest_ops matmul_gflops",
        ),
        (("run", folder, *inputs, "--output", tmp_path / "out.npz"), "provider file outputs"),
        (("validate", folder, "--provider", "cpu", "--min-psnr", 80), FIELDS["Report"]),
        (("optimize", folder, "--no-validate", "--output", tmp_path / "out"), FIELDS["Report"]),
        (("generate", PIPELINE, "--steps", 1, "--output", tmp_path / "out.png"), "files"),
    ]:
        assert set(keys.split()) <= set(export_json(*arguments))


def test_a_pass_of_ones_own():
    class Double(NodePass):
        name = "double"

        def rewrite(self, node):
            if node.op_type != "Add" or node.inputs[0] is not node.inputs[1]:
                return self.declined("sums", node, "two operands")
            self.chose("sums", node, "Mul")
            replace(node.outputs[0], Builder(node).Mul(node.inputs[0], 2.0))
            return True

    model, step = parse("(float[2] x) => (float[2] y) { a = Add(x, x) y = Add(a, x) }"), Double()
    assert step(model).modified
    assert (ops(model), [each.applied for each in step.decisions]) == (
        ["Mul", "Add"],
        [True, False],
    )
    assert list(run(model, {"x": np.float32([1, 2])})[0]) == [3, 6]


def test_a_family_of_ones_own(tmp_path, monkeypatch):
    def specify(request):
        checkpoint = open_checkpoint(request, "unet")
        return Family(
            checkpoint=checkpoint,
            module=checkpoint.on_demand(type(unet)),
            call=lambda model, inputs: {"features": model.conv_in(inputs["picture"])},
            axes={"batch": Axis(natural=1, traced=2, other=3)},
            input_axes={"picture": {0: "batch"}},
            draw=lambda draw: {"picture": draw.normal("batch", 3, 8, 8)},
            output_axes={"features": {0: "batch"}},
            notes=["Only the first layer."],
        ).specify(request)

    assert set(KINDS.split()) <= set(FAMILIES)
    unet, module = tiny.plain_unet(), types.SimpleNamespace(specify=specify)
    monkeypatch.setitem(sys.modules, "export_model.models.mine", module)
    monkeypatch.setitem(FAMILIES, "diffusers-unet", "mine:specify")
    source = tiny.saved(unet, tmp_path / "model")
    found = export_json("diffusers-unet", "--model", source, "-o", tmp_path / "out", "--no-cache")
    assert found["notes"] == ["Only the first layer."]
    x = torch.randn(4, 3, 8, 8)
    actual = export_model.load(tmp_path / "out")(picture=x)["features"]
    assert_close(actual, unet.conv_in(x).detach(), 1e-5)
