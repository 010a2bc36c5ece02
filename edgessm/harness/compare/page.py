"""A comparison as one HTML file, or its table as CSV or LaTeX."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgessm.errors import EdgessmError
from edgessm.harness.compare import Comparison
from edgessm.harness.compare import report as text
from edgessm.harness.compare.assessment import LEVELS
from edgessm.harness.compare.report import write_csv, write_latex
from edgessm.harness.compare.trials import ComparisonRow, MeanSlice
from edgessm.report.page import GREY, Chart, PointSeries, colours, write_page
from edgessm.report.tables import Section

MIN_PLOTTED = 10  # predictions of one seed in a bin of confidence


class Breakdown(NamedTuple):
    field: str  # of a row
    title: str
    axis: str
    number: str  # as `format` reads it

    def slices(self, row: ComparisonRow) -> Sequence[MeanSlice]:
        return getattr(row, self.field)

    def label(self, part: MeanSlice, between: str) -> str:
        ends = dict.fromkeys(format(end, self.number) for end in (part.lowest, part.highest))
        return between.join(ends)


BREAKDOWNS = (
    Breakdown("by_history", "history length", "events seen before the prediction, up to", ",.0f"),
    Breakdown("by_gap", "gap", "the gap that ends at the predicted event, up to", ".3g"),
)


class PrecisionView(NamedTuple):
    """What the page shows of one precision."""

    precision: str
    tables: list[Section]
    charts: list[Chart]
    breakdowns: list[Section]


def compare_report(result: Comparison, path: str | PathLike[str]) -> None:
    """Write a result of `edgessm.compare` as .html, .csv or .tex, by the name of `path`."""
    writers = {".html": _write_html, ".htm": _write_html, ".csv": write_csv, ".tex": write_latex}
    if (suffix := Path(path).suffix.lower()) not in writers:
        raise EdgessmError(f"{path}: end the name with one of {', '.join(writers)}.")
    writers[suffix](result, Path(path))


def _write_html(result: Comparison, path: Path) -> None:
    names = list(dict.fromkeys(row.name for row in result.rows))
    colour_of = dict(zip(names, colours(len(names)), strict=True))
    parts = [
        PrecisionView(
            precision,
            [text.quality(rows), text.costs(rows)],
            list(_charts(rows, colour_of)),
            [table for breakdown in BREAKDOWNS for table in _tables(rows, breakdown)],
        )
        for precision, rows in text.by_precision(result).items()
    ]
    members = {name: _sources(result.rows, name) for name in names}
    lines = {"headline": text.headline(result), "notes": list(text.notes(result))}
    write_page(path, "harness/compare/page.html.jinja", parts=parts, members=members, **lines)


def _sources(rows: Sequence[ComparisonRow], name: str) -> list[str]:
    return list(dict.fromkeys(run.source for row in rows if row.name == name for run in row.runs))


def _charts(rows: Sequence[ComparisonRow], colour_of: Mapping[str, str]) -> Iterator[Chart]:
    if timed := [row for row in rows if "ks" in row.figures]:
        yield _rescaling(timed, colour_of)
    if choosing := [row for row in rows if "ece" in row.figures]:
        yield _reliability(choosing, colour_of)
    figure = next(x for x in text.QUALITY if any(x in row.figures for row in rows))
    for breakdown in BREAKDOWNS:
        if sliced := [row for row in rows if figure in row.figures and breakdown.slices(row)]:
            yield _profile(sliced, figure, breakdown, colour_of)


def _rescaling(rows: Sequence[ComparisonRow], colour_of: Mapping[str, str]) -> Chart:
    series, bound = [], 0.0
    for row in rows:
        seeds = [run.assessment.rescaling for run in row.runs if run.assessment.rescaling]
        excess, bound = np.mean([x.shares for x in seeds], axis=0) - LEVELS, seeds[0].bound
        series.append(
            PointSeries(row.name, colour_of[row.name], LEVELS.tolist(), excess.tolist(), "-")
        )
    series += [PointSeries("", GREY, [0, 1], [y, y], "--") for y in (bound, -bound)]
    caption = (
        "The share of gaps at or below each level, less the level. A true model stays between the "
        "dashes 95% of the time. Above them, gaps are shorter than the model expects."
    )
    return Chart("Time rescaling", caption, series, "1 − exp(−∫λ) over a gap", y_tick=None)


def _reliability(rows: Sequence[ComparisonRow], colour_of: Mapping[str, str]) -> Chart:
    series = [PointSeries("", GREY, [0, 1], [0, 1], "--")]
    for row in rows:
        seeds = [run.assessment.reliability for run in row.runs if run.assessment.reliability]
        bins = np.mean([(x.counts, x.expected_hits, x.hits) for x in seeds], axis=0)
        counts, expected_hits, hits = bins[:, bins[0] >= MIN_PLOTTED]
        points = (expected_hits / counts).tolist(), (hits / counts).tolist()
        series.append(PointSeries(row.name, colour_of[row.name], *points, ".-"))
    caption = (
        "How often the first choice is right. Below the dashes, a model is too sure. "
        f"Bins of under {MIN_PLOTTED} predictions are not drawn."
    )
    return Chart("Reliability", caption, series, "probability of the first choice", y_tick=None)


def _profile(
    rows: Sequence[ComparisonRow], figure: str, breakdown: Breakdown, colour_of: Mapping[str, str]
) -> Chart:
    """Slices differ far more than models do, so several models are drawn about their mean."""
    title, _, factor = text.COLUMNS[figure]
    means = [[part.figures[figure] for part in breakdown.slices(row)] for row in rows]
    values = np.array([[mean.value for mean in row] for row in means]) * factor
    caption = "Bars are intervals over seeds." * any(len(row.runs) > 1 for row in rows)
    if len(rows) > 1:
        values, caption = values - values.mean(axis=0), f"Less the mean of the models. {caption}"
    ends = [format(part.highest, breakdown.number) for part in breakdown.slices(rows[0])]
    series = []
    for row, own, y in zip(rows, means, values.tolist(), strict=True):
        margins = [mean.margin * factor for mean in own if mean.margin is not None]
        series.append(PointSeries(row.name, colour_of[row.name], ends, y, ".-", margins))
    heading = f"{title[0].upper()}{title[1:]} by {breakdown.title}"
    return Chart(heading, caption, series, breakdown.axis, y_tick=None)


def _tables(rows: Sequence[ComparisonRow], breakdown: Breakdown) -> Iterator[Section]:
    if not (sliced := [row for row in rows if breakdown.slices(row)]):
        return
    parts = breakdown.slices(sliced[0])
    header = [breakdown.label(part, " to ") for part in parts]
    counts = ["predictions", *(f"{part.predictions:,}" for part in parts)]
    for figure, column in text.QUALITY.items():
        if any(figure in breakdown.slices(row)[0].figures for row in sliced):
            cells = [
                [
                    row.name,
                    *(text.shown(figure, x.figures.get(figure)) for x in breakdown.slices(row)),
                ]
                for row in sliced
            ]
            yield Section(f"{column.title}, by {breakdown.title}", header, [*cells, counts], [])
