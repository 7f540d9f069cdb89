import functools
import gc
import logging
import os
from pathlib import Path
from unittest import mock

import emulated_arm
import hub_clients
import pytest
from hypothesis import HealthCheck, settings

# Tests move XDG_CACHE_HOME, and downloaded models should stay where they are.
os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface")
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    for marker, client in hub_clients.MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: runs {client}, and skips without it")


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        metavar="MARKER",
        help="Fail, and do not skip, where the tests with this marker cannot run.",
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Start with the files that have long tests, so that both workers finish together."""
    long_files = {
        item.path
        for item in items
        if any(map(item.get_closest_marker, ("pretrained", "slow", "browser")))
        or "models" in item.path.parts
    }
    items.sort(key=lambda item: item.path not in long_files)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and any(map(item.get_closest_marker, item.config.getoption("require"))):
        report.outcome, report.longrepr = "failed", f"Required, but {report.longrepr[2]}"
    return report


def pytest_runtest_setup(item):
    from export_model.providers.availability import why_unavailable
    from export_model.providers.lookup import all_providers

    for provider in all_providers():
        if item.get_closest_marker(provider.name) and (reason := why_unavailable(provider)):
            pytest.skip(reason)
    if item.get_closest_marker("arm") and (reason := emulated_arm.why_missing()):
        pytest.skip(reason)
    for marker in hub_clients.MARKERS:
        if item.get_closest_marker(marker) and (reason := hub_clients.why_missing(marker)):
            pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def frozen_heap():
    """Exports scan the heap and collect it, and the libraries have left millions of objects there."""
    gc.collect()
    gc.freeze()
    with mock.patch.object(gc, "get_freeze_count", return_value=1):  # counting visits them all
        yield


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def on_arm():
    """Runs a graph on an emulated Neoverse N1, which sums fp16 in fp16: `on_arm(file, inputs)`."""
    with emulated_arm.processor("neoverse-n1") as run:
        yield run


@pytest.fixture(scope="session")
def unet_folder(tmp_path_factory):
    import tiny

    return tiny.saved(tiny.conditional_unet(), tmp_path_factory.mktemp("models") / "tiny-unet")


@pytest.fixture(scope="session")
def unet_export(unet_folder, tmp_path_factory):
    """Exports of the tiny conditional UNet, each made once: `unet_export("--fp16")`."""
    from helpers import export_json

    made = {}

    def export(*options):
        if options not in made:
            folder = tmp_path_factory.mktemp("exports") / "unet"
            made[options] = (
                folder,
                export_json("diffusers-unet", "--model", unet_folder, "-o", folder, *options),
            )
        return made[options]

    return export


@pytest.fixture(scope="session")
def pipeline_folder(tmp_path_factory):
    """Tiny pipelines, each saved once: `pipeline_folder("sdxl")`."""
    import tiny

    root = tmp_path_factory.mktemp("pipelines")
    return functools.cache(lambda family: tiny.saved(tiny.pipeline(family), root / family))


@pytest.fixture(scope="session")
def pipeline_export(pipeline_folder, tmp_path_factory):
    """Their exports, each made once: `pipeline_export("sdxl", "--fp16")`."""
    from helpers import export_json

    @functools.cache
    def export(family, *options):
        source, folder = pipeline_folder(family), tmp_path_factory.mktemp(family) / "out"
        export_json("diffusers-pipeline", "--model", source, "-o", folder, *options)
        return folder

    return export


@pytest.fixture
def small_export(tmp_path):
    """An export of one linear layer, that a test may damage."""
    import torch

    import export_model

    batch = torch.export.Dim("batch")
    export_model.export(
        torch.nn.Linear(32, 16),
        (torch.randn(2, 32),),
        tmp_path / "linear",
        dynamic_shapes=({0: batch},),
    )
    return tmp_path / "linear"


@pytest.fixture(autouse=True)
def quiet_again():
    """-v lasts for the process, and the tests share one."""
    yield
    logging.getLogger("export_model").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def tiny_export(tmp_path_factory):
    """A checkpoint of tiny_transformers, its export and the report, each made once."""
    import tiny_transformers
    from helpers import export_json

    @functools.cache
    def export(name, *options):
        root = tmp_path_factory.mktemp(name)
        source = tiny_transformers.saved(name, root / "model")
        report = export_json("transformers", "--model", source, "-o", root / "out", *options)
        return source, root / "out", report

    return export
