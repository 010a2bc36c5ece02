"""Training, validation and test events that agree with one another."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from edgessm.data.events import Events, distinct
from edgessm.errors import DataError

HELD_OUT_SHARE = 0.1  # for each split that is cut from the training events
FEWEST_TO_DEAL = 10  # sequences; with fewer, holding out whole ones is too coarse


class Splits(NamedTuple):
    train: Events
    dev: Events
    test: Events


def complete(train: Events, dev: Events | None = None, test: Events | None = None) -> Splits:
    """Cut the missing splits from `train`."""
    share = HELD_OUT_SHARE
    if test is None:
        train, test = _hold_out(train, share)
        share /= 1 - share
    if dev is None:
        train, dev = _hold_out(train, share)
    return Splits(train, dev, test)


def _hold_out(events: Events, share: float) -> tuple[Events, Events]:
    held = _some_sequences(events, share) if _are_samples(events) else _latest(events, share)
    if held.all() or not held.any():
        raise DataError(
            f"{events.source} has too few distinct events to split. "
            "Give more, or a folder of train, dev and test files."
        )
    return events.select(~held), events.select(held)


def _are_samples(events: Events) -> bool:
    """Whether the sequences are separate samples, as opposed to streams on one shared clock."""
    starts, time = events.bounds[:-1], events.columns.get("time")
    if "label" in events.columns and len(starts) > 2 and not events.has_event_labels():
        return True
    return len(starts) >= FEWEST_TO_DEAL - 1 and (time is None or np.ptp(time[starts]) == 0)


def _some_sequences(events: Events, share: float) -> np.ndarray:
    """Evenly spaced sequences, so that each class gives its share."""
    count = len(events.bounds) - 1
    order = np.arange(count)
    if "label" in events.columns:
        order = np.argsort(events.columns["label"][events.bounds[:-1]], kind="stable")
    wanted = max(1, round(count * share))
    return np.isin(events.sequence_ids(), order[np.arange(1, wanted + 1) * count // wanted - 1])


def _latest(events: Events, share: float) -> np.ndarray:
    """The events after one moment or, without times, the end of each sequence."""
    moment = events.columns.get("time")
    if moment is None:
        sequence = events.sequence_ids()
        moment = (np.arange(len(events)) - events.bounds[sequence]) / np.diff(events.bounds)[
            sequence
        ]
    return moment > np.quantile(moment, 1 - share)


def with_shared_names(parts: list[Events]) -> list[Events]:
    """Check that the parts have the same columns, and give each name one id in all of them."""
    for part in parts[1:]:
        if _layout(part) != _layout(parts[0]):
            raise DataError(
                f"{part.source} has {_layout(part)}, but {parts[0].source} has "
                f"{_layout(parts[0])}. Give every split the same columns."
            )
    for column, field in (
        ("type", "type_labels"),
        ("token", "type_labels"),
        ("label", "class_labels"),
    ):
        if column in parts[0].columns and any(getattr(part, field) for part in parts):
            parts = _renumbered(parts, column, field)
    return parts


def _layout(events: Events) -> str:
    def describe(name: str, column: np.ndarray) -> str:
        if name == "time" and events.time_unit:
            return "dates"
        return name if column.ndim == 1 else f"{name}[{column.shape[1]}]"

    return ", ".join(sorted(describe(*item) for item in events.columns.items()))


def _renumbered(parts: list[Events], column: str, field: str) -> list[Events]:
    found = [distinct(part.columns[column], getattr(part, field)) for part in parts]
    labels = tuple(sorted({name for names, _ in found for name in names}))
    index = {name: at for at, name in enumerate(labels)}
    shared: dict[str, Any] = {field: labels}
    return [
        replace(
            part,
            columns=part.columns | {column: np.array([index[n] for n in names], np.int32)[codes]},
            **shared,
        )
        for part, (names, codes) in zip(parts, found, strict=True)
    ]
