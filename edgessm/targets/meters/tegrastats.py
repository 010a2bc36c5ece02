"""A Jetson's power rails, as NVIDIA's `tegrastats` prints them."""

import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from threading import Thread

from edgessm.targets.meters.jetson import USUAL_INTERVAL_S, total_rails
from edgessm.targets.meters.meter import Meter
from edgessm.targets.meters.trace import MeterError, Trace

# The present power comes first, then one or two averages. RAM 408/15823MB and GPU@28C do not match.
_RAIL = re.compile(r"(?<!\S)([A-Z][A-Z0-9_]*) (\d{1,9})(?:mW)?(?:/\d+(?:mW)?){1,2}(?!\S)")
PATIENCE_S = 10
PRINT_INTERVAL_MS = 100

Sample = tuple[float, dict[str, float]]  # Unix time, and watts by rail


def parse_rails(line: str) -> dict[str, float]:
    """Watts by rail."""
    return {name: int(milliwatts) / 1e3 for name, milliwatts in _RAIL.findall(line)}


class Tegrastats(Meter):
    name = "tegrastats"
    update_interval_s = USUAL_INTERVAL_S  # the sensor's, however often the program prints

    def __init__(self) -> None:
        if not shutil.which("tegrastats"):
            raise MeterError("The program is not on the PATH. On a Jetson, JetPack has it.")
        with self._running() as next_sample:
            if not (rails := next_sample()[1]):
                raise MeterError("It prints no power rails. Some releases do only for root.")
        self.rails = total_rails(rails)

    def record(self, work: Callable[[], object]) -> Trace:
        with self._running() as next_sample:
            samples = [next_sample()]
            work()
            ended_s = time.time()
            while samples[-1][0] < ended_s:
                samples.append(next_sample())
        whole = [(at, rails) for at, rails in samples if rails.keys() >= set(self.rails)]
        watts = [sum(rails[name] for name in self.rails) for _, rails in whole]
        return Trace.of_power([at for at, _ in whole], watts)

    @contextmanager
    def _running(self) -> Iterator[Callable[[], Sample]]:
        """Lines are timed as they arrive: their own stamps are optional, and in whole seconds."""
        command = ["tegrastats", "--interval", str(PRINT_INTERVAL_MS)]
        samples: SimpleQueue[Sample | None] = SimpleQueue()

        def listen() -> None:
            for line in process.stdout or ():
                samples.put((time.time(), parse_rails(line)))
            samples.put(None)

        def next_sample() -> Sample:
            try:
                if sample := samples.get(timeout=PATIENCE_S):
                    return sample
            except Empty:
                pass
            raise MeterError("It stopped printing. Check that `tegrastats` runs by itself.")

        with subprocess.Popen(command, stdout=subprocess.PIPE, errors="replace") as process:
            listener = Thread(target=listen, daemon=True)
            listener.start()
            try:
                yield next_sample
            finally:
                process.kill()
                listener.join(PATIENCE_S)
