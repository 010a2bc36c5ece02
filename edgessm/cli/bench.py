"""`edgessm bench`."""

from typing import Annotated

from typer import Option

from edgessm.cli import options


def bench(
    bundle: options.Bundle,
    backend: options.Backend = "native",
    seconds: Annotated[float, Option(help="How long to time steps for.")] = 1.0,
    as_json: options.Json = False,
) -> None:
    """Measure what an event costs on this machine."""
    from edgessm.report.bundle import print_benchmark
    from edgessm.workflows.bench import bench

    result = bench(bundle, backend=backend, seconds=seconds)
    if as_json:
        print(result.model_dump_json())
    else:
        print_benchmark(result)
