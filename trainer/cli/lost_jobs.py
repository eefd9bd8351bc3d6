"""A job of a cluster's sweep that is killed counts as failed, and the sweep goes on.

Hydra's launcher asks each job for its results, and would give up at the first that has none.
"""

import math
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from submitit.core.core import Job
from submitit.core.utils import UncompletedJobError

from trainer.cli.sweep_table import JobFile

_results = Job.results


def record_lost_jobs(sweep_folder: Path, goal: str | None) -> None:
    """From now on, such a job gets its row in that sweep's table, and the worst score."""

    def results_or_failure(job: Job[Any]) -> list[Any]:
        try:
            return _results(job)
        except UncompletedJobError:
            overrides, _, number, *_ = job.submission().args
        folder = sweep_folder / str(number)
        folder.mkdir(exist_ok=True)
        problem = f"the job ended with no result; its log is {job.paths.stderr}"
        JobFile(folder, overrides, sweep_folder).record(None, problem)
        worst = -math.inf if goal == "maximize" else math.inf
        return [JobReturn(overrides, status=JobStatus.COMPLETED, _return_value=worst)]

    Job.results = results_or_failure  # type: ignore[assignment, method-assign]
