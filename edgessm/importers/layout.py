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
    read: Callable[[Weights, Settings], Imported]
    markers: list[str]  # regular expressions that each start some key of this layout

    def matches(self, weights: Weights) -> bool:
        return all(map(weights.find, self.markers))


def read_time_scale(settings: Settings) -> float:
    return settings.assume("time_scale", Positive, 1.0)


def feature_signature(count: int, timing: Timing | None = None) -> Signature:
    return Signature(features=Features(count=count), timing=timing)
