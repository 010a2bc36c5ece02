"""What a manifest must say, beyond the types of its fields, before its sizes are allocated."""

import math
from collections.abc import Iterator
from pathlib import PurePosixPath

from edgessm.bundle.manifest import Manifest

MAX_STATE_BYTES = 2**30  # of one stream
MAX_EVENT_VALUES = 2**24  # ids, features or outputs


def first_fault(manifest: Manifest) -> str | None:
    return next((fault for holds, fault in _rules(manifest) if not holds), None)


def _rules(manifest: Manifest) -> Iterator[tuple[bool, str]]:
    for path in map(PurePosixPath, manifest.sha256):
        yield not path.is_absolute() and ".." not in path.parts, f"{path} is outside the bundle"

    end = 0
    for field in manifest.state:
        fits = field.offset_bytes == end and field.size <= field.size_bytes
        yield fits, f"{field.name} does not fit its place in the state"
        end += field.size_bytes
    decoded = sum(math.prod(slot.shape) for slot in manifest.slots)
    yield max(end, decoded) <= MAX_STATE_BYTES, f"its state is over {MAX_STATE_BYTES >> 30} GiB"

    yield (manifest.window is None) == (manifest.hop is None), "a window needs a hop"
    yield bool(manifest.outputs.get("step")), "it has no outputs"
    for name in manifest.meaning.roles:
        known = any(name in shapes for shapes in manifest.outputs.values())
        yield known, "it gives a role to an output that it does not have"
    ids, features = manifest.signature.ids, manifest.signature.features
    counts = [sum(map(math.prod, shapes.values())) for shapes in manifest.outputs.values()]
    for count in [*counts, *(given.count for given in (ids, features) if given)]:
        yield 0 <= count <= MAX_EVENT_VALUES, f"an event has 0 to {MAX_EVENT_VALUES:,} values"
    if ids:
        yield 0 <= (ids.unknown or 0) < ids.count, "its unknown id is not among its ids"
