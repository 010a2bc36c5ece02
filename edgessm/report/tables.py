"""Tables and figures as text, which the terminal and the pages both show."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from edgessm.bundle.manifest import OutputDetail

NO_SUMMARY_NOTE = (
    "The bundle has no summary of real events, so the simulated ones may be nothing like them. "
    "Pass an event file, or export with --data."
)
NOT_MEASURED = "not measured"


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class Section(NamedTuple):
    title: str
    header: list[str]  # of all columns but the first
    rows: list[list[str]]
    notes: list[str]


def percent(fraction: float) -> str:
    return f"{fraction * 100:.3g}%" if not 0 <= fraction < 1e-5 else "<0.001%"


def short_count(events: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if events >= size:
            return f"{events / size:.3g}{suffix}"
    return f"{events:.0f}"


def detail_lines(details: Mapping[str, OutputDetail]) -> Iterator[str]:
    """What the error of each pooled output does not show."""
    for name, detail in details.items():
        if not detail.pooled or detail.worst_column_error < 1e-3:
            continue
        start, stop = detail.worst_stretch
        line = (
            f"{name} is pooled. Its worst column, {detail.worst_column}, is "
            f"{percent(detail.worst_column_error)} off; its worst stretch, events {start:,} to "
            f"{stop - 1:,}, {percent(detail.worst_stretch_error)}."
        )
        if (changed := detail.changed_decisions) is not None:
            line += f" {percent(changed) if changed else 'None'} of its top choices changed."
        yield line
