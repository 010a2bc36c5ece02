"""The silence rule, on sessions whose hum is known."""

from types import SimpleNamespace

import numpy as np
import pytest

from edgessm.meaning import Meaning
from edgessm.measure.silence import Silence
from edgessm.measure.stream import Stream
from edgessm.signature import Features, Signature, Timing

STREAM = Stream({"x": np.resize([1.0, -1.0], (1000, 1))}, 8000, np.zeros(0, int))


class Humming:
    """Passes its input on, with a tone and a slow decay on top."""

    def __init__(self, tone=0.0, decay=0.0):
        self.tone, self.decay, self.events = tone, decay, 0

    def reset(self):
        self.events = 0

    def run(self, x):
        at = self.events + np.arange(len(x))[:, None]
        self.events += len(x)
        return {"y": x + self.tone * (-1.0) ** at + self.decay * np.exp(-at / 2000)}


def silence(timing=None, **original):
    twin = SimpleNamespace(
        signature=Signature(features=Features(count=1), timing=timing),
        manifest=SimpleNamespace(meaning=Meaning()),
        outputs={"y": (1,)},
        session=lambda: Humming(**original),
    )
    return Silence.of(twin, STREAM)


@pytest.mark.parametrize(
    ("original", "allowed"), [({}, 1e-4), ({"tone": 1e-3}, 1e-2), ({"decay": 0.1}, 1e-4)]
)
def test_a_hum_is_measured_against_what_is_allowed(original, allowed):
    hums = silence(**original).hums(Humming(**original | {"tone": 5 * allowed}))
    assert np.sqrt(hums.max()) == pytest.approx(5, rel=0.01)


def test_it_applies_only_where_zeros_are_silence_and_have_an_answer():
    assert silence(timing=Timing()) is None
    assert silence(tone=np.nan) is None
    assert silence().hums(Humming(tone=np.nan)).min() > 1
