"""A device that the system's ssh reaches. Each job takes one connection, and so one login."""

import gzip
import io
import json
import shlex
import shutil
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from edgessm.errors import EdgessmError
from edgessm.targets.messages import NoAnswerError, Progress, ask

PACKAGE = Path(__file__).parents[2]
# A dead link ends the job after a minute. The first value of an option wins: the user's.
_SSH_OPTIONS = ["-T", "-o", "ServerAliveInterval=15", "-o", "ServerAliveCountMax=4"]
_SSH_FAILED, _NOT_FOUND = 255, 127


@dataclass(frozen=True)
class Remote:
    host: str  # whatever ssh takes: user@host, ssh://user@host:port, or a name in its config
    ssh: str = "ssh"  # the command, with any options
    python: str = "python3"  # the device's interpreter

    @classmethod
    def of(cls, device: "str | Remote") -> "Remote":
        return device if isinstance(device, Remote) else cls(device)

    def do(self, job: dict[str, Any], files: Mapping[str, Path], on_progress: Progress) -> Any:
        """Have `agent.work` do a job there. `files` arrive in its inbox under their keys."""
        command = self._command()
        on_progress(f"copying to {self.host}")
        try:
            return ask(command, partial(_pack, job, files), on_progress)
        except NoAnswerError as error:
            raise EdgessmError(self._explain(error)) from None
        except EdgessmError as error:
            raise type(error)(f"On {self.host}: {error}") from None

    def _command(self) -> list[str]:
        try:
            ssh = shlex.split(self.ssh)
        except ValueError as error:
            raise EdgessmError(f"--ssh {self.ssh}: {error}.") from None
        if not ssh or not shutil.which(ssh[0]):
            raise EdgessmError(f"{self.ssh!r} was not found. Install OpenSSH, or check --ssh.")
        # Only the interpreter's name meets the device's shell. All other text is in the job.
        in_home = self.python.startswith("~/")
        python = "~/" * in_home + shlex.quote(self.python.removeprefix("~/"))
        receiver = shlex.quote(Path(__file__).with_name("receiver.py").read_text())
        return [*ssh, *_SSH_OPTIONS, "--", self.host, f"{python} -c {receiver}"]

    def _explain(self, error: NoAnswerError) -> str:
        if error.status == _NOT_FOUND:
            return f"{self.host} has no {self.python}. Name its Python 3.10 or later with --python."
        if error.status == _SSH_FAILED:
            return (
                f"ssh could not reach {self.host}, or lost it. Check that ssh alone can log in "
                f"there, and run the command again.\n{error}"
            )
        return f"On {self.host}: {error}"


def _pack(job: dict[str, Any], files: Mapping[str, Path], stream: IO[bytes]) -> None:
    with (
        gzip.GzipFile(fileobj=stream, mode="wb", compresslevel=1) as packed,
        tarfile.open(fileobj=packed, mode="w|", dereference=True) as archive,
    ):
        for name, path in {"runtime/edgessm": PACKAGE, **files}.items():
            archive.add(path, name, filter=lambda x: None if "__pycache__" in x.name else x)
        text = json.dumps(job).encode()
        header = tarfile.TarInfo("job.json")
        header.size = len(text)
        archive.addfile(header, io.BytesIO(text))
