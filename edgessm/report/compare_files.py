"""The table of a comparison, as CSV or LaTeX. Names stay text in both."""

import re
from pathlib import Path

import polars as pl

from edgessm.data.writing import write_table
from edgessm.files import replacing
from edgessm.report import compare as text
from edgessm.report.tables import Section
from edgessm.workflows.compare import Comparison
from edgessm.workflows.comparing.rows import Row

_LATEX = {sign: f"\\{sign}" for sign in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After the end of a line, these two would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "µ": r"$\mu$",
}


def write_csv(result: Comparison, path: Path) -> None:
    """In plain units and full precision. What was not measured is empty."""
    figures = [*text.quality_figures(result.rows), *text.COSTS]
    records = [_record(row, figures) for row in result.rows]
    write_table([pl.DataFrame(records, infer_schema_length=None)], path)


def _record(row: Row, figures: list[str]) -> dict[str, object]:
    record: dict[str, object] = {"model": row.name, "precision": row.precision}
    record |= {"seeds": len(row.runs), "bits": text.bits(row)}
    for name in figures:
        mean = row.figures.get(name)
        record |= {name: mean and mean.value, f"{name}_margin": mean and mean.margin}
    return record


def write_latex(result: Comparison, path: Path) -> None:
    """Two tabulars that need no package, after the notes as comments."""
    lines = [f"% {_escaped(line)}" for line in (text.headline(result), *text.notes(result))]
    for section in (text.quality(result.rows), text.costs(result.rows)):
        lines += ["", *_tabular(section, [row.precision for row in result.rows])]
    with replacing(path) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="replace")


def _tabular(section: Section, precisions: list[str]) -> list[str]:
    lines = [rf"\begin{{tabular}}{{ll{'r' * len(section.header)}}}", r"\hline"]
    lines.append(_line(["model", "precision", *section.header]))
    for at, (name, *cells) in enumerate(section.rows):
        if at == 0 or precisions[at] != precisions[at - 1]:
            lines.append(r"\hline")
        lines.append(_line([name, precisions[at], *cells]))
    return [*lines, r"\hline", r"\end{tabular}"]


def _line(cells: list[str]) -> str:
    return " & ".join(re.sub(r"^-(?=\d)", "$-$", _escaped(cell)) for cell in cells) + r" \\"


def _escaped(cell: str) -> str:
    return "".join(_LATEX.get(sign, sign) if sign.isprintable() else " " for sign in cell)
