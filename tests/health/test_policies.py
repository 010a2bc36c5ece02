"""Each policy against a plain session that is reset by hand, or left undamaged."""

import numpy as np
import pytest

import edgessm
from edgessm.bundle.policy import Action, Policy, Reason
from edgessm.data import simulate
from edgessm.health import parse_policy
from edgessm.measure.policies import PolicyRunner, calibrated
from edgessm.measure.states import copy_of
from edgessm.measure.stream import Stream
from edgessm.runtime.rows import part_of
from tests.engines import assert_same_bits

PERIODIC, SILENCE = Policy(kind="periodic", period_events=50), Policy(kind="silence", silence=40.0)
MONITORED = ("adaptive", "rollback", "standby")


class Bench:
    def __init__(self, bundle):
        self.engine = edgessm.load(bundle)
        early, late = (
            Stream.looping(
                simulate(self.engine.signature, 20_000, seed), self.engine.signature, 20_000
            )
            for seed in (1, 2)
        )
        adaptive = calibrated(parse_policy("adaptive"), self.engine, early)
        self.limits, self.events = adaptive.limits, late.columns
        self.policies = {kind: adaptive.model_copy(update={"kind": kind}) for kind in MONITORED}
        self.trial = PolicyRunner(self.engine, [PERIODIC, SILENCE, *self.policies.values()])

    def warm(self, policy, count):
        """A policy's state and a plain session, after the same events."""
        state, session = self.trial.start(policy), self.engine.session()
        self.trial.run(policy, state, self.part(0, count))
        session.run(**self.part(0, count))
        return state, session

    def part(self, start, count):
        return part_of(self.events, np.s_[start : start + count])

    def fields(self, text):
        return [f for f in self.engine.manifest.state if text in f.name and f.role != "clock"]

    def reset_by_hand(self, session, text=""):
        for field in self.fields(text):
            bytes_of(session.state, field)[:] = bytes_of(self.engine.initial_state, field)


def bytes_of(state, field):
    return state[field.offset_bytes :][: field.size_bytes]


@pytest.fixture(scope="module")
def bench(int8_bundle):
    return Bench(int8_bundle)


@pytest.mark.parametrize("kind", MONITORED)
def test_monitors_leave_a_clean_stream_alone(bench, kind):
    policy = bench.policies[kind]
    answers = bench.trial.run(policy, bench.trial.start(policy), bench.events)
    assert not answers.action.any()
    assert_same_bits(answers.outputs, bench.engine.session().run(**bench.events))


@pytest.mark.parametrize(("policy", "reason"), [(PERIODIC, "PERIOD"), (SILENCE, "SILENCE")])
def test_scheduled_resets_keep_the_clock_and_spare_a_refused_event(bench, policy, reason):
    gaps = np.where(np.arange(120) % 50 == 0, 41.0, 0.5)
    events = {"type": bench.events["type"][:120], "time": gaps.cumsum()}
    state, session = bench.trial.start(policy), bench.engine.session()
    for start in (0, 50, 100):
        part, before = part_of(events, np.s_[start : start + 50]), state.copy()
        refused = bench.trial.run(policy, state, {"type": np.array([99]), "time": part["time"][:1]})
        assert np.isnan(refused.outputs["surprise"]).all() and (state == before).all()
        answers = bench.trial.run(policy, state, part)
        bench.reset_by_hand(session)
        assert_same_bits(answers.outputs, session.run(**part))
        assert (
            answers.reason[0] == (Reason[reason] if start else 0) and not answers.action[1:].any()
        )


@pytest.mark.parametrize("kind", MONITORED)
def test_any_damaged_byte_is_caught_at_once_or_never_matters(bench, kind):
    policy, layout = bench.policies[kind], bench.trial.layout
    warm, _ = bench.warm(policy, 45)
    right = copy_of(warm)
    expected = bench.trial.run(policy, right, bench.part(45, 1)).outputs
    spare = layout.parity_at + 64
    for at in range(len(warm)):
        state = copy_of(warm)
        state[at] ^= 1 << at % 8
        answers = bench.trial.run(policy, state, bench.part(45, 1))
        assert_same_bits(answers.outputs, expected)
        assert (state[: layout.model_bytes] == right[: layout.model_bytes]).all()
        if at < layout.model_bytes or spare <= at < spare + layout.model_bytes:
            assert (answers.action[0], answers.reason[0]) == (Action.REPAIR, Reason.CHECKSUM)


