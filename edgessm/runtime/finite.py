"""States that are not finite: finding them outside C, and measuring past them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edgessm.bundle.manifest import FiniteCheck, Manifest
from edgessm.errors import StateError
from edgessm.runtime.rows import length_of

_EXPONENT = 0x7F80  # of a bfloat16, which is also the upper half of a float32


class FiniteTest:
    """Reads the fields that the manifest lists for a check, in one state or in rows of them."""

    def __init__(self, manifest: Manifest) -> None:
        self._before = _upper_halves(manifest, "before")
        self._after = _upper_halves(manifest, "before", "after")

    def before(self, state: np.ndarray) -> bool:
        return _all_finite(state, self._before)

    def after(self, state: np.ndarray) -> bool:
        return _all_finite(state, self._after)


def _upper_halves(manifest: Manifest, *checks: FiniteCheck) -> np.ndarray:
    positions = [np.zeros(0, np.intp)]
    for field in manifest.state:
        if field.finite_check in checks:
            halves = 2 if field.storage == "float32" else 1
            positions.append(field.offset_bytes // 2 + np.arange(1, field.size + 1) * halves - 1)
    return np.concatenate(positions)


def _all_finite(state: np.ndarray, positions: np.ndarray) -> bool:
    halves = state[..., : state.shape[-1] // 2 * 2].view(np.uint16).take(positions, axis=-1)
    return bool((halves & _EXPONENT).max(initial=0) != _EXPONENT)


def run_through(session: Any, columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`session.run` for a measurement, to which a dead state is a result: its rows are NaN."""
    try:
        return dict(session.run(**columns))
    except StateError as error:
        count = length_of(columns)
        return {
            name: np.concatenate([x, np.full((count - len(x), *x.shape[1:]), np.nan, x.dtype)])
            for name, x in error.served.items()
        }
