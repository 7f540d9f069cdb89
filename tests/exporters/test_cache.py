import dataclasses

import pytest
import tiny
import torch
from helpers import cli, contents

from export_model.exporters import cache
from export_model.folder.caches import Cache
from export_model.kinds import Request
from export_model.models.lookup import specify


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(model, *options):
        """Whether the cache was used. Validation proves that the graph has this model's weights."""
        folder = tiny.saved(model, tmp_path / "model")
        result = cli(
            "diffusers-unet",
            "--model",
            folder,
            "--optimize-for=coreml",
            "--provider=cpu",
            "-o",
            tmp_path / "out",
            *options,
        )
        assert result.exit_code == 0, result.stderr
        return "from the cache" in result.stderr

    return run


@pytest.mark.slow
def test_a_second_checkpoint_needs_no_trace_and_shares_no_value(export, tmp_path):
    # Its zero biases and unit scales invite rewrites that would be wrong for the second.
    assert not export(tiny.plain_unet())
    tuned = tiny.plain_unet()
    for parameter in tuned.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    assert export(tuned)
    cached = contents(tmp_path / "out")
    assert not export(tuned, "--no-cache")
    assert contents(tmp_path / "out") == cached

    (entry,) = Cache().folder.iterdir()
    assert entry.is_relative_to(tmp_path / "cache")
    entry.write_bytes(entry.read_bytes().replace(b"Sigmoid", b"Softmax"))
    assert not export(tuned)
    assert export(tuned)


def test_the_key_covers_what_shapes_the_graph(tmp_path, monkeypatch):
    def key(shape=(), **config):
        folder = tiny.saved(
            tiny.plain_unet(**config), tmp_path / f"model{len(list(tmp_path.iterdir()))}"
        )
        spec = specify(Request("diffusers-unet", str(folder), shape=dict(shape)))
        assert cache.key(dataclasses.replace(spec, architecture=None)) is None
        return cache.key(spec)

    assert key() == key()
    keys = [key(), key({"batch": 2}), key(norm_eps=1e-3), key(flip_sin_to_cos=False)]
    monkeypatch.setattr(cache.importlib.metadata, "version", lambda name: "99")
    assert len({*keys, key()}) == 5


def test_a_cache_that_cannot_be_written_is_only_noted(export, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert not export(tiny.plain_unet())
    assert "could not be cached" in (tmp_path / "out" / "report.json").read_text()
