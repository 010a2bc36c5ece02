"""A JSON or YAML file of settings, within the limits."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from edgessm.data.limits import MAX_DEPTH

MAX_JSON_BYTES = 16 * 2**20
MAX_YAML_BYTES = 2**20


def read_config(path: Path) -> Any:
    """Raises a ValueError that gives the reason in one line."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    most_bytes = MAX_YAML_BYTES if is_yaml else MAX_JSON_BYTES
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
        if len(content) > most_bytes:
            raise ValueError(f"it is over {most_bytes >> 20} MiB, too large for a configuration")
        if not is_yaml:
            return json.loads(content, object_hook=_decode_float)
        _check_unfolded(yaml.parse(content, yaml.SafeLoader))
        return yaml.safe_load(content)
    except (OSError, RecursionError, yaml.YAMLError, LookupError, AttributeError) as error:
        raise ValueError(
            " ".join(str(error).split())
        ) from error  # PyYAML's tags raise the last two


def _check_unfolded(events: Iterable[yaml.Event]) -> None:
    """With every alias written out, the document must still be within the limit."""
    size = 0
    sizes: dict[str | None, int] = {}  # by anchor
    opened: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, size))
            sizes[event.anchor] = MAX_YAML_BYTES  # until it ends, an alias to it is endless
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = size - start
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = max(1, len(event.value))
            size += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            size += sizes.get(event.anchor, 0)
        if size > MAX_YAML_BYTES:
            raise ValueError(f"its aliases expand to over {MAX_YAML_BYTES >> 20} MiB")
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


def _decode_float(value: dict[str, Any]) -> object:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(value["__float__"])) if "__float__" in value else value
