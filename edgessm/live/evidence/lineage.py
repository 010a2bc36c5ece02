"""The state and the events that an output came from, as far back as replay can confirm them."""

from typing import NamedTuple

import numpy as np

from edgessm.live.evidence.history import History, replay
from edgessm.live.evidence.store import Store


class Lineage(NamedTuple):
    state: np.ndarray
    history: History  # its last event is the one in question


def lineage(store: Store, key: str, number: int, events: int) -> Lineage | None:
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
            checkpoint = checkpoint._replace(
                after=checkpoint.since, since=None, state=engine.initial_state
            )
        if checkpoint:
            stretch = store.history(key, checkpoint.after, after)
            if not np.array_equal(replay(engine, checkpoint.state, stretch.inputs).state, state):
                break
            state, after, count = checkpoint.state, checkpoint.after, count + len(stretch)
    return Lineage(state, store.history(key, after, number))
