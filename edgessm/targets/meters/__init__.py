"""Energy meters behind one interface, and the choice among them."""

from os import PathLike
from pathlib import Path

from edgessm.data import Columns
from edgessm.targets.meters.log import MeterLog
from edgessm.targets.meters.meter import Meter, MeterError, Processor, Trace
from edgessm.targets.meters.sensors import JetsonRails, Nvml, Rapl, Tegrastats

__all__ = ["Meter", "MeterError", "NoMeterError", "Processor", "Trace", "find_meter"]

SENSORS: tuple[type[Meter], ...] = (JetsonRails, Tegrastats, Rapl, Nvml)  # the first that reads


class NoMeterError(MeterError):
    """No meter was named, and none was found."""


def find_meter(
    processor: Processor,
    name: str = "auto",
    log: str | PathLike[str] | None = None,
    options: Columns | None = None,
) -> Meter:
    """A meter that covers `processor`. One that is named is never replaced by another."""
    if log is not None:
        if name != "auto":
            raise MeterError("Pass either --meter or --meter-log.")
        return MeterLog(Path(log), options)
    if name == "none":
        raise NoMeterError("--meter none leaves it out.")
    return _first_that_reads(processor) if name == "auto" else _named(name, processor)


def _named(name: str, processor: Processor) -> Meter:
    sensors = {sensor.name: sensor for sensor in SENSORS}
    if name not in sensors:
        raise MeterError(f"--meter {name}: choose from auto, none, {', '.join(sensors)}.")
    if processor not in sensors[name].covers:
        raise MeterError(
            f"--meter {name} does not cover the {processor.upper()}, which runs this back end's "
            "step. Leave --meter out."
        )
    try:
        return sensors[name]()
    except MeterError as error:
        raise MeterError(f"--meter {name}: {error}") from None


def _first_that_reads(processor: Processor) -> Meter:
    reasons = [f"No sensor covers the {processor.upper()}; pass an external one's --meter-log."]
    for sensor in SENSORS:
        if processor in sensor.covers:
            try:
                return sensor()
            except MeterError as error:
                reasons.append(f"{sensor.name}: {error}")
    raise NoMeterError("\n".join(reasons))
