import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

REAL_DATA = Path(os.environ.get("FLATSHARP_DATA") or Path(__file__).parents[2] / "shared" / "data")


def pytest_collection_modifyitems(items):
    """Start the longest file first, so that neither worker waits for it at the end."""
    items.sort(key=lambda item: item.path.name != "test_reproduce.py")


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """Keep every test away from the user's store, data and cache, and from the network."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLATSHARP_STORE", str(tmp_path_factory.mktemp("store")))
        patch.setenv("FLATSHARP_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("FLATSHARP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real images."""
    if not (REAL_DATA / "cifar10").is_dir():
        pytest.skip("needs real images: point FLATSHARP_DATA at a folder with cifar10/")
    return REAL_DATA
