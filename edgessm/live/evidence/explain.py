"""Which events led to an output, found by replaying a store's events without each of them."""

import math
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from edgessm.bundle.manifest import TWIN
from edgessm.data.fitting import id_names
from edgessm.data.table import Table, listed
from edgessm.data.times import as_float, read_times
from edgessm.data.writing import value_labels
from edgessm.errors import CheckError, DataError, EdgessmError
from edgessm.live.evidence.recovery import resets
from edgessm.live.evidence.store import Checkpoint, EventLog, History, digests, replay
from edgessm.meaning import FLAGS, REPORT
from edgessm.measure.error import ErrorMeter
from edgessm.runtime import Engine, open_engine
from edgessm.runtime.engine import Outputs
from edgessm.runtime.rows import length_of, part_of
from edgessm.signature import Record
from edgessm.units import check_count

DEPTH = 256
TWIN_WARM_UP_EVENTS = 2048  # no checkpoint fits the twin, so it starts afresh this far back
MAX_TWIN_ERROR = 0.25

Time = float | str | np.datetime64


class StoredEvent(Record):
    number: int
    key: str
    line: int | None  # or row, in its file
    type: str | None
    time: float | str | None  # as it was written: a number or a date
    gap: float | None
    x: tuple[float, ...] | None


class Cause(Record):
    event: StoredEvent
    age: int  # in events of its key; the one just before has 1
    effect: float | None  # the distance that the output moves without it; None if replay fails
    change: float | None  # for an output of one value: that, less its value without the event


class Explanation(Record):
    event: StoredEvent
    output: str
    value: tuple[float, ...]  # as it was served
    candidates: int
    ranked_by: str  # "engine", or "twin" for the float32 engine inside a quantized bundle
    twin_error: float | None  # of the engine against the twin, over the candidates
    causes: tuple[Cause, ...]  # from the largest effect down


class Lineage(NamedTuple):
    """The state and the events that an output came from, as far back as replay confirms them."""

    state: np.ndarray
    history: History  # its last event gave the output


def explain(
    bundle: str | PathLike[str] | Engine,
    store: str | PathLike[str],
    *,
    event: int | None = None,
    time: Time | None = None,
    key: str | None = None,
    output: str | None = None,
    depth: int = DEPTH,
    top: int | None = 10,
    twin: bool = True,
    backend: str = "native",
) -> Explanation:
    """Rank the `depth` events before one by how far its output moves on replay without each.

    `output` may name one value, as in `intensity:open`. With `top=None`, every event is listed.
    """
    check_count("--depth", depth, 1)
    if top is not None:
        check_count("--top", top, 1)
    engine = bundle if isinstance(bundle, Engine) else open_engine(bundle, backend)
    name, part = _choose(engine, output)
    evidence = EventLog(Path(store), engine, writes=False)
    with closing(evidence.database):
        number = _find(evidence, event, time, None if key is None else str(key))
        target = _describe(evidence, number)
        past, served = _confirmed_past(evidence, target, depth)
        was_reset = resets(served, engine.manifest.meaning)
        since_reset = len(past.history) - 1 - np.flatnonzero(was_reset).max(initial=0)
        count = min(depth, int(since_reset))
        ranker, twin_error = _ranker(engine, past, served[name][-count - 1 :], name, twin)
        state = past.state if ranker is engine else ranker.initial_state
        whole = replay(ranker, state, past.history.inputs).outputs[name][-1].ravel()
        changes = (whole - _without_each(ranker, state, past.history.inputs, count, name))[:, part]
        causes = _causes(evidence, past.history.numbers[-count - 1 : -1], changes, top)
    return Explanation(
        event=target,
        output=output or name,
        value=served[name][-1].ravel()[part].tolist(),
        candidates=count,
        ranked_by="engine" if ranker is engine else "twin",
        twin_error=twin_error,
        causes=causes,
    )


def _choose(engine: Engine, output: str | None) -> tuple[str, slice]:
    """An output, and which of its values."""
    names = engine.manifest.meaning.without(engine.outputs, *REPORT, *FLAGS)
    name, has_part, label = (output or names[0]).partition(":")
    if name not in names:
        raise EdgessmError(f"--output {output}: this bundle has {listed(names)}.")
    if not has_part:
        return name, slice(None)
    size, role = math.prod(engine.outputs[name]), engine.manifest.meaning.role(name)
    labels = value_labels(role, size, engine.signature) or tuple(map(str, range(size)))
    if label not in labels:
        raise EdgessmError(f"--output {output}: the values of {name} are {listed(labels)}.")
    return name, slice(labels.index(label), labels.index(label) + 1)


def _find(store: EventLog, event: int | None, time: Time | None, key: str | None) -> int:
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
    numbered = {} if event is None else {"number = ?": int(event)}
    if (number := _last(store, of_key | numbered)) is None:
        raise DataError(f"Event {event} is not of the key {key!r}. Events count over all keys.")
    return number


