"""What a data set calls for: the model's task and signature."""

import re
from collections.abc import Sequence
from typing import Literal, cast

import numpy as np

from edgessm.data import Events, Splits
from edgessm.data.events import distinct
from edgessm.data.signals import with_signal
from edgessm.data.table import Table, listed
from edgessm.errors import DataError, EdgessmError
from edgessm.models.base import BackboneConfig
from edgessm.models.sizing import MAX_MODEL_BYTES, planned_bytes
from edgessm.models.tasks import Spec, Task
from edgessm.signature import Features, Ids, Signature, Timing

# The columns that each task needs one of, and how to ask for them.
_NEEDS: dict[Task, tuple[set[str], str]] = {
    "point-process": ({"time", "gap"}, "event times (--time-column)"),
    "classifier": ({"label"}, "a column named label"),
    "tagger": ({"label"}, "a column named label"),
    "forecaster": ({"x", "y"}, "features (--x-columns) or a column named y"),
    "tokens": ({"token", "type"}, "a column named token, or types (--type-column)"),
}
_MAX_IDS = {"type": 2**14, "label": 2**14, "token": 2**18}
_MAX_TENSORS = 2000


def describe_model(
    family: str, config: BackboneConfig, splits: Splits, task: str | None = None
) -> Spec:
    """The model to train. It reads every input that the data has."""
    train = splits.train
    chosen = choose_task(splits, task)
    x, y = train.columns.get("x"), train.columns.get("y")
    features = None if x is None else Features(count=x.shape[1], labels=train.feature_labels)
    signature = Signature(ids=_ids(splits, chosen), features=features, timing=_timing(train))
    if chosen == "point-process" and signature.timing is None:
        raise DataError(
            f"no time passes between the events of any sequence in {train.source}. "
            "Check --time-column and --key."
        )
    if signature == Signature():
        raise DataError(f"{train.source} has no inputs. Name them with --x-columns.")
    if train.table:
        signature = signature.model_copy(update={"file_options": train.table.options.to_remember()})
    spec = Spec(
        family=family,
        task=chosen,
        settings=config.model_dump(mode="json"),
        signature=with_signal(signature, train),
        classes=_classes(splits) if chosen in ("classifier", "tagger") else None,
        targets=y.shape[1] if chosen == "forecaster" and y is not None else None,
    )
    if (size_bytes := planned_bytes(spec, _MAX_TENSORS)) > MAX_MODEL_BYTES:
        raise EdgessmError(
            f"these settings make a model of {size_bytes >> 30:,} GiB, and the limit is "
            f"{MAX_MODEL_BYTES >> 30} GiB. Choose smaller sizes with --set."
        )
    return spec


def choose_task(parts: Sequence[Events], task: str | None) -> Task:
    """The task that the splits of a data set call for, or the named one if they allow it."""
    events, columns = parts[0], parts[0].columns.keys()
    event_labels = any(part.has_event_labels() for part in parts)
    if task is None:
        if "label" in columns:
            return "tagger" if event_labels else "classifier"
        if "y" in columns or ("x" in columns and not columns & {"type", "token"}):
            return "forecaster"
        if "token" not in columns and columns & {"time", "gap"}:
            return "point-process"
        if "type" in columns and events.table:
            _refuse_unread_times(events.table)
        return "tokens"
    if task not in _NEEDS:
        raise EdgessmError(f"there is no task {task!r}. Choose from {', '.join(_NEEDS)}.")
    needed, wording = _NEEDS[cast(Task, task)]
    if not columns & needed:
        raise DataError(f"the task {task} needs {wording}, which {events.source} does not give.")
    if task == "classifier" and event_labels:
        raise DataError(
            f"a classifier learns one label for each sequence, and in {events.source} labels "
            "change within a sequence. Train a tagger, or tell the sequences apart with --key."
        )
    return cast(Task, task)


def _refuse_unread_times(table: Table) -> None:
    """A log whose times have another name would train a model that knows nothing of them."""
    read = table.playing(*table.roles)
    first_cells = table.frame.row(0, named=True).items()
    rivals = [name for name, x in first_cells if name not in read and re.search(r"\d", str(x))]
    if rivals:
        raise DataError(
            f"{table.source} has no column named time, but {listed(rivals)} could hold times. "
            "Pass --time-column, or --task tokens to learn only the order of the types."
        )


def _ids(splits: Splits, task: Task) -> Ids | None:
    train = splits.train
    column: Literal["type", "token"] = "type" if "type" in train.columns else "token"
    if column not in train.columns:
        return None
    name: Literal["type", "token"] = "type" if task == "point-process" else column
    if train.type_labels is None:
        return Ids(name=name, count=_id_count(splits, column))
    labels, _ = distinct(train.columns[column], train.type_labels)
    if len(labels) > _MAX_IDS[name]:
        raise DataError(
            f"{train.source} has {len(labels):,} distinct {name}s, and a model takes "
            f"{_MAX_IDS[name]:,}. Merge the rare ones, or choose another column with --type-column."
        )
    return Ids(name=name, count=len(labels) + 1, labels=tuple(labels), unknown=len(labels))


def _id_count(splits: Splits, column: str) -> int:
    """Integers are used as ids, so the model needs a row for each up to the largest."""
    count = 1 + max(int(part.columns[column].max()) for part in splits)
    if count > _MAX_IDS[column]:
        raise DataError(
            f"{splits.train.source} has the {column} {count - 1}, but integers are used as ids and "
            f"must be below {_MAX_IDS[column]:,}. Number them from 0, or write them as names."
        )
    return count


def _classes(splits: Splits) -> tuple[str, ...]:
    classes = splits.train.class_labels or tuple(map(str, range(_id_count(splits, "label"))))
    if np.ptp(splits.train.columns["label"]) == 0:
        raise DataError(f"the training events of {splits.train.source} have only one class.")
    return classes


def _timing(events: Events) -> Timing | None:
    gaps = events.gaps()
    if not gaps.any():
        return None
    return Timing(typical_gap=float(np.median(gaps[gaps > 0])), unit=events.time_unit)
