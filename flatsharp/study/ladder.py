"""Networks at equal training loss: each trains down a ladder of losses, and is kept at each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from flatsharp._compute.probe import Probe
from flatsharp.errors import LeftOut
from flatsharp.study.results import disagreement
from flatsharp.study.study import Study
from flatsharp.training import RunSpec

AS_TRAINED = ("accuracy", "predictions", "corruption_accuracy", "boundary_crossings")


class Ladder:
    """The study on the tasks of a section such as `minima`, at a constant rate."""

    def __init__(self, study: Study, settings: Any) -> None:
        if not settings.datasets:
            raise LeftOut("the profile has no `minima.datasets`; `minima: {}` takes its parent's")
        if settings.fitted > 1:
            raise ValueError(f"fitted is a share of the training set, and not {settings.fitted:g}")
        # The paper's six conditions, whatever the other sections train.
        training = study.profile.training.model_dump(exclude={"conditions", "schedule"})
        self.study = study.changed(
            datasets=settings.datasets, measures=settings.measures, training=training
        )
        self.settings, self.rungs = settings, sorted(settings.rungs, reverse=True)
        self.seeds = study.seeds(settings)

    def every_measure(self) -> list[Probe]:
        """The costly measures of sharpness, and those of reliability and complexity."""
        names = ["sam_sharpness", "hessian_top_eigenvalue", "hessian_trace", "adaptive_sharpness"]
        names += ["adaptive_sharpness_worst", "ece", *AS_TRAINED[1:]]
        attack, probe = "adversarial_accuracy", self.study.probe
        margin = [probe(attack, f"{attack}_margin_{r}", radius=r, loss="margin") for r in (1, 2, 8)]
        return [*map(probe, names), probe(attack, f"{attack}_2", radius=2), *margin]

    def results(
        self, arms: Mapping[str, Sequence[RunSpec]], at_minimum: Sequence[Probe] = ()
    ) -> pd.DataFrame:
        """A row for each spec, seed and rung, measured with its logits scaled to that loss.

        Every rung has the closed forms, and the last also `at_minimum`. The arm `long` trains for
        all its epochs, and is then scaled to the last rung. `reached` says that the loss is
        the rung's, and `minimum` marks the last rung with the training set fitted.
        """
        asked, requests = [], []
        for arm, spec in [(name, each) for name in arms for each in arms[name]]:
            if spec.schedule != "constant":
                raise ValueError("a ladder trains at a constant rate; remove `schedule`")
            for rung in self.rungs[-1:] if arm == "long" else self.rungs:
                stop = {"stop_at_loss": None if arm == "long" else rung}
                stopped = spec.replace(**stop, loss_checks=self.settings.loss_checks)
                probes = self._probes(spec, rung, at_minimum if rung == self.rungs[-1] else ())
                requests.append(([stopped.replace(seed=seed) for seed in self.seeds], probes))
                asked.append({"arm": arm, "rung": rung})
        frames = map(self._judged, self.study.gather(*requests), requests, asked)
        runs = pd.concat(frames, ignore_index=True)
        first = ["dataset", "model", "arm", "condition", "seed"]
        return runs[[*first, *runs.columns.drop(first)]]

    def minima(self, runs: pd.DataFrame) -> pd.DataFrame:
        """The last rung's rows. One that is no minimum stays for the counts, without values."""
        last = runs[runs.rung == self.rungs[-1]].copy()
        last["outcome"] = np.where(last.minimum, "finished", "missed_target")
        measured = last.columns[last.columns.get_loc("epochs_trained") + 1 :]
        last.loc[~last.minimum, last[measured].select_dtypes(float).columns.drop("rung")] = np.nan
        return last

    def as_trained(self, runs: pd.DataFrame) -> pd.DataFrame:
        """The rows as `runs.csv` has them: with the logits as they were trained."""
        settings = runs.columns[: runs.columns.get_loc("epochs_trained") + 1].drop("arm")
        return runs[[*settings, "train_accuracy", "test_accuracy"]].assign(loss=runs.loss_unscaled)

    def _probes(self, spec: RunSpec, rung: float, more: Sequence[Probe]) -> list[Probe]:
        probe, (loss, *accuracies) = self.study.probe, self.study.probes()
        closed = [loss, probe("fisher_rao"), probe("relative_flatness")]
        closed.append(probe("relative_flatness", "relative_flatness_centred", centred=True))
        blind = [p for p in more if p.measure in AS_TRAINED or p.options.get("loss") == "margin"]
        scaled = [*closed, *map(probe, ["logit_scale", "gradient_norm", "weight_norm"])]
        scaled += [p for p in more if p not in blind]
        if spec.augment:  # what it minimises is the loss on augmented data
            sharpness = closed + [p for p in more if p.view.split == "train"]
            scaled += [p.variant("frozen", augmentation="frozen") for p in sharpness]
        if spec.label_noise:
            scaled += [p.variant("true_labels", labels="true") for p in closed]
        at_rung = [replace(p, view=replace(p.view, match_loss=rung)) for p in scaled]
        return [*at_rung, loss.variant("unscaled"), *accuracies, *blind]

    def _judged(self, runs: pd.DataFrame, request: Any, names: dict[str, Any]) -> pd.DataFrame:
        reached = (runs.outcome == "finished") & ((runs.loss / names["rung"] - 1).abs() <= 0.01)
        fitted = reached & (runs.train_accuracy >= self.settings.fitted)
        runs = runs.assign(
            **names, reached=reached, minimum=fitted & (names["rung"] == self.rungs[-1])
        )
        if "predictions_detail" in runs:  # with the other seeds that are at a minimum
            at_minimum = [
                p if m else None for p, m in zip(runs.predictions_detail, runs.minimum, strict=True)
            ]
            runs["disagreement"] = disagreement(request[0], at_minimum)
        return runs
