"""The cache of measurements: its keys, its size limit, and what it does with damage."""

import dataclasses
import errno
import os
import shutil
import sys

import numpy as np
import pytest

from export_model import InputError, optimize
from export_model.folder.caches import Cache, content_key, shares_disk_with_cache
from export_model.report.notes import collecting_notes

ENTRY = {"a/b": np.arange(25_000, dtype="f"), "names": np.array(True)}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("EXPORT_MODEL_CACHE_GB", "0.00035")


def test_any_difference_gives_another_key():
    point, x = dataclasses.make_dataclass("Point", ["x"]), np.zeros(4000, "f")
    changed = x.copy()
    changed[2000] = 1  # `repr` would leave it out
    parts = [
        x,
        changed,
        x.view("i"),
        x.reshape(2, -1),
        {"x": x},
        {"y": x},
        point(x),
        point(changed),
    ]
    parts += [["ab", "c"], ["a", "bc"], [["a"], "b"], [["a", "b"]], 1, "1", None, x[:0]]
    assert len(set(map(content_key, parts))) == len(parts)
    assert content_key(point(x), {"b", "a"}) == content_key(point(x.copy()), {"a", "b"})


def test_the_entry_used_longest_ago_makes_room():
    cache = Cache()
    for age, key in enumerate("abc"):
        cache.write(key, ENTRY)
        os.utime(cache.folder / key, (age, age))
    np.testing.assert_equal(Cache().read("a"), ENTRY)
    cache.write("d", ENTRY)
    assert sorted(path.name for path in cache.folder.iterdir()) == ["a", "c", "d"]
    assert sys.platform == "win32" or not cache.folder.stat().st_mode & 0o077


def test_an_entry_that_cannot_fit_is_noted_and_removes_nothing():
    Cache().write("small", ENTRY)
    with collecting_notes() as notes:
        Cache().write("large", {"x": np.zeros(400_000, "B")})
    assert "EXPORT_MODEL_CACHE_GB" in notes[0]
    assert Cache().read("large") is None and Cache().read("small") is not None


def test_it_leaves_the_room_that_the_export_needs(tmp_path):
    with collecting_notes():
        Cache(reserved=2 * shutil.disk_usage(tmp_path).free).write("a", ENTRY)
    assert Cache().read("a") is None


def test_an_export_on_another_disk_takes_none_of_its_room(tmp_path, monkeypatch):
    output, usage = tmp_path / "output", shutil.disk_usage(tmp_path)
    output.mkdir()
    assert shares_disk_with_cache(output)
    larger = usage._replace(total=2 * usage.total)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: larger if path == output else usage)
    assert not shares_disk_with_cache(output)


def test_a_cache_that_is_mounted_from_another_disk_reserves_nothing(tmp_path, monkeypatch):
    mount, usage = Cache().folder, shutil.disk_usage(tmp_path)
    mount.mkdir(parents=True)
    larger = usage._replace(total=2 * usage.total)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: larger if path == mount else usage)
    assert not shares_disk_with_cache(tmp_path)


def test_a_full_disk_is_noted_and_no_part_of_the_entry_stays(monkeypatch):
    def fill(file, *arrays, **keywords):
        file.write(b"the first part")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", fill)
    with collecting_notes() as notes:
        Cache().write("a", ENTRY)
    assert "No space left" in notes[0] and not list(Cache().folder.iterdir())


@pytest.mark.parametrize(
    "damage", [lambda x: x[:9000] + b"?" + x[9001:], lambda x: x[:-50], lambda x: b""]
)
def test_a_damaged_entry_is_a_miss(damage):
    cache = Cache()
    cache.write("a", ENTRY)
    (cache.folder / "a").write_bytes(damage((cache.folder / "a").read_bytes()))
    assert cache.read("a") is None


def test_a_disabled_cache_touches_nothing():
    Cache(is_enabled=False).write("a", ENTRY)
    assert not Cache().folder.exists()


@pytest.mark.parametrize("text", ["5GB", "-1", "nan"])
def test_a_size_that_is_no_number_is_refused(monkeypatch, tmp_path, text):
    monkeypatch.setenv("EXPORT_MODEL_CACHE_GB", text)
    with pytest.raises(InputError, match="EXPORT_MODEL_CACHE_GB"):
        Cache()
    (tmp_path / "unread.onnx").write_text("not a graph")
    with pytest.raises(InputError, match="EXPORT_MODEL_CACHE_GB"):
        optimize(tmp_path / "unread.onnx", tmp_path / "out", int8=True)
