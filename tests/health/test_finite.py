"""With no policy, a state that is not finite is reported and never served."""

import numpy as np
import pytest

import edgessm
from edgessm.errors import StateError
from edgessm.graph import GraphSlot
from edgessm.graph import node as ops
from edgessm.kernels.c import blocks
from tests.engines import engines_of, graph_of, paths_of

pytestmark = pytest.mark.every_path

UPPER_HALVES = {"nan": 0x7FC0, "inf": 0x7F80, "-inf": 0xFF80}


def spoil(session, field, at, kind="nan"):
    halves = session.field(field.name).view(np.uint16).reshape(field.size, -1)
    halves[at] = 0
    halves[at, -1] = UPPER_HALVES[kind]


@pytest.fixture(scope="module", params=["int8", "twin", "rotating twin"])
def bundle(request, int8_bundle):
    if request.param == "rotating twin":
        return request.getfixturevalue("guarded") / "twin"
    return int8_bundle / "twin" if request.param == "twin" else int8_bundle


@pytest.mark.parametrize("backend", ["native", "onnx"])
@pytest.mark.parametrize("kind", UPPER_HALVES)
def test_no_stored_float_hides(bundle, backend, kind):
    engine = edgessm.load(bundle, backend)
    floats = [f for f in engine.manifest.state if f.storage in ("float32", "bfloat16")]
    assert len(floats) > 4
    for _ in paths_of(engine) if backend == "native" else [None]:
        for field, at in [(f, i) for f in floats for i in (0, f.size // 2, -1)]:
            session = engine.session()
            session.run(type=[1, 2, 3], gap=[0.5, 1, 2])
            spoil(session, field, at, kind)
            for _ in range(2):
                with pytest.raises(StateError, match="Reset it"):
                    session.step(type=0, gap=1.0)
            with pytest.raises(StateError):
                session.peek(gap=1.0)
            session.reset()
            session.step(type=0, gap=1.0)


def test_a_clamp_hides_nothing_and_an_overflow_names_its_event(tmp_path):
    clamped, plain = (GraphSlot(name, "recurrent", np.ones(19, np.float32)) for name in "ab")
    peak = GraphSlot("peak", "exact", np.full(19, -np.inf, np.float32))

    def step(x):
        a, b = clamped.read() * 0.5, plain.read() * x
        y = ops.apply("if_less", a, 1, a, 1) + b
        return {"a": a, "b": b, "peak": ops.apply("max", peak.read(), x), "y": y, "z": peak.read()}

    for engine in engines_of(graph_of(step, 19, [clamped, plain, peak]), tmp_path):
        fields = {field.name: field for field in engine.manifest.state}
        assert [fields[n].finite_check for n in ("a", "b", "peak")] == ["before", "after", None]
        session = engine.session()
        assert np.isinf(session.step(x=np.ones(19))["z"]).all()  # an output alone is no fault
        with pytest.raises(StateError) as caught:
            session.run(x=np.full((6, 19), 1e12))
        assert caught.value.index == 3
        np.testing.assert_allclose(caught.value.served["y"][:, 0], [1e12, 1e24, 1e36], rtol=1e-5)
        for name in "ab":
            session.reset()
            spoil(session, fields[name], 18)
            with pytest.raises(StateError):
                session.step(x=np.ones(19))


@pytest.mark.parametrize("hidden", [True, False], ids=["a clamp hides it", "it shows"])
def test_blocks_fail_at_the_same_event_as_single_steps(hidden, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "MIN_WEIGHT_BYTES", 0)
    slot = GraphSlot("a", "recurrent", np.ones(19, np.float32))

    def step(x):
        earlier = ops.apply("min", slot.read(), 1e30) if hidden else slot.read()
        return {"a": earlier * x, "y": ops.linear(earlier, np.eye(19, dtype=np.float32))}

    (engine,) = engines_of(graph_of(step, 19, [slot]), tmp_path, ["native"])
    for overflow in range(1, 19):
        x = np.ones((21, 19))
        x[overflow - 1 : overflow + 1], x[overflow + 1] = 1e20, 1e-20
        single, together = engine.session(), engine.session()
        served = [single.step(x=row)["y"] for row in x[: overflow + 1]]
        with pytest.raises(StateError):
            single.step(x=x[overflow + 1])
        with pytest.raises(StateError) as caught:
            together.run(x=x)
        assert caught.value.index == overflow + 1
        np.testing.assert_array_equal(caught.value.served["y"], served)
        with pytest.raises(StateError):
            together.step(x=x[0])
        fed = engine.streams(2).feed(np.tile([0, 1], 21), x=np.stack([x, x**0], 1).reshape(-1, 19))
        assert list(fed.refused) == list(range(2 * overflow + 2, 42, 2))
