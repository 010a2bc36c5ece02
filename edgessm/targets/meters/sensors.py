"""Built-in sensors: a Jetson's power rails, and the energy counters of CPUs and NVIDIA cards."""

import ctypes
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

import numpy as np

from edgessm.targets.meters.meter import Meter, MeterError, PolledMeter, Trace, read_number

# The rails that make up a module's power. Its others lie within these, and would count twice.
TOTALS = (
    ("VIN",),  # Thor, with its carrier board
    ("VDD_IN",),  # Orin Nano, Orin NX, Xavier NX
    ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"),  # AGX Orin
    ("GPU", "CPU", "SOC", "CV", "VDDRQ", "SYS5V"),  # AGX Xavier
)
USUAL_INTERVAL_S = 0.43  # an INA3221 that averages 512 samples of 3 channels, 280 µs each

# The present power comes first, then one or two averages. RAM 408/15823MB and GPU@28C do not match.
_RAIL = re.compile(r"(?<!\S)([A-Z][A-Z0-9_]*) (\d{1,9})(?:mW)?(?:/\d+(?:mW)?){1,2}(?!\S)")
TIMEOUT_S = 10
PRINT_INTERVAL_MS = 100

Sample = tuple[float, dict[str, float]]  # Unix time, and watts by rail

_NVML_NOT_SUPPORTED = 3


class JetsonRails(PolledMeter):
    """A Jetson's INA3221 and INA238 monitors, in sysfs."""

    name = "jetson"

    def __init__(self, root: Path = Path("/")) -> None:
        found = dict(_find_rails(root / "sys/bus/i2c/drivers"))
        if not found:
            raise MeterError(
                "There is no INA3221 or INA238 in sysfs. In a container on a Jetson, mount /sys."
            )
        self.rails = total_rails(found)
        self._summed = [found[name] for name in self.rails]
        self.update_interval_s = max(_update_interval_s(rail.chip) for rail in self._summed)
        self.read()

    def read(self) -> list[float]:
        return [rail.watts() for rail in self._summed]

    def trace(self, times_s: Sequence[float], readings: Sequence[Sequence[float]]) -> Trace:
        return Trace.of_power(times_s, np.sum(readings, axis=1))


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
            with suppress(Empty):
                if sample := samples.get(timeout=TIMEOUT_S):
                    return sample
            raise MeterError("It stopped printing. Check that `tegrastats` runs by itself.")

        with subprocess.Popen(command, stdout=subprocess.PIPE, errors="replace") as process:
            listener = Thread(target=listen, daemon=True)
            listener.start()
            try:
                yield next_sample
            finally:
                process.kill()
                listener.join(TIMEOUT_S)


class Rapl(PolledMeter):
    """The energy counters of Intel's and AMD's processors."""

    name = "rapl"
    covers = ("cpu",)
    update_interval_s = 0.001

    def __init__(self, root: Path = Path("/")) -> None:
        files = sorted(root.glob("sys/class/powercap/intel-rapl:*/name"))
        names = {file.parent: file.read_text().strip() for file in files}
        # The zones core and uncore lie within a package, and psys holds them all.
        self._zones = [zone for zone, x in names.items() if x.startswith(("package", "dram"))]
        self.rails = tuple(names[zone] for zone in self._zones)
        if not any(rail.startswith("package") for rail in self.rails):
            raise MeterError(
                "/sys/class/powercap has no package zone. On x86 outside a virtual machine, run "
                "`sudo modprobe intel_rapl_msr`."
            )
        self._wraps_at_j = self._joules("max_energy_range_uj")
        self.read()

    def read(self) -> list[float]:
        return self._joules("energy_uj")

    def trace(self, times_s: Sequence[float], readings: Sequence[Sequence[float]]) -> Trace:
        return Trace.of_counters(times_s, readings, self._wraps_at_j)

    def _joules(self, file: str) -> list[float]:
        return [read_number(zone / file) / 1e6 for zone in self._zones]


