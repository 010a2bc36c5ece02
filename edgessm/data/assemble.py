"""From a table to events: parse the columns, group the sequences and put each in time order."""

import numpy as np
import polars as pl

from edgessm.data import values
from edgessm.data.columns import Columns
from edgessm.data.events import INPUTS, Events
from edgessm.data.table import Table
from edgessm.data.times import as_float, read_times
from edgessm.errors import DataError


def assemble(table: Table, options: Columns) -> Events:
    if table.frame.is_empty():
        raise DataError(f"{table.source} has no events.")
    table = table.with_roles(options)
    if not table.roles.keys() & {*INPUTS} and not options.ignored:
        choices = table.offer("--time-column, --type-column or --x-columns")
        raise DataError(f"{table.source} has no column named time, type or x0. {choices}")
    table, bounds, time = _in_order(table)
    roles = table.roles

    columns: dict[str, np.ndarray] = {
        role: values.vectors(table, roles[role]) for role in ("x", "y") if role in roles
    }
    labels = {}
    for role in ("type", "token", "label"):
        if role in roles:
            columns[role], labels[role] = values.ids(table, roles[role][0])
    dated = time is not None and time.dtype == pl.Datetime
    if time is not None:
        columns["time"] = _scaled(table, "time", as_float(time))
    if "gap" in roles:
        columns["gap"] = _scaled(table, "gap", values.numbers(table, roles["gap"][0]).to_numpy())
        table.refuse(columns["gap"] < 0, roles["gap"][0], "is negative.")

    named = "x" in roles and len(roles["x"]) == columns["x"].shape[1]
    return Events(
        columns,
        bounds,
        table.source,
        type_labels=labels.get("type") or labels.get("token"),
        feature_labels=tuple(roles["x"]) if named else None,
        class_labels=labels.get("label"),
        time_unit="s" if dated and options.time_factor == 1 else None,
        dated=dated,
        time_scale=options.time_scale,
        table=table,
    )


def _in_order(table: Table) -> tuple[Table, np.ndarray, pl.Series | None]:
    """Sort by sequence, then by time. Gives the rows, the sequences' bounds and the times.

    The order of rows in the file matters only between events of the same time.
    """
    sequence = np.zeros(table.frame.height, np.int32)
    if "sequence" in table.roles:
        sequence, _ = values.ids(table, table.roles["sequence"][0])
    time = read_times(table, table.roles["time"]) if "time" in table.roles else None
    keys = pl.DataFrame({"sequence": sequence} | ({} if time is None else {"time": time}))
    order = keys.select(pl.arg_sort_by(keys.columns, maintain_order=True)).to_series().to_numpy()
    starts = np.flatnonzero(np.diff(sequence[order], prepend=-1))
    return table.take(order), np.append(starts, len(order)), None if time is None else time[order]


def _scaled(table: Table, role: str, times: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        scaled = times.astype(np.float64) * table.options.time_factor
    table.refuse(np.isinf(scaled), table.roles[role][0], "overflows with this --time-scale.")
    return scaled
