"""The run ids and measure keys that the release stored are the ones that are made today."""

from flatsharp._compute.jobs import Job, missing_jobs
from flatsharp._compute.probe import Probe, View
from flatsharp._compute.records import read_json
from flatsharp._compute.store import LAYER, Store
from flatsharp._plugins import load_plugins
from flatsharp.locations import SHIPPED
from flatsharp.training import Images, Registered, RunSpec, identity

PARTS = sorted(SHIPPED.glob("notebooks/parts/*.py"))


def asked_for(record, measures):
    """The job that asks for these stored measures."""
    spec, probes = RunSpec.from_json(record["spec"]), []
    for stored in measures:
        view = dict(stored["view"])
        per_class = view.pop("per_class")
        view = View(**view, examples=per_class and per_class * identity.facts(spec.data).outputs)
        probes.append(Probe(stored["measure"], "column", view, stored["options"]))
    return Job(spec, tuple(probes))


def test_the_smoke_store(release):
    load_plugins(PARTS)
    jobs = [
        asked_for(read_json(run / "run.json"), map(read_json, run.glob("measures/*.json")))
        for run in release.glob("runs/runs/*")
    ]
    assert len(jobs) > 100 and sum(len(job.probes) for job in jobs) > 1000
    assert missing_jobs([job for job in jobs if job.probes], Store(release / "runs")) == []


def test_the_shipped_facts_are_those_of_the_real_data(real_data, monkeypatch):
    monkeypatch.setenv("FLATSHARP_DATA", str(real_data))
    load_plugins(PARTS)
    specs = (RunSpec.from_json(run.record()["spec"]) for run in LAYER.runs.values())
    for data in {spec.data for spec in specs if isinstance(spec.data, Images | Registered)}:
        assert vars(data.load().facts) == vars(identity.recorded(data))
