"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgessm.errors import EdgessmError

Bundle = Annotated[Path, Argument(help="A folder written by `edgessm export`.")]
Backend = Annotated[str, Option(help="native or onnx.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of a table.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a model's setting.")
]
TimeColumn = Annotated[str | None, Option(help="The column of event times.")]
TypeColumn = Annotated[str | None, Option(help="The column of event types.")]
XColumns = Annotated[str | None, Option(help="The feature columns, separated by commas.")]
Key = Annotated[str | None, Option(help="The column that tells sequences apart.")]


def parse_settings(pairs: list[str] | None) -> dict[str, str]:
    """`--set` pairs as a dict. Values stay text: the model's settings know their own types."""
    for pair in pairs or []:
        if "=" not in pair:
            raise EdgessmError(f"--set {pair}: write it as KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs or [])
