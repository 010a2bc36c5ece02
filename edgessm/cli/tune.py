"""`edgessm tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from edgessm.cli import options
from edgessm.cli import options as device
from edgessm.cli import options as pages
from edgessm.cli.options import with_column_options

if TYPE_CHECKING:
    from edgessm.data import Columns


@with_column_options
def tune(
    model: Annotated[str, Argument(help="A checkpoint, a Hugging Face name or my_file.py:build.")],
    data: Annotated[Path, Option(help="Events: train calibrates, dev chooses, test is not used.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The winner; by default <model>.edgessm.")
    ] = None,
    max_p95: Annotated[
        str | None, Option(metavar="TIME", help="Of a step from Python, such as 50us.")
    ] = None,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="What the engine adds to a process, such as 8MB.")
    ] = None,
    max_state: Annotated[
        str | None, Option(metavar="SIZE", help="Of one stream, such as 4kB.")
    ] = None,
    max_energy: Annotated[
        str | None, Option(metavar="ENERGY", help="Per event, idle power included, such as 50uJ.")
    ] = None,
    formats: Annotated[
        list[str] | None,
        Option("--format", help="Try only float32, weights8, int8, int4 or int8-weights4."),
    ] = None,
    backends: Annotated[
        list[str] | None, Option("--backend", help="One to try; by default native and onnx.")
    ] = None,
    policies: Annotated[
        list[str] | None, Option("--reset", metavar="POLICY", help="One to try; by default never.")
    ] = None,
    metric: Annotated[
        str | None, Option(help="The figure of `edgessm eval` to choose by; by default the loss.")
    ] = None,
    budget: options.Budget = None,
    check_events: options.CheckEvents = None,
    target: options.Target = None,
    weights: options.Weights = None,
    settings: options.Settings = None,
    prefix: options.Prefix = None,
    seconds: device.Seconds = 1.0,
    meter: device.Meter = "auto",
    meter_log: device.MeterLog = None,
    on: device.On = None,
    ssh: device.Ssh = "ssh",
    python: device.Python = "python3",
    scheduler: options.Scheduler = None,
    workers: options.Workers = None,
    report: Annotated[
        Path | None, Option(help="The HTML plots; by default report.html in the work folder.")
    ] = None,
    as_json: options.Json = False,
    columns: "Columns | None" = None,
) -> None:
    """Find the best quality within limits on latency, memory and energy, and write its bundle."""
    from edgessm.harness.tune import tune
    from edgessm.harness.tune.report import print_tuning

    write_report = pages.report_writer("tune_report", report, "--report") if report else None
    choices = {"formats": formats, "backends": backends, "policies": policies}
    result = tune(
        model,
        data,
        output,
        max_p95=max_p95,
        max_memory=max_memory,
        max_state=max_state,
        max_energy=max_energy,
        metric=metric,
        budget=options.parse_budget(budget),
        check_events=check_events,
        target=target,
        settings=options.parse_settings(settings),
        prefix=prefix,
        weights=weights,
        columns=columns,
        seconds=seconds,
        meter=meter,
        meter_log=meter_log,
        on=device.remote(on, ssh, python),
        scheduler=scheduler,
        workers=workers,
        on_progress=device.show_stage,
        **{name: chosen for name, chosen in choices.items() if chosen},
    )
    if as_json:
        print(result.model_dump_json())
    else:
        print_tuning(result)
    in_work_folder = Path(result.work_folder, "report.html")
    (write_report or pages.report_writer("tune_report", in_work_folder))(result)
    if not result.winner:
        raise Exit(1)
