"""Finding a stored event, and telling it in its user's terms."""

import numpy as np
import polars as pl

from edgessm.data.fitting import id_names
from edgessm.data.table import Table
from edgessm.data.times import as_float, read_times
from edgessm.errors import DataError
from edgessm.live.evidence.store import Store
from edgessm.signature import Record

Time = float | str | np.datetime64


class StoredEvent(Record):
    number: int
    key: str
    line: int | None  # or row, in its file
    type: str | None
    time: float | str | None  # as it was written: a number or a date
    gap: float | None
    x: tuple[float, ...] | None


def describe(store: Store, number: int) -> StoredEvent:
    query = "SELECT key, line, type, written, id, time, x FROM events WHERE number = ?"
    ((key, line, name, written, type_id, time, x),) = store.database.ask(query, number)
    if name is None and (ids := store.engine.signature.ids):
        name = id_names(ids)[type_id] if ids.labels else str(type_id)
    is_gap = store.about.get("timed_by") == "gap"
    return StoredEvent(
        number=number,
        key=key,
        line=line,
        type=name,
        time=None if is_gap else _as_given(written, time),
        gap=time / store.about["time_factor"] if is_gap else None,
        x=x and np.frombuffer(x, np.float32).tolist(),
    )


def find(store: Store, event: int | None, time: Time | None, key: str | None) -> int:
    """The event of that number, or else the last of all, of the key, or up to the time."""
    if event is not None and time is not None:
        raise DataError("Pass either --event or --time.")
    if store.last == store.dropped:
        raise DataError(f"{store.database.path} holds no events.")
    of_key = {} if key is None else {"key = ?": key}
    if _last(store, of_key) is None:
        raise DataError(f"{store.database.path} holds no event of the key {key!r}.")
    if time is not None:
        return _at_time(store, time, of_key)
    if event is not None and not store.dropped < event <= store.last:
        held = f"{store.dropped + 1:,} to {store.last:,}"
        raise DataError(f"--event {event}: {store.database.path} holds the events {held}.")
    if (
        number := _last(store, of_key | ({} if event is None else {"number = ?": int(event)}))
    ) is None:
        raise DataError(f"Event {event} is not of the key {key!r}. Events count over all keys.")
    return number


def _at_time(store: Store, time: Time, of_key: dict[str, str]) -> int:
    if store.about.get("timed_by") != "time":
        raise DataError(f"The events in {store.database.path} have no times. Pass --event.")
    if number := _last(store, of_key | {"written = ?": str(time)}):
        return number
    table = Table.numbered(pl.DataFrame({"--time": [str(time)]}), "--time")
    try:
        model_time = as_float(read_times(table, ["--time"]))[0] * store.about["time_factor"]
    except DataError:
        raise DataError(f"--time {time}: pass a number, or a date with the year first.") from None
    if number := _last(store, of_key | {"time <= ?": float(model_time)}, "time DESC, number DESC"):
        return number
    raise DataError(f"--time {time}: {store.database.path} holds no event as early as that.")


def _last(store: Store, conditions: dict, order: str = "number DESC") -> int | None:
    query = f"SELECT number FROM events WHERE {' AND '.join(conditions) or 1} ORDER BY {order}"
    return store.database.value(f"{query} LIMIT 1", *conditions.values())


def _as_given(written: str | None, time: float | None) -> float | str | None:
    try:
        return time if written is None else float(written)
    except ValueError:
        return written
