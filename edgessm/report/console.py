"""Results go to standard output, and progress to standard error."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from edgessm.errors import printable

# Without markup, brackets in users' names stay text.
output = Console(markup=False, highlight=False, emoji=False)
progress = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(line: str) -> None:
    """Print a line of a result, unbroken, so that paths in it can be copied."""
    output.print(printable(line), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*map(printable, header), box=None, pad_edge=False, show_header=any(header))
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    output.print(table)


@contextmanager
def stages() -> Iterator[Callable[[str], None]]:
    """Yield a function that names the work in hand, beside a spinner on a terminal."""
    with progress.status("starting") as status:
        yield lambda stage: status.update(Text(printable(stage)))  # a string is read as markup
