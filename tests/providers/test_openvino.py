"""Exports that run on OpenVINO. The oracles are PyTorch, and the openvino package used directly."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from helpers import (
    Function,
    assert_close,
    assert_refused,
    cli,
    export_json,
    parse,
    snr,
)

import export_model
from export_model.providers import availability
from export_model.providers.lookup import provider_named
from export_model.providers.openvino.provider import OpenVinoProvider
from export_model.providers.sessions import SessionError, open_session

pytestmark = pytest.mark.openvino
TARGET = ("--optimize-for", "openvino")
BATCH = ({0: torch.export.Dim("batch")},)


def statuses(report):
    return {check["provider"]: check["status"] for check in report["validation"]["checks"]}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A module that looks up ids, and its export."""
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Embedding(50, 32), torch.nn.Linear(32, 8)).eval()
    folder, ids = tmp_path_factory.mktemp("table") / "out", torch.randint(50, (2, 5))
    export_model.export(module, (ids,), folder, dynamic_shapes=BATCH, optimize_for="openvino")
    return module.requires_grad_(False), folder


def test_both_runtimes_check_the_file_and_load_runs_on_openvino(unet_export):
    folder, report = unet_export(*TARGET)
    for each in (report, export_json("validate", folder)):
        assert statuses(each)["cpu"] == statuses(each)["openvino"] == "passed"
    model = export_model.load(folder, threads=1)
    actual = model(dict(np.load(folder / "reference" / "inputs_0.npz")))["out_sample"]
    assert_close(actual, np.load(folder / "reference" / "outputs_0.npz")["out_sample"], 1e-4)
    compiled = model.session.compiled
    assert model.provider == "openvino" and compiled.get_property("INFERENCE_NUM_THREADS") == 1
    assert compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name() == "f32"
    assert not any("." in op for op in report["after"]["ops"])


def test_another_export_is_checked_on_it_only_if_asked(small_export):
    assert "openvino" not in statuses(export_json("validate", small_export))
    asked = export_json("validate", small_export, "--provider", "openvino")
    assert statuses(asked) == {"openvino": "passed"}


def test_a_wrong_result_on_openvino_alone_fails_the_export(tmp_path):
    """It has no exact large integers."""
    module, ids = Function(lambda x: (x * 2**33 + 7) % 1000), torch.arange(1, 9)
    with pytest.raises(export_model.ValidationError, match="failed on openvino"):
        export_model.export(module, (ids,), tmp_path / "out", optimize_for="openvino")


def test_an_id_outside_the_table_is_refused_as_in_pytorch(table):
    module, folder = table
    model, ids = export_model.load(folder), np.array([[0, 1, 2, 48, 49]])
    (actual,) = model(input=ids).values()
    assert_close(actual, module(torch.tensor(ids)), 1e-5)
    with pytest.raises(export_model.InputError, match="a value of 50, above 49"):
        model(input=ids + 1)


def test_a_folder_of_links_loads_as_from_the_hubs_cache(table, tmp_path):
    module, folder = table
    for path in folder.iterdir():
        (tmp_path / path.name).symlink_to(path)
    ids = torch.randint(50, (2, 5))
    assert_close(*export_model.load(tmp_path)(input=ids.numpy()).values(), module(ids), 1e-5)


def test_threads_share_a_model_and_keep_their_results(table):
    module, folder = table
    model, batches = export_model.load(folder), [torch.randint(50, (3, 5)) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda ids: model(input=ids.numpy()), batches))
    for ids, outputs in zip(batches, results, strict=True):
        assert_close(*outputs.values(), module(ids), 1e-5)


def test_inputs_and_outputs_keep_their_names_where_tensors_are_shared_or_unread():
    model = parse(
        """(float[n] unread, float[n] x, bool[n] flag) => (float[n] same, float[n] a, float[n] b, bool[n] c) {
            same = Identity(x)
            a = Neg(x)
            b = Identity(a)
            c = Not(flag)
        }"""
    )
    x, flag = np.array([1, 2], "f"), np.array([True, False])
    inputs = {"x": x, "flag": flag, "unread": 5 * x}
    outputs = open_session(model, provider_named("openvino")).run(["b", "same", "c", "a"], inputs)
    assert [each.tolist() for each in outputs] == [[-1, -2], [1, 2], [False, True], [-1, -2]]


