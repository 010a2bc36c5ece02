"""`edgessm drift` on several bundles at once."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from edgessm.bundle import open_bundle
from edgessm.data import Columns, Events
from edgessm.errors import EdgessmError
from edgessm.targets.messages import Progress
from edgessm.workflows.drift import Drift
from edgessm.workflows.replay import read_fitted
from edgessm.workflows.sweep import Job, Sent, Sweep


def drift_sweep(
    bundles: Sequence[str | PathLike[str]],
    data: str | PathLike[str] | Events | None = None,
    *,
    columns: Columns | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    on_progress: Progress = lambda stage: None,
    **options: Any,
) -> list[Drift]:
    """`drift` with these `options` on each bundle, on local processes or a Dask `scheduler`."""
    sweep = Sweep(scheduler, workers)
    if options.get("on") is not None:
        if scheduler is not None:
            raise EdgessmError("Pass either --on or --scheduler.")
        sweep = Sweep(workers=workers or 1)  # a login at a time
    paths, jobs = [Path(bundle) for bundle in bundles], []
    for path in paths:
        manifest = open_bundle(path)
        events = None if data is None else replace(read_fitted(data, manifest, columns), table=None)
        arguments = options | {"bundle": Sent(path), "data": events}
        jobs.append(Job(path.name, "edgessm.workflows.drift:drift", arguments))
    results = zip(sweep.all(jobs, on_progress), paths, strict=True)
    return [result.model_copy(update={"bundle": str(path)}) for result, path in results]
