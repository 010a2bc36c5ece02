"""A summary of events, and events drawn from one.

Features and gaps are a Gaussian copula. Each column has its own distribution. Their normal scores
share a few principal components, and each component has a spectrum over time, by octave.
"""

import math
from collections.abc import Iterator
from statistics import NormalDist

import numpy as np

from edgessm.data.events import Events
from edgessm.signature import OCTAVES, Component, Distribution, Signature, Summary

# No stored value may be one event's, so each is a mean over many, or is coarsely rounded.
MIN_SLICE_EVENTS = 8
MIN_EVENTS = 4 * MIN_SLICE_EVENTS  # for a summary, and for each of its components
SLICE_EDGES = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5)  # from each end, as shares

CLIP_HEADROOM = 1.25  # where lengths vary, a later clip may be longer than any so far

MAX_IDS = 1024
MAX_SHARE_ROUNDING = 1e-3  # in a sum of shares that have four digits each
MAX_COMPONENTS = 16
MAX_CORRELATED_VALUES = 1 << 22  # correlations are taken on stretches that hold this many in all
STRETCHES = 16


def summarize(events: Events, signature: Signature) -> Summary | None:
    """Of events that fit the signature. None if they are so few that it would give them away."""
    if len(events) < MIN_EVENTS:
        return None
    columns = list(events.columns["x"].T) if signature.features else []
    facts: dict[str, object] = {"features": tuple(map(_distribution, columns))}
    if signature.timing and len(gaps := events.gaps()) >= MIN_EVENTS:
        facts["gaps"] = _distribution(gaps)
        columns.append(gaps if not columns else _aligned(gaps, events.bounds))
    if signature.timing and "time" in events.columns:
        facts["time_magnitude"] = _rounded(np.abs(events.columns["time"]).mean(), digits=2)
    if signature.ids:
        facts |= _id_facts(events.columns[signature.ids.name])
    if columns:
        facts |= _correlations(columns)
    lengths = np.diff(events.bounds)
    counts = {"events": len(events), "sequences": len(lengths)}
    if len(lengths) > 1:
        counts["clip_events"] = math.ceil(lengths.max() * (CLIP_HEADROOM if np.ptp(lengths) else 1))
    return Summary.model_validate(facts | counts | {"sequence_events": int(np.median(lengths))})


def with_summary(signature: Signature, events: Events) -> Signature:
    """An earlier summary stays if the events are too few for their own.

    So does its length of a clip, unless these are longer clips with labels, and not plain streams.
    """
    earlier, summary = signature.summary, summarize(events, signature)
    if summary is None:
        return signature
    if earlier and earlier.clip_events:
        are_clips = "label" in events.columns and not events.has_event_labels()
        length = max(earlier.clip_events, (summary.clip_events or 0) if are_clips else 0)
        summary = summary.model_copy(update={"clip_events": length})
    return signature.model_copy(update={"summary": summary})


