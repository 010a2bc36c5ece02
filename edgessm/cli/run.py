"""`edgessm run`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from edgessm.cli import options
from edgessm.cli.columns import with_column_options
from edgessm.errors import EdgessmError

if TYPE_CHECKING:
    from edgessm.data import Columns


@with_column_options
def run(
    bundle: options.Bundle,
    events: Annotated[Path, Argument(help="An event file, a folder of splits, or - for stdin.")],
    output: Annotated[
        Path,
        Option("--output", "-o", help="A .csv, .csv.gz, .parquet or .jsonl file, or - for stdout."),
    ] = Path("-"),
    backend: options.Backend = "native",
    as_json: options.Json = False,
    columns: "Columns | None" = None,
) -> None:
    """Step a bundle through an event file, and write one row of outputs for each event."""
    from edgessm.report.console import progress
    from edgessm.workflows.run import run

    if as_json and output == Path("-"):
        raise EdgessmError("--json prints a summary, so the rows need a file: add -o FILE.")
    result = run(bundle, events, output, backend=backend, columns=columns)
    if as_json:
        summary = {name: value for name, value in vars(result).items() if name != "table"}
        print(json.dumps(summary | {"output": str(output)}))
    elif output != Path("-"):
        progress.print(f"Wrote {result.events:,} rows to {output}.", soft_wrap=True)
    if result.unknown_events:
        progress.print(
            f"{result.unknown_events:,} of {result.events:,} events have a type that the model "
            "did not see in training. The column 'unknown' marks them.",
            soft_wrap=True,
        )
