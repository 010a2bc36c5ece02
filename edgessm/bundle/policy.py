"""A reset policy as a bundle records it, and what a session under one reports."""

from enum import IntEnum
from typing import Literal

from edgessm.signature import Record

Kind = Literal["never", "periodic", "silence", "adaptive", "rollback", "standby"]
MONITORED = ("adaptive", "rollback", "standby")


class Action(IntEnum):
    """From the mildest to the most drastic."""

    NONE = 0
    ALERT = 1  # the stream has changed, and the state was left as it is
    REPAIR = 2  # damage within 64 bytes was undone, or a damaged snapshot or standby was renewed
    TAKEOVER = 3
    ROLLBACK = 4
    RESET = 5


class Reason(IntEnum):
    NONE = 0
    PERIOD = 1
    SILENCE = 2
    NOT_FINITE = 3
    CHECKSUM = 4
    NORM = 5  # this and the next two are in the order of `TensorLimits.readings`
    SATURATION = 6
    COSINE = 7
    SURPRISE = 8

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class TensorLimits(Record):
    """For one recurrent tensor. None means no limit."""

    ceiling: float | None = None  # saturation is the share of values beyond this magnitude
    steady_norm: float | None = None  # the highest RMS that a constant input drove it to
    norm: float | None = None
    saturation: float | None = None
    cosine: float | None = None

    @property
    def readings(self) -> tuple[float | None, ...]:
        return self.norm, self.saturation, self.cosine


class ChangeLimits(Record):
    """The sum of each surprise's excess over `slack`, counted up to `most`, may reach `limit`."""

    slack: float = 0.0
    most: float = 0.0
    limit: float | None = None


class Forgetting(Record):
    """How much of an event is left in each recurrent tensor, by its age in events."""

    ages: tuple[int, ...]
    left: dict[str, tuple[float, ...]]  # the median share of an event's largest trace
    usual: dict[str, tuple[float, float]]  # most single probes' memories, over the median curve's


class Limits(Record):
    """Without calibration `events`, only the checksum and the check for NaNs can act."""

    events: int = 0
    false_rate: float = 1e-5  # the target, in actions per clean event
    tensors: dict[str, TensorLimits] = {}
    change: ChangeLimits = ChangeLimits()
    forgetting: Forgetting | None = None


class Policy(Record):
    kind: Kind
    period_events: int | None = None
    silence: float | None = None  # in the unit of the events' times
    limits: Limits | None = None
    layers: tuple[str, ...] = ()  # what each bit of the output `layers` stands for

    def __str__(self) -> str:
        if self.period_events:
            return f"{self.kind}:{self.period_events}"
        return f"{self.kind}:{self.silence:.4g}" if self.silence else self.kind

    def explain(self, action: float, reason: float, layers: float) -> str:
        """One event's report in words; empty if nothing was done."""
        if not action:
            return ""
        names = [name for bit, name in enumerate(self.layers) if int(layers) >> bit & 1]
        where = "every layer" if len(names) == len(self.layers) else ", ".join(names)
        why = Reason(int(reason)).label
        return f"{Action(int(action)).name.lower()} ({why}){where and ' in '}{where}"
