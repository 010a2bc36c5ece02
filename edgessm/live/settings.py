"""What a user chooses for a live run, and what the run tells them besides its rows."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import Literal, NamedTuple

from edgessm.errors import EdgessmError

DEFAULT_OVERDUE_GAPS = 20.0  # with --follow; otherwise no key is ever overdue
MIN_JUMP_GAPS = 8  # in typical gaps; only the key's very next event can contradict such a jump


@dataclass(frozen=True)
class LiveSettings:
    """Each field is the option of `edgessm run` that has its name."""

    follow: bool = False
    state: str | PathLike[str] | None = None
    snapshot_seconds: float = 5.0
    history: int = 256  # the events of each key that are kept to warm up a retrained bundle
    max_keys: int | None = None  # in memory
    reorder: float = 0.0  # how late an event may come, in the model's unit of time
    overdue: float | None = None  # in expected gaps; 0 is never
    max_jump: float = 1000.0  # in typical gaps; a longer one can be undone, and with 0 none can
    unit_seconds: float | None = None  # how long the model's unit of time lasts
    evidence: str | PathLike[str] | None = None
    retain_mib: float | None = None
    max_replay: int | None = None

    def __post_init__(self) -> None:
        if self.evidence is None and (self.retain_mib, self.max_replay) != (None, None):
            raise EdgessmError("--retain-mib and --max-replay need a store: add --evidence FILE.")
        for name, value in vars(self).items():
            low = {"max_keys": 1, "unit_seconds": 1e-12}.get(name, 0)
            if isinstance(value, int | float) and not low <= value < math.inf:
                option = f"--{name.replace('_', '-')} {value}"
                raise EdgessmError(f"{option}: pass a number from {low} up.")

    @property
    def overdue_gaps(self) -> float:
        return DEFAULT_OVERDUE_GAPS * self.follow if self.overdue is None else self.overdue


class Notice(NamedTuple):
    kind: Literal["refused", "overdue", "undone", "rebuilt", "note"]
    message: str
    line: int | None = None  # that was refused, or that undid a jump
    key: str | None = None  # that is overdue, whose jump was undone, or whose state was rebuilt

    @classmethod
    def rebuilt(cls, key: str, what: str) -> "Notice":
        whose = f"The state of {key!r}" if key else "The state"
        return cls("rebuilt", f"{whose} {what}", key=key)


Notify = Callable[[Notice], object]


def print_notice(notice: Notice) -> None:
    print(notice.message, file=sys.stderr, flush=True)
