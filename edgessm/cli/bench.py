"""`edgessm bench`."""

from typing import Annotated

from typer import Option

from edgessm.cli import device, options


def bench(
    bundle: options.Bundle,
    backend: options.Backend = "native",
    seconds: Annotated[float, Option(help="How long to time steps for.")] = 1.0,
    on: device.On = None,
    ssh: device.Ssh = "ssh",
    python: device.Python = "python3",
    as_json: options.Json = False,
) -> None:
    """Measure what an event costs on this machine, or on a device."""
    from edgessm.report.bundle import print_benchmark
    from edgessm.workflows.bench import bench

    there = device.remote(on, ssh, python)
    result = bench(
        bundle, backend=backend, seconds=seconds, on=there, on_progress=device.show_stage
    )
    if as_json:
        print(result.model_dump_json())
    else:
        print_benchmark(result)
