"""A stress test as one HTML file."""

from os import PathLike

from edgessm.harness.stress import Stress
from edgessm.harness.stress import report as text
from edgessm.report.page import write_page
from edgessm.report.plots import Curve, Plot, colours


def stress_report(result: Stress, path: str | PathLike[str]) -> None:
    """Write the report on a result of `edgessm.stress`."""
    write_page("stress", path, result=result, phase_plots=_phase_plots(result), text=text)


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
