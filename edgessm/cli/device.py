"""The options that name a device and how it is measured, declared once for every command."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from edgessm.targets.remote import Remote

On = Annotated[
    str | None, Option(metavar="USER@HOST", help="Measure on that device, over ssh, instead.")
]
Ssh = Annotated[str, Option(metavar="COMMAND", help="How to call ssh, such as 'ssh -p 2222'.")]
Python = Annotated[str, Option(metavar="PATH", help="The device's Python, 3.10 or later.")]
Seconds = Annotated[float, Option(help="How long to time steps for.")]
Meter = Annotated[str, Option(help="The energy meter: auto, none, jetson, tegrastats, rapl, nvml.")]
MeterLog = Annotated[
    str | None, Option(metavar="FILE", help="The log that an external power meter is writing.")
]


def remote(host: str | None, ssh: str, python: str) -> "Remote | None":
    from edgessm.targets.remote import Remote

    return None if host is None else Remote(host, ssh, python)


def show_stage(stage: str) -> None:
    """A line each, since a spinner would paint over ssh's prompt for a password."""
    from edgessm.report.console import progress

    progress.print(stage, soft_wrap=True)
