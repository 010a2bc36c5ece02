"""What the user says about a file: which columns play which part, and how values are written."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from edgessm.errors import DataError
from edgessm.signature import FileOptions, Signature

# The parts that a column can play. A column with the name of a part needs no option.
ROLES = ("sequence", "time", "gap", "type", "token", "x", "label", "y")
OPTIONS = {
    "sequence": "--key",
    "time": "--time-column",
    "type": "--type-column",
    "x": "--x-columns",
}
NO_KEY = "none"  # as the key: the file is one stream, whatever its columns are called
_FIELDS = {"sequence": "key", "time": "time", "type": "type", "x": "x"}


@dataclass(frozen=True)
class Columns:
    """How to read an event file. Every field is optional."""

    time: str | Sequence[str] | None = None  # one column, or the parts of a date, in order
    type: str | None = None
    x: str | Sequence[str] | None = None
    key: str | None = None  # tells sequences apart; "none" for a single one
    time_format: str | None = None  # in strftime's notation, for dates that are not ISO 8601
    time_scale: float | None = None  # multiplies times
    decimal: str | None = None  # "." or ","; the other one then groups thousands
    encoding: str | None = None
    ignored: frozenset[str] = frozenset()  # roles to leave unread
    remembered: FileOptions = field(default_factory=FileOptions)  # stand in for those not given
    year: int | str | None = None  # of the first row, for dates that have none; or "now"

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise DataError(f"--decimal {self.decimal}: pass '.' or ','.")
        if self.year is not None and not re.fullmatch(r"[1-9]\d{3}|now", str(self.year)):
            raise DataError(f"--year {self.year}: pass a year of four digits, or now.")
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

    def defaulting_to(self, signature: Signature) -> "Columns":
        """Fall back on the options that a model remembers, as far as they fit the file."""
        return replace(self, remembered=signature.file_options)

    def only_for(self, signature: Signature) -> "Columns":
        """`defaulting_to`, but leave unread the targets and all else that the model does not take.

        Times are read in any case, since they put the events in order.
        """
        unread = {"label", "y"}
        if not signature.ids:
            unread |= {"type", "token"}
        if not signature.features:
            unread.add("x")
        if not signature.timing:
            unread.add("gap")
        return replace(self.defaulting_to(signature), ignored=frozenset(unread))

    def given(self, role: str) -> list[str]:
        """The names that the user gave for a role."""
        return _names(self, role)

    def sought(self, role: str) -> list[str]:
        """The names that may stand for a role in a file."""
        if role == "sequence" and self.is_keyless:
            return []
        return [role, *(self.given(role) or _names(self.remembered, role))]

    def settled(self, has_column: Callable[[str], object]) -> "Columns":
        """Give each open role its remembered columns, if the file has them and they are free."""
        taken = {name for role in _FIELDS for name in self.given(role)}
        recalled: dict[str, Any] = {
            _FIELDS[role]: getattr(self.remembered, _FIELDS[role])
            for role in _FIELDS
            if not self.given(role)
            and (names := _names(self.remembered, role))
            and all(map(has_column, names))
            and taken.isdisjoint(names)
        }
        return replace(self, **recalled)

    @property
    def is_keyless(self) -> bool:
        return (self.key or self.remembered.key) == NO_KEY

    @property
    def time_factor(self) -> float:
        return self.time_scale or self.remembered.time_scale or 1.0

    def to_remember(self) -> FileOptions:
        options = {name: getattr(self, name) for name in FileOptions.model_fields}
        lists = {"time": self.given("time"), "x": self.given("x")}
        return FileOptions.model_validate(options | lists)


def _names(options: Columns | FileOptions, role: str) -> list[str]:
    names = getattr(options, _FIELDS[role]) if role in _FIELDS else None
    return [names] if isinstance(names, str) else list(names or ())
