"""`edgessm train`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from edgessm.cli import options
from edgessm.cli.columns import with_column_options

if TYPE_CHECKING:
    from edgessm.data import Columns
    from edgessm.training import Progress


@with_column_options
def train(
    family: Annotated[str, Argument(help="The backbone, such as mhp, mamba3 or tides.")],
    data: Annotated[Path, Argument(help="An event file, or a folder of train, dev and test.")],
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")] = Path("model.pt"),
    task: Annotated[
        str | None, Option(help="point-process, classifier, forecaster or tokens.")
    ] = None,
    settings: options.Settings = None,
    epochs: Annotated[int | None, Option(help="The most passes over the training events.")] = None,
    seed: Annotated[int, Option(help="Decides the first weights and the order of batches.")] = 0,
    device: Annotated[str | None, Option(help="cpu or cuda; cuda if there is one.")] = None,
    as_json: options.Json = False,
    columns: "Columns | None" = None,
) -> None:
    """Train a model on events. After an interruption, the same command goes on from there."""
    from edgessm.report.console import say
    from edgessm.workflows.train import train

    with progress_bar() as show:
        result = train(
            family,
            data,
            output,
            task=task,
            settings=options.parse_settings(settings),
            epochs=epochs,
            seed=seed,
            columns=columns,
            device=device,
            on_progress=show,
        )
    if as_json:
        print(result.model_dump_json())
        return
    say(
        f"Trained {family} ({result.spec.task}, {result.parameters:,} parameters) on "
        f"{result.train_events:,} events in {result.seconds:.0f} s"
        + (", going on from an interrupted run." if result.resumed else ".")
    )
    say(
        f"Best epoch: {result.best_epoch} of {len(result.dev_losses)}, with a {result.loss_name} "
        f"of {result.dev_loss:.4f} on dev."
    )
    say(f"Wrote {result.path}.")


@contextmanager
def progress_bar() -> Iterator[Callable[["Progress"], None]]:
    """A bar on a terminal, and a line per epoch in a log."""
    import rich.progress

    from edgessm.report.console import progress as console

    with rich.progress.Progress(
        console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("reading events", total=1.0)

        def show(progress: "Progress") -> None:
            text = f"epoch {progress.epoch} of {progress.epochs}"
            if progress.dev_loss is not None:
                text += f", best dev loss {progress.dev_loss:.4f}"
            if bar.disable and text != bar.tasks[0].description:
                console.print(text)
            bar.update(task, completed=progress.done, description=text)

        yield show
