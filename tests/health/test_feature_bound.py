"""A feature that could overflow an engine is refused, and touches no session."""

import numpy as np
import pytest
import torch

import edgessm
from edgessm.errors import EventError
from edgessm.graph import GraphSlot
from edgessm.graph import node as ops
from edgessm.health.finite import max_feature_magnitude
from edgessm.runtime.native import event_records
from tests.engines import graph_of

SENTINELS = [3.4028235e38, -3.4028235e38, 9.96921e36, 1e20]  # float32's ends, netCDF's, CMIP's
CALM = np.random.default_rng(0).normal(size=(6, 3))


class Meter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.memory = torch.nn.Linear(3, 8), edgessm.nn.Slot("recurrent")

    def forward(self, x):
        power, sums = self.memory.read(x.new_zeros(len(x), 1, 8)), []
        for event in self.mix(x).split(1, dim=1):
            sums.append(power := 0.99 * power + event * event)
        self.memory.write(power)
        return torch.cat(sums, dim=1)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("bound") / "meter.edgessm"
    return edgessm.convert(Meter(), path, check_events=0).path


@pytest.mark.parametrize("backend", ["native", "onnx"])
@pytest.mark.parametrize("sentinel", SENTINELS)
def test_it_is_refused_by_every_call(bundle, backend, sentinel):
    engine, bad = edgessm.load(bundle, backend), [0, sentinel, 0]
    session, streams = engine.session(), engine.streams(2)
    session.run(x=CALM)
    saved = session.save(), streams.states().tobytes()
    for call in (
        lambda: session.step(x=bad),
        lambda: session.run(x=[CALM[0], bad]),
        lambda: streams.step(x=[CALM[0], bad]),
        lambda: streams.feed([0, 1], x=[CALM[0], bad]),
    ):
        with pytest.raises(EventError, match="could overflow"):
            call()
    assert (session.save(), streams.states().tobytes()) == saved


def test_c_refuses_just_past_the_bound_and_stays_finite_at_it(bundle):
    engine = edgessm.load(bundle)
    bound, state = np.float32(engine.signature.features.max_magnitude), engine.fresh_state()

    def run(x):
        rows = np.empty((len(x), 8), np.float32)
        events = event_records(engine.signature, {"x": x}, len(x))
        pointers = map(engine.pointer, (state, events, rows))
        return rows[: engine.function("run")(engine.model, *pointers, len(x))]

    rows = run(np.full((2000, 3), bound))
    assert len(rows) == 2000 and np.isfinite(rows).all()
    before = state.tobytes()
    assert len(run(np.full((1, 3), np.nextafter(bound, np.inf)))) == 0
    assert state.tobytes() == before


def test_the_bound_follows_the_degree_of_the_model():
    def bound(function):
        return max_feature_magnitude(graph_of(lambda x: {"y": function(x)}, 2))

    assert bound(lambda x: 1.0 * ops.apply("tanh", ops.apply("exp", x))) is None
    assert 1e32 < bound(lambda x: x * 8) < 3.4e38 / 8
    assert 1e13 < bound(lambda x: x * x) < 3.4e38**0.5
    assert bound(lambda x: x * x * x * x * x) == 2**32  # a counter of 32 bits always passes
    slot = GraphSlot("last", "exact", np.zeros(2, np.float32))
    delayed = graph_of(lambda x: {"last": x, "y": slot.read() * slot.read()}, 2, [slot])
    assert max_feature_magnitude(delayed) == bound(lambda x: x * x)
