"""The error that rounding alone will have built up after any number of events."""

import math

import numpy as np

from edgessm.bundle.formats import AngleFormat, StateFormat
from edgessm.graph import Entry, Graph, Slot
from edgessm.graph import node as ops
from edgessm.graph.interpreter import Interpreter
from edgessm.quant.angles import angle_codec
from edgessm.quant.dither import COUNTER
from edgessm.quant.state import largest_code
from edgessm.quant.statistics import StateStatistics
from edgessm.signature import Signature

RANDOM_ANGLE_TURNS = 1 / math.sqrt(12)  # the RMS error once nothing of an angle is left


def stalled_share(statistics: StateStatistics, format: StateFormat) -> np.ndarray:
    """For each value, how much of its movement comes in updates below half a step."""
    change = statistics.mean("change")
    if format.bits == 32:
        return np.zeros_like(change)
    return (change - statistics.mean(("moved", format.bits))) / (change + 1e-30)


def noise_variance(statistics: StateStatistics, format: StateFormat, events: int) -> np.ndarray:
    """For each value: every rounding adds noise, which then decays like the state."""
    if format.bits == 32:
        return np.zeros_like(statistics.mean("square"))
    most = statistics.mean("squared peak") / largest_code(format.bits) ** 2 / 6
    per_event = np.minimum(statistics.mean(("noise", format.bits)), most / format.round_every)
    if format.rounding != "stochastic":  # these two do not add a random offset's own variance
        per_event = per_event / 2
    loss = np.clip(np.nan_to_num(statistics.loss), 1e-12, 1 - 1e-6)
    return per_event * -np.expm1(events * np.log1p(-loss)) / loss


def squared_state_error(
    statistics: StateStatistics, format: StateFormat, events: int
) -> np.ndarray:
    """Rounding to nearest also loses the share of a value that arrives in stalled updates."""
    lost = stalled_share(statistics, format) ** 2 if format.rounding == "nearest" else 0
    return noise_variance(statistics, format, events) + lost * statistics.mean("square")


def angle_error_turns(turns: np.ndarray, format: AngleFormat, events: int) -> float:
    """The RMS error on the circle of a sum of `events` turns like these, [events, angles]."""
    step = 2.0**-format.bits
    if format.form == "accumulated" and format.bits < 32:
        return step * RANDOM_ANGLE_TURNS
    if format.form == "stored":
        errors = np.rint(turns.astype(np.float64) / step) * step - turns
        variances = (errors.mean(axis=0) * events) ** 2 + errors.var(axis=0) * events
    else:  # float32 rounds each sum to 24 bits
        reach = np.abs(turns.mean(axis=0)) * events if format.form == "unwrapped" else 0
        spacing = (reach + np.abs(turns).mean(axis=0) + 0.25) * 2.0**-24
        variances = spacing**2 * events / 12
    return math.sqrt(np.minimum(variances, RANDOM_ANGLE_TURNS**2).mean())


def replayed_angle_errors(turns: np.ndarray, format: AngleFormat, start: float = 0) -> np.ndarray:
    """The error on the circle, at each event, of the format's own sum against one in float64."""
    slot = Slot("angle", "phase", ops.const(np.full(turns.shape[1], start)).arg)
    codec, x = angle_codec(slot, format), ops.leaf("input", "x", slot.initial.shape, "float32")
    advance = codec.advance(x)
    writes = advance.writes | {COUNTER.name: COUNTER.read() + 1}
    step = Entry({"x": x}, {"angle": advance.angle}, {"angle": turns.shape[1:]}, writes)
    slots = {slot.name: slot for slot in (*codec.slots, COUNTER)}
    interpreter = Interpreter(Graph(Signature(), slots, {"step": step}))
    angles = np.array([interpreter.call("step", {"x": row})["angle"] for row in turns])
    errors = angles - (start + turns.cumsum(axis=0, dtype=np.float64))
    return errors - np.rint(errors)
