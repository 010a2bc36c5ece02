"""Writes the C sources of reset policies, for an engine or for a trial of several."""

import math
import shutil
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import get_args

from edgessm import health
from edgessm.bundle.policy import Action, Kind, Limits, Policy, Reason, TensorLimits
from edgessm.errors import ExportError
from edgessm.export.rendering import FAILURES, templates
from edgessm.health import anatomy as parts
from edgessm.health.anatomy import Anatomy

SOURCES = Path(health.__file__).with_name("c")
MOST_STACK_BYTES = 6 << 20  # threads commonly have 8 MiB


def stack_bytes(anatomy: Anatomy) -> int:
    """A look holds the decoded state twice, and a cure one more copy and its outputs."""
    return 8 * anatomy.values + anatomy.model_room + 4 * _output_starts(anatomy)[-1]


def write_guard(anatomy: Anatomy, policies: Sequence[Policy], folder: Path) -> None:
    """The `policies` that have monitors share the limits of the first of them."""
    if (needed := stack_bytes(anatomy)) > MOST_STACK_BYTES:
        raise ExportError(
            f"A reset policy would need {needed >> 20} MiB of stack for this model's state, and "
            f"the limit is {MOST_STACK_BYTES >> 20}. Call `reset` from your own code instead."
        )
    limits = next((policy.limits for policy in policies if policy.limits), Limits())
    shape = templates.get_template("guard_shape.h.jinja").render(
        kinds=get_args(Kind),
        actions=Action,
        reasons=Reason,
        sizes=_sizes(anatomy),
        masks={
            "ALL_LAYERS": (1 << len(anatomy.layers)) - 1,
            "TALLY": parts.TALLY_BIT,
            "CHANGED": parts.CHANGED_BIT,
        },
        anatomy=anatomy,
        watches=[(w, limits.tensors.get(w.name, TensorLimits())) for w in anatomy.watches],
        change=limits.change,
        policies=policies,
        limit=lambda value: "INFINITY" if value is None else f"{value:.8e}f",
    )
    (folder / "guard_shape.h").write_text(shape)
    for header in [*SOURCES.glob("*.h"), *SOURCES.glob("*.inc")]:
        shutil.copy(header, folder)


def _output_starts(anatomy: Anatomy) -> list[int]:
    return list(accumulate(map(math.prod, anatomy.outputs.values()), initial=0))


def _sizes(anatomy: Anatomy) -> dict[str, int]:
    *starts, outputs = _output_starts(anatomy)
    clock = anatomy.clock
    by_role = anatomy.manifest.meaning.by_role
    return {
        "MODEL_BYTES": anatomy.model_bytes,
        "MODEL_ROOM": anatomy.model_room,
        "CLOCK_AT": clock.offset_bytes if clock else 0,
        "CLOCK_BYTES": clock.size_bytes if clock else 0,
        "PARITY_AT": anatomy.parity_at,
        "SPANS": len(anatomy.spans),
        "VALUES": max(anatomy.values, 1),
        "WATCHES": len(anatomy.watches),
        "WATCH_ROOM": max(len(anatomy.watches), 1),
        "EVENT_BYTES": anatomy.event_bytes,
        "OUTPUTS": outputs,
        "HAS_SURPRISE": int(by_role(anatomy.outputs).get("surprise") == ()),
        "SURPRISE_AT": by_role(dict(zip(anatomy.outputs, starts, strict=True))).get("surprise", 0),
        "NOT_FINITE_CODE": 1 + list(dict(FAILURES)).index("STATE_NOT_FINITE"),
        "LOOK_EVENTS": parts.LOOK_EVENTS,
        "STRIKES": parts.STRIKES,
        "LOG_EVENTS": parts.LOG_EVENTS,
    }
