"""What every importer provides."""

from collections.abc import Callable
from typing import NamedTuple

from edgessm.importers.settings import Positive, Settings
from edgessm.importers.weights import Weights
from edgessm.models.base import StreamModel
from edgessm.signature import Features, Signature, Timing


class Imported(NamedTuple):
    model: StreamModel
    family: str
    layout: str


class Importer(NamedTuple):
    marker: str  # a regular expression that starts some key of this layout, and none of another
    read: Callable[[Weights, Settings], Imported]


def read_time_scale(settings: Settings) -> float:
    return settings.assume("time_scale", Positive, 1.0)


def feature_signature(count: int, timing: Timing | None = None) -> Signature:
    return Signature(features=Features(count=count), timing=timing)
