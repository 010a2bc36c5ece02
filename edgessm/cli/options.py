"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from edgessm.errors import EdgessmError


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
