"""Running the real command, as a user would."""

import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest


class Command:
    def __init__(self, folder, arguments, environment=None, **options):
        self.log = folder / f"log-{time.monotonic_ns()}.txt"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "flatsharp", *map(str, arguments)],
                cwd=folder,
                env=os.environ | (environment or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )

    @property
    def output(self):
        return self.log.read_text()

    def finish(self):
        return self.process.wait(timeout=1200)

    def descendants(self, word=""):
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [child] * (word in " ".join(child.cmdline()))
        return found

    def until(self, condition):
        deadline = time.monotonic() + 600
        while not (result := condition()):
            assert self.process.poll() is None, self.output
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return result

    @staticmethod
    def all_end(processes):
        def alive(process):
            with suppress(psutil.Error):
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            return False

        deadline = time.monotonic() + 120
        while any(map(alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.05)
        return not any(map(alive, processes))


@pytest.fixture(scope="module")
def command():
    started = []

    def start(*arguments, **options):
        started.append(Command(*arguments, **options))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.wait()
