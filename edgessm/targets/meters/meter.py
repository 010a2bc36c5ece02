"""What every energy meter offers."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import ClassVar, Literal

from edgessm.targets.meters.trace import MeterError, Trace

Processor = Literal["cpu", "gpu"]

SHORTEST_POLL_S = 0.01  # polling costs energy too


class Meter(ABC):
    """Making one reads it, and raises `MeterError` with the remedy if that fails."""

    name: ClassVar[str]
    covers: ClassVar[tuple[Processor, ...]] = ("cpu", "gpu")
    rails: tuple[str, ...]  # what is added up
    update_interval_s: float

    @abstractmethod
    def record(self, work: Callable[[], object]) -> Trace:
        """Do the work, and give readings from before its start until after its end."""


class PolledMeter(Meter):
    """A sensor that gives only its present value, and is read by a thread."""

    @abstractmethod
    def read(self) -> Sequence[float]: ...

    @abstractmethod
    def trace(self, times_s: Sequence[float], readings: Sequence[Sequence[float]]) -> Trace: ...

    def record(self, work: Callable[[], object]) -> Trace:
        times_s, readings, done = [], [], Event()

        def take_reading() -> None:
            readings.append(self.read())
            times_s.append(time.time())

        def poll() -> None:
            while not done.wait(max(self.update_interval_s / 2, SHORTEST_POLL_S)):
                take_reading()
            take_reading()

        take_reading()
        with ThreadPoolExecutor(1) as thread:
            polling = thread.submit(poll)
            try:
                work()
            finally:
                done.set()
        polling.result()
        return self.trace(times_s, readings)


def read_number(path: Path) -> float:
    """The value in a file of sysfs."""
    try:
        return float(path.read_text())
    except PermissionError:
        raise MeterError(f"Only root may read it. Run `sudo chmod a+r {path}`.") from None
    except (OSError, ValueError) as error:
        raise MeterError(f"{path} gives no number ({error}). Check its driver.") from None
