"""`edgessm drift`."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from edgessm.cli import options
from edgessm.errors import EdgessmError

if TYPE_CHECKING:
    from edgessm.harness.drift import Drift


@options.with_groups(options.RemoteOptions, options.SweepOptions, options.ColumnOptions)
def drift(
    paths: Annotated[
        list[Path],
        Argument(metavar="BUNDLE... [EVENTS]", help="Bundles, then events; else simulated ones."),
    ],
    events: Annotated[
        int, Option(parser=options.count, metavar="N", help="The session's length, such as 1e7.")
    ] = 1_000_000,
    backend: options.Backend = "native",
    budget: Annotated[
        float | None, Option(metavar="FRACTION", help="The error allowed; by default the bundle's.")
    ] = None,
    resample: Annotated[
        int | None, Option(metavar="N", help="Draw blocks of N events, instead of looping.")
    ] = None,
    seed: Annotated[int, Option(help="Seeds the blocks, and simulated events.")] = 0,
    output: options.Report = None,
    as_json: options.Json = False,
    **grouped: Any,
) -> None:
    """Run engines beside their float twins through a long session, and pass or fail them."""
    from edgessm.harness.drift import drift_sweep
    from edgessm.report.tables import stages

    bundles, data = _bundles_and_events(paths)
    write_report = options.report_writer("drift_report", output)
    with nullcontext(options.show_stage) if grouped["on"] else stages() as show:
        results = drift_sweep(
            bundles,
            data,
            events=events,
            backend=backend,
            budget=budget,
            resample=resample,
            seed=seed,
            on_progress=show,
            **grouped,
        )
    if as_json:
        _print_json(results)
    else:
        _print_tables(results)
    write_report(results)
    if _passed(results) is False:
        raise Exit(1)


def _passed(results: list["Drift"]) -> bool | None:
    """None if no bundle failed, but one has no verdict."""
    verdicts = {result.passed for result in results}
    return False if False in verdicts else None if None in verdicts else True


def _bundles_and_events(paths: list[Path]) -> tuple[list[Path], Path | None]:
    from edgessm.bundle import is_bundle

    bundles = [path for path in paths if is_bundle(path)] or paths[:1]  # loading it says why not
    others = [path for path in paths if path not in bundles]
    if len(others) > 1:
        raise EdgessmError(
            f"Neither {others[0]} nor {others[1]} is a bundle. "
            "Pass folders written by `edgessm export`, and at most one event file."
        )
    return bundles, others[0] if others else None


def _print_tables(results: list["Drift"]) -> None:
    from edgessm.harness.drift.report import print_drift
    from edgessm.report.tables import say

    for index, result in enumerate(results):
        if index:
            say("")
        print_drift(result)


def _print_json(results: list["Drift"]) -> None:
    each = [json.loads(result.model_dump_json()) for result in results]  # infinities become null
    together = {"passed": _passed(results), "bundles": each}
    print(json.dumps(each[0] if len(each) == 1 else together))
