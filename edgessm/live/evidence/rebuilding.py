"""The states that stored events can put in the place of a lost one, from the best to the last."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edgessm.bundle.policy import Reason
from edgessm.live.evidence.budget import budget
from edgessm.live.evidence.history import replay
from edgessm.live.evidence.store import Store


class Rebuilt(NamedTuple):
    state: np.ndarray
    events: int  # that were replayed
    since: int | None = None  # from a fresh state, on the events after this one; else it is exact
    floor: int | None = None  # this event or an earlier one did harm

    def __str__(self) -> str:
        start = "a checkpoint" if self.since is None else "a fresh state"
        return f"rebuilt from {start} and {self.events:,} stored events"


def rebuilds(store: Store, key: str, reason: Reason, most: int) -> Iterator[Rebuilt]:
    """Healthy states, which are made only as they are asked for.

    Replay is deterministic, so a fault that comes again from a checkpoint is the events' doing. A
    monitor needs many events to see it, and might pass a short replay that holds its cause: the
    policy's reset then stands. So does a reset that was meant to forget what came before a silence.
    """
    if reason not in (Reason.PERIOD, Reason.SILENCE):
        yield from from_checkpoint(store, key)
    if reason in (Reason.PERIOD, Reason.NOT_FINITE, Reason.CHECKSUM):
        yield from from_fresh(store, key, most)


def from_checkpoint(store: Store, key: str) -> Iterator[Rebuilt]:
    if checkpoint := store.checkpoint(key):
        history = store.history(key, checkpoint.after)
        replayed = replay(store.engine, checkpoint.state, history.inputs)
        if replayed.healthy:
            yield Rebuilt(replayed.state, len(history))


def from_fresh(store: Store, key: str, most: int) -> Iterator[Rebuilt]:
    """On the budget's latest events, then on half as many, and so on, to get past a harmful one."""
    engine, history = store.engine, store.retrievable(key, most)
    count = min(budget(history.risks, most), len(history))
    if (policy := engine.manifest.policy) and policy.period_events:
        count = min(count, policy.period_events // 2)  # they count towards the next reset
    for halvings in range(count.bit_length() + 1):
        recent = history.last(count >> halvings)
        since = int(recent.numbers[0]) - 1 if len(recent) else store.last
        replayed = replay(engine, engine.initial_state, recent.inputs)
        if replayed.healthy:
            yield Rebuilt(replayed.state, len(recent), since, since if halvings else None)
