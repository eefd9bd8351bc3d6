"""The table that ends a sweep. Jobs may run on other machines, so each leaves a file."""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from trainer.experiment.outcome import Outcome
from trainer.experiment.records import write_json
from trainer.reporting.tables import show_table, write_records


def record_job(
    folder: Path, overrides: Sequence[str], outcome: Outcome | None, error: Exception | None
) -> None:
    settings = dict(text.lstrip("+").partition("=")[::2] for text in overrides)
    record: dict[str, Any] = {"overrides": settings, "metrics": {}, "rank_by": None, "error": None}
    if outcome is None:
        record["error"] = (str(error).strip().splitlines() or [type(error).__name__])[-1]
    else:
        for part, values in outcome.metrics.items():
            record["metrics"] |= {f"{part}_{k}": v for k, v in values.items() if k != "rows"}
        if outcome.monitor:
            record["rank_by"] = outcome.monitor.score(outcome.metrics["val"])
    write_json(folder / "job.json", record)


class Summary(Callback):
    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        jobs = {
            path.parent.relative_to(folder).as_posix(): json.loads(path.read_text("utf-8"))
            for path in sorted(folder.rglob("job.json"))
        }
        if not jobs:
            return
        ranked = sorted(jobs.items(), key=lambda item: _order(item[1]))
        values = [job["overrides"] for job in jobs.values()]
        varied = {
            key for each in values for key in each if any(v.get(key) != each[key] for v in values)
        }
        write_records(folder / "sweep.csv", [_row(*item, None) for item in ranked])
        show_table([_row(*item, varied) for item in ranked])
        print(f"Sweep table: {folder.resolve() / 'sweep.csv'}")
        if failed := sum(job["error"] is not None for job in jobs.values()):
            # Hydra turns a callback's exceptions into warnings, but lets an exit through.
            sys.exit(f"Error: {failed} of {len(jobs)} jobs failed; the table has their messages.")


def _order(job: dict[str, Any]) -> tuple[bool, float]:
    return job["error"] is not None, math.inf if job["rank_by"] is None else job["rank_by"]


def _row(name: str, job: dict[str, Any], keys: set[str] | None) -> dict[str, Any]:
    overrides = {key: v for key, v in job["overrides"].items() if keys is None or key in keys}
    error = {"error": job["error"]} if job["error"] else {}
    return {"job": name, **overrides, **job["metrics"], **error}