class Nvml(PolledMeter):
    """An NVIDIA card's energy counter, through the driver's own library."""

    name = "nvml"
    covers = ("gpu",)
    update_interval_s = 0.1

    def __init__(self, open_library: Callable[[str], Any] = ctypes.CDLL) -> None:
        try:
            self._nvml, cuda = open_library("libnvidia-ml.so.1"), open_library("libcuda.so.1")
        except OSError:
            raise MeterError("There is no NVIDIA driver here. With a card, install it.") from None
        address, self._card = _pci_address(cuda), ctypes.c_void_p()
        self._call("nvmlInit_v2")
        self._call("nvmlDeviceGetHandleByPciBusId_v2", address, ctypes.byref(self._card))
        self.rails = (f"the card at {address.decode()}",)
        self.read()  # on a Jetson, NVML starts and then refuses this

    def read(self) -> list[float]:
        millijoules = ctypes.c_ulonglong()
        self._call("nvmlDeviceGetTotalEnergyConsumption", self._card, ctypes.byref(millijoules))
        return [millijoules.value / 1e3]

    def trace(self, times_s: Sequence[float], readings: Sequence[Sequence[float]]) -> Trace:
        return Trace.of_counters(times_s, readings)

    def _call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._nvml, function)(*arguments)
        if status == _NVML_NOT_SUPPORTED:
            raise MeterError("This GPU counts no energy. Cards do from Volta on; Jetsons do not.")
        if status:
            raise MeterError(f"{function} gave error {status}. Check `nvidia-smi`.")


def total_rails(found: Collection[str]) -> tuple[str, ...]:
    for rails in TOTALS:
        if set(rails) <= set(found):
            return rails
    raise MeterError(
        f"The rails {', '.join(sorted(found)) or '(none)'} make up no known module's total. "
        "Use an external meter, with --meter-log."
    )


def parse_rails(line: str) -> dict[str, float]:
    """Watts by rail."""
    return {name: int(milliwatts) / 1e3 for name, milliwatts in _RAIL.findall(line)}


class _Rail(NamedTuple):
    chip: Path
    factors: tuple[str, ...]  # the files whose product is in microwatts

    def watts(self) -> float:
        return float(np.prod([read_number(self.chip / file) for file in self.factors])) / 1e6


def _find_rails(drivers: Path) -> Iterator[tuple[str, _Rail]]:
    """By label, since the numbers of buses and chips vary. Channels 4 to 7 are not rails."""
    for file in sorted(drivers.glob("ina3221/*/hwmon/hwmon*/in[123]_label")):
        channel = file.name[2]
        if (label := _label(file)) != "NC":
            yield label, _Rail(file.parent, (f"in{channel}_input", f"curr{channel}_input"))
    for file in sorted(drivers.glob("ina238/*/hwmon/hwmon*/power1_input")):
        named = file.with_name("label")
        yield _label(named) if named.exists() else "VIN", _Rail(file.parent, (file.name,))


def _label(file: Path) -> str:
    try:
        return file.read_text().strip()
    except PermissionError:
        raise MeterError(f"Only root may read it. Run `sudo chmod a+r {file.parent}/*`.") from None


def _update_interval_s(chip: Path) -> float:
    """The kernel's figure includes the samples that the chip averages."""
    with suppress(MeterError):
        return read_number(chip / "update_interval") / 1e3
    return USUAL_INTERVAL_S


def _pci_address(cuda: Any) -> bytes:
    """Of the GPU that the back ends use. NVML has its own numbers, and sees hidden cards too."""
    device, address = ctypes.c_int(), ctypes.create_string_buffer(32)
    if (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), 0)
        or cuda.cuDeviceGetPCIBusId(address, len(address), device)
    ):
        raise MeterError("No NVIDIA GPU answers. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.")
    return address.value
