"""A drift run in words and tables, for the terminal and for the HTML report."""

import math
from typing import TYPE_CHECKING

from edgessm.harness.drift.measurement import SLIP_EVENTS
from edgessm.report.tables import (
    NO_SUMMARY_NOTE,
    NOT_MEASURED,
    Table,
    detail_lines,
    percent,
    print_table,
    say,
    short_count,
)

if TYPE_CHECKING:
    from edgessm.harness.drift import Drift

FIGURES = {
    "log_likelihood": "log-likelihood, nats per event",
    "type_accuracy": "type accuracy",
    "gap_rmse": "gap RMSE",
    "accuracy": "next-token accuracy",
    "cross_entropy": "cross-entropy, nats",
    "rmse": "forecast RMSE",
    "agreement": "same top choice as the twin",
}
VERDICTS = {True: "PASS", False: "FAIL", None: "NO VERDICT"}
TRENDS = {True: "rising", False: "not rising", None: "too short to tell"}
PHASE_NOTE = (
    "A phase sums increments that come from quantized layers, so it wanders from its twin's, up "
    "to 104° RMS when the two are unrelated. Only differences of phase reach the outputs: what "
    f"counts is the slip over {SLIP_EVENTS} events. States are compared in the twin's frame."
)


def print_drift(result: "Drift", in_full: bool = True) -> None:
    say(f"{result.bundle}: {result.precision} on {result.backend}, {result.device}")
    say(session_line(result))
    say(reference_line(result))
    tables = [output_table, quality_table, *([state_table, phase_table] if in_full else [])]
    for table in (make(result) for make in tables):
        if table.rows and not _is_trivial(result):
            say("")
            print_table(*table)
    for line in detail_lines(result.details):
        say(line)
    if in_full and result.whole.phases:
        say(PHASE_NOTE)
    say(f"\n{VERDICTS[result.passed]}: {verdict_line(result)}")


def session_line(result: "Drift") -> str:
    source = f"{result.source_events:,} "
    source += result.source if result.simulated else f"events of {result.source}"
    if result.resample:
        source = f"blocks of {result.resample:,} (seed {result.seed}) from {source}"
    elif result.events > result.source_events:
        source = f"a loop over {source}"
    elif result.events < result.source_events:
        source = f"the start of {source}"
    resets = "a reset at each sequence" if result.resets else "no reset"
    return f"{result.events:,} events, with {resets}: {source}."


def reference_line(result: "Drift") -> str:
    exactness = "Its error against float64 is not measured."
    if result.float64_error is not None:
        exactness = (
            f"At export it was {result.float64_error:.1e} off the model in float64, "
            f"over {result.float64_events:,} events."
        )
    if result.reference == "twin":
        return f"The reference is the bundle's float32 twin. {exactness}"
    line = f"A float32 bundle has no twin, so the reference is its own native engine. {exactness}"
    return line + " Against itself, it can only fail by not being finite." * _is_trivial(result)


def verdict_line(result: "Drift") -> str:
    if result.passed is not False and _is_trivial(result):
        return "the outputs stay finite. Nothing else was compared."
    if result.passed is None:
        return f"the budget of {budget_text(result)} holds on these events. {NO_SUMMARY_NOTE}"
    outcome = "holds" if result.first_break is None else f"breaks at event {result.first_break:,}"
    trend = f" The error is {TRENDS[result.rising]} at the end." * (result.rising is not None)
    return f"the budget of {budget_text(result)} {outcome}.{trend * result.finite}"


def _is_trivial(result: "Drift") -> bool:
    return result.error is None


def budget_text(result: "Drift") -> str:
    note = " (the default for its bits, as it records none)"
    return percent(result.budget) + note * (result.budget_source == "default")


def output_table(result: "Drift") -> Table:
    late = result.last_tenth.errors
    rows = [
        [result.details[name].part_of(name), share(x), share(late[name])]
        for name, x in result.whole.errors.items()
    ]
    return Table(["error of", "whole session", "last tenth"], rows)


def quality_table(result: "Drift") -> Table:
    rows = [
        [FIGURES[name], f"{x.engine:.5g}", f"{x.twin:.5g}", f"{x.difference:+.2g}"]
        for name, x in result.whole.quality.items()
    ]
    return Table(["quality", "engine", "twin", "difference"], rows)


def state_table(result: "Drift") -> Table:
    """In the last tenth, beside what the export predicted from rounding alone."""
    predicted, heading = predictions(result, "share"), _prediction_heading(result)
    rows = [
        [name, share(x.error), share(predicted.get(name)), f"{x.norm:.3g}", f"{x.twin_norm:.3g}"]
        for name, x in result.last_tenth.states.items()
    ]
    return Table(["state, last tenth", "error", heading, "norm", "twin's"], rows)


def phase_table(result: "Drift") -> Table:
    """A rotating state has a predicted angle, but carries no phase that could be measured."""
    predicted, phases = predictions(result, "turns"), result.last_tenth.phases
    rows = [
        [name, _degrees(x.error_turns), _degrees(x.slip_turns), _degrees(predicted.get(name))]
        for name, x in phases.items()
    ]
    rows += [
        [name, NOT_MEASURED, NOT_MEASURED, _degrees(turns)]
        for name, turns in predicted.items()
        if name not in phases
    ]
    return Table(["phase, last tenth", "error", "slip", "rounding, predicted"], rows)


def predictions(result: "Drift", unit: str) -> dict[str, float]:
    forecasts = result.outlook.forecasts if result.outlook else ()
    return {forecast.layer: forecast.at_horizon for forecast in forecasts if forecast.unit == unit}


def _prediction_heading(result: "Drift") -> str:
    return f"predicted at {short_count(result.outlook.horizon)}" if result.outlook else "predicted"


def share(fraction: float | None) -> str:
    if fraction is None:
        return "–"
    return percent(fraction) if math.isfinite(fraction) else "not finite"


def _degrees(turns: float | None) -> str:
    return "–" if turns is None else f"{turns * 360:.3g}°"