def _at_time(store: EventLog, time: Time, of_key: dict[str, str]) -> int:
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


def _last(store: EventLog, conditions: dict, order: str = "number DESC") -> int | None:
    query = f"SELECT number FROM events WHERE {' AND '.join(conditions) or 1} ORDER BY {order}"
    return store.database.value(f"{query} LIMIT 1", *conditions.values())


def _describe(store: EventLog, number: int) -> StoredEvent:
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


def _as_given(written: str | None, time: float | None) -> float | str | None:
    try:
        return time if written is None else float(written)
    except ValueError:
        return written


def _confirmed_past(store: EventLog, target: StoredEvent, depth: int) -> tuple[Lineage, Outputs]:
    """An event's lineage and the outputs along it. The last must be the one that was served."""
    past = _lineage(store, target.key, target.number, depth + TWIN_WARM_UP_EVENTS)
    if past is None:
        raise DataError(
            f"The state before event {target.number:,} has passed the store's limit, so it cannot "
            "be replayed. Choose a later event, or record with a larger --retain-mib."
        )
    engine = store.engine
    outputs = replay(engine, past.state, past.history.inputs).outputs
    last = part_of(outputs, slice(-1, None))
    if digests(last, engine.manifest)[0] != past.history.digests[-1]:
        cause = "Something other than its events had changed the state."
        if (recorded_on := store.about["backend"]) != engine.backend:
            cause = f"It was recorded on another back end: pass --backend {recorded_on}."
        raise CheckError(f"Replay does not give the output of event {target.number:,}. {cause}")
    return past, outputs


def _lineage(store: EventLog, key: str, number: int, events: int) -> Lineage | None:
    """At least `events` before event `number`, unless the state had another source before them.

    None if the checkpoint before the event has been dropped.
    """
    engine, checkpoint = store.engine, store.checkpoint(key, before=number)
    if checkpoint is None:
        return None
    state, after = checkpoint.state, checkpoint.after
    count = len(store.history(key, after, number))
    while checkpoint and count <= events and not np.array_equal(state, engine.initial_state):
        if checkpoint.since is None:
            checkpoint = store.checkpoint(key, before=after)
        else:
            checkpoint = Checkpoint(checkpoint.since, None, engine.initial_state)
        if checkpoint:
            stretch = store.history(key, checkpoint.after, after)
            if not np.array_equal(replay(engine, checkpoint.state, stretch.inputs).state, state):
                break
            state, after, count = checkpoint.state, checkpoint.after, count + len(stretch)
    return Lineage(state, store.history(key, after, number))


def _ranker(
    engine: Engine, past: Lineage, served: np.ndarray, name: str, wants_twin: bool
) -> tuple[Engine, float | None]:
    """Rounding differs from replay to replay, so the twin ranks if it follows what was served."""
    if not wants_twin or not (engine.folder / TWIN).is_dir():
        return engine, None
    twin = open_engine(engine.folder / TWIN, engine.backend)
    meter = ErrorMeter(engine.manifest.meaning.role(name))
    outputs = replay(twin, twin.initial_state, past.history.inputs).outputs
    meter.add(served, outputs[name][-len(served) :])
    error = meter.error if math.isfinite(meter.error) else None
    return twin if meter.error <= MAX_TWIN_ERROR else engine, error


def _without_each(
    engine: Engine, state: np.ndarray, inputs: Outputs, count: int, output: str
) -> np.ndarray:
    """A flat row for each of the `count` events before the last, and NaN where replay fails.

    The replays share the events before the one that they leave out.
    """
    first, rows = length_of(inputs) - 1 - count, []
    state = replay(engine, state, part_of(inputs, slice(first))).state
    for at in range(first, first + count):
        later = part_of(inputs, slice(at + 1, None))
        if "gap" in later:  # the later events keep their times
            later["gap"] = np.append(later["gap"][0] + inputs["gap"][at], later["gap"][1:])
        rows.append(replay(engine, state, later).outputs[output][-1].flatten())
        state = replay(engine, state, part_of(inputs, slice(at, at + 1))).state
    return np.array(rows, np.float64).reshape(count, np.prod(engine.outputs[output], dtype=int))


def _causes(
    store: EventLog, numbers: np.ndarray, changes: np.ndarray, top: int | None
) -> tuple[Cause, ...]:
    """Of equal effects, the later event comes first."""
    effects, causes = np.linalg.norm(changes, axis=1), []
    for at in np.lexsort((-numbers, -effects))[:top].tolist():
        is_known = np.isfinite(effects[at])
        cause = Cause(
            event=_describe(store, int(numbers[at])),
            age=len(numbers) - at,
            effect=effects[at] if is_known else None,
            change=changes[at, 0] if is_known and changes.shape[1] == 1 else None,
        )
        causes.append(cause)
    return tuple(causes)
