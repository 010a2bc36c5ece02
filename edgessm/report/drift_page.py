"""Drift runs side by side, as one HTML file that needs no network and no script."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from edgessm.errors import EdgessmError
from edgessm.report import drift as text
from edgessm.report.drift_plots import own_plots, shared_plots
from edgessm.report.page import write_page
from edgessm.report.plots import colours
from edgessm.workflows.drift import Drift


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
