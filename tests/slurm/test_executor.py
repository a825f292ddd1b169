"""The executor's decisions, against a stand-in for Slurm's commands whose queue is a text file."""

import os
import time

import pytest

from flatsharp._compute import slurm
from flatsharp._compute.jobs import Job, perform
from flatsharp._compute.local import JobError
from flatsharp._compute.slurm import MAX_IDLE_TRIES, SlurmExecutor, largest_array
from flatsharp._compute.store import Store
from flatsharp._compute.worker import ENVIRONMENT
from flatsharp.study.profile import Slurm
from flatsharp.training import Circles, RunSpec

SPECS = [RunSpec(Circles(0.5), "mlp", 4, 2, 50, 0.1, seed=seed) for seed in range(5)]
PROGRAMS = {
    "srun": "",
    "scontrol": "echo 'MaxArraySize            = 3'",
    "squeue": """
        [ -e down ] && echo 'Socket timed out' >&2 && exit 1
        [ "$SQUEUE_STATES" ] || cat queue
    """,
    "sbatch": r"""
        id=$(($(ls scripts | wc -l) + 1))
        cp "$1" scripts/$id
        name=$(sed -n 's/#SBATCH --job-name=//p' "$1")
        last=$(sed -n 's/#SBATCH --array=0-\([0-9]*\).*/\1/p' "$1")
        [ "$last" ] || echo "$id|$id|N/A|PENDING|Priority|$name" >>queue
        for i in $(seq 0 "${last:--1}"); do echo "${id}_$i|$id|$i|RUNNING|None|$name" >>queue; done
        echo Submitted batch job $id
    """,
}


class Cluster:
    def __init__(self, folder, monkeypatch):
        self.folder, self.store, self._patch = folder, Store(folder / "the store"), monkeypatch
        (folder / "scripts").mkdir()
        (folder / "queue").touch()
        for name, text in PROGRAMS.items():
            (folder / name).write_text(f'#!/bin/sh\ncd "$(dirname "$0")"\n{text}\n')
            (folder / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def executor(self, specs, store=None, **settings):
        return SlurmExecutor(list(map(Job, specs)), store or self.store, 60, Slurm(**settings))

    def scripts(self):
        return [path.read_text() for path in sorted((self.folder / "scripts").iterdir())]

    def drop(self, count=None):
        """Take the first tasks off the queue; by default, all."""
        lines = (self.folder / "queue").read_text().splitlines(keepends=True)
        (self.folder / "queue").write_text("".join(lines[count:] if count else []))

    def finish(self, specs):
        for spec in specs:
            perform(Job(spec), self.store, 60)
        self.drop(len(specs))

    def between_polls(self, *events):
        """Let one event happen in place of each of the executor's pauses."""
        remaining = iter(events)

        class Clock:
            monotonic, strftime = time.monotonic, time.strftime

            def sleep(seconds):
                next(remaining)()

        self._patch.setattr(slurm, "time", Clock)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return Cluster(tmp_path, monkeypatch)


def test_the_profile_reaches_the_script(cluster):
    words = {"partition": "gpu", "account": "lab", "qos": "long", "constraint": "a100|h100"}
    with cluster.executor(
        SPECS[:3], **words, gpus=1, cpus=4, memory_gb=8, minutes=90, concurrency=2
    ):
        lines = set(cluster.scripts()[0].splitlines())
    flags = "partition=gpu account=lab qos=long constraint='a100|h100' gres=gpu:1 cpus-per-task=4"
    flags += " mem=8G time=90 array=0-2%2 requeue"
    assert {f"#SBATCH --{flag}" for flag in flags.split()} <= lines
    assert {f"export {key}={value}" for key, value in ENVIRONMENT.items()} <= lines


def test_split_arrays_follow_each_other_and_leaving_says_how_to_cancel(cluster, capsys):
    with cluster.executor(SPECS):
        first, second = cluster.scripts()
    assert "--array=0-2%" in first and "--dependency" not in first
    assert "--array=0-1%" in second and "--dependency=afterany:1\n" in second
    assert "scancel 1 2\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("configuration", "size"),
    [
        ("MaxArraySize            = 40000\nMaxJobCount = 9", 40000),
        ("MaxArraySize = 40000\nSchedulerParameters = defer,max_array_tasks=500", 500),
        ("MaxArraySize = 0", 1),
        ("", 1001),
    ],
)
def test_largest_array(configuration, size):
    assert largest_array(configuration) == size


