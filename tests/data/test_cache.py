import os
import subprocess
import sys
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
        sample(train=count).parquet(root / "cifar10")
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


def test_an_unwritable_cache_is_named(build, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLATSHARP_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(OSError, match="file/cache"):
        cache.cached("slot", "stamp", build)


def test_data_on_disk_is_read_without_pooch_or_pydantic(root, sample, put, tmp_path):
    sample().parquet(root / "cifar10")
    put(root / "a.txt", b"")
    code = (
        "import sys; sys.modules.update(pooch=None, pydantic=None, platformdirs=None); "
        "from flatsharp.data import *; corruption_set(load_images('cifar10')); "
        "data_file('a.txt', '', 'md5:d41d8cd98f00b204e9800998ecf8427e')"
    )
    environment = os.environ | {"FLATSHARP_CACHE": "", "XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert len(list(tmp_path.glob("flatsharp/decoded/*.safetensors"))) == 2
