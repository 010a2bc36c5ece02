"""A tuning as one HTML file, with its frontier against each cost."""

from collections.abc import Sequence
from os import PathLike

from edgessm.report import tune as text
from edgessm.report.charts import Chart, Series
from edgessm.report.page import write_page
from edgessm.report.plots import GREY, colours
from edgessm.workflows.tune import Tuning
from edgessm.workflows.tuning.choice import COSTS, METRICS, Candidate, dominates, variant_name

CAPTION = "Line: the frontier. Dotted: the limit. Star: the choice. Dots: native; squares: others."


def tune_report(result: Tuning, path: str | PathLike[str]) -> None:
    """Write the report on a result of `edgessm.tune`."""
    write_page(
        "measured",
        path,
        title="Quality against cost",
        lines=[text.headline(result), *text.verdict(result)[1:]],
        charts=[_chart(result, cost) for cost in text.measured_costs(result)],
        sections=[text.candidates(result)],
    )


def _chart(result: Tuning, cost: str) -> Chart:
    measured = [candidate for candidate in result.candidates if cost in candidate.costs]
    names = sorted({variant_name(x.format, x.policy) for x in measured})
    colour_of = dict(zip(names, colours(len(names)), strict=True))

    def points(name: str, colour: str, among: Sequence[Candidate], style: str) -> Series:
        return Series(name, colour, [x.costs[cost] for x in among], [x.score for x in among], style)

    series = [points("", GREY, frontier(measured, result.metric, cost), "-")]
    for candidate in measured:
        name = variant_name(candidate.format, candidate.policy)
        style = "*" if candidate == result.winner else "o" if candidate.backend == "native" else "s"
        series.append(points(name, colour_of[name], [candidate], style))
    title, units = COSTS[cost].title, COSTS[cost].units
    heading = f"{result.metric} against {title}"
    return Chart(heading, CAPTION, series, title, units.show, None, result.limits.get(cost))


def frontier(candidates: Sequence[Candidate], metric: str, cost: str) -> list[Candidate]:
    """Those that nothing beats in both score and this cost, the cheapest first."""
    points = [((x.costs[cost], -METRICS[metric] * x.score), x) for x in candidates]
    unbeaten = [x for ours, x in points if not any(dominates(other, ours) for other, _ in points)]
    return sorted(unbeaten, key=lambda candidate: candidate.costs[cost])
