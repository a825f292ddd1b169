"""Release cf4f24a, whose store must open and whose runs must keep their bits.

The fixture holds the release's package, notebooks, profiles and manual, and what its
`flatsharp reproduce --profile smoke` wrote: the store without weights, and the CSV files.
Never rewrite it: if a test here fails, a user's store has broken.
"""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        tar.extractall(folder)
    return folder


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    archive = PROJECT / "tests" / "fixtures" / "release-cf4f24a.tar.xz"
    return unpack(archive, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def both_versions(release):
    """What a script prints under the release, and under today's package."""

    def run(script):
        command = [sys.executable, "-P", "-c", script]
        return [
            subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root)}, text=True)
            for root in (release, PROJECT)
        ]

    return run
