"""The program that ssh starts on a device: it takes in this package and a job, and runs the job.

Its text is the argument of `python -c`, so it must get as far as its first message in any
Python 3, and hold no backslash, which some shells would read.
"""

import os
import pathlib
import sys
import tarfile
import tempfile


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(
            "Its Python is " + sys.version.split()[0] + ", and edgessm needs 3.10 or later. "
            "Install one there, and name it with --python."
        )
    # Not in /tmp, which may be small or forbid loading libraries.
    cache = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
    try:
        (cache / "edgessm").mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="inbox-", dir=cache / "edgessm") as inbox:
            serve(pathlib.Path(inbox))
    except (OSError, tarfile.TarError) as error:
        sys.exit("The transfer failed: " + str(error))


def serve(inbox: pathlib.Path) -> None:
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(inbox)
    if not (inbox / "job.json").exists():  # it is sent last
        raise tarfile.ReadError("unexpected end of data")
    sys.path[0] = str(inbox / "runtime")
    sys.dont_write_bytecode = True
    from edgessm.targets.remote.agent import work

    work(inbox)


if __name__ == "__main__":
    main()
