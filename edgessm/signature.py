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
    unit_confirmed: bool = False  # the user gave an imported model's `time_scale`


class FileOptions(Record):
    """What the user said about a model's event file, as in `Columns`. Later files need not."""

    key: str | None = None
    time: tuple[str, ...] = ()
    type: str | None = None
    x: tuple[str, ...] = ()
    time_format: str | None = None
    time_scale: float | None = None
    decimal: str | None = None
    encoding: str | None = None


class Signature(Record):
    """The inputs of one event, and the user's names around them."""

    ids: Ids | None = None
    features: Features | None = None
    timing: Timing | None = None
    classes: tuple[str, ...] | None = None  # a classifier's, in the order of its logits
    file_options: FileOptions = FileOptions()


class Origin(Record):
    """How a model was trained. Models with equal `recipe` differ only in their seeds."""

    format_version: Literal[1] = 1
    recipe: str  # a digest of the settings and the events
    seeds: tuple[int, ...]  # of the training, and of each fine-tuning
