"""Pointing at the user's own code, in place of a traceback."""

import linecache
import traceback
from collections.abc import Iterable
from types import FrameType

LIBRARIES = ("edgessm", "torch", "numpy", "einops", "contextlib", "copy", "importlib", "runpy")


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
