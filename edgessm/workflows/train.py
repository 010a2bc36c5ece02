"""`edgessm train`: from an event file to a saved model."""

import hashlib
import time
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgessm.data import Columns, Events, Splits, fit_to, read_splits
from edgessm.data.splitting import complete
from edgessm.errors import EdgessmError
from edgessm.models import saved
from edgessm.models.tasks import Spec, build
from edgessm.signature import Record
from edgessm.training import Progress, Recipe, Trainer, describe, split_settings


class Trained(Record):
    """The result of `train`."""

    path: Path
    spec: Spec
    recipe: Recipe
    parameters: int
    train_events: int
    dev_events: int
    loss_name: str
    dev_loss: float  # of the saved model
    dev_losses: list[float]  # after each epoch
    best_epoch: int
    resumed: bool
    seconds: float


def train(
    family: str,
    data: str | PathLike[str] | Events | Splits,
    output: str | PathLike[str] = "model.pt",
    *,
    task: str | None = None,
    settings: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    seed: int = 0,
    columns: Columns | None = None,
    device: str | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Trained:
    """Train a model and save it as it was at its best epoch on dev.

    After an interruption, the same call goes on from a `.resume` file beside `output`.
    """
    started_s, path, place = time.monotonic(), Path(output), _device(device)
    if not 0 <= seed < 2**63:
        raise EdgessmError(f"--seed {seed}: pass an integer from 0 to 2**63 - 1.")
    _check_output(path, data)
    splits = _splits(data, columns)
    settings = {**(settings or {}), **({} if epochs is None else {"epochs": epochs})}
    config, recipe = split_settings(family, settings, len(splits.train))
    spec = describe(family, config, splits, task)
    train_events, dev_events = (fit_to(part, spec.signature) for part in splits[:2])
    run = _fingerprint(f"{spec!r} {recipe!r} {seed}", train_events, dev_events)
    checkpoint = path.with_name(f"{path.name}.{run}.resume")

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build(spec)
        model.fit_scales(train_events)
        trainer = Trainer(model.to(place), train_events, dev_events, recipe, checkpoint)
        outcome = trainer.fit(seed, on_progress)
    saved.save(model, path)
    checkpoint.unlink(missing_ok=True)
    assert outcome.dev_loss is not None
    return Trained(
        path=path,
        spec=spec,
        recipe=recipe,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        train_events=len(train_events),
        dev_events=len(dev_events),
        loss_name=model.loss_name,
        dev_loss=outcome.dev_loss,
        dev_losses=outcome.dev_losses,
        best_epoch=outcome.best_epoch,
        resumed=outcome.resumed,
        seconds=time.monotonic() - started_s,
    )


def _device(name: str | None) -> torch.device:
    available = ["cpu"]
    if torch.cuda.is_available():
        available += ["cuda", *(f"cuda:{at}" for at in range(torch.cuda.device_count()))]
    if name and name not in available:
        raise EdgessmError(f"torch has no device {name!r} here. Pass {' or '.join(available)}.")
    return torch.device(name or ("cuda" if "cuda" in available else "cpu"))


def _check_output(path: Path, data: object) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise EdgessmError(f"{path} is not a file. Pass -o with a name such as model.pt.")
    if isinstance(data, str | PathLike) and Path(data).resolve() == path.resolve():
        raise EdgessmError(f"{path} is the training data. Pass -o with another name.")


def _splits(data: str | PathLike[str] | Events | Splits, columns: Columns | None) -> Splits:
    if isinstance(data, Splits):
        return data
    return complete(data) if isinstance(data, Events) else read_splits(data, columns)


def _fingerprint(options: str, *parts: Events) -> str:
    """Names a run, so that only the same run resumes it and no other overwrites it."""
    digest = hashlib.sha256(options.encode())
    for part in parts:
        for array in (part.bounds, *part.columns.values()):
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()[:8]
