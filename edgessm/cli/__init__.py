"""The command line: one thin file per command, which imports its tool only when it runs."""

import io
import json
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from edgessm.cli import (
    bench,
    compare,
    demo,
    deploy,
    doctor,
    drift,
    evaluate,
    explain,
    export,
    inspect,
    options,
    run,
    stress,
    train,
    tune,
    verify,
)
from edgessm.errors import CheckError, EdgessmError, printable
from edgessm.targets.packages import installed_version, naming_missing_packages

CLOSED_PIPE_EXIT = 141  # 128 + SIGPIPE

app = typer.Typer(
    help="Turn trained state-space models into checked, per-event step engines.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _add_panel(title: str, **commands: options.Command) -> None:
    for name, command in commands.items():
        app.command(name, rich_help_panel=title)(command)


_add_panel("Get started", demo=demo.demo, doctor=doctor.doctor)
_add_panel(
    "Make an engine",
    train=train.train,
    inspect=inspect.inspect,
    export=export.export,
    tune=tune.tune,
)
_add_panel("Run an engine", run=run.run, explain=explain.explain)
_add_panel(
    "Measure an engine",
    eval=evaluate.evaluate,
    bench=bench.bench,
    drift=drift.drift,
    stress=stress.stress,
    compare=compare.compare,
)
_add_panel("Ship to a device", deploy=deploy.deploy, verify=verify.verify)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"edgessm {installed_version('edgessm')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Exit with 0 when done, 1 when a check fails, and 2 on bad input or a missing requirement."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # not every locale has a µ
    warnings.formatwarning = _format_warning
    try:
        with _exiting_as_signalled(), naming_missing_packages():
            app()
    except (EdgessmError, OSError) as error:
        print(f"edgessm: {error}", file=sys.stderr)
        if not isinstance(error, CheckError):
            sys.exit(2)
        if "--json" in sys.argv:  # a failed check is a result, and a script is waiting for it
            print(json.dumps({"passed": False, "reason": str(error)}))
        sys.exit(1)


def _format_warning(
    message: Warning | str, category: type[Warning], *_: object, **__: object
) -> str:
    """Without the line of source that raised it."""
    return f"edgessm: {printable(str(message))}\n"


@contextmanager
def _exiting_as_signalled() -> Iterator[None]:
    """Unwind, which removes half-written output, and give the code that a shell expects."""
    usual = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop.__context__, BrokenPipeError):  # typer's 1 would mean a failed check
            sys.exit(CLOSED_PIPE_EXIT)
        raise
    finally:
        signal.signal(signal.SIGTERM, usual)
