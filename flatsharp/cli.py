"""The `flatsharp` command."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from flatsharp import __version__
from flatsharp.errors import show_data_warnings_once

MAX_JOBS = 1024


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    for name in ("store", "jobs", "fresh"):  # kernels and workers find these in their environment
        if value := getattr(options, name, None):
            os.environ[f"FLATSHARP_{name.upper()}"] = str(value)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            show_data_warnings_once()
            options.run(options)
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        if options.traceback:
            raise
        print(f"flatsharp: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("flatsharp: interrupted; the same command goes on from here", file=sys.stderr)
        return 130
    return 0


def _reproduce(options: argparse.Namespace) -> None:
    if options.parameters and not options.only:
        raise ValueError("-p sets a parameter of one notebook; name it with --only")
    if options.jobs is not None and not 1 <= options.jobs <= MAX_JOBS:
        raise ValueError(f"--jobs must be from 1 to {MAX_JOBS}, not {options.jobs}")
    if len(dict(options.parameters)) < len(options.parameters):
        raise ValueError("a parameter is given twice with -p; give each once")
    from flatsharp.sections.reproduce import reproduce

    given = {"profile": options.profile, "seeds": options.seeds, "out": options.out}
    given |= {name: value for name, value in options.parameters if value != "None"}
    reproduce(given, options.only, options.jobs, slurm=options.slurm, dry_run=options.dry_run)


def _paper(options: argparse.Namespace) -> None:
    from flatsharp.report.pdf import build_pdf
    from flatsharp.sections.opening import output_folder
    from flatsharp.study.profile_files import load_profile
    from flatsharp.study.seeds import parse_seeds

    seeds = None if options.seeds is None else parse_seeds(options.seeds)
    folder = output_folder(load_profile(options.profile), seeds, options.out, {})
    print(f"Wrote {build_pdf(folder)}")


def _fetch(options: argparse.Namespace) -> None:
    from flatsharp.data import fetch

    print(fetch(options.dataset))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="flatsharp",
        description="Reproduce 'A Function-Centric Perspective on Flat and Sharp Minima'.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    results = argparse.ArgumentParser(add_help=False)
    add = results.add_argument
    add(
        "--profile",
        default="quick",
        metavar="NAME_OR_FILE",
        help="smoke, quick (default), laptop, paper, or a YAML file",
    )
    add("--seeds", metavar="10,11", help="replace every experiment's seeds; never a count")
    add("--out", metavar="DIR", help="the output folder (default: paper/<profile>)")
    add("--fresh", action="store_const", const=1, help="leave the shipped records out")

    reproduce = commands.add_parser("reproduce", parents=[results], help="run the notebooks")
    reproduce.set_defaults(run=_reproduce)
    add = reproduce.add_argument
    add("--only", metavar="NOTEBOOK", help="one notebook, by its name without the number")
    add(
        "-p",
        dest="parameters",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="a setting of that notebook, in place of the profile's",
    )
    add("--store", metavar="DIR", help="the run store (default: $FLATSHARP_STORE, or runs/)")
    add("--jobs", type=int, metavar="N", help="worker processes (default: one a core or GPU)")
    add("--slurm", action="store_true", help="send the missing work to Slurm")
    add("--dry-run", action="store_true", help="list the work, with its time and disk")

    paper = commands.add_parser("paper", parents=[results], help="the PDF from saved tables")
    paper.set_defaults(run=_paper)

    fetch = commands.add_parser("fetch", help="download a data set or a corruption set")
    fetch.set_defaults(run=_fetch)
    fetch.add_argument("dataset", help="cifar10, cifar100 or tiny_imagenet; add _c for corruptions")
    return parser
