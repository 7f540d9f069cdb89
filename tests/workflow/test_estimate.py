"""What an export says of its cost before the work, and what it refuses."""

import json
import logging
import re
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import assert_refused, cli, parse
from torch.utils.flop_counter import FlopCounterMode

import export_model
from export_model.errors import ExportError
from export_model.graph.analysis.workload import Workload
from export_model.options import Options
from export_model.workflow import estimate, machine
from export_model.workflow.estimate import Estimate, ModelSize, estimate_from_weights
from export_model.workflow.recipe import Recipe

GB = 10**9
LLAMA_8B = ModelSize(32 * GB, 16 * GB, is_decoder=True)
LINE = r"Expect about \d+ (s|min), [\d.]+ [MG]B of memory and [\d.]+ [MG]B of disk\."


def recipe(**options):
    return Recipe.from_options(Options.from_keywords(**options))


@pytest.fixture
def computer(monkeypatch, tmp_path):
    """Describe a machine, with the files that its kernel would show for this process's cgroups."""

    def describe(ram=64 * GB, available=None, swap=0, disk=1000 * GB, groups="", files=()):
        system = SimpleNamespace(total=ram, available=ram if available is None else available)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: system)
        monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=swap))
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=disk))
        monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "cgroup" / "own")
        monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path / "cgroup")
        for name, content in {"own": groups, **dict(files)}.items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{content}\n")

    return describe


@pytest.mark.parametrize(
    ("groups", "files", "limit", "with_swap"),
    [
        ("", {}, 64, 72),
        ("0::/", {"memory.max": "max"}, 64, 72),
        ("0::/", {"memory.max": 2 * GB, "memory.swap.max": 0}, 2, 2),
        ("0::/pod/job", {"pod/job/memory.max": 9 * GB, "pod/memory.max": 3 * GB}, 3, 11),
        ("0::/pod/job", {"pod/other/memory.max": GB}, 64, 72),
        ("4:memory:/\n0::/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64, 72),
        (
            "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f",
            {"memory/memory.limit_in_bytes": 4 * GB, "memory/memory.memsw.limit_in_bytes": 5 * GB},
            4,
            5,
        ),
    ],
    ids=["none", "v2 unlimited", "v2", "v2 ancestor", "v2 sibling", "v1 unlimited", "v1 in Docker"],
)
def test_the_memory_limit_is_the_lowest_that_applies(computer, groups, files, limit, with_swap):
    computer(swap=8 * GB, groups=groups, files=files)
    assert machine.memory() == (limit * GB, limit * GB, limit < 64)
    assert machine.limit_with_swap() == with_swap * GB


def test_free_space_is_checked_before_capture(unet_folder, tmp_path, computer):
    computer(disk=1_000_000)
    result = cli("diffusers-unet", "--model", unet_folder, "-o", tmp_path / "out")
    assert_refused(result, "1 MB is free", status=1)
    assert "Capturing" not in result.stderr


def test_a_small_container_is_refused_before_the_pipeline_runs(pipeline_folder, tmp_path, computer):
    computer(groups="0::/", files={"memory.max": 200_000_000})
    result = cli("diffusers-pipeline", "--model", pipeline_folder("sd"), "-o", tmp_path / "out")
    assert_refused(result, "container or cgroup allows 200 MB", "Raise that limit.", status=1)
    assert "Running" not in result.stderr
    assert not (tmp_path / "out").exists()


def test_the_remedy_for_too_little_memory_is_accepted(computer, tmp_path):
    computer(ram=4 * GB)
    with pytest.raises(ExportError, match=r"(?s)this machine has 4\.0 GB.*--no-validate"):
        estimate_from_weights(LLAMA_8B, recipe(int4=True), tmp_path)
    estimate_from_weights(LLAMA_8B, recipe(int4=True, validate=False), tmp_path)


@pytest.mark.parametrize("short", [{"available": GB}, {"ram": 4 * GB, "swap": 16 * GB}])
def test_what_may_still_fit_gets_a_warning(computer, tmp_path, caplog, short):
    computer(**short)
    with caplog.at_level(logging.INFO, "export_model"):
        estimate_from_weights(LLAMA_8B, recipe(int4=True), tmp_path)
    (line,) = caplog.messages
    assert re.fullmatch(r"From the weights alone, expect .* of memory is available, .*", line)


def test_a_16_bit_checkpoint_needs_less_disk_and_a_faster_machine_less_time():
    narrow = Estimate(LLAMA_8B, recipe(int4=True))
    wide = Estimate(ModelSize(32 * GB, 32 * GB, is_decoder=True), recipe(int4=True))
    assert wide.disk_bytes - narrow.disk_bytes == pytest.approx(16 * GB)
    assert narrow.seconds(1e11) / narrow.seconds(2e11) == pytest.approx(2, rel=0.1)


def test_only_long_work_is_announced_and_that_changes_no_file(
    small_export, tmp_path, monkeypatch, caplog
):
    assert "Expect" not in cli("optimize", small_export, "-o", tmp_path / "short").stderr
    monkeypatch.setattr(estimate, "_SECONDS_PER_NODE", 40)
    result = cli("optimize", small_export, "-o", tmp_path / "long", "--json")
    assert re.search(rf"(?s)\n{LINE}.*\nRunning the reference", result.stderr)
    assert json.loads(result.stdout)["validation"]["passed"]
    short, long = ((tmp_path / name / "model.onnx").read_bytes() for name in ("short", "long"))
    assert short == long
    with caplog.at_level(logging.INFO, "export_model"):
        export_model.optimize(small_export, tmp_path / "python")
    assert sum(bool(re.match(LINE, message)) for message in caplog.messages) == 1


def test_a_captured_graph_is_sized_as_pytorch_counts_it(tmp_path, caplog):
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ConvTranspose2d(8, 4, 2, 2), torch.nn.Flatten(2)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(12 * 12, 10)).eval()
    x = torch.randn(2, 3, 8, 8)
    with FlopCounterMode(display=False) as counter:
        model(x)
    with caplog.at_level(logging.DEBUG, estimate.logger.name):
        export_model.export(model, (x,), tmp_path / "out", validate=False)
    (size,) = (each.args[0] for each in caplog.records if each.name == estimate.logger.name)
    assert size.macs == counter.get_total_flops() // 2
    assert size.fp32_bytes == sum(each.nbytes for each in model.parameters())
    assert (size.largest_weight, size.widest_input, size.largest_tensor) == (1440, 144, 2 * 576)


def test_attention_counts_both_products_at_the_given_sizes():
    model = parse(
        "(float[batch,n,2,8] q, float[batch,m,2,8] k, float[batch,m,2,4] v) => (float[batch,n,2,4] y)"
        "{ y = export_model.WholeAttention(q, k, v) }"
    )
    assert Workload(model).macs({"batch": 3, "n": 5, "m": 7}) == 3 * 2 * 5 * 7 * (8 + 4)
