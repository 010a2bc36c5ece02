"""The exceptions of edgessm, whose messages name the cause, any fix, and the user's own line."""

import linecache
import re
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

LIBRARIES = ("edgessm", "torch", "numpy", "einops", "contextlib", "copy", "importlib", "runpy")


class EdgessmError(Exception):
    """Bad input or a missing requirement. The command line exits with 2."""

    def __str__(self) -> str:
        return printable(super().__str__())


class CheckpointError(EdgessmError):
    """A model cannot be read, or its settings are left open."""


class DataError(EdgessmError):
    """An event file cannot be read, or does not fit the model."""


class DataWarning(UserWarning):
    """Events may not be what the model expects, though nothing proves it."""


class ExportError(EdgessmError):
    """A model cannot be turned into an engine."""


class BundleError(EdgessmError):
    """A bundle or a saved session is damaged, or belongs elsewhere."""


class PolicyError(EdgessmError):
    """A back end cannot run a bundle's reset policy."""


class EventError(EdgessmError):
    """An event was refused. The session is as it was."""

    def __init__(self, reason: str, index: int | None = None) -> None:
        super().__init__(reason if index is None else f"Event {index}: {reason}")
        self.reason = reason
        self.index = index  # among the events of a run


class StateError(EventError):
    """A session's state holds a NaN or an infinity, so the event got no answer."""

    def __init__(self, index: int | None = None, served: Any = None) -> None:
        super().__init__(
            "The session's state is not finite. Reset it or resume a saved one; "
            "`edgessm export --reset adaptive` makes an engine that recovers by itself.",
            index,
        )
        self.served = served  # the outputs of the run's earlier events, which were taken


class CheckError(EdgessmError):
    """An engine does not track its model within the budget. The command line exits with 1."""


def printable(text: str) -> str:
    """With the control characters spelled out, so that a name cannot command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of these frames that is outside the libraries, on an indented line of its own."""
    for frame, number in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES:
            file = frame.f_code.co_filename
            return f"\n  {file}:{number}: {linecache.getline(file, number).strip()}"
    return ""


def describe(error: BaseException) -> str:
    """An exception's first line, and the user's line that it came from."""
    summary = str(error).strip().partition("\n")[0]
    innermost_first = reversed(list(traceback.walk_tb(error.__traceback__)))
    return f"{type(error).__name__}: {summary}{users_line(innermost_first)}"
