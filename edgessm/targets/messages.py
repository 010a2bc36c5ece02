"""How a job in another process, here or over ssh, reports its progress and its end."""

import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from edgessm.errors import CheckError, EdgessmError
from edgessm.targets.packages import UnavailableError

Progress = Callable[[str], None]

_MARK = b"@edgessm "  # login scripts and libraries print to standard output too
_ERRORS = (CheckError, UnavailableError, EdgessmError)  # the kinds that a caller tells apart
_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"


class NoAnswerError(EdgessmError):
    """A job ended with neither a result nor an error of its own."""

    def __init__(self, status: int, log: str) -> None:
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        super().__init__(last_lines(log) or f"It ended with {ending}.")
        self.status = status


def tell(stage: str) -> None:
    _send({"progress": stage})


def answer(job: Callable[[], Any]) -> None:
    """Do a job, and send its result or its error."""
    try:
        _send({"result": job()})
    except (EdgessmError, OSError) as error:
        kind = next((at for at, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)
        _send({"error": str(error), "kind": kind})


def ask(
    command: Sequence[str | Path],
    write_input: Callable[[IO[bytes]], object],
    on_progress: Progress,
    **options: Any,
) -> Any:
    """Run a command that reads all its input and then calls `answer`. Its error is raised here."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stderr=log, **pipes, **options) as process:
            assert process.stdin and process.stdout
            try:
                with suppress(BrokenPipeError), process.stdin:  # the log then says why
                    write_input(process.stdin)
                end = _listen(process.stdout, on_progress)
            except BaseException:
                process.terminate()
                raise
        if "result" in end:
            return end["result"]
        if "error" in end:
            raise _ERRORS[end["kind"]](end["error"])
        log.seek(0)
        raise NoAnswerError(process.returncode, log.read().decode(errors="replace"))


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a module's function with JSON values. If it crashes, raise `NoAnswerError`."""
    call = json.dumps([function.__module__, function.__name__, arguments]).encode()
    command = [sys.executable, "-c", _SERVE, *map(str, sys.path)]
    return ask(command, lambda pipe: pipe.write(call), lambda stage: None)


def _serve() -> None:
    module, name, arguments = json.load(sys.stdin)
    answer(lambda: getattr(import_module(module), name)(*arguments))


def last_lines(log: str) -> str:
    return "\n".join(log.strip().splitlines()[-8:])


def _send(message: dict[str, Any]) -> None:
    print(f"\n{_MARK.decode()}{json.dumps(message)}", flush=True)


def _listen(lines: Iterable[bytes], on_progress: Progress) -> dict[str, Any]:
    """Pass on the progress, and give the last message."""
    message = {}
    for line in lines:
        if line.startswith(_MARK) and line.endswith(b"\n"):  # else the connection broke within it
            message = json.loads(line.removeprefix(_MARK))
            if "progress" in message:
                on_progress(message["progress"])
    return message
