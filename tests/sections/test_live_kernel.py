"""Notebooks as they are used in JupyterLab: cells run twice, out of order, and cut short."""

import dis
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager
from papermill.cli import _resolve_type
from papermill.translators import translate_parameters

from flatsharp.report.outputs import Origin, Paper
from flatsharp.report.pdf import build_pdf
from flatsharp.report.text import read_csv
from flatsharp.sections.catalogue import read_notebook
from flatsharp.study.profile_files import notebooks

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-cf4f24a.tar.xz"
needs_latex = pytest.mark.skipif(
    not (shutil.which("latexmk") and shutil.which("pdftotext")), reason="needs LaTeX and pdftotext"
)


class Manager(KernelManager):
    kernel_spec = KernelSpec(argv=[sys.executable, "-m", "ipykernel", "-f", "{connection_file}"])


class Kernel:
    def __init__(self, folder):
        self.manager = Manager(transport="ipc", ip=str(folder / "k"))
        environment = os.environ | {"FLATSHARP_STORE": str(folder / "runs"), "FLATSHARP_JOBS": "1"}
        self.manager.start_kernel(env=environment, cwd=folder)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(300)

    def run(self, code, cell=None, interrupt=False):
        """The error's lines as the user sees them; none if the cell ran to its end."""
        content = {"code": code, "silent": False, "stop_on_error": False, "allow_stdin": True}
        request = self.client.session.msg("execute_request", content, metadata={"cellId": cell})
        self.client.shell_channel.send(request)
        self.shown, error = [], []
        while True:
            message = self.client.get_iopub_msg(timeout=600)
            content = message["content"]
            if message["parent_header"].get("msg_id") != request["header"]["msg_id"]:
                continue
            if content.get("execution_state") == "idle":
                self.client.get_shell_msg(timeout=600)
                return error
            error = content.get("traceback", error)
            self.shown += [content["data"]] if "data" in content else []
            if interrupt and message["msg_type"] == "update_display_data":  # the progress line
                self.manager.interrupt_kernel()
                interrupt = False

    def run_all(self, *cells):
        for code in cells:
            assert not (error := self.run(code)), "\n".join(error)

    def start_over(self, folder):
        """As good as a restart, without importing torch again."""
        self.run_all(
            "%reset -f",
            f"import os; os.chdir({str(folder)!r})\n"
            "from flatsharp.sections.kernel import history_of\n"
            "history_of(get_ipython()).makers.clear()",
        )


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k")
    with tarfile.open(RELEASE) as tar:  # smoke's runs, so that nothing need be trained
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder, [m for m in tar if Path(m.name).parts[:1] == ("runs",)])
    kernel = Kernel(folder)
    yield kernel
    kernel.client.stop_channels()
    kernel.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(started, tmp_path):
    started.start_over(tmp_path)
    return started


def cells_of(name):
    sources = [c.source for c in read_notebook(notebooks()[name]).cells if c.cell_type == "code"]
    return [sources[0].replace('"quick"', '"smoke"'), *sources[1:]]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def test_old_runs_are_not_saved_under_new_seeds(kernel, tmp_path):
    parameters, opening, training, *below = cells_of("rho_sweep")
    kernel.run_all(parameters, opening, training, *below)
    assert kernel.shown[0]["text/plain"] == f"Saved in {Path('paper/smoke')}"
    assert 'href="paper/smoke/tables/rho_sweep.csv"' in kernel.shown[0]["text/html"]
    before = contents(tmp_path)

    kernel.run_all(parameters + "\nseeds = '10,11'", opening)
    (line,) = kernel.run(training, interrupt=True)
    assert "are kept" in line and "run this cell again" in line
    (refusal,), *others = map(kernel.run, below)
    assert "these results are not of these parameters" in refusal
    assert all(others)
    assert not (tmp_path / "paper/smoke-seeds-10-11").exists()
    assert contents(tmp_path) == before


def test_opening_again_and_saving_loses_nothing(kernel, tmp_path):
    parameters, opening, training, *_, save = cells = cells_of("rho_sweep")
    kernel.run_all(*cells)
    before = contents(tmp_path)
    kernel.run_all(opening)
    assert "nothing is lost" in kernel.run(save)[0]
    for restart in (False, True):
        if restart:
            kernel.start_over(tmp_path)
        kernel.run_all(parameters, opening, training)
        assert "tables/rho_sweep.tex" in kernel.run(save)[0]
        assert contents(tmp_path) == before


