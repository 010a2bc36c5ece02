"""Runs independent jobs on local processes, or on a Dask cluster."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass
from threading import Event
from typing import Any

from edgessm.errors import EdgessmError
from edgessm.harness.sweep.cluster import run_on_cluster
from edgessm.harness.sweep.job import Job, Returned, Sent
from edgessm.targets.messages import Progress

__all__ = ["Job", "Returned", "Sent", "Sweep"]


@dataclass(frozen=True)
class Sweep:
    scheduler: str | None = None  # Dask's address
    workers: int | None = None  # local processes; by default, one for every two processors

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise EdgessmError(f"--workers {self.workers}: pass 1 or more.")
        if self.workers and self.scheduler is not None:
            raise EdgessmError("A cluster has its own workers. Pass --workers or --scheduler.")

    def processes_for(self, jobs: int) -> int:
        return max(min(self.workers or (os.cpu_count() or 1) // 2, jobs), 1)

    def each(
        self, jobs: Sequence[Job], on_progress: Progress
    ) -> Generator[tuple[Job, Any], None, None]:
        """Each job as it ends, with its result or its `EdgessmError`."""
        workers = self.processes_for(len(jobs))
        if jobs and self.scheduler is not None:
            on_progress(f"waiting for the workers of {self.scheduler}")
            for done, ended in enumerate(run_on_cluster(self.scheduler, jobs), 1):
                on_progress(f"{done} of {len(jobs)} jobs done")
                yield ended
        elif workers > 1:
            yield from _run_in_processes(jobs, workers, on_progress)
        else:
            for job in jobs:
                yield job, _outcome(job.run, _naming(job, on_progress))

    def all(self, jobs: Sequence[Job], on_progress: Progress) -> list[Any]:
        """The results, in the order of the jobs. The first error ends the sweep."""
        results = {}
        with closing(self.each(jobs, on_progress)) as ended:
            for job, result in ended:
                if isinstance(result, EdgessmError):
                    raise result
                results[id(job)] = result
        return [results[id(job)] for job in jobs]


def _run_in_processes(
    jobs: Sequence[Job], workers: int, on_progress: Progress
) -> Iterator[tuple[Job, Any]]:
    abandoned = Event()

    def report(stage: str) -> None:
        if abandoned.is_set():
            raise CancelledError  # which ends the job's process
        on_progress(stage)

    threads = ThreadPoolExecutor(workers)  # each waits for one process
    try:
        futures = {threads.submit(_outcome, x.run_apart, _naming(x, report)): x for x in jobs}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        abandoned.set()
        threads.shutdown(cancel_futures=True)


def _outcome(run: Callable[[Progress], Any], on_progress: Progress) -> Any:
    try:
        return run(on_progress)
    except EdgessmError as error:
        return error


def _naming(job: Job, on_progress: Progress) -> Progress:
    return lambda stage: on_progress(f"{job.name}: {stage}")
