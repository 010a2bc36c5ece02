"""JSON, JSON lines and pickles: records of events, or EasyTPP's sequences of them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from edgessm.data.formats.safe_pickle import load_data
from edgessm.data.formats.source import SourceFile, check_columns
from edgessm.data.table import Columns, Table
from edgessm.errors import DataError

EASYTPP_ROLES = {"time_since_start": "time", "time_since_last_event": "gap", "type_event": "type"}
SPLIT_KEYS = {"train": "train", "dev": "dev", "validation": "dev", "test": "test"}
MIN_KEY_SHARE = 1 / 16  # of the records; a rarer key is no column, which keeps the table linear
SPACE = re.compile(r"\s*")


def read_json(source: SourceFile, options: Columns) -> Table:
    documents = list(_documents(source.text(options)))
    return _table(documents[0] if len(documents) == 1 else documents, source)


def read_pickle(source: SourceFile, options: Columns) -> Table:
    return _table(load_data(source), source)


def _documents(text: str) -> Iterator[Any]:
    """The JSON values that follow one another in a text, whether it has one or one to a line."""
    decoder, at = json.JSONDecoder(), 0
    while (space := SPACE.match(text, at)) and space.end() < len(text):
        document, at = decoder.raw_decode(text, space.end())
        yield document


def _table(content: Any, source: SourceFile) -> Table:
    splits = {}
    if isinstance(content, dict):
        listed = {key: content[key] for key in SPLIT_KEYS if isinstance(content.get(key), list)}
        splits = {SPLIT_KEYS[key]: records for key, records in listed.items() if records}
        content = _choose(splits, source) if listed else [content]
    if not isinstance(content, list):
        raise DataError(f"{source.name} holds no list of events or of sequences.")
    of_sequences = bool(content) and _is_sequence(content[0])
    table = _from_sequences(content, source) if of_sequences else _from_events(content, source)
    return replace(table, splits=tuple(splits))


def _choose(splits: dict[str, list[Any]], source: SourceFile) -> list[Any]:
    if len(splits) > 1 and source.split not in splits:
        raise DataError(f"{source.name} has no {source.split} split, only {' and '.join(splits)}.")
    return splits.get(source.split) or next(iter(splits.values()), [])


def _is_sequence(record: Any) -> bool:
    if isinstance(record, dict):
        return any(isinstance(record.get(key), list) for key in EASYTPP_ROLES)
    return isinstance(record, list)


def _from_events(records: list[Any], source: SourceFile) -> Table:
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise DataError(f"{source.name}, record {number}: an event must be an object.")
    _check_count(sum(map(len, records)), source)
    counts = Counter(key for record in records for key in record)
    keys = [key for key, count in counts.items() if count >= MIN_KEY_SHARE * len(records)]
    check_columns(len(keys), source.name)
    columns = {str(key): _series([record.get(key) for record in records], source) for key in keys}
    return replace(Table.numbered(pl.DataFrame(columns), source.name), row_noun="record")


def _from_sequences(sequences: list[Any], source: SourceFile) -> Table:
    columns: dict[str, list[Any]] = {role: [] for role in EASYTPP_ROLES.values()}
    bounds = [0]
    for number, sequence in enumerate(sequences, 1):
        lists = _parallel_lists(sequence, f"{source.name}, sequence {number}")
        bounds.append(bounds[-1] + max(map(len, lists.values())))
        _check_count(bounds[-1], source)
        for key, role in EASYTPP_ROLES.items():
            columns[role] += lists.get(key) or [None] * (bounds[-1] - bounds[-2])
    ids = pl.Series("sequence", np.repeat(np.arange(len(sequences)), np.diff(bounds)))
    series = [_series(cells, source).alias(role) for role, cells in columns.items()]
    frame = pl.DataFrame([ids, *(one for one in series if one.null_count() < len(one))])
    return replace(Table.numbered(frame, source.name), row_noun="event")


def _parallel_lists(sequence: Any, place: str) -> dict[str, list[Any]]:
    """EasyTPP's pickles have a list of events for a sequence, and its JSON a record of lists."""
    if isinstance(sequence, list) and all(isinstance(event, dict) for event in sequence):
        return {key: [event.get(key) for event in sequence] for key in EASYTPP_ROLES}
    record = sequence if isinstance(sequence, dict) else {}
    lists = {key: record[key] for key in EASYTPP_ROLES if isinstance(record.get(key), list)}
    if len({len(cells) for cells in lists.values()}) != 1:
        raise DataError(f"{place}: expected lists of one length under {', '.join(EASYTPP_ROLES)}.")
    return lists


def _series(cells: list[Any], source: SourceFile) -> pl.Series:
    """Numbers, lists of numbers, or else text. What is nested more deeply counts as empty."""
    kinds = set(map(type, cells)) - {type(None)}
    if kinds <= {float} or kinds == {bool}:
        return pl.Series(cells, dtype=pl.Boolean if bool in kinds else pl.Float64)
    _check_count(sum(len(cell) for cell in cells if isinstance(cell, list | str)), source, 64)
    if kinds == {list}:
        rows = [[x if type(x) in (int, float) else None for x in cell or ()] for cell in cells]
        return pl.Series(rows, dtype=pl.List(pl.Float64), strict=False)
    words = [str(cell) if isinstance(cell, str | int | float) else None for cell in cells]
    return pl.Series(words, dtype=pl.String)


def _check_count(count: int, source: SourceFile, per_byte: int = 1) -> None:
    """A pickle can refer to one list many times over, and so describe far more than it holds."""
    if count > per_byte * len(source.content):
        raise DataError(f"{source.name} repeats its content by reference. Save it as CSV.")