def test_an_op_that_it_lacks_is_named():
    model = parse("(float[2, 2] x) => (float y) { y = Det(x) }")
    with pytest.raises(SessionError, match=r"OpenVINO could not load the graph: .*Det"):
        open_session(model, provider_named("openvino"))


def test_bench_gives_its_slowest_ops(unet_export):
    result = export_json("bench", unet_export(*TARGET)[0], "--runs", 2)
    assert result["provider"] == "openvino"
    assert "Convolution" in [each["op"] for each in result["slowest_ops"]]


def test_optimize_builds_for_it(small_export, tmp_path):
    report = export_json("optimize", small_export / "model.onnx", "-o", tmp_path / "o", *TARGET)
    assert statuses(report)["openvino"] == "passed"


def test_a_decoder_generates_what_transformers_does(tiny_export):
    source, folder, report = tiny_export("llama", *TARGET)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    batch = tokenizer(["Why?", "A longer prompt"], padding=True, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source)
    ours, settings = export_model.load_pipeline(folder).model, {"max_new_tokens": 10}
    assert torch.equal(ours.generate(**batch, **settings), theirs.generate(**batch, **settings))
    assert statuses(report)["openvino"] == "passed" and report["example"]["runtime"] == "OpenVINO"


@pytest.mark.slow
def test_an_int8_unet_passes_on_both_runtimes(unet_export):
    _, report = unet_export("--int8", "--processor", "vnni", *TARGET)
    assert statuses(report)["cpu"] == statuses(report)["openvino"] == "passed"
    assert report["after"]["ops"]["QuantizeLinear"] > 0


@pytest.mark.slow
def test_a_diffusion_pipeline_generates_on_it(pipeline_export, tmp_path):
    folder = pipeline_export("sd", *TARGET)
    checks = export_model.read_report(folder).validation.checks
    assert [check.status for check in checks if check.provider == "openvino"] == ["passed"]
    assert "<figcaption>OpenVINO" in (folder / "report.html").read_text()
    export_json("generate", folder, "--prompt", "a cat", "--steps", 2, "-o", tmp_path / "x.png")
    assert (tmp_path / "x.png").is_file()


def test_the_float64_rotary_angles_of_flux_are_exact(tmp_path):
    from diffusers.models.transformers.transformer_flux import FluxPosEmbed

    layers = {"rope": FluxPosEmbed(10000, [8]), "linear": torch.nn.Linear(8, 8)}
    module = Function(lambda m, x: m.linear(x) * m.rope(x[:, :1])[0], **layers)
    folder, x = tmp_path / "out", torch.randn(6, 8)
    report = export_model.export(module, (x,), folder, optimize_for="openvino")
    (check,) = (each for each in report.validation.checks if each.provider == "openvino")
    assert check.status == "passed" and any("(Cos)" in node for node in check.left_on_cpu)
    model, x = export_model.load(folder), 1e6 * x  # where fp32 would be off by 0.01 radians
    (actual,) = model.session.run(None, {model.inputs[0].name: x.numpy()})
    assert snr(actual, module(x).detach()) > 100


def test_without_the_package_each_command_exits_with_the_remedy(table, monkeypatch, tmp_path):
    monkeypatch.setattr(OpenVinoProvider, "why_missing", lambda self: "it is not installed")
    monkeypatch.setattr(availability, "why_unavailable", availability.why_unavailable.__wrapped__)
    folder = table[1]
    for command in (
        ("optimize", folder / "model.onnx", "-o", tmp_path / "o", *TARGET),
        ("validate", folder),
        ("bench", folder),
    ):
        assert_refused(cli(*command), "pip install openvino", status=3)
    assert export_model.load(folder, "cpu").provider == "cpu"


def test_its_telemetry_is_never_imported(table):
    script = (
        "import sys, export_model; export_model.load(sys.argv[1]);"
        "print('openvino' in sys.modules, 'openvino_telemetry' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, table[1]], capture_output=True, text=True)
    assert done.stdout.split() == ["True", "False"], done.stderr
