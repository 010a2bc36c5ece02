"""`edgessm stress`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from edgessm.cli import options
from edgessm.cli import options as pages
from edgessm.cli.options import with_column_options

if TYPE_CHECKING:
    from edgessm.data import Columns


@with_column_options
def stress(
    bundle: options.Bundle,
    events: Annotated[Path | None, Argument(help="A clean stream; else a simulated one.")] = None,
    reset: Annotated[
        list[str] | None, Option(metavar="POLICY", help="Try this policy; by default, all kinds.")
    ] = None,
    seeds: Annotated[int, Option(help="How often each fault is injected.")] = 20,
    seed: Annotated[int, Option(help="Seeds the faults and their places.")] = 0,
    horizon: Annotated[int, Option(help="The events to follow after each fault.")] = 1000,
    tolerance: Annotated[
        float, Option(metavar="FRACTION", help="The error of an event that counts as recovered.")
    ] = 0.1,
    events_per_fault: Annotated[
        int, Option(parser=options.count, metavar="N", help="How rare faults are, for the advice.")
    ] = 10_000,
    scheduler: options.Scheduler = None,
    workers: options.Workers = None,
    output: pages.Report = None,
    as_json: options.Json = False,
    columns: "Columns | None" = None,
) -> None:
    """Inject seeded faults, compare reset policies against them, and recommend one."""
    from edgessm.harness.stress import stress
    from edgessm.harness.stress.report import print_stress
    from edgessm.report.tables import stages

    write_report = pages.report_writer("stress_report", output)
    with stages() as show:
        result = stress(
            bundle,
            events,
            policies=reset or (),
            seeds=seeds,
            seed=seed,
            horizon=horizon,
            tolerance=tolerance,
            events_per_fault=events_per_fault,
            columns=columns,
            scheduler=scheduler,
            workers=workers,
            on_progress=show,
        )
    if as_json:
        print(result.model_dump_json())
    else:
        print_stress(result)
    write_report(result)
