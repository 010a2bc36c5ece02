"""What a model reads from each event. Models, event files and bundles all agree on it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Validated, immutable, plain data."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Ids(Record):
    """An integer input in `range(count)`."""

    name: Literal["type", "token"]
    count: int
    labels: tuple[str, ...] | None = None  # the user's names by id, if the data had names
    unknown: int | None = None  # the id that a name outside `labels` steps as


class Features(Record):
    """The vector input `x`."""

    count: int
    labels: tuple[str, ...] | None = None


class Timing(Record):
    """How event times, in the user's unit, become the inputs `gap` and `elapsed`."""

    origin: float | None = None  # the first gap counts from here; with None it is `first_gap`
    first_gap: float = 0.0
    typical_gap: float = 1.0  # the scale of simulated streams
    unit: str | None = None  # "s" where the data had dates
    # For a model that reads `elapsed`, the time since the origin: how far that may go, and
    # whether a session then restarts with a new origin or refuses the event.
    max_time: float | None = None
    restarts: bool = False


class Signature(Record):
    """The inputs of one event."""

    ids: Ids | None = None
    features: Features | None = None
    timing: Timing | None = None
