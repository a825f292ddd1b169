"""Run jobs on this machine, on one worker process for each core or GPU."""

import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from tqdm import tqdm

from flatsharp._compute.devices import gpus, in_words, usable_cores
from flatsharp._compute.jobs import Job
from flatsharp._compute.store import Store
from flatsharp._compute.trial import fetch_inputs
from flatsharp._compute.worker import ENVIRONMENT, threads
from flatsharp.training import RunSpec

MAX_DEATHS = 3
BAR = "{desc}: {n:.1f}/{total} runs |{bar:24}| {elapsed} so far, {remaining} left"


class JobError(RuntimeError):
    """A job could not be done. All that was finished is in the store."""


@dataclass
class _Ticket:
    job: Job
    fields: dict[str, Any]
    wait: bool = False  # a run that another command holds is first put off, then waited for
    deaths: int = 0
    done: float = 0  # how many of its runs


class LocalExecutor:
    """Works through `jobs` in the background while it is entered; `wait` blocks for some."""

    def __init__(
        self, jobs: Sequence[Job], store: Store, checkpoint_seconds: float, workers: int | None
    ) -> None:
        self._store, self._checkpoint_seconds = store, checkpoint_seconds
        self._queue = deque(_Ticket(job, job.to_json()) for job in jobs)
        self._pending = {spec for job in jobs for spec in job.specs}
        self._gpus = gpus() if jobs else []
        usual = len(self._gpus) or max(1, usable_cores() // threads())
        self._workers = min(workers or usual, len(jobs))
        fetch_inputs(jobs, store)
        # What a kernel writes to the process's own standard error shows in the terminal too.
        self._bar = tqdm(
            desc=f"on {in_words(self._gpus[: self._workers])}, {self._workers} worker(s)",
            total=len({spec.run_id for spec in self._pending}),
            file=sys.__stderr__,
            bar_format=BAR,
            mininterval=1 if os.isatty(2) else 15,
            miniters=0,
            smoothing=0,
            disable=not jobs,
        )
        self._changed = threading.Condition()
        self._processes: list[subprocess.Popen[str]] = []
        self._error: Exception | None = None
        self._stopped = False

    def __enter__(self) -> Self:
        for slot in range(self._workers):
            threading.Thread(target=self._serve, args=(slot,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._stopped = True
        for process in self._processes:
            _end(process)
        self._bar.close()

    def say(self, text: str) -> None:
        tqdm.write(text, file=sys.__stderr__)

    def wait(self, specs: Iterable[RunSpec]) -> None:
        needed = set(specs)
        with self._changed:
            while needed & self._pending:
                if self._error:
                    raise self._error
                self._changed.wait(1)

    def _serve(self, slot: int) -> None:
        process = None
        try:
            while True:
                with self._changed:
                    if self._stopped or self._error or not self._queue:
                        return
                    ticket = self._queue.popleft()
                    if process is None or process.poll() is not None:
                        process = self._start(slot)
                self._settle(ticket, self._converse(process, ticket))
        except Exception as error:
            self._error = error
        finally:
            if process:
                _end(process)

    def _start(self, slot: int) -> "subprocess.Popen[str]":
        environment = os.environ | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "-1"}
        if count := len(self._gpus):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            names = visible.split(",") if visible else [str(index) for index in range(count)]
            environment["CUDA_VISIBLE_DEVICES"] = names[slot % count]
        command = [sys.executable, "-P", "-m", "flatsharp._compute.worker"]
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
        self._processes.append(process)
        return process

    def _converse(self, process: "subprocess.Popen[str]", ticket: _Ticket) -> dict[str, Any]:
        """Hand over a job, and return the worker's last word on it."""
        assert process.stdin and process.stdout
        request = {
            "job": ticket.fields,
            "store": str(self._store.root),
            "checkpoint_seconds": self._checkpoint_seconds,
            "wait": ticket.wait,
        }
        with suppress(OSError):  # the worker has died; Windows does not call that a broken pipe
            print(json.dumps(request), file=process.stdin, flush=True)
        for line in process.stdout:
            reply = json.loads(line)
            if "end" in reply:
                return reply
            if "notice" in reply:
                self.say(reply["notice"])
            else:
                self._advance(ticket, reply["progress"])
        return {"end": "died", "status": process.wait()}

    def _advance(self, ticket: _Ticket, share: float) -> None:
        with self._changed:
            done = share * len(ticket.job.each)
            self._bar.update(min(done - ticket.done, self._bar.total - self._bar.n))
            ticket.done = done

    def _settle(self, ticket: _Ticket, reply: dict[str, Any]) -> None:
        name = ticket.job.spec.describe()
        with self._changed:
            if reply["end"] == "done":
                self._pending -= ticket.job.specs
                self._advance(ticket, 1)
                self._changed.notify_all()
            elif reply["end"] == "busy":
                ticket.wait = True
                self._queue.append(ticket)
            elif reply["end"] == "failed":
                raise JobError(f"{name}: {reply['error']}. Finished work is kept in the store.")
            elif not self._stopped:
                ticket.deaths += 1
                death = f"a worker died on {name} (exit status {reply['status']})"
                if ticket.deaths == MAX_DEATHS:
                    raise JobError(f"{death}, {MAX_DEATHS} times; if memory ran out, lower --jobs")
                self.say(f"{death}; going on from its last checkpoint")
                self._queue.appendleft(ticket)


def _end(process: "subprocess.Popen[str]") -> None:
    process.kill()
    process.wait()
