"""Events or outputs as named arrays, each with a row per event."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Rows = dict[str, np.ndarray]


def length_of(rows: Mapping[str, np.ndarray]) -> int:
    return len(next(iter(rows.values())))


def part_of(rows: Rows, which: Any) -> Rows:
    return {name: values[which] for name, values in rows.items()}


def joined(parts: Sequence[Rows]) -> Rows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
