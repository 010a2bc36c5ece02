"""A benchmark as one HTML file."""

from collections.abc import Iterator
from os import PathLike

import numpy as np

from edgessm.harness.bench import Benchmark
from edgessm.harness.bench import report as text
from edgessm.measure.latency import Latency
from edgessm.report.page import write_page
from edgessm.report.plots import PALETTE, Chart, Series
from edgessm.units import MICROSECONDS


def bench_report(result: Benchmark, path: str | PathLike[str]) -> None:
    """Write the report on a result of `edgessm.bench`."""
    write_page(
        "measured",
        path,
        title=f"What an event costs: {result.bundle}",
        lines=[text.headline(result)],
        charts=[_latency_chart(result), _throughput_chart(result)],
        sections=text.sections(result),
    )


def _latencies(result: Benchmark) -> Iterator[tuple[str, Latency]]:
    for where, timed in text.clocks(result).items():
        yield f"back to back, {where}", timed
        if timed.paced:
            yield f"paced, {where}", timed.paced


def _latency_chart(result: Benchmark) -> Chart:
    series = [
        Series(name, colour, text.PERCENTILES, np.array(text.percentiles_us(x), float).tolist())
        for (name, x), colour in zip(_latencies(result), PALETTE, strict=False)
    ]
    return Chart("Latency", "Of one event.", series, "percentile", y_tick=MICROSECONDS.show)


def _throughput_chart(result: Benchmark) -> Chart:
    counts = [f"{x.streams:,}" for x in result.throughput]
    rates = Series("", PALETTE[0], counts, [x.events_per_s for x in result.throughput])
    return Chart("Throughput", "Events a second, over all streams.", [rates], "streams")
