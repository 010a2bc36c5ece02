"""A model's outputs as table rows, beside the user's own values."""

import math
from collections.abc import Mapping

import numpy as np
import polars as pl

from edgessm.data.events import Events
from edgessm.data.fitting import id_names
from edgessm.data.table import Table
from edgessm.signature import Signature

ECHOED_ROLES = ("sequence", "time", "gap", "type", "token")
PER_ID = {"type": ("type_logits", "intensity"), "token": ("logits",)}
# Parquet's index grows with columns × rows, so a whole vocabulary is kept as one list column.
MAX_TYPED_COLUMNS = 1024


class ResultLayout:
    """The columns of a result: the event as the user wrote it, a flag, and then the outputs."""

    def __init__(
        self,
        events: Events,
        signature: Signature,
        shapes: Mapping[str, tuple[int, ...]],
        typed: bool,
    ) -> None:
        """`typed` is for formats that, unlike CSV, have numbers and lists."""
        assert events.table
        self._taken: set[str] = set()
        own = _own_columns(events.table, typed)
        self._inputs = [column.alias(self.claim(column.name)) for column in own]
        self.unknown_count = 0
        if (ids := signature.ids) and ids.unknown is not None:
            unknown = events.columns[ids.name] == ids.unknown
            self._inputs.append(pl.Series(self.claim("unknown"), unknown))
            self.unknown_count = int(unknown.sum())
        self._outputs: dict[str, list[str]] = {}
        for name, shape in shapes.items():
            size = math.prod(shape)
            whole = typed and size > MAX_TYPED_COLUMNS
            columns = [name] if whole else _output_columns(name, size, signature)
            self._outputs[name] = list(map(self.claim, columns))
        self.values_per_row = len(self._inputs) + sum(map(math.prod, shapes.values()))
        self.columns = [column.name for column in self._inputs]
        self.columns += [column for columns in self._outputs.values() for column in columns]

    def claim(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def rows(self, start: int, stop: int, outputs: Mapping[str, np.ndarray]) -> pl.DataFrame:
        columns = [column[start:stop] for column in self._inputs]
        for output, names in self._outputs.items():
            values = outputs[output].reshape(stop - start, -1)
            spread = len(names) == values.shape[1]
            columns += map(pl.Series, names, np.ascontiguousarray(values.T) if spread else [values])
        return pl.DataFrame(columns)


def _output_columns(output: str, size: int, signature: Signature) -> list[str]:
    ids = signature.ids
    if signature.classes and output == "logits":
        return [f"{output}_{name}" for name in signature.classes]
    if ids and output in PER_ID[ids.name] and size <= ids.count:
        return [f"{output}_{name}" for name in id_names(ids)[:size]]
    return [output] if size == 1 else [f"{output}_{at}" for at in range(size)]


def _own_columns(table: Table, typed: bool) -> list[pl.Series]:
    roles = {name: role for role in ECHOED_ROLES for name in table.roles.get(role, ())}
    columns = [table.frame[name] for name in roles]
    return [_typed(column, roles[column.name]) for column in columns] if typed else columns


def _typed(column: pl.Series, role: str) -> pl.Series:
    """Names such as 007 or 1e3 would lose their spelling as numbers, and stay text."""
    if column.dtype != pl.String:
        return column
    whole, real = column.cast(pl.Int64, strict=False), column.cast(pl.Float64, strict=False)
    if whole.cast(pl.String).eq_missing(column).all():
        return whole
    return real if role in ("time", "gap") and not real.has_nulls() else column
