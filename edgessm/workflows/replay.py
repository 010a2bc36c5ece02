"""Events, a user's or simulated, as the one long stream that a bundle is measured on."""

from dataclasses import replace
from os import PathLike

import numpy as np

from edgessm.bundle import Manifest
from edgessm.data import Columns, Events, fit_to, read_events, simulate
from edgessm.harness.stream import Stream
from edgessm.signature import Signature

SIMULATED_CLIP_EVENTS = 128


def read_fitted(
    data: str | PathLike[str] | Events, manifest: Manifest, columns: Columns | None
) -> Events:
    if not isinstance(data, Events):
        data = read_events(data, (columns or Columns()).defaulting_to(manifest.signature))
    return fit_to(data, manifest.signature)


def simulated(manifest: Manifest, count: int, seed: int = 0) -> Events:
    return simulate_for(manifest.signature, count, manifest.pools, seed)


def simulate_for(signature: Signature, count: int, pools: bool, seed: int = 0) -> Events:
    """For a model that pools over a sequence, the events are cut into clips."""
    events = simulate(signature, count, seed)
    if not pools:
        return events
    starts = np.arange(0, len(events), SIMULATED_CLIP_EVENTS)
    return replace(events, bounds=np.append(starts, len(events)))


def replayed(events: Events, manifest: Manifest, length: int) -> Stream:
    """Sequences are joined, unless the model pools over its events or refuses a late one."""
    timing = manifest.signature.timing
    reset = manifest.pools or bool(timing and timing.max_time is not None and not timing.restarts)
    return Stream.looping(events, manifest.signature, length, reset)
