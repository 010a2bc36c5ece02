"""`edgessm run`."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from edgessm.cli import options
from edgessm.cli.options import with_column_options
from edgessm.errors import DataError, EdgessmError

if TYPE_CHECKING:
    from edgessm.data import Columns


def _live(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Live streams")


def _evidence(text: str) -> Any:
    return Option(help=text, rich_help_panel="Evidence")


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
    follow: Annotated[
        bool | None, _live("Keep reading the file as it grows and rotates.", "--follow")
    ] = None,
    state: Annotated[Path | None, _live("Take snapshots in this file, and resume from it.")] = None,
    snapshot_seconds: Annotated[float | None, _live("The time between snapshots (5).")] = None,
    history: Annotated[int | None, _live("Events per key that warm up a new bundle (256).")] = None,
    max_keys: Annotated[int | None, _live("Sessions in memory; the rest go to disk.")] = None,
    reorder: Annotated[
        float | None, _live("Wait this long, in model time, for late events.")
    ] = None,
    overdue: Annotated[
        float | None, _live("Report a key silent for so many expected gaps.")
    ] = None,
    max_jump: Annotated[
        float | None, _live("Eight later events can undo a jump of more typical gaps (1000).")
    ] = None,
    unit_seconds: Annotated[float | None, _live("The seconds in the model's unit of time.")] = None,
    evidence: Annotated[
        Path | None, _evidence("Keep the events in this file, for `explain` and for replay.")
    ] = None,
    retain_mib: Annotated[
        float | None, _evidence("Its size, past which old events go (128).")
    ] = None,
    max_replay: Annotated[
        int | None, _evidence("The most events that rebuild a reset state (2048); 0 for none.")
    ] = None,
    columns: "Columns | None" = None,
) -> None:
    """Step a bundle through a file or a live stream, and write a row of outputs for each event."""
    from edgessm.live.run import is_piped_by_line, run, run_live

    if as_json and output == Path("-"):
        raise EdgessmError("--json prints a summary, so the rows need a file: add -o FILE.")
    chosen = {"follow": follow, "state": state, "snapshot_seconds": snapshot_seconds}
    chosen |= {"history": history, "max_keys": max_keys, "reorder": reorder}
    chosen |= {"overdue": overdue, "max_jump": max_jump, "unit_seconds": unit_seconds}
    live: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    shared: dict[str, Any] = {"backend": backend, "columns": columns, "evidence": evidence}
    shared |= {"retain_mib": retain_mib, "max_replay": max_replay}
    if not (is_piped_by_line(events, output) or live):
        _sum_up(run(bundle, events, output, **shared), output, as_json)
        return
    with _stopping_on_signals() as stop:
        result = run_live(bundle, events, output, stop=stop, **shared, **live)
    _sum_up(result, output, as_json)
    if result.refused_lines and not stop.is_set():
        total = result.events + result.refused_lines
        raise DataError(f"{result.refused_lines:,} of {total:,} lines were refused, as told above.")


@contextmanager
def _stopping_on_signals() -> Iterator[Event]:
    """The first signal asks for a last snapshot. A second one has its usual effect."""
    stop = Event()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def restore(*_: object) -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def ask_to_stop(*_: object) -> None:
        restore()
        stop.set()

    for number in usual:
        signal.signal(number, ask_to_stop)
    try:
        yield stop
    finally:
        restore()


def _sum_up(result: Any, output: Path, as_json: bool) -> None:
    from edgessm.report.tables import progress

    if as_json:
        summary = {
            name: value
            for name, value in vars(result).items()
            if name != "table" and value is not None
        }
        print(json.dumps(summary | {"output": str(output)}))
    elif output != Path("-"):
        progress.print(f"Wrote {result.events:,} rows to {output}.", soft_wrap=True)
    if result.last_recorded and result.events:
        first = result.last_recorded - result.events + 1
        progress.print(f"Recorded events {first:,} to {result.last_recorded:,}.", soft_wrap=True)
    if result.unknown_events:
        progress.print(
            f"{result.unknown_events:,} of {result.events:,} events have a type that the model "
            "did not see in training. The column 'unknown' marks them.",
            soft_wrap=True,
        )