def test_a_second_call_submits_only_what_is_not_queued(cluster, monkeypatch):
    monkeypatch.setenv("SQUEUE_STATES", "SUSPENDED")
    with cluster.executor(SPECS[:3]), cluster.executor(SPECS):
        _, second = cluster.scripts()
    assert "--array=0-1%" in second


def test_another_stores_tasks_are_not_attached_to(cluster, tmp_path):
    with cluster.executor(SPECS[:1]), cluster.executor(SPECS[:1], Store(tmp_path / "other")):
        assert len(cluster.scripts()) == 2


def test_a_failing_squeue_is_not_an_empty_queue(cluster, capsys):
    down = cluster.folder / "down"
    cluster.between_polls(*[down.touch] * 5, down.unlink, lambda: cluster.finish(SPECS[:1]))
    with cluster.executor(SPECS[:1]) as executor:
        executor.wait(SPECS[:1])
    assert len(cluster.scripts()) == 1
    said = capsys.readouterr().err
    assert said.count("Socket timed out") == 1 and "scancel" not in said


def test_nothing_is_submitted_unless_the_queue_can_be_seen(cluster):
    (cluster.folder / "down").touch()
    with pytest.raises(JobError, match="squeue failed: Socket timed out"), cluster.executor(SPECS):
        pass
    assert not cluster.scripts()


def test_tries_that_save_nothing_are_bounded(cluster):
    cluster.between_polls(*[cluster.drop] * MAX_IDLE_TRIES)
    message = rf"saved nothing.*/{MAX_IDLE_TRIES}_0_log.out"
    with pytest.raises(JobError, match=message), cluster.executor(SPECS[:1]) as executor:
        executor.wait(SPECS[:1])
    assert len(cluster.scripts()) == MAX_IDLE_TRIES


def test_tries_that_save_a_checkpoint_are_not(cluster):
    checkpoint = cluster.store.entry(SPECS[0].run_id).checkpoint_path
    checkpoint.parent.mkdir(parents=True)

    def time_out():
        checkpoint.touch()
        os.utime(checkpoint, (0, len(cluster.scripts())))
        cluster.drop()

    cluster.between_polls(*[time_out] * (MAX_IDLE_TRIES + 1), lambda: cluster.finish(SPECS[:1]))
    with cluster.executor(SPECS[:1]) as executor:
        executor.wait(SPECS[:1])
    assert len(cluster.scripts()) == MAX_IDLE_TRIES + 2


def test_a_retry_waits_for_a_free_place(cluster):
    counts = []

    def finish(spec):
        counts.append(len(cluster.scripts()))
        cluster.finish([spec])

    order = [SPECS[1], SPECS[2], SPECS[0]]
    cluster.between_polls(lambda: cluster.drop(1), *(lambda s=s: finish(s) for s in order))
    with cluster.executor(SPECS[:3], concurrency=2) as executor:
        executor.wait(SPECS[:3])
    assert counts == [1, 2, 2]


def test_without_slurm_the_error_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match=r"sbatch not found.*login node"):
        SlurmExecutor([], Store(tmp_path), 60, Slurm())


@pytest.mark.parametrize("name", ["100%j", "back\\slash", "two\nlines"])
def test_a_path_that_sbatch_would_misread_is_refused(cluster, tmp_path, name):
    with pytest.raises(ValueError, match="another --store"):
        cluster.executor(SPECS, Store(tmp_path / name))
