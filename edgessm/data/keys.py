"""Whether the column that tells a file's streams apart is the right one."""

from dataclasses import replace

import numpy as np
import polars as pl

from edgessm.data.columns import NO_KEY, ROLES
from edgessm.data.table import Table, listed
from edgessm.errors import DataError
from edgessm.signature import Signature
from edgessm.units import plain

MIN_COUNTER_ROWS = 10
MIN_COUNTER_PERIOD = 128  # a shorter cycle may be machines that report in turn
COUNTER_SHARE = 0.9  # of the rows


def check_key(table: Table, signature: Signature) -> None:
    """Refuse rows whose streams would merge for lack of a key, or that a counter would scatter."""
    options, trained = table.options, signature.file_options.key
    if options.key is not None or options.is_keyless:
        return
    if "sequence" in table.roles:
        _refuse_counter(table)
    elif trained and (rivals := _possible_keys(table, signature)):
        raise DataError(
            f"the model was trained with the key {trained!r}, which {table.source} lacks. "
            f"It has {listed(rivals)}. Pass --key with the column that tells its streams apart, "
            f"or --key {NO_KEY} if it is one stream."
        )


def with_checked_key(table: Table) -> Table:
    """A key that was found by its name becomes an option, so that a model remembers it."""
    if table.options.key is not None or "sequence" not in table.roles:
        return table
    _refuse_counter(table)
    return replace(table, options=replace(table.options, key=table.roles["sequence"][0]))


def _refuse_counter(table: Table) -> None:
    name = table.roles["sequence"][0]
    keys = table.frame[name][np.argsort(table.rows, kind="stable")]
    if len(keys) < MIN_COUNTER_ROWS:
        return
    steps = keys.cast(pl.String).str.strip_chars().cast(pl.Float64, strict=False).diff().abs()
    wraps = keys.n_unique() >= MIN_COUNTER_PERIOD and (steps == 1).sum() > COUNTER_SHARE * len(keys)
    if wraps or keys.n_unique() > COUNTER_SHARE * len(keys):
        raise DataError(
            f"{table.source}: '{name}' seems to count the rows, so as the key it would put each "
            f"in another stream. Pass --key with the right column, --key {NO_KEY} for one stream, "
            f"or --key '{name}' if it is the key."
        )


def _possible_keys(table: Table, signature: Signature) -> list[str]:
    """The unread columns whose values recur as names do. With no rows, all the unread columns."""
    features = signature.features and signature.features.labels
    read = [*ROLES, *(features or ()), *(name for names in table.roles.values() for name in names)]
    options = table.options
    known = {plain(name) for name in (*read, *options.sought("type"), *options.sought("x"))}
    known |= {plain(name) for role in ("x", "y") for name in table.named_as(role)}
    unread = [column for column in table.frame if plain(column.name) not in known]
    return [column.name for column in unread if column.is_empty() or _recurs(column)]


def _recurs(column: pl.Series) -> bool:
    if column.dtype.is_nested() or column.dtype == pl.Binary:
        return False
    words = column.drop_nulls().cast(pl.String)
    is_measured = words.str.contains(r"^\s*[+-]?\d*[.,]\d*[1-9]\d*([eE][+-]?\d+)?\s*$").any()
    return not is_measured and 1 < words.n_unique() < max(len(words), MIN_COUNTER_ROWS)
