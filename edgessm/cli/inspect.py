"""`edgessm inspect`."""

from typing import Annotated, Any

from typer import Argument

from edgessm.cli import options


@options.with_groups(options.LoadingOptions)
def inspect(
    source: Annotated[
        str, Argument(metavar="MODEL|BUNDLE", help="A checkpoint, my_file.py:build or a bundle.")
    ],
    as_json: options.Json = False,
    **grouped: Any,
) -> None:
    """Show what a model or a bundle is, its state, and what was assumed."""
    from edgessm.harness.inspect import inspect, print_inspection

    options.show(inspect(source, **grouped), as_json, print_inspection)
