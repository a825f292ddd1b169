"""The run ids and measure keys that the release stored are the ones that are asked for today."""

import re

from flatsharp.cli import main


def lacking(profile, store, capsys):
    """The notebooks that would train something, and how many stored runs would be measured."""
    assert main(["reproduce", "--profile", profile, "--store", str(store), "--dry-run"]) == 0
    output = capsys.readouterr().out
    rows = [line.split() for line in output.splitlines() if re.match(r" *\d\d_", line)]
    stored, to_train = (sum(int(row[column]) for row in rows) for column in (4, 6))
    to_measure = int(re.search(r"(\d+) to measure", output)[1])
    assert stored > 100
    return {row[0][3:] for row in rows if int(row[6])}, to_measure - to_train


def test_the_smoke_store(release, capsys, monkeypatch):
    monkeypatch.setenv("FLATSHARP_STORE", "")
    untrained, unmeasured = lacking("smoke", release / "runs", capsys)
    assert untrained <= {"minima"}  # the release had no such section
    assert unmeasured == 0


def test_the_laptop_records(laptop_records, real_data, capsys, monkeypatch):
    monkeypatch.setenv("FLATSHARP_STORE", "")
    monkeypatch.setenv("FLATSHARP_DATA", str(real_data))
    untrained, unmeasured = lacking("laptop", laptop_records, capsys)
    assert not untrained
    assert unmeasured == 0
