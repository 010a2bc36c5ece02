"""Drift runs side by side, as one HTML file that needs no network and no script."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from edgessm.errors import EdgessmError
from edgessm.harness.drift import Drift
from edgessm.harness.drift import report as text
from edgessm.harness.drift.measurement import SLIP_EVENTS, Span
from edgessm.harness.drift.report import FIGURES, predictions
from edgessm.report.page import write_page
from edgessm.report.plots import Curve, Plot, colours

# What the drift report plots.


def _percent(fraction: float) -> str:
    return f"{fraction * 100:.4g}%"


def _degrees(degrees: float) -> str:
    return f"{degrees:.3g}°"


def _level(result: Drift, colour: str, value: float) -> Curve:
    return Curve(colour, [result.bins[0].stop, result.events], [value, value], dashed=True)


def _curve(result: Drift, colour: str, value: Callable[[Span], float | None]) -> Curve:
    return Curve(colour, [span.stop for span in result.bins], [value(s) for s in result.bins])


def shared_plots(results: Sequence[Drift]) -> Iterator[Plot]:
    """With one curve for each bundle."""
    coloured = [x for x in zip(results, colours(len(results)), strict=True) if x[0].whole.errors]
    if not coloured:
        return
    curves = [_curve(result, colour, lambda span: span.error) for result, colour in coloured]
    errors = Plot(
        "Output error, early",
        "The worst output in each bin. Dashed: the budget. Dotted: where it breaks.",
        curves + [_level(result, colour, result.budget) for result, colour in coloured],
        _percent,
        marks=[(r.first_break, colour) for r, colour in coloured if r.first_break is not None],
    )
    yield errors
    yield replace(
        errors,
        title="Output error, late",
        caption="The same, in hundredths of the session.",
        log_x=False,
    )
    for figure in FIGURES:
        scored = [(result, colour) for result, colour in coloured if figure in result.whole.quality]
        if scored and figure in ("log_likelihood", "type_accuracy", "cross_entropy", "rmse"):
            yield Plot(
                f"Change in {FIGURES[figure]}",
                "The engine's less the twin's, in each hundredth of the session.",
                [_difference_curve(result, colour, figure) for result, colour in scored],
                log_x=False,
                log_y=False,
            )


def _difference_curve(result: Drift, colour: str, figure: str) -> Curve:
    """Without the short early bins, whose noise would set the scale."""
    spans = [s for s in result.bins if s.stop > result.events // 100 and figure in s.quality]
    return Curve(colour, [s.stop for s in spans], [s.quality[figure].difference for s in spans])


def own_plots(result: Drift) -> Iterator[Plot]:
    """Of one bundle, with one curve for each output or layer."""
    whole = result.whole
    caption = "Against the spread of the session so far."
    if whole.errors:
        yield _by_name(result, "errors", "Error of each output", caption, lambda x: x, _percent)
    if whole.errors and whole.states:
        caption = "Dashed: the export's prediction for its horizon, from rounding alone."
        plot = _by_name(result, "states", "State error", caption, lambda x: x.error, _percent)
        predicted = predictions(result, "share")
        levels = [_level(result, c, predicted[n]) for n, c in plot.legend if n in predicted]
        yield replace(plot, curves=[*plot.curves, *levels])
    if whole.states:
        caption = "RMS. Dashed: the twin's."
        yield _overlaid(
            _by_name(result, "states", "State norm", caption, lambda x: x.norm),
            _by_name(result, "states", "", "", lambda x: x.twin_norm),
        )
    if whole.phases:
        caption = f"RMS on the circle. Dashed: the slip over {SLIP_EVENTS} events."
        yield _overlaid(
            _by_name(
                result, "phases", "Phase error", caption, lambda x: x.error_turns * 360, _degrees
            ),
            _by_name(result, "phases", "", "", lambda x: x.slip_turns and x.slip_turns * 360),
        )


def _by_name(
    result: Drift,
    field: str,
    title: str,
    caption: str,
    value: Callable[[Any], float | None],
    tick: Callable[[float], str] = Plot.tick,
) -> Plot:
    names = getattr(result.whole, field)
    legend = list(zip(names, colours(len(names)), strict=True))
    positions = [span.stop for span in result.bins]
    curves = [
        Curve(colour, positions, [value(getattr(span, field)[name]) for span in result.bins])
        for name, colour in legend
    ]
    return Plot(title, caption, curves, tick, legend=legend)


def _overlaid(solid: Plot, dashed: Plot) -> Plot:
    return replace(solid, curves=[*solid.curves, *(c._replace(dashed=True) for c in dashed.curves)])


def drift_report(results: Sequence[Drift], path: str | PathLike[str]) -> None:
    """Write the report on one or more results of `edgessm.drift`."""
    if not results:
        raise EdgessmError("A report needs at least one result of `edgessm.drift`.")
    write_page(
        "drift",
        path,
        bundles=list(zip(results, _names(results), colours(len(results)), strict=True)),
        sessions=dict.fromkeys(map(text.session_line, results)),
        shared_plots=shared_plots(results),
        own_plots=own_plots,
        text=text,
    )


def _names(results: Sequence[Drift]) -> list[str]:
    """The bundles' folder names, or their paths where those names are not enough."""
    names = [Path(result.bundle).name for result in results]
    return names if len(set(names) - {""}) == len(names) else [r.bundle for r in results]
