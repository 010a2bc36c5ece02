"""Configuration files in JSON or YAML, and the data set that an EasyTPP configuration names."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from edgessm.data.formats.source import MAX_DEPTH
from edgessm.data.table import listed
from edgessm.errors import DataError

MAX_JSON_BYTES = 16 * 2**20
MAX_YAML_BYTES = 2**20

NAME = re.compile(r"(.*\.ya?ml)(?::(.+))?", re.IGNORECASE)  # `run.yaml:taxi` chooses a data set
SPLIT_KEYS = {"train": "train_dir", "dev": "valid_dir", "test": "test_dir"}


def read_config(path: Path) -> Any:
    """Raises a ValueError that gives the reason in one line."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    max_bytes = MAX_YAML_BYTES if is_yaml else MAX_JSON_BYTES
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise ValueError(f"it is over {max_bytes >> 20} MiB, too large for a configuration")
        if not is_yaml:
            return json.loads(content, object_hook=_decode_float)
        _check_unfolded(yaml.parse(content, yaml.SafeLoader))
        return yaml.safe_load(content)
    # PyYAML's tags raise the last two.
    except (OSError, RecursionError, yaml.YAMLError, LookupError, AttributeError) as error:
        raise ValueError(" ".join(str(error).split())) from error


def is_run_config(path: Path) -> bool:
    return NAME.fullmatch(path.name) is not None and not path.is_dir()


def configured_files(path: Path) -> dict[str, Path]:
    match = NAME.fullmatch(path.name)
    assert match
    file = path.with_name(match[1])
    try:
        config = read_config(file)
    except ValueError as error:
        raise DataError(f"{file} cannot be read as YAML: {error}") from None
    data_set = _data_set(config, match[2], file)
    named = {split: data_set.get(key) for split, key in SPLIT_KEYS.items()}
    return {split: _locate(name, file) for split, name in named.items() if isinstance(name, str)}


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


def _sections(parent: Any) -> dict[str, dict[str, Any]]:
    items = parent.items() if isinstance(parent, dict) else ()
    return {str(name): section for name, section in items if isinstance(section, dict)}


def _data_set(config: Any, chosen: str | None, file: Path) -> dict[str, Any]:
    sections = _sections(config)
    if "data_config" in sections:  # the file that a run writes beside its model
        return sections["data_config"]
    data_sets = _sections(sections.get("data"))
    if not data_sets:
        raise DataError(f"{file} has no data section. Name the event files instead.")
    wanted = [_sections(run).get("base_config", {}).get("dataset_id") for run in sections.values()]
    used = [name for name in data_sets if name in wanted] or list(data_sets)
    if chosen is None and len(used) == 1:
        chosen = used[0]
    if chosen is None or chosen not in data_sets:
        raise DataError(
            f"{file} has the data sets {listed(list(data_sets))}. "
            f"Choose one, as in {file}:{used[0]}."
        )
    return data_sets[chosen]


def _locate(name: str, config: Path) -> Path:
    """Paths count from where EasyTPP ran: here, or a folder that holds the configuration."""
    for folder in (Path(), *config.resolve().parents):
        if (folder / name).is_file():
            return folder / name
    raise DataError(
        f"{config} names {name}, which is not a file here or in the folders above it. "
        "Correct the path, or download the data set and name its folder."
    )
