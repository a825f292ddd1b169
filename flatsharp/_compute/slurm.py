"""Run jobs on a Slurm cluster, as job arrays.

There is no ledger to go stale: `squeue` says what is queued, and the store says what is done. Each
array has a folder `<store>/slurm/<its job name>/`, with its logs and the run id of each task.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import submitit
from filelock import FileLock
from submitit.core.utils import FailedJobError

from flatsharp._compute.jobs import Job, perform
from flatsharp._compute.local import JobError
from flatsharp._compute.store import Store
from flatsharp._compute.worker import ENVIRONMENT, configure_torch
from flatsharp.files import write_atomically
from flatsharp.training import RunSpec

if TYPE_CHECKING:
    from flatsharp.study.profile import Slurm

MAX_IDLE_TRIES = 3
MAX_SECONDS_BETWEEN_POLLS = 30
RUN_IDS = "runs.txt"


class SlurmError(JobError):
    """A command of Slurm's failed."""


@dataclass(frozen=True)
class _Task:
    folder: Path
    array: str
    index: int
    id: str

    @property
    def log(self) -> Path:
        return self.folder / f"{self.id}_0_log.out"


@dataclass
class _Ticket:
    job: Job
    task: _Task | None = None
    mark: object = None  # how far the run had come when `task` was first seen
    idle_tries: int = 0


class SlurmExecutor:
    """Queues `jobs` when it is entered; `wait` blocks for some, and retries what was cut off."""

    def __init__(
        self, jobs: Sequence[Job], store: Store, checkpoint_seconds: float, settings: "Slurm"
    ) -> None:
        for program in ("sbatch", "squeue", "scontrol", "srun"):
            if not shutil.which(program):
                raise ValueError(
                    f"{program} not found: use --slurm on a cluster's login node, or leave it out"
                )
        if found := re.search(r"[%\\\r\n]", str(store.root)):  # no quoting hides these from sbatch
            raise ValueError(f"Slurm cannot take {found[0]!r} in a path; give another --store")
        self._store, self._checkpoint_seconds, self._settings = store, checkpoint_seconds, settings
        self._folder = store.root / "slurm"
        self._pending = {job.spec: _Ticket(job) for job in jobs}
        self._total, self._start, self._status = len(jobs), time.monotonic(), ""

    def __enter__(self) -> Self:
        try:
            if self._pending:
                self._store.create()
                self._poll(first=True)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        if arrays := self._arrays():
            self.say(f"Queued work goes on. To cancel it: scancel {' '.join(arrays)}")
        elif self._status and sys.stderr.isatty():
            _write("\n")

    def say(self, text: str) -> None:
        _write(f"\r\x1b[K{text}\n" if sys.stderr.isatty() else f"{text}\n")

    def wait(self, specs: Iterable[RunSpec]) -> None:
        needed = set(specs)
        while any(needed & ticket.job.specs for ticket in self._pending.values()):
            time.sleep(min(1 + (time.monotonic() - self._start) / 60, MAX_SECONDS_BETWEEN_POLLS))
            self._poll()

    def _poll(self, first: bool = False) -> None:
        # Under the lock, another command cannot submit between the look and the submission.
        self._folder.mkdir(exist_ok=True)
        with FileLock(self._folder / "submit.lock"):
            try:
                queue = self._queue()
            except SlurmError as error:
                if first:
                    raise
                self._pending = {
                    spec: t for spec, t in self._pending.items() if t.job.missing(self._store)
                }
                self._show(f"still waiting, though {error}")
                return
            for ticket in list(self._pending.values()):
                self._update(ticket, queue.get(ticket.job.spec.run_id, {}))
            unsent = [ticket for ticket in self._pending.values() if not ticket.task]
            queued = len(self._pending) - len(unsent)
            if first and queued:
                self.say(f"attached to {queued} task(s) already in Slurm's queue")
            # Slurm limits each array by itself. To keep to the limit overall, new work that does
            # not fit goes behind the queued arrays, and a retry waits here for a free place.
            room = max(self._settings.concurrency - queued, 0)
            if sending := unsent if first else unsent[:room]:
                self._submit(sending, after=self._arrays() if len(sending) > room else [])
        states = [state for tasks in queue.values() for state in tasks.values()]
        running = states.count("RUNNING")
        why = f" ({states[0]})" if states and not running and states[0] != "None" else ""
        self._show(f"{running} running, {len(self._pending) - running} waiting{why}")

    def _queue(self) -> dict[str, dict[_Task, str]]:
        """The tasks in Slurm's queue for each pending run, each with its state or why it waits."""
        options = ["--noheader", "--all", "--array", f"--user={os.getuid()}"]
        lines = _ask("squeue", *options, "--format=%i|%F|%K|%T|%r|%j")
        pending = {spec.run_id for spec in self._pending}
        run_ids: dict[str, list[str]] = {}
        queue: dict[str, dict[_Task, str]] = {}
        ours = r"^([\d_]+)\|(\d+)\|(.*?)\|(\w+)\|(.*)\|(flatsharp-[\w-]+)$"
        for id_, array, index, state, reason, name in re.findall(ours, lines, re.MULTILINE):
            if name not in run_ids:
                path = self._folder / name / RUN_IDS  # absent if the array is another store's
                run_ids[name] = path.read_text().split() if path.exists() else []
            task = _Task(self._folder / name, array, int(index) if index.isdigit() else 0, id_)
            if run_ids[name] and (run_id := run_ids[name][task.index]) in pending:
                queue.setdefault(run_id, {})[task] = reason if state == "PENDING" else state
        return queue

    def _update(self, ticket: _Ticket, queued: dict[_Task, str]) -> None:
        """Settle a task that has left the queue, and follow any other of the same run."""
        if ticket.task in queued:
            return
        ended, ticket.task = ticket.task, None
        if not (missing := ticket.job.missing(self._store)):
            del self._pending[ticket.job.spec]
            return
        entry, name = self._store.entry(missing.spec.run_id), missing.spec.describe()
        saved = None
        with suppress(FileNotFoundError):
            saved = entry.checkpoint_path.stat().st_mtime_ns
        mark = (saved, entry.has_weights(), sum(len(each.probes) for each in missing.each))
        if ended:
            if (error := _error_path(ended.folder, ended.index)).exists():
                raise JobError(f"{name}: {error.read_text()}. See {ended.log}")
            ticket.idle_tries = ticket.idle_tries + 1 if mark == ticket.mark else 0
            if ticket.idle_tries == MAX_IDLE_TRIES:
                raise JobError(
                    f"{name}: {MAX_IDLE_TRIES} tries in a row saved nothing; if time or memory ran "
                    f"out, raise slurm.minutes or slurm.memory_gb. See {ended.log}"
                )
            self.say(f"task {ended.id} ended before {name} was done; going on from what it saved")
        ticket.task, ticket.mark = next(iter(queued), None), mark

    def _submit(self, tickets: list[_Ticket], after: list[str]) -> None:
        size = largest_array(_ask("scontrol", "show", "config"))
        for start in range(0, len(tickets), size):
            part = tickets[start : start + size]
            name = f"flatsharp-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
            folder, root = self._folder / name, self._store.root
            run_ids = "".join(f"{ticket.job.spec.run_id}\n" for ticket in part)
            write_atomically(folder / RUN_IDS, run_ids.encode())
            executor = submitit.SlurmExecutor(folder, python=f"{shlex.quote(sys.executable)} -P")
            executor.update_parameters(job_name=name, **_parameters(self._settings, after))
            calls = [
                (ticket.job.to_json(), root, self._checkpoint_seconds, _error_path(folder, index))
                for index, ticket in enumerate(part)
            ]
            try:
                # submitit prints sbatch's complaint as well as raising it.
                with redirect_stderr(StringIO()):
                    sent = executor.map_array(_work, *zip(*calls, strict=True))
            except FailedJobError as error:
                raise SlurmError(
                    f"Slurm refused the work; check the profile's `slurm` keys: {_one_line(error)}"
                ) from error
            array = sent[0].job_id.partition("_")[0]
            for index, ticket in enumerate(part):
                ticket.task = _Task(folder, array, index, sent[index].job_id)
            self.say(f"submitted {len(part)} task(s) as Slurm job {array}; logs in {folder}")
            after = [array]

    def _arrays(self) -> list[str]:
        return sorted({t.task.array for t in self._pending.values() if t.task}, key=int)

    def _show(self, detail: str) -> None:
        status = f"{self._total - len(self._pending)}/{self._total} runs, {detail}"
        if sys.stderr.isatty():
            _write(f"\r\x1b[K{status[: shutil.get_terminal_size().columns - 1]}")
        elif status != self._status:
            _write(f"{status}\n")
        self._status = status


