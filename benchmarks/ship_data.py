"""Add the data of the shipped runs to `paper/laptop/records/data.json`.

Run `python -m benchmarks.ship_data` after adding runs on other data, with that data on disk.
"""

import json

from flatsharp._compute.store import LAYER
from flatsharp._plugins import load_plugins
from flatsharp.data._readers.lookup import roots
from flatsharp.locations import RECORDS, SHIPPED
from flatsharp.training import Images, Registered, RunSpec, load_task
from flatsharp.training.identity import data_key, fingerprint, recorded

MANIFEST = RECORDS / "data.json"


def add(data: Images | Registered) -> None:
    entries = json.loads(MANIFEST.read_bytes())["data"] if MANIFEST.exists() else {}
    entries[data_key(data)] = entry = {"facts": vars(load_task(data).facts)}
    if isinstance(data, Registered):  # its files tell whether it is on disk
        found = ((root, path) for root in roots() for path in root.glob(f"{data.name}/[!.]*"))
        entry["files"] = sorted({path.relative_to(root).as_posix() for root, path in found})
    content = {"checksum": fingerprint(entries), "data": dict(sorted(entries.items()))}
    MANIFEST.write_text(json.dumps(content, indent=1) + "\n")


def main() -> None:
    load_plugins([SHIPPED / "notebooks/parts/names.py"])
    records = ((run_id, run.record()) for run_id, run in LAYER.runs.items())
    specs = {run_id: RunSpec.from_json(record["spec"]) for run_id, record in records if record}
    for data, run_id in {spec.data: run_id for run_id, spec in specs.items()}.items():
        if isinstance(data, Images | Registered) and not recorded(data):
            load_task(data)
            if specs[run_id].run_id != run_id:
                raise SystemExit(f"the {data.name} on disk is not that of the run {run_id}")
            add(data)
            print(f"added {data_key(data)}")


if __name__ == "__main__":
    main()
