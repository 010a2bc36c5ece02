"""A user's events, as the one long stream that a bundle is measured on."""

from os import PathLike

from edgessm.bundle import Manifest
from edgessm.data import Columns, Events, fit_to, read_events
from edgessm.harness.stream import Stream


def read_fitted(
    data: str | PathLike[str] | Events, manifest: Manifest, columns: Columns | None
) -> Events:
    if not isinstance(data, Events):
        data = read_events(data, (columns or Columns()).defaulting_to(manifest.signature))
    return fit_to(data, manifest.signature)


def replayed(events: Events, manifest: Manifest, length: int) -> Stream:
    """Sequences are joined, unless the model pools over its events or refuses a late one."""
    timing = manifest.signature.timing
    reset = manifest.pools or bool(timing and timing.max_time is not None and not timing.restarts)
    return Stream.looping(events, manifest.signature, length, reset)