def largest_array(configuration: str) -> int:
    """The most tasks in one array, from the text of `scontrol show config`."""
    limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", configuration)
    return max(min(map(int, limits), default=1001), 1)  # 0 forbids arrays: send plain jobs


def _parameters(settings: "Slurm", after: list[str]) -> dict[str, Any]:
    return {
        **settings.model_dump(include={"partition", "account", "qos", "constraint"}),
        "time": settings.minutes,
        "cpus_per_task": settings.cpus,
        "gres": f"gpu:{settings.gpus}" if settings.gpus else None,
        "mem": f"{settings.memory_gb}G" if settings.memory_gb else None,
        "array_parallelism": settings.concurrency,
        "dependency": ":".join(["afterany", *after]) if after else None,
        "setup": [f"export {key}={shlex.quote(value)}" for key, value in ENVIRONMENT.items()],
        "additional_parameters": {"requeue": True},
        "stderr_to_stdout": True,
        "use_srun": False,  # with no job step, submitit's early warning of a timeout reaches nobody
        "wckey": None,
    }


def _work(job: dict[str, Any], store: Path, checkpoint_seconds: float, error_path: Path) -> None:
    """What a task does, on its node."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit would sit out a cancellation
    try:
        configure_torch()
        perform(Job.from_json(job), Store(store), checkpoint_seconds)
    except Exception as error:
        write_atomically(error_path, (_one_line(error) or type(error).__name__).encode())
        raise


def _error_path(folder: Path, index: int) -> Path:
    return folder / f"error_{index}.txt"


def _ask(*command: str) -> str:
    # A user's SQUEUE_PARTITION or SQUEUE_STATES would hide tasks.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=environment
    )
    if done.returncode:
        raise SlurmError(f"{command[0]} failed: {_one_line(done.stderr)}")
    return done.stdout


def _one_line(text: object) -> str:
    return "; ".join(filter(None, str(text).splitlines()))


def _write(text: str) -> None:
    with suppress(OSError):  # a closed terminal must not stop the work
        print(text, end="", file=sys.stderr, flush=True)
