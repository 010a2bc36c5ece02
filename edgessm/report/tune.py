"""A tuning's candidates and its verdict. The terminal and the page show the same ones."""

from typing import TYPE_CHECKING

from edgessm.report.console import print_table, say
from edgessm.report.tables import Section
from edgessm.workflows.tuning.choice import COSTS, Candidate

if TYPE_CHECKING:
    from edgessm.workflows.tune import Tuning


def print_tuning(result: "Tuning") -> None:
    section = candidates(result)
    say(headline(result))
    print_table(["", *section.header], section.rows)
    for line in (*section.notes, *verdict(result)):
        say(line)


def headline(result: "Tuning") -> str:
    return f"Scored on {result.dev_events:,} dev events, and timed on {result.device}."


def measured_costs(result: "Tuning") -> list[str]:
    return [name for name in COSTS if any(name in x.costs for x in result.candidates)]


def candidates(result: "Tuning") -> Section:
    costs = measured_costs(result)
    rows = [
        [
            "*" * x.on_frontier + x.name,
            f"{x.score:.6g}",
            *(COSTS[name].units.show(x.costs[name]) if name in x.costs else "–" for name in costs),
            _standing(x, result),
        ]
        for x in result.candidates
    ]
    notes = ["* On the frontier: no other is as good in every column."]
    widened = {x.format: len(x.widened) for x in result.candidates if x.widened}
    notes += [f"{name}: parts widened to meet its budget: {n}." for name, n in widened.items()]
    notes += [f"{name} is left out. {why}" for name, why in result.left_out.items()]
    for cost, why in result.not_measured.items():  # `edgessm doctor` has the details
        notes.append(f"{cost.capitalize()}: not measured. {why.splitlines()[0]}")
    header = [result.metric, *(COSTS[name].title for name in costs), ""]
    return Section("candidates", header, rows, notes)


def verdict(result: "Tuning") -> list[str]:
    resumed = f" {result.resumed} results came from there." * bool(result.resumed)
    kept = f"The work is kept in {result.work_folder}; remove it to start afresh.{resumed}"
    if not result.winner:
        return [kept, *result.unmet.values(), "Nothing fits, so no bundle was written."]
    backend = result.winner.backend
    return [kept, f"Wrote {result.bundle}: {result.winner.name}. Run it with --backend {backend}."]


def _standing(candidate: Candidate, result: "Tuning") -> str:
    if candidate.over:
        return "over: " + ", ".join(COSTS[name].title for name in candidate.over)
    return "chosen" if candidate == result.winner else "fits"
