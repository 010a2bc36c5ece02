"""`edgessm eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from edgessm.cli import options
from edgessm.cli.options import with_column_options

if TYPE_CHECKING:
    from edgessm.data import Columns

_TITLES = {
    "unknown_events": "events of unseen types",
    "log_likelihood": "log-likelihood per event",
    "type_accuracy": "type accuracy",
    "gap_rmse": "gap RMSE",
    "cross_entropy": "cross-entropy",
    "rmse": "RMSE",
    "standardized_rmse": "RMSE, each column over its spread",
}


@with_column_options
def evaluate(
    model: Annotated[str, Argument(help="A bundle, or any model that `export` takes.")],
    events: Annotated[Path, Argument(help="An event file, or a folder with a test file.")],
    split: Annotated[
        str | None, Option(help="Score only train, dev or test, split as in training.")
    ] = None,
    backend: options.Backend = "native",
    weights: options.Weights = None,
    settings: options.Settings = None,
    prefix: options.Prefix = None,
    integral: Annotated[
        str, Option(help="How to integrate an imported intensity: gauss, mean or trapezoid.")
    ] = "gauss",
    points: Annotated[int, Option(help="The points per gap of that integral.")] = 24,
    as_json: options.Json = False,
    columns: "Columns | None" = None,
) -> None:
    """Measure how well a model or a bundle predicts events."""
    from edgessm.harness.evaluate import evaluate
    from edgessm.report.tables import print_table

    quality = evaluate(
        model,
        events,
        split=split,
        backend=backend,
        settings=options.parse_settings(settings),
        prefix=prefix,
        weights=weights,
        columns=columns,
        integral=integral,
        points=points,
    )
    if as_json:
        print(quality.model_dump_json())
        return
    figures = quality.model_dump(exclude_none=True)
    if not quality.unknown_events:
        figures.pop("unknown_events", None)
    if by_column := figures.pop("rmse_by_column", None):
        del figures["rmse"]  # which would only repeat the column with the largest unit
        figures |= {f"RMSE of {column}": value for column, value in by_column.items()}
    rows = [
        (_TITLES.get(name, name), f"{value:,}" if isinstance(value, int) else f"{value:.6g}")
        for name, value in figures.items()
    ]
    print_table(["", ""], rows)
