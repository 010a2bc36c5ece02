"""Event files and simulated streams."""

from edgessm.data.events import Events, Splits
from edgessm.data.fitting import fit_to
from edgessm.data.reading import read_events, read_splits
from edgessm.data.simulation import simulate, simulate_hawkes, simulate_planted
from edgessm.data.table import Columns
from edgessm.data.writing import write_events

__all__ = [
    "Columns",
    "Events",
    "Splits",
    "fit_to",
    "read_events",
    "read_splits",
    "simulate",
    "simulate_hawkes",
    "simulate_planted",
    "write_events",
]
