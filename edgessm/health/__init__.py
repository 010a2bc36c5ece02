"""What keeps a damaged state from being served: checks, monitors and reset policies."""

import math
from typing import get_args

from edgessm.bundle.policy import MONITORED, Kind, Limits, Policy
from edgessm.errors import EdgessmError

PERIOD_EVENTS = 10_000
_FORMS = "never, periodic[:EVENTS], silence[:GAP], or adaptive, rollback or standby[:FALSE_RATE]"


def parse_policy(text: str) -> Policy:
    """What the text leaves open, a silence or the monitors' limits, is found by calibration."""
    name, colon, argument = str(text).partition(":")
    kind = next((kind for kind in get_args(Kind) if kind == name), None)
    if kind is None or (kind == "never" and colon):
        raise EdgessmError(f"--reset {text}: there is no such policy. Use {_FORMS}.")
    number = _number(argument) if colon else None
    if kind in MONITORED:
        if number is not None and not 0 < number <= 1e-3:
            raise EdgessmError(f"--reset {text}: pass false alarms per event, 0.001 at most.")
        return Policy(kind=kind, limits=Limits(false_rate=number) if number else Limits())
    if kind == "periodic":
        if number is not None and not (1 <= number < 2**32 and number.is_integer()):
            raise EdgessmError(f"--reset {text}: pass a whole number of events, such as 10000.")
        return Policy(kind=kind, period_events=int(number or PERIOD_EVENTS))
    if number is not None and not 0 < number < math.inf:
        raise EdgessmError(f"--reset {text}: pass a gap above 0, in the unit of the events' times.")
    return Policy(kind=kind, silence=number)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
