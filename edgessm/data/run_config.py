"""The data set that an EasyTPP YAML file names. `run.yaml:taxi` chooses among several."""

import re
from pathlib import Path
from typing import Any

from edgessm.data.config_file import read_config
from edgessm.data.table import listed
from edgessm.errors import DataError

NAME = re.compile(r"(.*\.ya?ml)(?::(.+))?", re.IGNORECASE)
SPLIT_KEYS = {"train": "train_dir", "dev": "valid_dir", "test": "test_dir"}


def is_run_config(path: Path) -> bool:
    return NAME.fullmatch(path.name) is not None and not path.is_dir()


def configured_files(path: Path) -> dict[str, Path]:
    match = NAME.fullmatch(path.name)
    assert match
    file = path.with_name(match[1])
    data_set = _data_set(_load(file), match[2], file)
    named = {split: data_set.get(key) for split, key in SPLIT_KEYS.items()}
    return {split: _locate(name, file) for split, name in named.items() if isinstance(name, str)}


def _load(file: Path) -> Any:
    try:
        return read_config(file)
    except ValueError as error:
        raise DataError(f"{file} cannot be read as YAML: {error}") from None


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