def test_a_verdicts_cell_run_twice_gives_the_same_as_once(kernel, tmp_path):
    for name in ("toy_objectives", "rho_sweep", "findings"):
        cells = cells_of(name)
        kernel.run_all(*cells)
        before = contents(tmp_path)
        kernel.run_all(*[cell for cell in cells if "paper.claim(" in cell][::-1], cells[-1])
        assert contents(tmp_path) == before
    assert read_csv(tmp_path / "paper/smoke/claims.csv").set_index("id").cells["C5"] == 3


@pytest.mark.parametrize("name", notebooks())
def test_a_variable_that_crosses_cells_is_set_in_only_one(name):
    """Or a cell that is run again could read what it, or a later one, has made of it."""
    crossing, written = set(), []
    for source in cells_of(name):
        own = set()
        for step in dis.get_instructions(source):
            own |= {step.argval} if step.opname == "STORE_NAME" else set()
            crossing |= {step.argval} - own if step.opname == "LOAD_NAME" else set()
        written += own
    assert {variable for variable in crossing if written.count(variable) > 1} == set()


@pytest.mark.parametrize(
    ("name", "typed", "seeds", "folder"),
    [
        ("seeds", "0", (0,), "smoke-seeds-0"),
        ("seeds", "10,11", (10, 11), "smoke-seeds-10-11"),
        ("seeds", "None", (0, 1), "smoke"),
        ("out", "2024", (0, 1), "2024"),
    ],
)
def test_a_value_from_papermill_is_read_as_it_was_typed(kernel, name, typed, seeds, folder):
    parameters, opening, *_ = cells_of("rho_sweep")
    injected = translate_parameters("python3", "python", {name: _resolve_type(typed)})
    kernel.run_all(parameters, injected, opening, "study.seeds(settings), paper.folder.name")
    assert kernel.shown[0]["text/plain"] == repr((seeds, folder))


SMALL = {
    "open": "from flatsharp.sections import open_section\n"
    "study, paper = open_section('small', 'smoke', seeds, 'out')",
    "train": "specs = [study.baseline().replace(seed=s, rho=rho) for s in study.seeds()]\n"
    "runs = study.results(specs, study.probes())\npaper.runs(runs)",
    "derive": "ids = runs[['run_id']]",
    "table": "paper.table('ids', ids, '')",
    "save": "paper.save()",
}
EDITS = ["seeds = 0", "seeds = 1", "rho = 0", "rho = 0.05"]


def run_small(kernel, *steps):
    """A step that ends in ! is cut short."""
    for step in steps:
        cell = step.rstrip("!")
        code = SMALL.get(cell, cell) + "\nraise KeyboardInterrupt" * step.endswith("!")
        error = kernel.run(code, cell)
    return error


@settings(max_examples=3)
@given(st.lists(st.sampled_from([*SMALL, *EDITS, "open!", "train!", "derive!"]), min_size=3))
@example(["rho = 0.05", "train", "table"])
@example(["rho = 0.05", "train", "derive"])
@example(["derive!", "table"])
@example(["seeds = 1", "open", "train"])
@example(["seeds = 1", "open", "derive", "table"])
def test_in_any_order_the_saved_table_is_of_the_saved_runs(started, tmp_path_factory, steps):
    def check():
        runs = read_csv(folder / "out/results/small.csv")
        assert list(read_csv(folder / "out/tables/ids.csv").run_id) == list(runs.run_id)
        assert f"seeds {runs.seed.item()}." in (folder / "out/tables/ids.tex").read_text()

    started.start_over(folder := tmp_path_factory.mktemp("small"))
    assert not run_small(started, "seeds, rho = 0, 0", *SMALL)
    before = contents(folder)
    if run_small(started, *steps, "save"):
        assert contents(folder) == before
    check()
    assert not run_small(started, *SMALL)  # the remedy that every refusal gives
    check()


@pytest.mark.parametrize(
    "code",
    [
        "[paper.table(name, ids, '') for name in 'ab']",
        "def latest(): return ids\npaper.table('a', latest(), '')",
        "paper.table('a', earlier(), '')",
    ],
)
def test_old_results_are_seen_in_functions_and_after_a_reload(kernel, code):
    run_small(kernel, "seeds, rho = 0, 0", "def earlier(): return ids", "open", "train", "derive")
    assert not kernel.run(code)
    assert not kernel.run(SMALL["open"], "the same cell with another id")
    assert "`ids` came from" in kernel.run(code)[0]


