"""`edgessm inspect`."""

from typing import Annotated

from typer import Argument

from edgessm.cli import options


def inspect(
    source: Annotated[
        str, Argument(metavar="MODEL|BUNDLE", help="A checkpoint, my_file.py:build or a bundle.")
    ],
    weights: options.Weights = None,
    settings: options.Settings = None,
    prefix: options.Prefix = None,
    as_json: options.Json = False,
) -> None:
    """Show what a model or a bundle is, its state, and what was assumed."""
    from edgessm.harness.inspect import inspect, print_inspection

    result = inspect(
        source, settings=options.parse_settings(settings), prefix=prefix, weights=weights
    )
    if as_json:
        print(result.model_dump_json())
    else:
        print_inspection(result)
