"""A stress test in words and tables, for the terminal and for the HTML report."""

import sys
from collections.abc import Mapping
from os import PathLike

from edgessm.harness.stress import FaultResult, Stress
from edgessm.measure.intervals import Estimate
from edgessm.report.page import Curve, Plot, colours, write_page
from edgessm.report.tables import (
    FORGETTING_NOTE,
    NO_SUMMARY_NOTE,
    TextTable,
    forgetting_table,
    print_table,
    say,
)

CONTAMINATION_NOTE = (
    "Contamination is the error summed from a fault until recovery, in events' worth: one event "
    "counts as 1 if it gets no answer, or one that is off by the output's whole spread."
)
PHASE_NOTE = "Phase interventions run on the float32 engine. Positions count from their start."


def print_stress(result: Stress) -> None:
    say(f"{result.bundle}: {result.precision}, {result.device}")
    say(session_line(result))
    for note, table in (
        ("With no fault:", cost_table(result)),
        (CONTAMINATION_NOTE, contamination_table(result)),
        (FORGETTING_NOTE, forgetting_table(result.forgetting)),
        (PHASE_NOTE, phase_table(result)),
    ):
        if table.rows:
            say(f"\n{note}")
            print_table(*table)
    say("")
    for line in verdict_lines(result):
        say(line)


def stress_report(result: Stress, path: str | PathLike[str]) -> None:
    """Write the report on a result of `edgessm.stress`."""
    context = {"result": result, "phase_plots": _phase_plots(result), "text": sys.modules[__name__]}
    write_page(path, "harness/stress/page.html.jinja", **context)


def session_line(result: Stress) -> str:
    source = result.source if result.simulated else f"events of {result.source}"
    limits = "The monitors have the bundle's limits."
    if result.calibration_events:
        limits = f"The monitors were calibrated on the {result.calibration_events:,} before them."
    return f"Each fault at {result.seeds} places in {result.events:,} {source}. {limits}"


def verdict_lines(result: Stress) -> list[str]:
    if result.recommended is None:
        return [f"No policy is recommended. {NO_SUMMARY_NOTE}"]
    hopeless = ", ".join(name for name, fault in result.faults.items() if not fault.helped_by)
    advice = (
        f"With one fault in {result.events_per_fault:,} events, use --reset {result.recommended}."
    )
    if not result.representative:
        advice = f"On these events, --reset {result.recommended} does best. {NO_SUMMARY_NOTE}"
    return [f"No policy clearly helps with: {hopeless}.", advice] if hopeless else [advice]


def cost_table(result: Stress) -> TextTable:
    plain_us = result.costs["never"].latency_us
    rows = [
        [
            name,
            _interval(cost.false_resets_per_million),
            str(cost.alerts),
            _number(cost.error_per_thousand),
            f"{cost.latency_us:.2f} µs ({cost.latency_us / plain_us - 1:+.0%})",
            f"{cost.state_bytes:,}",
        ]
        for name, cost in result.costs.items()
    ]
    header = ["policy", "resets per million", "alerts", "error per 1,000", "step", "state bytes"]
    return TextTable(header, rows)


def contamination_table(result: Stress) -> TextTable:
    rows = [
        [name, *(_number(outcome.contamination.value) for outcome in fault.policies.values())]
        for name, fault in result.faults.items()
    ]
    pooled = [_number(x.value) for x in result.state_fault_contamination.values()]
    rows.insert(sum(f.damages_state for f in result.faults.values()), ["all of those", *pooled])
    return TextTable(["fault", *(name.replace(":", "\n") for name in result.costs)], rows)


def fault_table(fault: FaultResult) -> TextTable:
    header = ["policy", "recovered", "events to recover", "contamination", "recall", "precision"]
    rows = [
        [
            name,
            _interval(outcome.recovery_rate.scaled(100), "%"),
            _interval(outcome.events_to_recover),
            _interval(outcome.contamination),
            _interval(outcome.recall.scaled(100), "%"),
            _interval(outcome.precision and outcome.precision.scaled(100), "%"),
            _counts(outcome.reasons),
        ]
        for name, outcome in fault.policies.items()
    ]
    return TextTable([*header, "first reason"], rows)


def phase_table(result: Stress) -> TextTable:
    rows = []
    for name, run in result.phase.items():
        failure = "never" if run.first_failure is None else f"by {run.first_failure}"
        if run.budget_at_failure_turns:
            failure += f", at {360 * run.budget_at_failure_turns:.3g}°"
        alarm = "none" if run.first_alarm is None else f"{run.alarm_reason} at {run.first_alarm}"
        first = {True: "yes", False: "no", None: "–"}[run.monitor_first]
        rows.append([name, failure, f"× {max(run.norms):.2f}", alarm, first])
    return TextTable(["intervention", "output fails", "highest norm", "alarm", "alarm first"], rows)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 or value == 0 else f"{value:.1f}"


def _interval(estimate: Estimate | None, unit: str = "") -> str:
    if estimate is None:
        return "–"
    return f"{_number(estimate.value)}{unit} ({_number(estimate.low)} to {_number(estimate.high)})"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} × {count}" for name, count in counts.items()) or "–"


def _phase_plots(result: Stress) -> list[Plot]:
    runs = list(zip(result.phase.values(), colours(len(result.phase)), strict=True))
    legend = [(name, colour) for name, (_, colour) in zip(result.phase, runs, strict=True)]
    alarms = [(run.first_alarm, colour) for run, colour in runs if run.first_alarm]
    return [
        Plot(
            title,
            f"{caption} A dotted line marks a monitor's first alarm.",
            [Curve(colour, run.positions, getattr(run, series)) for run, colour in runs],
            log_x=False,
            legend=legend,
            marks=alarms,
        )
        for title, series, caption in (
            ("Output error", "errors", "Against the untouched session."),
            ("State norm", "norms", "As a multiple of the untouched session's."),
        )
        if runs
    ]
