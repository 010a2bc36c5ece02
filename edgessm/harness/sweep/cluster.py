"""Jobs on a Dask cluster. Its workers need edgessm, but none of this machine's files."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

from edgessm.bundle import drafting
from edgessm.errors import EdgessmError
from edgessm.harness.sweep.job import Job, Returned, Sent
from edgessm.targets.packages import DASK_INSTALL

CONNECT_TIMEOUT_S = 10


class Parcel(NamedTuple):
    archive: bytes
    path: Path  # of the file or folder that is meant, within the archive


def run_on_cluster(scheduler: str, jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
    """Each job with its result or its error, as they end."""
    with _connected(scheduler) as client:
        from distributed import as_completed

        pack, futures = cache(_pack), {}
        for job in jobs:
            parcels = {path: pack(path) for path in job.paths() if isinstance(path, Sent)}
            futures[client.submit(_work, job, parcels, pure=False)] = job
        for future in as_completed(futures, loop=client.loop):
            yield futures[future], _receive(future, scheduler)


@contextmanager
def _connected(scheduler: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise EdgessmError(f"--scheduler needs Dask. {DASK_INSTALL}") from None
    try:
        client = Client(scheduler, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise EdgessmError(
            f"--scheduler {scheduler}: {str(error).rstrip('.')}. Pass the address that "
            "`dask scheduler` prints, such as tcp://host:8786."
        ) from None
    with client:
        yield client


def _receive(future: Any, scheduler: str) -> Any:
    try:
        result, parcels = future.result()
    except Exception as error:  # whatever went wrong there, or on the way
        raise EdgessmError(
            f"The cluster at {scheduler} could not do a job: {error!r}. Check that it is up, with "
            "this version of edgessm on its scheduler and on every worker."
        ) from None
    for returned, parcel in parcels.items():
        with drafting(returned.path) as draft:
            _unpack(parcel, draft)
    return result


def _work(job: Job, parcels: dict[Sent, Parcel]) -> tuple[Any, dict[Returned, Parcel]]:
    """On a worker. The job gets a process of its own, since tracing is not safe in threads."""
    with tempfile.TemporaryDirectory() as scratch:
        there: dict[Sent | Returned, Path] = {}
        for at, path in enumerate(job.paths()):
            folder = Path(scratch, str(at))
            if isinstance(path, Sent):
                there[path] = _unpack(parcels[path], folder)
            else:
                there[path] = folder / path.path.name
        try:
            result = job.with_paths(lambda x: replace(x, path=there[x])).run_apart(lambda _: None)
        except EdgessmError as error:
            return error, {}
        return result, {x: _pack(Sent(at)) for x, at in there.items() if isinstance(x, Returned)}


def _pack(sent: Sent) -> Parcel:
    # A file's own name is kept, since in Hugging Face's cache it is a link to a nameless blob.
    paths = [x.resolve() if x.is_dir() else x.parent.resolve() / x.name for x in sent.all_paths]
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in paths]))
    packed = io.BytesIO()
    with ZipFile(packed, "w", strict_timestamps=False) as archive:
        for file in _files(paths):
            archive.write(file, file.relative_to(root))
    return Parcel(packed.getvalue(), paths[0].relative_to(root))


def _files(paths: Iterable[Path]) -> set[Path]:
    return {file for path in paths for file in (path, *path.rglob("*")) if file.is_file()}


def _unpack(parcel: Parcel, folder: Path) -> Path:
    with ZipFile(io.BytesIO(parcel.archive)) as archive:
        archive.extractall(folder)
    return folder / parcel.path
