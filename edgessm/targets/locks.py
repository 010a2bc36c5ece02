"""One job at a time in a folder of a device."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from edgessm.errors import EdgessmError


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """The system drops the lock when its process ends, so a crash leaves none behind."""
    import fcntl  # devices have it; the machine that deploys to them need not

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EdgessmError(
                f"Another job is at work in {path.parent}. Try again when it has ended."
            ) from None
        yield
