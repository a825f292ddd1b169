"""Train the paper's ResNet-18 on all of CIFAR-10, down the ladder: `make full-scale`.

This needs no profile and no notebook tools. Call it again to go on after a kill. Each rung's
records, without weights, are copied to `--out` as soon as it is measured.
"""

import argparse
import os
import shutil
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from flatsharp._compute.devices import gpus, in_words, usable_cores
from flatsharp._compute.jobs import Job, merge, perform
from flatsharp._compute.probe import Probe, View
from flatsharp._compute.store import Store
from flatsharp._compute.worker import ENVIRONMENT, configure_torch, threads
from flatsharp.data._readers.lookup import find_dataset
from flatsharp.training import Images, RunSpec, load_task

RUNGS = (0.3, 0.1, 0.03, 0.01)
CONDITIONS = ("baseline", "sam", "augment", "augment_sam")
SCALED = ("logit_scale", "loss", "fisher_rao", "relative_flatness", "uncertainty")
FROZEN = ("loss", "fisher_rao", "relative_flatness")
FULL = RunSpec(Images("cifar10", require_full=True), "resnet18", 64, 100, 256, 0.001)
TOY = RunSpec(Images("digits", train_per_class=5, test_per_class=5), "resnet18", 4, 40, 25, 0.05)


def probes(spec: RunSpec) -> tuple[Probe, ...]:
    """A rung is measured with its logits scaled to that loss, and the last epoch as it is."""
    at = View(match_loss=spec.stop_at_loss)
    found = [
        *(Probe(measure, measure, at) for measure in SCALED),
        Probe("relative_flatness", "relative_flatness_centred", at, {"centred": True}),
        Probe("accuracy", "train_accuracy"),
        Probe("accuracy", "test_accuracy", View("test")),
        Probe("ece", "ece", View("test", match_loss=spec.stop_at_loss)),
    ]
    if spec.stop_at_loss is None:
        found.append(Probe("sam_sharpness_linear", "sam_sharpness_linear"))
    if spec.augment:  # what it minimises, and what the paper measures
        found += [p.variant("frozen", augmentation="frozen") for p in found if p.column in FROZEN]
    return tuple(found)


def job_of(base: RunSpec, condition: str, precision: str, to_the_end: bool) -> Job:
    """The condition's ladder, which with `to_the_end` goes on for all the epochs."""
    spec = base.replace(
        augment="augment" in condition,
        rho=0.05 * ("sam" in condition),
        sam_batch_norm="both_passes",
        precision=precision,
        loss_checks=1,
        name=condition,
    )
    specs = [spec.replace(stop_at_loss=stop) for stop in ([*RUNGS, None] if to_the_end else RUNGS)]
    (job,) = merge(Job(spec, probes(spec)) for spec in specs)
    return job


def set_aside_unless_resumable(job: Job, store: Store) -> None:
    """A training that must start over takes its earlier rungs with it, so that all are of one."""
    lacking = job.missing(store)
    entries = [store.entry(each.spec.run_id) for each in lacking.each] if lacking else []
    untrained = [entry for entry in entries if not entry.has_weights()]
    if not untrained or untrained[-1].checkpoint_path.exists():
        return
    aside = store.root / "damaged" / f"started-over-{uuid.uuid4().hex[:8]}"
    for spec in job.specs:
        if (folder := store.entry(spec.run_id).folder).exists():
            aside.mkdir(parents=True, exist_ok=True)
            folder.rename(aside / folder.name)
    if aside.exists():
        print(f"{job.spec.describe()} has no checkpoint, and starts over; its rungs are in {aside}")


def export(job: Job, store: Store, out: Store) -> None:
    """Once the store has a rung of this training, `out` has its rungs and those of no other."""
    done = [each.spec for each in job.each if not each.missing(store)]
    for spec in job.specs if done else ():
        source, target = store.entry(spec.run_id), out.entry(spec.run_id)
        if (
            spec in done
            and target.record() == source.record()
            and _measures(target.folder) == _measures(source.folder)
        ):
            continue
        shutil.rmtree(target.folder, ignore_errors=True)
        if spec in done:
            out.create()
            ignore = shutil.ignore_patterns("*.safetensors", "*.sha256", ".*")
            shutil.copytree(source.folder, target.folder, ignore=ignore)
            print(f"{spec.describe()}, rung {spec.stop_at_loss}: in {target.folder}", flush=True)


def _measures(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("measures/*.json")}


def run(job: Job, store: Store, out: Store, checkpoint_seconds: float) -> None:
    shown = None

    def on_progress(share: float) -> None:
        nonlocal shown
        if (epoch := int(share * job.spec.epochs + 1e-9)) != shown:
            shown = epoch
            print(time.strftime("%T"), f"{job.spec.describe()}, epoch {epoch}", flush=True)
            export(job, store, out)

    set_aside_unless_resumable(job, store)
    perform(job, store, checkpoint_seconds, on_progress)
    export(job, store, out)


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.full_scale", description=__doc__)
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS[:2])
    parser.add_argument("--precision", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--to-the-end", action="store_true", help="go on to the 100 epochs")
    parser.add_argument("--toy", action="store_true", help="a tiny network on digits, as a trial")
    parser.add_argument("--store", type=Path, default="runs/full_scale", help="for the weights")
    parser.add_argument("--out", type=Path, help="for the records; by default, <store>/records")
    parser.add_argument("--checkpoint-seconds", type=float, default=60)
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    os.environ.setdefault("FLATSHARP_THREADS", str(usable_cores()))
    os.environ.setdefault("FLATSHARP_CACHE", str(options.store / "cache"))
    base = TOY if options.toy else FULL
    try:
        store, out = Store(options.store), Store(options.out or options.store / "records")
        if out.root.resolve() == store.root.resolve():
            raise ValueError("--out is the store itself; give another folder")
        if not (options.toy or find_dataset("cifar10")):
            raise ValueError("CIFAR-10 is not on disk; point FLATSHARP_DATA at its folder")
        load_task(base.data)  # refuses a sample
        print(f"on {in_words(gpus(use=True)[:1])}, with {threads()} thread(s)", flush=True)
        configure_torch()
        for condition in options.conditions:
            job = job_of(base, condition, options.precision, options.to_the_end)
            run(job, store, out, options.checkpoint_seconds)
    except (ValueError, OSError) as error:
        print(f"full_scale: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    if not ENVIRONMENT.items() <= os.environ.items():  # libraries read these only at the start
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | ENVIRONMENT)
    sys.exit(main())
