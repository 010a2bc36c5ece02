"""An external meter, read through the file that its own software is writing."""

import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgessm.data import Columns, values
from edgessm.data.formats import read_table
from edgessm.data.table import Table, listed
from edgessm.data.times import as_float, read_times
from edgessm.signature import FileOptions
from edgessm.targets.meters.meter import Meter, MeterError, Trace
from edgessm.units import plain

# A column's name says its unit, and the factor takes that to W, V, A or J.
UNITS = {
    "time": {"time": 1, "times": 1, "timestamp": 1, "timems": 1e-3, "timestampms": 1e-3},
    "power": {"powerw": 1, "watts": 1, "powermw": 1e-3, "poweruw": 1e-6},
    "voltage": {"voltagev": 1, "volts": 1, "voltagemv": 1e-3},
    "current": {"currenta": 1, "amps": 1, "currentma": 1e-3, "currentua": 1e-6},
    "energy": {"energyj": 1, "joules": 1, "energymj": 1e-3, "energywh": 3600},
}
MIN_ROWS = 4
MAX_LAG_S = 30  # loggers buffer their output
RETRY_S = 0.5


class MeterLog(Meter):
    name = "log"

    def __init__(self, path: Path, options: Columns | None = None) -> None:
        self._path, self._options, self.rails = path, options, (path.name,)
        times_s = read_log(path, options).times_s
        self.update_interval_s = float(np.median(np.diff(times_s)))
        if abs(age_s := time.time() - times_s[-1]) > MAX_LAG_S:
            raise MeterError(
                f"{path} ends {abs(age_s):,.0f} s {'before' if age_s > 0 else 'after'} this "
                "machine's time. Start the logger first, and have it write Unix seconds or dates "
                "with their time zone."
            )

    def record(self, work: Callable[[], object]) -> Trace:
        work()
        ended_s = time.time()
        while (trace := read_log(self._path, self._options)).times_s[-1] < ended_s:
            if time.time() > ended_s + MAX_LAG_S:
                raise MeterError(f"{self._path} has stopped growing. Keep the logger running.")
            time.sleep(RETRY_S)
        return trace


def read_log(path: Path, options: Columns | None = None) -> Trace:
    """A table with times, and power, or voltage and current, or a running total of energy."""
    table = _read_whole_rows(path, options or Columns())
    found = _quantities(table)
    table = replace(table, roles={"x": [name for name, _ in found.values()]})

    def column(quantity: str) -> np.ndarray:
        name, factor = found[quantity]
        numbers = values.numbers(table, name).to_numpy() * float(factor)
        table.refuse(numbers < 0, name, "is negative. Check which way round the meter is wired.")
        return numbers

    name, factor = found["time"]
    times = read_times(table, [name])
    times_s = as_float(times) * (factor if times.dtype.is_numeric() else 1)
    early = np.diff(times_s, prepend=-np.inf) <= 0
    table.refuse(early, name, "is not after the time above it. Log times with their fractions.")
    if "power" in found:
        return Trace.of_power(times_s, column("power"))
    if "energy" in found:
        return Trace.of_counters(times_s, column("energy")[:, None])
    return Trace.of_power(times_s, column("voltage") * column("current"))


def _read_whole_rows(path: Path, options: Columns) -> Table:
    """The last row may be half written. Options meant for events apply only if they fit."""
    hints = FileOptions(time_format=options.time_format, decimal=options.decimal)
    reading = Columns(remembered=hints, encoding=options.encoding)
    headings = [name for names in UNITS.values() for name in names]
    table = read_table(path, replace(reading, x=headings), "test")
    if table.frame.height < MIN_ROWS:
        raise MeterError(f"{path} has under {MIN_ROWS} readings. Start the logger first.")
    return replace(table.take(np.arange(table.frame.height - 1)), options=reading)


def _quantities(table: Table) -> dict[str, tuple[str, float]]:
    """The column of each quantity that is there, and its factor."""
    found: dict[str, tuple[str, float]] = {}
    for name in table.frame.columns:
        key = re.sub(r"\(repeat\d+\)|[][()/]", "", plain(name)).replace("μ", "u")
        for quantity, factors in UNITS.items():
            if key in factors and quantity in found:
                both = listed([found[quantity][0], name])
                raise MeterError(f"{table.source} has two {quantity} columns: {both}. Keep one.")
            if key in factors:
                found[quantity] = name, factors[key]
    measures = found.keys() & {"power", "energy"} or found.keys() >= {"voltage", "current"}
    if "time" not in found or not measures:
        raise MeterError(
            f"{table.source} has the columns {listed(table.frame.columns)}. A meter's log needs "
            "time, and power_w, power_mw or energy_j, or else voltage_v and current_a."
        )
    return found
