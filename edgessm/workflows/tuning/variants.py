"""The bundles that a tuning tries, each exported and scored by a job of its own."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from edgessm.data import Columns, Events, fit_to, read_splits
from edgessm.harness.quality import Quality
from edgessm.importers.files import shards_of
from edgessm.importers.settings import config_beside
from edgessm.importers.sources import locate
from edgessm.importers.user_file import split_reference
from edgessm.signature import Record
from edgessm.targets.messages import Progress
from edgessm.targets.packages import installed_version
from edgessm.workflows.convert import convert
from edgessm.workflows.evaluate import evaluate
from edgessm.workflows.notes import digest_of
from edgessm.workflows.sources import Model, load_source
from edgessm.workflows.sweep import Job, Returned, Sent
from edgessm.workflows.tuning.choice import variant_name

FORMATS: dict[str, dict[str, Any]] = {  # as options of `convert`
    "float32": {},
    "weights8": {"weight_bits": 8},
    "int8": {"precision": "int8"},
    "int4": {"precision": "int4"},
    "int8-weights4": {"precision": "int8", "weight_bits": 4},
}


class Variant(NamedTuple):
    format: str
    policy: str

    @property
    def name(self) -> str:
        return variant_name(self.format, self.policy)


class Scored(Record):
    """How an export ended."""

    quality: Quality | None = None
    refusal: str | None = None


@dataclass(frozen=True)
class Subject:
    """A model and its events. The test split is not among them."""

    name: str
    digest: str  # of all that the exports and their scores depend on
    dev: Events
    export_arguments: dict[str, Any]

    @staticmethod
    def load(
        model: Model,
        data: str | PathLike[str],
        columns: Columns,
        source: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> "Subject":
        """`source` has the settings, prefix and weights; `options` are others of `convert`."""
        loaded, _ = load_source(model, data=None, columns=columns, **source)
        signature = loaded.model.signature
        # An imported model has taken the factor in, and reads the file's own times.
        reading = replace(columns, time_scale=None) if "time_scale" in loaded.settings else columns
        splits = read_splits(data, reading.defaulting_to(signature))
        train, dev = (replace(fit_to(x, signature), table=None) for x in (splits.train, splits.dev))
        files, version = model_files(model, source), installed_version("edgessm")
        facts = (loaded.model, loaded.settings, signature, sorted(options.items()), version)
        digest = digest_of((facts, model_digest(loaded.model, files["model"])), train, dev)
        arguments = {**source, **options, **files, "data": train, "columns": columns}
        return Subject(loaded.name, digest, dev, arguments)

    def job(self, variant: Variant, bundle: Path) -> Job:
        arguments = self.export_arguments | FORMATS[variant.format] | {"reset": variant.policy}
        arguments |= {"bundle": Returned(bundle), "dev": self.dev}
        return Job(variant.name, f"{__name__}:export_and_score", arguments)


def export_and_score(dev: Events, on_progress: Progress, **arguments: Any) -> Quality:
    exported = convert(**arguments, on_progress=on_progress)
    on_progress("scoring on dev")
    return evaluate(exported.path, dev)


def model_files(model: Model, source: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `convert` that name files, so that a cluster is sent them."""
    files: dict[str, Any] = {"model": model, "settings": dict(source["settings"] or {})}
    if source["weights"] is not None:
        files["weights"] = _checkpoint(source["weights"])
    if str(config := files["settings"].get("config", "none")).lower() != "none":
        files["settings"]["config"] = Sent(Path(config).expanduser())
    if isinstance(model, torch.nn.Module):
        return files
    if reference := split_reference(str(model)):
        file, function = reference
        return files | {
            "model": Sent(file, tuple(sorted(file.parent.glob("*.py"))), f":{function}")
        }
    return files | {"model": _checkpoint(model)}


def _checkpoint(source: str | PathLike[str]) -> Sent:
    weights = locate(source if isinstance(source, str) else Path(source)).path
    beside = [config] if (config := config_beside(weights)) else []
    if weights.name.endswith(".index.json"):
        beside += shards_of(weights)
    return Sent(weights, tuple(beside))


def model_digest(module: torch.nn.Module, model: object) -> str:
    """Of the weights. `model` is as `model_files` gives it."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    if isinstance(model, Sent) and model.suffix:  # the user's own code
        digest.update(model.path.read_bytes())
    return digest.hexdigest()
