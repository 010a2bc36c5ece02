"""A call that can be made in another process, and the files that it needs there."""

import base64
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from edgessm.targets.messages import Progress, ask


@dataclass(frozen=True)
class Sent:
    """An argument that names a file or a folder for the job to read."""

    path: Path
    beside: tuple[Path, ...] = ()  # other files that it finds from there
    suffix: str = ""  # follows the path, as in my_file.py:build

    @property
    def all_paths(self) -> tuple[Path, ...]:
        return self.path, *self.beside


@dataclass(frozen=True)
class Returned:
    """An argument that names the bundle that the job writes."""

    path: Path
    suffix = ""


@dataclass(frozen=True)
class Job:
    name: str
    function: str  # module:name; it takes `on_progress` too
    arguments: Mapping[str, Any]

    def paths(self) -> list[Sent | Returned]:
        found: list[Sent | Returned] = []
        self.with_paths(found.append)
        return found

    def with_paths(self, change: Callable[[Sent | Returned], object]) -> "Job":
        def visit(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {key: visit(x) for key, x in value.items()}
            return change(value) if isinstance(value, Sent | Returned) else value

        return replace(self, arguments=visit(self.arguments))

    def run(self, on_progress: Progress) -> Any:
        module, name = self.function.split(":")
        arguments = self.with_paths(lambda x: f"{x.path}{x.suffix}").arguments
        return getattr(import_module(module), name)(**arguments, on_progress=on_progress)

    def run_apart(self, on_progress: Progress) -> Any:
        """In a new Python. Unlike multiprocessing, it does not run the caller's script again."""
        command = [sys.executable, "-m", str(__package__)]
        result = ask(command, lambda pipe: pickle.dump(self, pipe), on_progress)
        return pickle.loads(base64.b64decode(result))


def serve(on_progress: Progress) -> str:
    """The other end of `Job.run_apart`."""
    result = pickle.load(sys.stdin.buffer).run(on_progress)
    return base64.b64encode(pickle.dumps(result)).decode()
