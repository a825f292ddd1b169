import errno
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from flatsharp.data import Split, load_images
from flatsharp.data._readers import cache

SPLIT = Split(torch.arange(24).byte().view(6, 1, 2, 2), torch.tensor([0, 1, 2, 0, 1, 2]))


@pytest.fixture
def build():
    return Mock(return_value=(SPLIT, ["a", "b", "c"]))


def entries():
    return [
        file
        for file in cache.cache_folder().rglob("*")
        if file.is_file() and file.suffix != ".lock"
    ]


def test_a_second_load_decodes_nothing(root, sample, monkeypatch):
    sample().packed(root)
    first = load_images("cifar10")
    digest = first.train.subset(2).digest
    monkeypatch.setattr("flatsharp.data.load.decode", None)
    load_images("cifar10").train.images.zero_()  # a caller's changes stay its own
    assert load_images("cifar10", train_per_class=2).train.digest == digest


def test_changed_files_replace_their_entry(root, sample):
    for count in (2, 3):
        sample(train=count).parquet(root)
        assert len(load_images("cifar10").train) == 10 * count
    assert len(entries()) == 2


def test_no_damage_to_an_entry_changes_what_is_read(build):
    cache.cached("slot", "stamp", build)
    [file] = entries()
    whole = file.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for content in (b"", whole[:-1], whole.replace(b"I64", b"F64", 1), *flipped):
        file.write_bytes(content)
        split, notes = cache.cached("slot", "stamp", build)
        assert (split.digest, notes) == (SPLIT.digest, ["a", "b", "c"])
    build.reset_mock()
    cache.cached("slot", "stamp", build)
    build.assert_not_called()


def test_callers_at_the_same_time_build_once(build):
    start = threading.Barrier(4)

    def call(_):
        start.wait()
        return cache.cached("slot", "stamp", build)[0].digest

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(call, range(4))) == {SPLIT.digest}
    build.assert_called_once()


def test_an_unwritable_cache_is_skipped(build, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLATSHARP_CACHE", str(tmp_path / "file" / "cache"))
    assert cache.cached("slot", "stamp", build)[0].digest == SPLIT.digest


def test_a_full_disk_leaves_nothing_behind(build, monkeypatch):
    monkeypatch.setattr("os.fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    assert cache.cached("slot", "stamp", build)[0].digest == SPLIT.digest
    assert entries() == []


def test_what_a_killed_writer_left_is_removed(build):
    cache.cached("slot", "stamp", build)
    [file] = entries()
    file.rename(file.with_name(f".{file.name}.0123abcd.partial"))
    cache.cached("slot", "stamp", build)
    assert entries() == [file]
