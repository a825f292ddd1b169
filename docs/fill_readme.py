"""Rewrite the README's three sentences of findings from `paper/laptop/`: `make readme`."""

import re
import textwrap
from pathlib import Path

from flatsharp.report.prose import fill
from flatsharp.report.saved import saved_values

PROJECT = Path(__file__).parents[1]
BLOCK = re.compile(r"(?<=<!-- make readme -->\n).*?(?=<!-- end -->)", re.DOTALL)

SENTENCES = r"""
\say[sharper_mostly]{**Regularised runs are sharper**, as the paper says}
\say[sharper_mostly=false]{Regularising changes sharpness}
(\val{sharper} in relative flatness),
\say[loss_explains_most]{but **sharpness follows the training loss**, which}
\say[loss_explains_most=false]{and the training loss}
explains \val{loss_explains} of the variance of the paper's three measures
(in logarithms, over \val{loss_runs} runs).
\say[sam_falls_short,sam_gain=absent|reversed|undecided]{**SAM's gain in accuracy falls short of
the paper's** at our small scale:}
SAM changes accuracy by \val{sam_gain}\say{ in our main setting and by \val{minima_sam_gain} among
minima of equal loss}, where the paper's means and errors give
\val{published_sam_gain}, and
augmentation changes it by \val{augment_gain} in the main setting.
\say[minima_task=none]{Our comparison of minima at equal loss is not finished; levelling the loss
leaves an effect on sharpness of \val{early} by stopping early, and of \val{scaled} by scaling the
logits.}
\say{**Among minima of equal loss**, regularising changes relative flatness by
\val{minima_sharper}\say{ (a clear rise with \val{still_sharper})} and the Hessian's trace by
\val{minima_trace}, while a penalty that changes relative flatness by \val{push_flatness} changes
accuracy by \val{push_gain}.}
"""


def filled(readme: str, folder: Path) -> str:
    text = " ".join(fill(SENTENCES, saved_values(folder), escape=str).split())
    return BLOCK.sub(lambda _: textwrap.fill(text, 105) + "\n", readme)


if __name__ == "__main__":
    path = PROJECT / "README.md"
    path.write_text(filled(path.read_text("utf-8"), PROJECT / "paper" / "laptop"), "utf-8")