def test_a_value_of_old_runs_is_not_saved_with_a_newer_one(kernel):
    run_small(kernel, "seeds, rho = 0, 0", "open", "train", "paper.value('a', len(runs))")
    refusal = run_small(kernel, "rho = 0.05", "train", "paper.value('b', len(runs))", "save")
    assert "the runs changed after the value a was made" in refusal[0]


def test_the_same_runs_again_and_a_renamed_table_are_no_cause_to_refuse(kernel, tmp_path):
    assert not run_small(kernel, "seeds, rho = 0, 0", *SMALL, "train", "save")
    run_small(kernel, "open", "train", "derive")
    assert not kernel.run("paper.table('renamed', ids, '')", "table")
    assert not run_small(kernel, "save")
    assert {path.stem for path in tmp_path.glob("out/tables/*")} == {"renamed"}


def test_an_interrupt_does_not_stop_a_save_halfway(kernel, tmp_path):
    run_small(kernel, "seeds, rho = 0, 0", "open", "train", "derive", "table")
    assert kernel.run(
        "import os, signal, unittest.mock\n"
        "once = iter([signal.SIGINT])\n"
        "with unittest.mock.patch('os.fsync', lambda _: os.kill(os.getpid(), next(once, 0))):\n"
        "    paper.save()"
    )
    kernel.run_all(
        "import threading\n"
        "[thread.join(60) for thread in threading.enumerate() if 'Pool' in thread.name]"
    )
    files = json.loads((tmp_path / "out/results/small.json").read_bytes())["files"]
    assert all((tmp_path / "out" / path).exists() for path in [*files, "runs.csv"])


def test_verdicts_are_not_saved_over_results_that_came_meanwhile(kernel, tmp_path):
    *above, save = cells_of("findings")
    kernel.run_all(*above)
    other = Paper(tmp_path / "paper/smoke", "other", Origin(""))
    other.runs(pd.DataFrame({"run_id": ["1"]}))
    other.save()
    assert "another notebook has saved" in kernel.run(save)[0]
    assert not (tmp_path / "paper/smoke/claims.csv").exists()


def test_no_finding_is_made_from_a_shortened_csv(kernel, tmp_path):
    kernel.run_all(*cells_of("conventions"))
    path = tmp_path / "paper/smoke/results/conventions.csv"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    errors = [kernel.run(cell) for cell in cells_of("findings")]
    assert "results/conventions.csv" in errors[2][-1] and errors[-1]
    assert not (tmp_path / "paper/smoke/claims.csv").exists()


PLUGIN = """
import torch
from flatsharp import register

@register.dataset("points")
def points():
    x = torch.load({!r})
    return (x, torch.arange(4) % 2), (x, torch.arange(4) % 2)

@register.model("line")
def line(input_shape, outputs, width):
    return torch.nn.Linear(2, outputs)
"""
IN_THE_KERNEL = """
import torch, unittest.mock
from flatsharp._compute.jobs import perform
from flatsharp.sections import open_section

def section(name):
    def at_once(jobs, store, *_):
        return unittest.mock.MagicMock(done=[perform(job, store, 60) for job in jobs])

    study, paper = open_section(name, "mine.yaml", None, None)
    with unittest.mock.patch("flatsharp.study.study.LocalExecutor", at_once):
        paper.runs(study.results([study.baseline()], study.probes()))
    paper.save()
"""


@needs_latex
def test_the_pdf_names_the_sections_made_from_old_data_or_an_old_plugin(kernel, tmp_path):
    def summary():
        parameters, *cells = cells_of("findings")
        kernel.run_all(parameters + "\nprofile = 'mine.yaml'", *cells)
        return (tmp_path / "paper/mine/text/summary.tex").read_text()

    (plugin := tmp_path / "parts.py").write_text(PLUGIN.format(str(tmp_path / "x.pt")))
    (tmp_path / "mine.yaml").write_text(
        "plugins: [parts.py]\ntraining: {epochs: 1}\ndatasets: {points: {models: {line: {}}}}"
    )
    kernel.run_all(IN_THE_KERNEL, "torch.save(torch.rand(4, 2), 'x.pt')")
    kernel.run_all("section('first')", "section('second')")
    kernel.run_all("torch.save(torch.rand(4, 2), 'x.pt')", "section('second')")
    summary()
    text = subprocess.check_output(["pdftotext", build_pdf(tmp_path / "paper/mine"), "-"])
    assert "older version of the data in points: first." in " ".join(text.decode().split())

    kernel.run_all("section('first')")
    assert "older version" not in summary()
    plugin.write_text(plugin.read_text().replace("outputs)", "outputs, bias=False)"))
    kernel.run_all("section('first')")
    assert "older version of the model line: second." in summary()
