"""The HTML report that a command writes after its work."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import edgessm
from edgessm.errors import EdgessmError

Report = Annotated[Path | None, Option("--output", "-o", help="Write an HTML report.")]


def report_writer(
    function: str, path: Path | None, option: str = "-o", tables: bool = False
) -> Callable[[Any], None]:
    """Calls `edgessm.<function>`. What could stop it is found now, before a run of hours.

    With `tables`, the function writes CSV and LaTeX too.
    """
    from edgessm.report.console import progress
    from edgessm.targets.packages import REPORT_REQUIREMENTS, pip_install, unmet_requirements

    if path is None:
        return lambda result: None
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm", *(".csv", ".tex") * tables):
        others = ", or a table like table.csv or table.tex" * tables
        raise EdgessmError(
            f"{option} {path}: the report is one HTML file. Name it like report.html{others}."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if unmet := unmet_requirements(REPORT_REQUIREMENTS):
        raise EdgessmError(f"A report needs {pip_install(*unmet)}.")
    report = getattr(edgessm, function)

    def write(result: Any) -> None:
        report(result, path)
        progress.print(f"Wrote {path}.", soft_wrap=True)

    return write
