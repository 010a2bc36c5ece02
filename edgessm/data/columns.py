"""What the user says about a file: which columns play which part, and how values are written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from edgessm.errors import DataError
from edgessm.signature import Signature

# The parts that a column can play. A column with the name of a part needs no option.
ROLES = ("sequence", "time", "gap", "type", "token", "x", "label", "y")
OPTIONS = {
    "sequence": "--key",
    "time": "--time-column",
    "type": "--type-column",
    "x": "--x-columns",
}


@dataclass(frozen=True)
class Columns:
    """How to read an event file. Every field is optional."""

    time: str | Sequence[str] | None = None  # one column, or the date and the time of day
    type: str | None = None
    x: str | Sequence[str] | None = None
    key: str | None = None  # tells sequences apart
    time_format: str | None = None  # in strftime's notation, for dates that are not ISO 8601
    time_scale: float | None = None  # multiplies times
    decimal: str | None = None  # "." or ","; the other one then groups thousands
    encoding: str | None = None
    ignored: frozenset[str] = frozenset()  # roles to leave unread

    def __post_init__(self) -> None:
        if len(self.given("time")) > 2:
            raise DataError("give --time-column once, or twice for a date and a time of day.")
        if self.decimal not in (None, ".", ","):
            raise DataError(f"--decimal {self.decimal}: pass '.' or ','.")
        if self.time_scale is not None and not 0 < self.time_scale < math.inf:
            raise DataError(f"--time-scale {self.time_scale}: pass a positive number.")

    @classmethod
    def from_options(
        cls,
        time_column: str | Sequence[str] | None = None,
        type_column: str | None = None,
        x_columns: str | None = None,
        key: str | None = None,
        **others: Any,
    ) -> "Columns":
        """From the command line's options, where features are separated by commas."""
        features = tuple(x_columns.split(",")) if x_columns else None
        return cls(time_column, type_column, features, key, **others)

    def only_for(self, signature: Signature) -> "Columns":
        """Leave unread the targets and whatever else the model does not take.

        Times are read in any case, since they put the events in order.
        """
        unread = {"label", "y"}
        if not signature.ids:
            unread |= {"type", "token"}
        if not signature.features:
            unread.add("x")
        if not signature.timing:
            unread.add("gap")
        return replace(self, ignored=frozenset(unread))

    def given(self, role: str) -> list[str]:
        """The names that the user gave for a role."""
        names = {"sequence": self.key, "time": self.time, "type": self.type, "x": self.x}.get(role)
        return [names] if isinstance(names, str) else list(names or ())