def draw(signature: Signature, count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    """The columns that the signature's summary describes. Times are given as `gap`."""
    summary, columns = signature.summary, {}
    assert summary is not None
    if signature.ids:
        columns[str(signature.ids.name)] = _draw_ids(summary, signature.ids.count, count, random)
    scores = _draw_scores(summary, count, random)
    if summary.features:
        columns["x"] = np.empty((count, len(summary.features)), np.float32)
        for at, feature in enumerate(summary.features):
            columns["x"][:, at] = np.interp(next(scores), feature.scores, feature.values)
    if summary.gaps:
        columns["gap"] = np.interp(next(scores), summary.gaps.scores, summary.gaps.values)
    return columns


def _aligned(gaps: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """One gap per event. The first of each sequence gets the median."""
    return np.insert(gaps, bounds[:-1] - np.arange(len(bounds) - 1), np.median(gaps))


def _distribution(column: np.ndarray) -> Distribution:
    ordered, count = _with_coarse_outliers(np.sort(column).astype(np.float64)), len(column)
    lower = [0]
    for share in SLICE_EDGES:
        edge = int(share * count)
        if edge - lower[-1] >= MIN_SLICE_EVENTS and count - 2 * edge >= MIN_SLICE_EVENTS:
            lower.append(edge)
    edges = np.array([*lower, *(count - edge for edge in reversed(lower))])
    means = np.add.reduceat(ordered, edges[:-1]) / np.diff(edges)
    shares = [0.5 / count, *(edges[:-1] + edges[1:]) / (2 * count), 1 - 0.5 / count]
    low, high, deviation = ordered[0], ordered[-1], ordered.std()
    if high > low:
        step = 2.0 ** math.floor(math.log2(deviation / 4))
        low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    return Distribution(
        mean=_rounded(ordered.mean(), digits=9),
        deviation=_rounded(deviation),
        scores=tuple(_rounded(NormalDist().inv_cdf(share)) for share in shares),
        values=tuple(_rounded(value, digits=9) for value in (low, *means, high)),
    )


def _with_coarse_outliers(ordered: np.ndarray) -> np.ndarray:
    """A mean would give away a value far from all others, so it is kept only to a power of two."""
    low, high = ordered[MIN_SLICE_EVENTS - 1], ordered[-MIN_SLICE_EVENTS]
    nearest = np.clip(ordered, low, high)
    beyond = ordered - nearest
    far = np.abs(beyond) > high - low
    beyond[far] = np.sign(beyond[far]) * 2 ** np.ceil(np.log2(np.abs(beyond[far])))
    coarse = np.where(far, nearest + beyond, ordered)
    return np.maximum(coarse, 0) if ordered[0] >= 0 else coarse


def _id_facts(ids: np.ndarray) -> dict[str, object]:
    counts = np.bincount(ids)
    listed = min(MAX_IDS, np.count_nonzero(counts >= MIN_SLICE_EVENTS))
    common = np.argsort(-counts, kind="stable")[:listed]
    shares = counts / len(ids)
    by_chance, repeated = float(shares @ shares), float(np.mean(ids[1:] == ids[:-1]))
    repeats = (repeated - by_chance) / (1 - by_chance) if repeated > by_chance else 0.0
    pairs = tuple((int(at), _rounded(shares[at])) for at in common)
    return {"id_shares": pairs, "id_repeats": _rounded(repeats)}


def _correlations(columns: list[np.ndarray]) -> dict[str, object]:
    total = len(columns[0])
    length = min(total, max(MAX_CORRELATED_VALUES // len(columns), 1024), 1 << 16) // STRETCHES
    starts = np.arange(STRETCHES) * (total // STRETCHES)
    rows = (starts[:, None] + np.arange(length)).ravel()
    scores = _normal_scores(np.stack([column[rows] for column in columns]))
    directions = np.linalg.svd(scores, full_matrices=False)[0].T
    components, rest = [], scores
    for direction in directions[: min(MAX_COMPONENTS, len(rows) // MIN_EVENTS)]:
        series = direction @ scores
        loadings = tuple(np.round(direction * series.std(), 3).tolist())
        components.append(Component(loadings=loadings, spectrum=_spectrum(series[None])))
        rest = rest - np.outer(direction, series)
    return {"components": tuple(components), "residual_spectrum": _spectrum(rest)}


def _normal_scores(columns: np.ndarray) -> np.ndarray:
    """Each value by its rank, as a normal variable of unit variance. Equal values score alike."""
    count = columns.shape[1]
    by_rank = np.array([NormalDist().inv_cdf((at + 0.5) / count) for at in range(count)])
    scores = np.empty(columns.shape)
    for at, column in enumerate(columns):
        _, codes, ties = np.unique(column, return_inverse=True, return_counts=True)
        scores[at] = (np.add.reduceat(by_rank, np.cumsum(ties) - ties) / ties)[codes]
    return scores / np.maximum(scores.std(axis=1, keepdims=True), 1e-6)


def _octaves(count: int) -> np.ndarray:
    """The octave of each frequency of a series, counting down from the fastest."""
    frequencies = np.maximum(np.fft.rfftfreq(count), 0.5 / count)
    return np.minimum(np.log2(0.5 / frequencies).astype(int), OCTAVES - 1)


def _spectrum(series: np.ndarray) -> tuple[float, ...]:
    power = (np.abs(np.fft.rfft(series)) ** 2).sum(axis=0) + 1e-12
    shares = np.bincount(_octaves(series.shape[1]), power, OCTAVES) / power.sum()
    return tuple(np.round(shares, 5).tolist())


def _noise(spectrum: tuple[float, ...], count: int, random: np.random.Generator) -> np.ndarray:
    """Normal noise of unit variance, with each octave's share of it."""
    length = 1 << max(OCTAVES + 1, (count - 1).bit_length())
    octaves = _octaves(length)
    gains = np.sqrt(np.array(spectrum) * len(octaves) / np.bincount(octaves))[octaves]
    return np.fft.irfft(np.fft.rfft(random.standard_normal(length)) * gains)[:count]


def _draw_scores(summary: Summary, count: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Those of each feature in turn, and then of the gap."""
    series = np.stack([_noise(c.spectrum, count, random) for c in summary.components])
    for loadings in np.array([component.loadings for component in summary.components]).T:
        scores = loadings @ series
        if (unexplained := 1 - loadings @ loadings) > 0.01:
            scores += math.sqrt(unexplained) * _noise(summary.residual_spectrum, count, random)
        yield scores


def _draw_ids(summary: Summary, ids: int, count: int, random: np.random.Generator) -> np.ndarray:
    unlisted = 1 - sum(share for _, share in summary.id_shares)
    weights = np.full(ids, unlisted / ids if unlisted > MAX_SHARE_ROUNDING else 0.0)
    for at, share in summary.id_shares:
        weights[at] += share
    fresh = random.choice(ids, count, p=weights / weights.sum()).astype(np.int32)
    changes = random.random(count) >= summary.id_repeats
    return fresh[np.maximum.accumulate(np.arange(count) * changes)]


def _rounded(value: float, digits: int = 4) -> float:
    return float(f"{value:.{digits}g}")
