"""Events, a user's or simulated, as the one long stream that a bundle is measured on."""

from dataclasses import replace
from os import PathLike

import numpy as np

from edgessm.bundle import Manifest
from edgessm.data import Columns, Events, fit_to, read_events, simulate
from edgessm.harness.stream import Stream
from edgessm.signature import Signature

SIMULATED_CLIP_EVENTS = 128
SIMULATED_SPAN_EVENTS = 4096  # longer than the sequences of the usual point-process data sets
FEATURE_OFFSET = 128  # in standard deviations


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
    summary = signature.summary
    clip_events = summary.sequence_events if summary else SIMULATED_CLIP_EVENTS
    starts = np.arange(0, len(events), clip_events)
    return replace(events, bounds=np.append(starts, len(events)))


def replayed(events: Events, manifest: Manifest, length: int) -> Stream:
    """Sequences are joined, unless the model pools over its events or refuses a late one."""
    reset = manifest.pools or refuses_late_events(manifest.signature)
    return Stream.looping(events, manifest.signature, length, reset)


def refuses_late_events(signature: Signature) -> bool:
    timing = signature.timing
    return bool(timing and timing.max_time is not None and not timing.restarts)


def in_plausible_spans(stream: Stream) -> Stream:
    """For a model that reads absolute time, when nothing says how long its sequences are.

    Far from the origin, float32 times lose the gaps between them. The model itself is then too
    noisy to compare with.
    """
    return replace(stream, resets=np.arange(0, stream.lap_events, SIMULATED_SPAN_EVENTS))


def off_centre(stream: Stream) -> Stream:
    """Standard normal features, moved as far from zero as a barometer's readings are."""
    return replace(stream, columns=stream.columns | {"x": stream.columns["x"] + FEATURE_OFFSET})
