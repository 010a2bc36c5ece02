"""`edgessm eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from edgessm.cli import options

if TYPE_CHECKING:
    from edgessm.measure.quality import Quality

_TITLES = {
    "unknown_events": "events of unseen types",
    "log_likelihood": "log-likelihood per event",
    "type_accuracy": "type accuracy",
    "gap_rmse": "gap RMSE",
    "cross_entropy": "cross-entropy",
    "rmse": "RMSE",
    "standardized_rmse": "RMSE, each column over its spread",
}


@options.with_groups(options.LoadingOptions, options.ColumnOptions)
def evaluate(
    model: Annotated[str, Argument(help="A bundle, or any model that `export` takes.")],
    events: Annotated[Path, Argument(help="An event file, or a folder with a test file.")],
    split: Annotated[
        str | None, Option(help="Score only train, dev or test, split as in training.")
    ] = None,
    backend: options.Backend = "native",
    integral: Annotated[
        str, Option(help="How to integrate an imported intensity: gauss, mean or trapezoid.")
    ] = "gauss",
    points: Annotated[int, Option(help="The points per gap of that integral.")] = 24,
    as_json: options.Json = False,
    **grouped: Any,
) -> None:
    """Measure how well a model or a bundle predicts events."""
    from edgessm.harness.evaluate import evaluate

    quality = evaluate(
        model, events, split=split, backend=backend, integral=integral, points=points, **grouped
    )
    options.show(quality, as_json, _print_quality)


def _print_quality(quality: "Quality") -> None:
    from edgessm.report.tables import print_table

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
