import numpy as np
import pytest

from edgessm.bundle.formats import AngleFormat
from edgessm.graph import GraphSlot
from edgessm.quant.angles import angle_codec
from edgessm.quant.state import COUNTER
from tests.engines import engines_of, graph_of, interpret

# Down to less than the accumulator's last bit, 2.3e-10, and up to several turns at once.
TURNS = np.array([1e-10, -3e-9, 1.7e-6, 0.001, -0.0314, 0.333333, 0.499, 7.123], np.float32)
CHUNK_EVENTS = 50_000


def phase_graph(formats):
    """Sums `x·TURNS` in each format. The slots named by position keep the latest angles."""
    zeros = np.zeros_like(TURNS)
    codecs = [angle_codec(GraphSlot(f"sum{at}", "phase", zeros), f) for at, f in enumerate(formats)]

    def step(x):
        results = {"y": x, COUNTER.name: COUNTER.read() + 1}
        for at, codec in enumerate(codecs):
            advance = codec.advance(x * TURNS)
            results |= advance.writes | {str(at): advance.angle}
        return results

    latest = [GraphSlot(str(at), "exact", zeros) for at in range(len(formats))]
    return graph_of(step, 1, [COUNTER, *latest, *(s for codec in codecs for s in codec.slots)])


def largest_errors(formats, events, folder):
    """In turns on the circle, for each format, over the ends of all chunks."""
    (engine,) = engines_of(phase_graph(formats), folder, ["native"])
    session, ones, errors = engine.session(), np.ones((CHUNK_EVENTS, 1), np.float32), []
    for seen in range(CHUNK_EVENTS, events + 1, CHUNK_EVENTS):
        session.run(x=ones)
        angles = [session.field(str(at)).view(np.float32) for at in range(len(formats))]
        errors.append(np.array(angles) - TURNS.astype(float) * seen)  # 24 bits by 27: exact
    return np.abs(errors - np.rint(errors)).max(axis=(0, 2))


def test_an_accumulated_phase_is_within_a_step_after_100_million_events(tmp_path):
    bits = np.array([4, 8, 16])
    errors = largest_errors([AngleFormat(int(b)) for b in bits], 100_000_000, tmp_path)
    # Half a step from reading, and the walk of the dithered last bit: √events / 2 of 2⁻³² at most.
    assert (errors <= 2.0**-bits / 2 + 2.0**-20).all()


def test_the_plain_forms_are_lost_within_a_million_events(tmp_path):
    formats = [*(AngleFormat(b, "stored") for b in (4, 8, 16)), AngleFormat(form="unwrapped")]
    assert (largest_errors(formats, 1_000_000, tmp_path) > 2.0**-4).all()


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_the_turns_of_a_state_carry_their_rounding_forward(bits):
    codec = angle_codec(GraphSlot("sum", "phase", np.zeros_like(TURNS)), AngleFormat(bits))

    def step(x):
        advance = codec.advance(x)
        return {"excess": advance.excess, COUNTER.name: COUNTER.read() + 1} | advance.writes

    turns = (TURNS * np.random.default_rng(0).exponential(size=(500, 1))).astype(np.float32)
    excess = interpret(graph_of(step, len(TURNS), [COUNTER, *codec.slots]), x=turns)["excess"]
    steps = (turns.astype(float) + excess) * 2**bits
    np.testing.assert_allclose(steps, np.rint(steps), atol=0.001)
    assert np.abs(excess.cumsum(axis=0, dtype=float)).max() <= 0.501 * 2.0**-bits
