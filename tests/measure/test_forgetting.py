"""The forgetting probe on a state whose decay is known, and on a live session."""

import numpy as np
import pytest

import edgessm
from edgessm.data import simulate
from edgessm.errors import EdgessmError, EventError
from edgessm.graph import GraphSlot
from edgessm.harness.inspect import print_inspection
from edgessm.measure.forgetting import probe_forgetting
from edgessm.quant import Quantizer
from tests.engines import LOG, engines_of, graph_of, point_process


def test_what_is_left_of_an_event_is_the_decay_to_the_power_of_its_age(tmp_path):
    decays = {"fast": 0.8, "slow": 0.99}
    slots = [GraphSlot(name, "recurrent", np.zeros(5, np.float32)) for name in decays]

    def step(x):
        new = {slot.name: decays[slot.name] * slot.read() + x for slot in slots}
        return new | {"y": new["fast"] + new["slow"]}

    quantizer = Quantizer(graph_of(step, 5, slots))
    (engine,) = engines_of(quantizer.apply(quantizer.plan("float32")), tmp_path, ["native"])
    events = {"x": np.random.default_rng(0).normal(size=(2000, 5)).astype(np.float32)}
    forgetting = probe_forgetting(engine, engine.initial_state, events, [600, 900, 1400])
    for name, decay in decays.items():
        expected = decay ** np.array(forgetting.ages)
        np.testing.assert_allclose(forgetting.left[name], expected, atol=1e-4)
    with pytest.raises(EdgessmError, match="no calibrated curve"):
        edgessm.check_forgetting(engine.session(), **events)


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    """Its state decays with time, so the pace of events sets how many it remembers."""
    path, data = tmp_path_factory.mktemp("bundles") / "timed.edgessm", simulate(LOG, 4096, 1)
    options = {"precision": "int8", "budget": None, "check_events": 0, "reset": "adaptive"}
    return edgessm.convert(point_process(n_layers=1), path, data=data, **options).path


@pytest.fixture
def running(timed):
    """A session under way, and the types and gaps of its next events."""
    session, events = edgessm.load(timed).session(), simulate(LOG, 900, 2).inputs(LOG)
    types, gaps = events["type"], np.diff(events["time"], prepend=0)
    session.run(type=types[:600], gap=gaps[:600])
    return session, types[600:], gaps[600:]


@pytest.mark.parametrize(
    ("pace", "verdict"), [(1, "as calibrated"), (100, "faster"), (0.001, "slower")]
)
def test_a_live_session_is_judged_and_not_touched(running, pace, verdict):
    session, types, gaps = running
    saved = session.save()
    found = edgessm.check_forgetting(session, type=types, gap=gaps * pace)
    assert {memory.forgets for memory in found.values()} == {verdict}
    assert session.save() == saved


def test_events_that_can_show_nothing_are_refused(running):
    session, types, gaps = running
    with pytest.raises(EventError, match="needs 257 events"):
        edgessm.check_forgetting(session, type=types[:9], gap=gaps[:9])
    with pytest.raises(EventError, match="events that differ"):
        edgessm.check_forgetting(session, type=0 * types, gap=gaps)


def test_inspect_shows_the_calibrated_curve(timed, capsys):
    print_inspection(inspection := edgessm.inspect(timed))
    ((name, left),) = inspection.engine.policy.limits.forgetting.left.items()
    table = capsys.readouterr().out.partition("What is left of an event")[2]
    assert table.partition(name)[2].split()[: len(left)] == [f"{x:.0%}" for x in left]