DAMAGE = {
    "random": lambda x: np.random.default_rng(0).integers(256, size=len(x)),
    "signs of words": lambda x: (x.view(np.uint32) ^ 0x80000000).view(np.uint8),
    "signs of halves": lambda x: (x.view(np.uint16) ^ 0x8000).view(np.uint8),
    "moved": lambda x: np.roll(x, 64),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("age", [31, 32, 33, 90])
@pytest.mark.parametrize("kind", MONITORED)
def test_wide_damage_resets_one_layer_unless_there_is_a_copy(bench, kind, age, damage):
    policy = bench.policies[kind]
    state, session = bench.warm(policy, age)
    codes = bytes_of(state, max(bench.fields("layers.1."), key=lambda f: f.size_bytes))
    codes[:] = DAMAGE[damage](codes)
    if kind == "adaptive":
        bench.reset_by_hand(session, "layers.1.")
    answers = bench.trial.run(policy, state, bench.part(age, 40))
    assert_same_bits(answers.outputs, session.run(**bench.part(age, 40)))
    verb = {"adaptive": "reset", "rollback": "rollback", "standby": "takeover"}[kind]
    report = policy.explain(answers.action[0], answers.reason[0], answers.layers[0])
    assert report == f"{verb} (checksum) in backbone.layers.1" and not answers.action[1:].any()


@pytest.mark.parametrize("kind", MONITORED)
@pytest.mark.parametrize("filler", [0, 0xFF])
def test_a_state_that_is_lost_whole_starts_anew(bench, kind, filler):
    state, _ = bench.warm(bench.policies[kind], 45)
    state[:] = filler
    answers = bench.trial.run(bench.policies[kind], state, bench.part(45, 70))
    assert_same_bits(answers.outputs, bench.engine.session().run(**bench.part(45, 70)))
    assert answers.action.tolist() == [Action.RESET] + [0] * 69


@pytest.mark.parametrize("kind", MONITORED)
@pytest.mark.parametrize(("scale", "reason"), [(0x5F00, Reason.NORM), (0x7FC0, Reason.NOT_FINITE)])
def test_damage_that_the_checksum_cannot_see(bench, kind, scale, reason):
    policy = bench.policies[kind]
    state, session = bench.warm(policy, 60)
    scales = next(f for f in bench.fields("layers.1.") if f.name.endswith("scales"))
    bytes_of(state, scales).view(np.uint16)[:] = scale
    bench.trial.seal(policy, state)
    answers = bench.trial.run(policy, state, bench.part(60, 200))
    assert answers.reason[answers.action > 0].tolist() == [reason]
    expected = session.run(**bench.part(60, 200))
    if kind != "adaptive":
        assert_same_bits(*(part_of(x, np.s_[10:]) for x in (answers.outputs, expected)))
    assert np.isfinite(answers.outputs["surprise"]).all()


@pytest.mark.parametrize("kind", MONITORED)
def test_lasting_surprise_is_one_alert_and_a_lone_one_is_none(bench, kind):
    policy = bench.policies[kind]
    state, _ = bench.warm(policy, 100)
    for odd_events, changes in ((1, 0), (400, 1)):
        events = {name: x.copy() for name, x in bench.part(100, 400).items()}
        events["gap"][:odd_events] = 1e4
        answers = bench.trial.run(policy, copy_of(state), events)
        assert (
            answers.action[answers.reason == Reason.SURPRISE].tolist() == [Action.ALERT] * changes
        )


def test_readings_are_what_numpy_finds_in_the_decoded_state(bench):
    policy = bench.policies["adaptive"]
    state, session = bench.warm(policy, 31)
    before = bench.engine.decode(session.state)
    session.run(**bench.part(31, 1))
    after = bench.engine.decode(session.state)
    readings = bench.trial.run(policy, state, bench.part(31, 1), readings=True).readings[0, 1:]
    for (name, limits), actual in zip(
        bench.limits.tensors.items(), readings.reshape(-1, 3), strict=True
    ):
        old, new = (x[name].ravel().astype(np.float64) for x in (before, after))
        cosine = old @ (new - old) / np.linalg.norm(old) / np.linalg.norm(new - old)
        expected = [np.sqrt(np.mean(new**2)), np.mean(np.abs(new) > limits.ceiling), cosine / 4]
        np.testing.assert_allclose(
            actual, expected, rtol=2e-3
        )  # the cosine is a difference of sums
