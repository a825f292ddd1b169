"""Build the manuscript from an output folder's saved tables, figures and values."""

import os
import re
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

from flatsharp.files import write_atomically
from flatsharp.locations import SHIPPED
from flatsharp.report.names import label
from flatsharp.report.prose import fill
from flatsharp.report.saved import digest_of_results, manifests, saved_values
from flatsharp.report.text import latex

CYRILLIC_PACKAGES = "texlive-lang-cyrillic cm-super-minimal"
HOW_TO_GET_LATEX = (
    "the PDF needs LaTeX: install latexmk and TeX Live (on Debian: apt-get install latexmk "
    "texlive-latex-recommended texlive-fonts-recommended lmodern; for Cyrillic, also "
    f"{CYRILLIC_PACKAGES})"
)


class NoLatexError(ValueError):
    pass


def build_pdf(folder: Path) -> Path:
    """Write `paper.pdf` in `folder`. LaTeX works in a scratch copy, so any path will do."""
    parts = manifests(folder)
    if not parts:
        raise ValueError(f"{folder} holds no saved results; run `flatsharp reproduce` first")
    for part in parts.values():
        if "read" in part and part["read"] != digest_of_results(folder, without=part["notebook"]):
            raise ValueError(
                f"the verdicts in {folder} are older than its results; run `flatsharp reproduce "
                "--only findings` with the same profile, which trains nothing"
            )
    files = {path for part in parts.values() for path in part["files"]}
    source = (SHIPPED / "paper" / "manuscript.tex").read_text("utf-8")
    placed = re.findall(r"\\results\{(\w+)\}", source)
    source = fill(source, saved_values(folder), files)
    alone = {f"{path}.tex" for path in re.findall(r"\\place(?:here)?\{(.+?)\}", source)}
    if not (shutil.which("latexmk") and shutil.which("pdflatex")):
        raise NoLatexError(HOW_TO_GET_LATEX)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "paper.tex").write_text(source, "utf-8")
        for kind in ("tables", "figures", "text"):
            if (folder / kind).is_dir():
                shutil.copytree(folder / kind, scratch / kind)
        heading = None
        for place, paths in (item for part in parts.values() for item in part["places"].items()):
            # What the manuscript has no place for gets a section of its own.
            with (scratch / f"results-{place if place in placed else 'others'}.tex").open(
                "a", encoding="utf-8"
            ) as results:
                if place not in (*placed, heading):
                    results.write(f"\\section{{{latex(label(heading := place))}}}\n")
                results.writelines(f"\\input{{{path}}}\n" for path in paths if path not in alone)
        _list_letters(scratch)
        command = ["latexmk", "-pdf", "-no-shell-escape", "-interaction=nonstopmode"]
        done = subprocess.run(
            [*command, "-halt-on-error", "paper.tex"],
            cwd=scratch,
            env=os.environ | {"max_print_line": "1000"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        log = folder / "paper.log"
        if done.returncode:
            write_atomically(log, done.stdout + done.stderr)
            lines = done.stdout.decode(errors="replace").splitlines()
            cause = next((line[2:] for line in lines if line.startswith("! ")), "latexmk failed")
            if ".sty' not found" in cause or "not loadable" in cause:
                raise NoLatexError(f"{HOW_TO_GET_LATEX}; {cause}")
            raise ValueError(f"the PDF did not build ({cause}); see {log}")
        log.unlink(missing_ok=True)
        write_atomically(folder / "paper.pdf", (scratch / "paper.pdf").read_bytes())
    if codes := sorted(set(re.findall(rb"No letter U\+(\w+)", done.stdout))):
        letters = "".join(chr(int(code, 16)) for code in codes)
        warnings.warn(
            f"LaTeX has no letter for {letters}, so the PDF shows their code points. Use other "
            f"letters, or for Cyrillic, on Debian: apt-get install {CYRILLIC_PACKAGES}",
            stacklevel=2,
        )
    return folder / "paper.pdf"


def _list_letters(scratch: Path) -> None:
    """Tell the manuscript which characters beyond ASCII it must be ready for."""
    used = {c for path in scratch.rglob("*.tex") for c in path.read_text("utf-8", "replace")}
    lines = [f"\\needletter{{{c}}}{{{ord(c):04X}}}\n" for c in sorted(used) if not c.isascii()]
    (scratch / "letters.tex").write_text("".join(lines), "utf-8")
