"""Changes how a float32 engine's state turns, from outside and between events.

Trial steps on a copy of the state show what a layer is about to do: how far it turns, and what it
writes. So this works on any bundle, with no model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from edgessm.bundle.manifest import Manifest, StateField
from edgessm.harness.states import turned

Preview = Callable[[np.ndarray], np.ndarray]  # from a state to the one after the coming event
_PROBE = 1024.0  # large, so that rounding what the event writes hardly blurs the angle


def floats(state: np.ndarray, field: StateField) -> np.ndarray:
    return state[field.offset_bytes :][: field.size_bytes].view(np.float32).reshape(field.shape)


class Rotor(Protocol):
    @property
    def tensor(self) -> StateField: ...

    def turns(self, state: np.ndarray, preview: Preview) -> np.ndarray:
        """How far the coming event turns each pair."""

    def bend(self, state: np.ndarray, turns: np.ndarray) -> None:
        """Make it turn this much further."""


@dataclass(frozen=True)
class Framed:
    """The state stands still, and a running phase turns what is written to it and read from it."""

    tensor: StateField
    phase: StateField

    def turns(self, state: np.ndarray, preview: Preview) -> np.ndarray:
        change = floats(preview(state), self.phase) - floats(state, self.phase)
        return change - np.rint(change)

    def bend(self, state: np.ndarray, turns: np.ndarray) -> None:
        floats(state, self.phase)[:] += turns

    def rewriting(self, state: np.ndarray, preview: Preview, turns: np.ndarray) -> np.ndarray:
        """What to add to the state after the event, so that its write is turned by `turns`."""
        written = _after(state, preview, self.tensor, 0.0)
        return turned(written, turns) - written


@dataclass(frozen=True)
class Modes:
    """The state itself turns: real parts, then imaginary ones."""

    tensor: StateField

    def turns(self, state: np.ndarray, preview: Preview) -> np.ndarray:
        probe, zero = np.array([[_PROBE], [0.0]]), 0.0
        after, written = (_after(state, preview, self.tensor, x) for x in (probe, zero))
        real, imaginary = np.moveaxis(after - written, -2, 0)
        return np.arctan2(imaginary, real) / math.tau

    def bend(self, state: np.ndarray, turns: np.ndarray) -> None:
        real, imaginary = np.moveaxis(floats(state, self.tensor), -2, 0)
        bent = (real + 1j * imaginary) * np.exp(1j * math.tau * turns)
        real[:], imaginary[:] = bent.real, bent.imag


def _after(
    state: np.ndarray, preview: Preview, tensor: StateField, before: np.ndarray | float
) -> np.ndarray:
    changed = state.copy()
    floats(changed, tensor)[:] = before
    return floats(preview(changed), tensor)


def find_rotors(bundle: Manifest, twin: Manifest) -> list[Rotor]:
    """In the order of the layers."""
    fields, rotors = {field.name: field for field in twin.state}, list[Rotor]()
    for slot in twin.slots:
        if slot.name in fields and slot.frame in fields:
            rotors.append(Framed(fields[slot.name], fields[slot.frame]))
        elif slot.name in fields and f"{slot.name}.angle" in bundle.formats:
            rotors.append(Modes(fields[slot.name]))
    return rotors
