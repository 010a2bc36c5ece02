"""The options that say how to read an event file, declared once for every command."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from edgessm.cli import options

_OPTIONS = {
    "time_column": options.TimeColumn,
    "type_column": options.TypeColumn,
    "x_columns": options.XColumns,
    "key": options.Key,
    "time_format": options.TimeFormat,
    "year": options.Year,
    "time_scale": options.TimeScale,
    "decimal": options.Decimal,
    "encoding": options.Encoding,
}


def with_column_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's parameter `columns` as these options, and pass it their `Columns`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        from edgessm.data import Columns

        given = {name: arguments.pop(name) for name in _OPTIONS}
        command(**arguments, columns=Columns.from_options(**given))

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "columns"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in _OPTIONS.items()
    ]
    wrapper.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
    return wrapper
