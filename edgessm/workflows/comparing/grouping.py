"""Which entrants are seeds of one model, and what to call them."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import takewhile
from pathlib import Path

from edgessm.workflows.comparing.entrants import Entrant


def group(entrants: Sequence[Entrant]) -> dict[str, list[Entrant]]:
    """Equal shapes prove nothing, so without a name or an origin a model stands alone."""
    groups: dict[Hashable, list[Entrant]] = defaultdict(list)
    for entrant in entrants:
        recipe = entrant.origin.recipe if entrant.origin else entrant.digest
        groups[entrant.given_name or (recipe, _export_options(entrant))].append(entrant)
    root = os.path.commonpath([Path(entrant.path).absolute().parent for entrant in entrants])
    taken = {key for key in groups if isinstance(key, str)}
    named = {}
    for key, members in groups.items():
        name = key if isinstance(key, str) else _unused(_common_name(members, root), taken)
        named[name] = members
        taken.add(name)
    return named


def _export_options(entrant: Entrant) -> Hashable:
    """What sets a bundle apart from a plain export of its model, besides the precision."""
    manifest = entrant.manifest
    if manifest is None:
        return None
    formats = manifest.precision == "custom" and frozenset(
        format for part, format in manifest.formats.items() if part not in manifest.widened
    )
    narrow = manifest.precision != "float32"
    budget = narrow and manifest.budget != manifest.default_budget and f"{manifest.budget}"
    options = formats, budget, manifest.policy and str(manifest.policy), manifest.hop
    return options if any(options) else None


def _common_name(members: Sequence[Entrant], root: str) -> str:
    """The words that their paths start with: runs/mhp-seed0.pt and runs/mhp-seed1.pt are mhp."""
    paths = [Path(member.path).absolute().relative_to(root).with_suffix("") for member in members]
    if len(paths) == 1:
        return str(paths[0])
    columns = zip(*(re.split(r"([\W_]+)", str(path)) for path in paths), strict=False)
    words = [same[0] for same in takewhile(lambda column: len(set(column)) == 1, columns)]
    return re.sub(r"((^|[\W_]+)seed)?[\W_]*$", "", "".join(words)) or members[0].family


def _unused(name: str, taken: set[str]) -> str:
    numbered = (f"{name} ({number})" for number in range(2, len(taken) + 2))
    return next(x for x in (name, *numbered) if x not in taken)
