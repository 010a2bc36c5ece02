"""Events as their user wrote them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from edgessm.data.table import Table
from edgessm.runtime.inputs import as_array


class Originals(NamedTuple):
    """One value for each event. A column is None where the model's input says all."""

    keys: Sequence[str]
    lines: Sequence[int] | None = None
    types: Sequence[str] | None = None
    times: Sequence[str] | None = None

    @classmethod
    def of_table(cls, keys: Sequence[str], table: Table) -> "Originals":
        def written(*roles: str) -> list[str] | None:
            names = [name for role in roles for name in table.roles.get(role, ())]
            columns = [table.frame[name] for name in names]
            if not columns or any(column.dtype == pl.Duration for column in columns):
                return None
            return pl.select(pl.concat_str(columns, separator=" ")).to_series().to_list()

        return cls(keys, table.rows.tolist(), written("type", "token"), written("time", "gap"))

    @classmethod
    def of_call(cls, keys: Sequence[str], columns: Mapping[str, Any]) -> "Originals":
        """From the arguments of a session's `run`, which may have names and dates."""

        def written(names: tuple[str, ...], kinds: str) -> list[str] | None:
            given = [
                as_array(name, columns[name]) for name in names if columns.get(name) is not None
            ]
            return given[0].astype(str).tolist() if given and given[0].dtype.kind in kinds else None

        return cls(keys, None, written(("type", "token"), "UO"), written(("time",), "M"))

    def take(self, part: slice) -> "Originals":
        lines, types, times = self[1:]
        return Originals(
            self.keys[part], lines and lines[part], types and types[part], times and times[part]
        )
