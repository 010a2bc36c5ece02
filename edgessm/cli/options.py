"""The groups of options that commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import edgessm
from edgessm.errors import EdgessmError

# Options that several commands share.


def count(text: str) -> int:
    """A number of events, which may be written as 10_000_000, 10,000,000 or 1e7."""
    number = float(str(text).replace(",", ""))
    if not number.is_integer():
        raise ValueError(text)
    return int(number)


Bundle = Annotated[Path, Argument(help="A folder written by `edgessm export`.")]
Backend = Annotated[str, Option(help="native, onnx, cuda, tensorrt, onnx:cuda or onnx:tensorrt.")]
Target = Annotated[
    str | None,
    Option(help="Also build for jetson-orin, jetson-xavier, jetson-thor, aarch64, x86-64 or cuda."),
]
NeededBackends = Annotated[
    list[str] | None, Option("--backend", help="Fail unless this back end can run, besides native.")
]
Int8 = Annotated[bool, Option("--int8", help="8-bit weights, matrix inputs, state and angle.")]
Int4 = Annotated[bool, Option("--int4", help="As --int8, with 4-bit state and angle.")]
StateBits = Annotated[int | None, Option(help="4, 8, 16 or 32, for every channel.")]
AngleBits = Annotated[int | None, Option(help="4, 8, 16 or 32.")]
WeightBits = Annotated[int | None, Option(help="4, 8 or 32.")]
Budget = Annotated[
    str | None,
    Option(metavar="FRACTION|none", help="The error allowed; 0.03 at 8 bits, 0.06 at 4."),
]
CheckEvents = Annotated[
    int | None,
    Option(
        parser=count,
        metavar="EVENTS",
        help="The check's length; 100,000 unless the model is large.",
    ),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run the sweep on this Dask cluster.")
]
Workers = Annotated[
    int | None, Option(help="The sweep's local processes; by default half the processors.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of a table.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a model's setting.")
]
Prefix = Annotated[str | None, Option(help="Take only the layers under this key prefix.")]
Weights = Annotated[str | None, Option(help="The checkpoint to load into my_file.py:build.")]
TimeColumn = Annotated[
    list[str] | None, Option(help="The column of event times. Repeat it for the parts of a date.")
]
TypeColumn = Annotated[str | None, Option(help="The column of event types.")]
XColumns = Annotated[str | None, Option(help="The feature columns, separated by commas.")]
Key = Annotated[str | None, Option(help="The column that tells sequences apart, or none.")]
TimeFormat = Annotated[str | None, Option(help="The layout of dates, such as '%d/%m/%Y %H:%M'.")]
Year = Annotated[str | None, Option(help="The first row's year, if dates have none; or now.")]
TimeScale = Annotated[float | None, Option(help="Multiply the file's times by this factor.")]
Decimal = Annotated[str | None, Option(help="The decimal mark, where numbers leave it open.")]
Encoding = Annotated[str | None, Option(help="The file's text encoding, if it is not Unicode.")]


def parse_settings(pairs: list[str] | None) -> dict[str, str]:
    """`--set` pairs as a dict. Values stay text: the model's settings know their own types."""
    for pair in pairs or []:
        if "=" not in pair:
            raise EdgessmError(f"--set {pair}: write it as KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs or [])


def parse_budget(text: str | None) -> float | Literal["default"] | None:
    if text is None:
        return "default"
    try:
        return None if text.lower() == "none" else float(text)
    except ValueError:
        raise EdgessmError(f"--budget {text}: pass a fraction such as 0.03, or none.") from None


def precision(int8: bool, int4: bool) -> str:
    if int8 and int4:
        raise EdgessmError("Pass either --int8 or --int4.")
    return "int8" if int8 else "int4" if int4 else "float32"


# The options that say how to read an event file, declared once for every command.


_OPTIONS = {
    "time_column": TimeColumn,
    "type_column": TypeColumn,
    "x_columns": XColumns,
    "key": Key,
    "time_format": TimeFormat,
    "year": Year,
    "time_scale": TimeScale,
    "decimal": Decimal,
    "encoding": Encoding,
}


def with_column_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's parameter `columns` as these options, and pass it their `Columns`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        from edgessm.data import Columns

        given = {name: arguments.pop(name) for name in _OPTIONS}
        command(**arguments, columns=Columns.from_options(**given))

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "columns"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in _OPTIONS.items()
    ]
    wrapper.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
    return wrapper


# The options that name a device and how it is measured, declared once for every command.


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
    from edgessm.report.tables import progress

    progress.print(stage, soft_wrap=True)


# The HTML report that a command writes after its work.


Report = Annotated[Path | None, Option("--output", "-o", help="Write an HTML report.")]


def report_writer(
    function: str, path: Path | None, option: str = "-o", tables: bool = False
) -> Callable[[Any], None]:
    """Calls `edgessm.<function>`. What could stop it is found now, before a run of hours.

    With `tables`, the function writes CSV and LaTeX too.
    """
    from edgessm.report.tables import progress
    from edgessm.targets.packages import REPORT_REQUIREMENTS, pip_install, unmet_requirements

    if path is None:
        return lambda result: None
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm", *(".csv", ".tex") * tables):
        others = ", or a table like table.csv or table.tex" * tables
        raise EdgessmError(
            f"{option} {path}: the report is one HTML file. Name it like report.html{others}."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if unmet := unmet_requirements(REPORT_REQUIREMENTS):
        raise EdgessmError(f"A report needs {pip_install(*unmet)}.")
    report = getattr(edgessm, function)

    def write(result: Any) -> None:
        report(result, path)
        progress.print(f"Wrote {path}.", soft_wrap=True)

    return write
