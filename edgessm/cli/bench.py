"""`edgessm bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from edgessm.cli import options
from edgessm.cli import options as device
from edgessm.cli import options as pages
from edgessm.cli.options import with_column_options

if TYPE_CHECKING:
    from edgessm.data import Columns


@with_column_options
def bench(
    bundle: options.Bundle,
    events: Annotated[Path | None, Argument(help="Events to time; else simulated ones.")] = None,
    backend: options.Backend = "native",
    seconds: device.Seconds = 1.0,
    rate: Annotated[
        float | None, Option(metavar="HZ", help="Also time events that come at this rate.")
    ] = None,
    paced: Annotated[
        bool, Option("--paced", help="Also time events that keep the stream's own gaps.")
    ] = False,
    streams: Annotated[
        list[int] | None,
        Option(metavar="N", help="Time N streams at once; repeat it. By default 1, 16 and 256."),
    ] = None,
    meter: device.Meter = "auto",
    meter_log: device.MeterLog = None,
    on: device.On = None,
    ssh: device.Ssh = "ssh",
    python: device.Python = "python3",
    output: pages.Report = None,
    as_json: options.Json = False,
    columns: "Columns | None" = None,
) -> None:
    """Measure what an event costs on this machine, or on a device."""
    from edgessm.harness.bench import bench
    from edgessm.harness.bench.report import print_benchmark

    write_report = pages.report_writer("bench_report", output)
    result = bench(
        bundle,
        events,
        backend=backend,
        seconds=seconds,
        rate=rate,
        paced=paced,
        streams=streams or None,
        meter=meter,
        meter_log=meter_log,
        columns=columns,
        on=device.remote(on, ssh, python),
        on_progress=device.show_stage,  # a spinner's thread would be timed too
    )
    if as_json:
        print(result.model_dump_json())
    else:
        print_benchmark(result)
    write_report(result)
