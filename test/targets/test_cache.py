"""The disk cache of compiled code."""

import errno
import os

import pytest

from anyshape.targets import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHAPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_makes_each_key_once():
    assert cache.cached(["a", "b"], lambda: b"first") == b"first"
    assert cache.cached(["a", "b"], lambda: b"second") == b"first"
    assert cache.lookup(["ab"]) is None


def test_can_be_switched_off(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYSHAPE_CACHE", "off")
    monkeypatch.chdir(tmp_path)
    cache.store(["a"], b"data")
    assert cache.lookup(["a"]) is None
    assert not files(tmp_path)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_replaces_a_corrupt_entry(folder, damage):
    cache.store(["a"], b"data")
    (path,) = files(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached(["a"], lambda: b"again") == cache.lookup(["a"]) == b"again"


def test_survives_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert cache.cached(["a"], lambda: b"data") == b"data"


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert cache.cached(["a"], lambda: b"data") == b"data"
    assert not files(folder)


def test_stays_bounded_and_spares_other_files(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 400_000)
    (other := folder / "0" / "notes.txt").parent.mkdir(parents=True)
    other.write_text("not an entry")
    for i in range(200):
        cache.store([str(i)], bytes(5000))
    assert 200_000 < sum(path.stat().st_size for path in files(folder)) <= 400_000
    assert other.exists()
