"""Calibrates a policy on clean events, with the engine's own monitors."""

import math
from itertools import product

import numpy as np

from edgessm.bundle.policy import ChangeLimits, Limits, Policy, TensorLimits
from edgessm.errors import EdgessmError
from edgessm.harness.forgetting import PROBE_EVENTS, probe_forgetting
from edgessm.harness.stream import Stream
from edgessm.harness.trial import Trial
from edgessm.health.anatomy import READINGS, Anatomy
from edgessm.health.tails import BLOCK_EVENTS, FEWEST_BLOCKS, rare_level
from edgessm.runtime.engine import Outputs
from edgessm.runtime.native import NativeEngine
from edgessm.runtime.rows import length_of, part_of, run_through

FEWEST_EVENTS, MOST_EVENTS = BLOCK_EVENTS * FEWEST_BLOCKS, 200_000
CEILING_QUANTILE = 0.99
SILENCE_QUANTILE = 0.9999
CONSTANT_INPUTS, SETTLING_EVENTS = 8, 512
STEADY_GAP_QUANTILES = (0.01, 0.1, 0.5, 0.99)
# In deviations of the surprise: the rise that the change detector lets pass, and the most that one
# event counts for, so that a lone anomaly is no change.
SLACK, MOST_EXCESS = 1.0, 3.0
PROBES = 32  # of forgetting
SMALLEST_NORM = 1e-20
MARGIN = 1.05  # for a reading that is the same at every peak, and so has no tail to fit


def calibrated(policy: Policy, engine: NativeEngine, clean: Stream | None) -> Policy:
    """Settle what `policy` leaves open, on a stream. With none, monitors get no limits."""
    anatomy = Anatomy(engine.manifest)
    settled: dict[str, object] = {"layers": anatomy.layers}
    events = part_of(clean.columns, np.s_[: min(clean.length, MOST_EVENTS)]) if clean else None
    if policy.kind == "silence":
        settled["silence"] = _silence(policy, engine, events)
    if policy.limits and events:
        settled["limits"] = _limits(engine, anatomy, events, policy.limits.false_rate)
    return policy.model_copy(update=settled)


def _silence(policy: Policy, engine: NativeEngine, events: Outputs | None) -> float:
    if not engine.signature.timing:
        raise EdgessmError("--reset silence: this model reads no times. Choose another policy.")
    silence = policy.silence or (events and float(np.quantile(events["gap"], SILENCE_QUANTILE)))
    if not silence:
        raise EdgessmError(
            "--reset silence needs a gap, as in silence:3600, or --data to find one."
        )
    return silence


def _limits(engine: NativeEngine, anatomy: Anatomy, events: Outputs, false_rate: float) -> Limits:
    count = length_of(events)
    if count < FEWEST_EVENTS:
        raise EdgessmError(
            f"The monitors need {FEWEST_EVENTS:,} events to calibrate on, and there are {count:,}. "
            "Pass a longer stream."
        )
    ceilings, change = _first_pass(engine, anatomy, events, count)
    unlimited = {name: TensorLimits(ceiling=ceiling) for name, ceiling in ceilings.items()}
    policy = Policy(kind="adaptive", limits=Limits(tensors=unlimited, change=change))
    trial = Trial(engine, [policy])
    readings, steady = _readings(trial, events, count), _steady_readings(trial, events, count)

    rate, tensors = false_rate / readings.shape[1], {}
    for at, (name, ceiling) in enumerate(ceilings.items()):
        own = np.s_[1 + READINGS * at : 1 + READINGS * (at + 1)]
        tensors[name] = _tensor_limits(ceiling, readings[:, own], steady[own], rate)
    if change.most:
        limit = max(rare_level(readings[:, 0], rate) * MARGIN, 2 * change.most)
        change = change.model_copy(update={"limit": limit})
    onsets = np.linspace(SETTLING_EVENTS, count - PROBE_EVENTS, PROBES).astype(int).tolist()
    forgetting = probe_forgetting(engine, engine.initial_state, events, onsets)
    return Limits(
        events=count, false_rate=false_rate, tensors=tensors, change=change, forgetting=forgetting
    )


def _tensor_limits(
    ceiling: float, readings: np.ndarray, steady: np.ndarray, rate: float
) -> TensorLimits:
    """A level that a constant input reaches is healthy, whether or not the stream did."""
    norms, shares, cosines = readings.T
    norm = math.exp(rare_level(np.log(norms.clip(min=SMALLEST_NORM)), rate))
    return TensorLimits(
        ceiling=ceiling,
        steady_norm=float(steady[0]),
        norm=max(norm, float(steady[0])) * MARGIN,
        saturation=max(rare_level(shares, rate), float(steady[1])) * MARGIN,
        cosine=math.tanh(rare_level(np.arctanh(cosines.clip(-0.999, 0.999)), rate)),
    )


def _first_pass(
    engine: NativeEngine, anatomy: Anatomy, events: Outputs, count: int
) -> tuple[dict[str, float], ChangeLimits]:
    """The scales that the monitors read against: of each tensor's values, and of the surprise."""
    session, surprises = engine.session(), []
    highs: dict[str, list[float]] = {watch.name: [] for watch in anatomy.watches}
    for start in range(0, count, BLOCK_EVENTS):
        outputs = run_through(session, part_of(events, np.s_[start : start + BLOCK_EVENTS]))
        surprises.append(engine.manifest.meaning.by_role(outputs).get("surprise", np.zeros(1)))
        decoded = engine.decode(session.state)
        for name, seen in highs.items():
            seen.append(float(np.quantile(np.abs(decoded[name]), CEILING_QUANTILE)))
    surprise = np.concatenate(surprises, dtype=np.float64)
    if not (engine.is_finite.after(session.state) and np.isfinite(surprise).all()):
        raise EdgessmError("The model overflows on the calibration events. Pass clean ones.")
    deviation = float(surprise.std())
    slack = float(surprise.mean()) + SLACK * deviation
    ceilings = {name: float(np.median(seen)) for name, seen in highs.items()}
    return ceilings, ChangeLimits(slack=slack, most=MOST_EXCESS * deviation)


def _readings(trial: Trial, events: Outputs, count: int) -> np.ndarray:
    """At each event, the higher of a long session's and a young one's: a reset must not alarm."""
    (policy,), size = trial.policies, 4 * BLOCK_EVENTS
    state, readings = trial.start(policy), []
    for start in range(0, count, size):
        block = part_of(events, np.s_[start : start + size])
        old, young = (trial.run(policy, s, block, True) for s in (state, trial.start(policy)))
        readings.append(np.maximum(old.readings, young.readings))
    return np.concatenate(readings)


def _steady_readings(trial: Trial, events: Outputs, count: int) -> np.ndarray:
    """The highest readings while one event is repeated until the state has settled."""
    (policy,), highest = trial.policies, []
    picks = np.linspace(0, count - 1, CONSTANT_INPUTS).astype(int)
    for name in {"type", "token"} & set(events):  # rare ones too
        picks = np.union1d(picks, np.unique(events[name], return_index=True)[1][:CONSTANT_INPUTS])
    gaps = np.quantile(events["gap"], STEADY_GAP_QUANTILES) if "gap" in events else [None]
    for pick, gap in product(picks, gaps):
        constant = part_of(events, np.full(SETTLING_EVENTS, pick))
        if gap is not None:
            constant["gap"][:] = gap
        highest.append(trial.run(policy, trial.start(policy), constant, True).readings.max(axis=0))
    return np.max(highest, axis=0)
