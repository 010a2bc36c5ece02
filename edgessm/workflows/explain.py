"""Which events led to an output: replaying a store's events without each of them."""

import math
from contextlib import closing
from os import PathLike
from pathlib import Path

import numpy as np

from edgessm.bundle.manifest import TWIN
from edgessm.data.fitting import id_names
from edgessm.data.results import PER_ID
from edgessm.data.table import listed
from edgessm.errors import CheckError, DataError, EdgessmError
from edgessm.harness.error import ErrorMeter
from edgessm.live.evidence.ablation import without_each
from edgessm.live.evidence.history import digests, replay
from edgessm.live.evidence.lineage import Lineage, lineage
from edgessm.live.evidence.lookup import StoredEvent, Time, describe, find
from edgessm.live.evidence.store import Store
from edgessm.live.evidence.trouble import resets
from edgessm.meaning import FLAGS, REPORT
from edgessm.runtime import Engine, load
from edgessm.runtime.engine import Outputs
from edgessm.runtime.rows import part_of
from edgessm.signature import Record

DEPTH = 256
TWIN_WARM_UP_EVENTS = 2048  # no checkpoint fits the twin, so it starts afresh this far back
MAX_TWIN_ERROR = 0.25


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
    if depth < 1 or (top is not None and top < 1):
        raise EdgessmError("--depth and --top take a whole number from 1 up.")
    engine = bundle if isinstance(bundle, Engine) else load(bundle, backend)
    name, part = _choose(engine, output)
    evidence = Store(Path(store), engine, writes=False)
    with closing(evidence.database):
        target = describe(evidence, find(evidence, event, time, None if key is None else str(key)))
        past, served = _confirmed_past(evidence, target, depth)
        was_reset = resets(served, engine.manifest.meaning)
        since_reset = len(past.history) - 1 - np.flatnonzero(was_reset).max(initial=0)
        count = min(depth, int(since_reset))
        ranker, twin_error = _ranker(engine, past, served[name][-count - 1 :], name, twin)
        state = past.state if ranker is engine else ranker.initial_state
        whole = replay(ranker, state, past.history.inputs).outputs[name][-1].ravel()
        changes = (whole - without_each(ranker, state, past.history.inputs, count, name))[:, part]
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
    size, ids = math.prod(engine.outputs[name]), engine.signature.ids
    labels = engine.signature.classes if name == "logits" else None
    if not labels and ids and name in PER_ID[ids.name] and size <= ids.count:
        labels = id_names(ids)[:size]
    labels = labels or tuple(map(str, range(size)))
    if label not in labels:
        raise EdgessmError(f"--output {output}: the values of {name} are {listed(labels)}.")
    return name, slice(labels.index(label), labels.index(label) + 1)


def _confirmed_past(store: Store, target: StoredEvent, depth: int) -> tuple[Lineage, Outputs]:
    """What led to an event, and outputs on the way that are, for it, the ones that were served."""
    past = lineage(store, target.key, target.number, depth + TWIN_WARM_UP_EVENTS)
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


def _ranker(
    engine: Engine, past: Lineage, served: np.ndarray, name: str, wants_twin: bool
) -> tuple[Engine, float | None]:
    """Rounding differs from replay to replay, so the twin ranks if it follows what was served."""
    if not wants_twin or not (engine.folder / TWIN).is_dir():
        return engine, None
    twin = load(engine.folder / TWIN, engine.backend)
    meter = ErrorMeter(engine.manifest.meaning.role(name))
    outputs = replay(twin, twin.initial_state, past.history.inputs).outputs
    meter.add(served, outputs[name][-len(served) :])
    error = meter.error if math.isfinite(meter.error) else None
    return twin if meter.error <= MAX_TWIN_ERROR else engine, error


def _causes(
    store: Store, numbers: np.ndarray, changes: np.ndarray, top: int | None
) -> tuple[Cause, ...]:
    """Of equal effects, the later event comes first."""
    effects, causes = np.linalg.norm(changes, axis=1), []
    for at in np.lexsort((-numbers, -effects))[:top].tolist():
        is_known = np.isfinite(effects[at])
        cause = Cause(
            event=describe(store, int(numbers[at])),
            age=len(numbers) - at,
            effect=effects[at] if is_known else None,
            change=changes[at, 0] if is_known and changes.shape[1] == 1 else None,
        )
        causes.append(cause)
    return tuple(causes)
