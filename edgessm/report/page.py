"""Writes a report as one HTML file that needs no network and no script."""

from os import PathLike
from pathlib import Path
from typing import Any

import jinja2

from edgessm.files import replacing

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("edgessm.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(template: str, path: str | PathLike[str], **context: Any) -> None:
    page = _templates.get_template(f"{template}.html.jinja").render(context)
    with replacing(Path(path)) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
