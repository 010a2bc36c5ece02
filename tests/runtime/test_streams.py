"""Many streams in one call, against as many sessions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import edgessm
from edgessm.errors import EdgessmError, EventError
from tests.engines import assert_same_bits

RANDOM = np.random.default_rng(0)
TYPES, GAPS = RANDOM.integers(5, size=(4, 300)), RANDOM.exponential(size=(4, 300))


@pytest.fixture(scope="module", params=["native", "onnx"])
def engine(request, int8_bundle):
    return edgessm.load(int8_bundle, request.param)


@pytest.mark.parametrize("clock", ["time", "gap"])
def test_each_stream_is_a_session(engine, clock):
    times = GAPS if clock == "gap" else 1e9 + np.cumsum(GAPS, axis=1)
    streams, sessions = engine.streams(4), [engine.session() for _ in range(4)]
    for call, part in [("run", np.s_[:3]), ("step", 3), ("run", np.s_[4:4]), ("run", np.s_[4:9])]:
        together = getattr(streams, call)(type=TYPES[:, part], **{clock: times[:, part]})
        for at, session in enumerate(sessions):
            alone = getattr(session, call)(type=TYPES[at, part], **{clock: times[at, part]})
            assert_same_bits({name: rows[at] for name, rows in together.items()}, alone)
    assert [streams.save(at) for at in range(4)] == [session.save() for session in sessions]


def test_feed_passes_over_a_refused_event(engine):
    streams, session = engine.streams(3), engine.session()
    fed = streams.feed([2, 0, 2, 2], type=[0, 1, 2, 3], time=[5, 1, 4, 6])
    assert list(fed.refused) == [2] and "before the last event's" in fed.refused[2]
    assert np.isnan(fed.outputs["intensity"][2]).all()
    expected = session.run(type=[0, 3], time=[5, 6])
    assert_same_bits({name: rows[[0, 3]] for name, rows in fed.outputs.items()}, expected)
    assert [streams.save(1), streams.save(2)] == [engine.session().save(), session.save()]


def test_a_bad_call_changes_no_stream(engine):
    streams = engine.streams(2)
    streams.step(type=[0, 1], time=[1, 1])
    before = streams.states().copy()
    with pytest.raises(EventError, match=r"Stream 1: time 0\.0 is before"):
        streams.step(type=[0, 1], time=[2, 0])
    with pytest.raises(EventError, match="Stream 1: Event 0: time nan is not finite"):
        streams.run(type=[[0, 1], [0, 1]], time=[[2, 3], [np.nan, 3]])
    with pytest.raises(EventError, match="one row per event"):
        streams.run(type=[[0, 1], [0, 1]], time=[[2], [2]])
    for stream in [0, 2], [0, -1], [0, 0.5], [0]:
        with pytest.raises(EventError, match=r"numbered 0 to 1|one stream for each"):
            streams.feed(stream, type=[0, 1], time=[2, 2])
    with pytest.raises(EdgessmError, match="from 1 up"):
        engine.streams(0)
    assert (streams.states() == before).all()


def test_threads_share_an_engine(engine):
    def work(at):
        return engine.streams(1).feed([0] * 300, type=TYPES[at], gap=GAPS[at]).outputs

    with ThreadPoolExecutor(4) as threads:
        for at, outputs in enumerate(threads.map(work, range(4))):
            assert_same_bits(outputs, engine.session().run(type=TYPES[at], gap=GAPS[at]))


def test_tensors_that_numpy_declines_are_taken(engine):
    gaps = torch.tensor([0.5, 2.0], dtype=torch.bfloat16, requires_grad=True)
    for new, call in (lambda: engine.streams(2), "step"), (engine.session, "run"):
        taken = (getattr(new(), call)(type=[1, 2], gap=x) for x in (gaps, [0.5, 2.0]))
        assert_same_bits(*taken)
    assert_same_bits(*(engine.session().step(type=1, gap=x) for x in (gaps[0], 0.5)))
