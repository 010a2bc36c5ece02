"""Predicts the error that rounding builds up, and checks each layer for long-run failures."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from edgessm.bundle.formats import AngleFormat, Plan, StateFormat
from edgessm.bundle.manifest import Finding
from edgessm.graph import Entry, Graph, GraphSlot
from edgessm.graph import node as ops
from edgessm.graph.interpreter import Interpreter
from edgessm.quant.angles import angle_codec
from edgessm.quant.precision import Part
from edgessm.quant.state import COUNTER, largest_code
from edgessm.quant.statistics import StateStatistics
from edgessm.signature import Signature, Timing

RANDOM_ANGLE_TURNS = 1 / math.sqrt(12)  # the RMS error once nothing of an angle is left

FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT32_COUNT = 2**24
MAX_STALLED = 0.05  # of a state's movement
MAX_NOISE = 0.5  # of a channel's range; beyond it, noise sets the scale and so feeds itself
MAX_ALIASED = 0.01  # of turns
MAX_UNRESOLVED = 0.05  # of turns
MAX_CLOCK_ERROR = 0.01  # of a short gap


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
    ceiling = statistics.mean("squared peak") / largest_code(format.bits) ** 2 / 6
    per_event = np.minimum(statistics.mean(("noise", format.bits)), ceiling / format.round_every)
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
    slot = GraphSlot("angle", "phase", ops.const(np.full(turns.shape[1], start)).arg)
    codec, x = angle_codec(slot, format), ops.leaf("input", "x", slot.initial.shape, "float32")
    advance = codec.advance(x)
    writes = advance.writes | {COUNTER.name: COUNTER.read() + 1}
    step = Entry({"x": x}, {"angle": advance.angle}, {"angle": turns.shape[1:]}, writes)
    slots = {slot.name: slot for slot in (*codec.slots, COUNTER)}
    interpreter = Interpreter(Graph(Signature(), slots, {"step": step}))
    angles = np.array([interpreter.call("step", {"x": row})["angle"] for row in turns])
    errors = angles - (start + turns.cumsum(axis=0, dtype=np.float64))
    return errors - np.rint(errors)


@dataclass(frozen=True)
class PlannedState:
    """A recurrent slot under a plan."""

    name: str
    statistics: StateStatistics
    groups: list[tuple[Part, StateFormat]]

    @staticmethod
    def of(
        name: str, statistics: StateStatistics, parts: dict[str, Part], plan: Plan
    ) -> "PlannedState":
        groups = [
            (parts[part], format)
            for part, format in plan.items()
            if parts[part].slot == name and isinstance(format, StateFormat)
        ]
        return PlannedState(name, statistics, groups)

    def by_value(self, measure: Callable[[StateFormat], np.ndarray]) -> np.ndarray:
        """A measure of each value under its own format, flattened."""
        pieces = []
        for part, format in self.groups:
            values = np.broadcast_to(measure(format), self.statistics.last.shape)
            pieces.append(values.take(part.channels, part.axis) if part.channels else values)
        return np.concatenate([piece.ravel() for piece in pieces])

    def error_after(self, events: int) -> float:
        """The RMS error of the state over its RMS."""
        errors = self.by_value(lambda f: squared_state_error(self.statistics, f, events))
        return math.sqrt(errors.sum() / (self.statistics.mean("square").sum() + 1e-60))


def _finding(layer: str, check: str, passed: bool | np.bool_, detail: str, remedy: str) -> Finding:
    return Finding(
        layer=layer,
        check=check,
        passed=bool(passed),
        detail=detail,
        remedy=None if passed else remedy,
    )


def check_state(state: PlannedState, horizon: int) -> Iterator[Finding]:
    name, statistics = state.name, state.statistics
    movement = state.by_value(lambda _: statistics.mean("change"))
    small = state.by_value(lambda format: stalled_share(statistics, format))
    share = (small * movement).sum() / (movement.sum() + 1e-60)
    nearest = any(format.rounding == "nearest" for _, format in state.groups)
    yield _finding(
        name,
        "stalled updates",
        not nearest or share <= MAX_STALLED,
        f"{share:.0%} of its movement is below half a step, and is {'lost' if nearest else 'kept'}",
        "Use --rounding dither, or more --state-bits.",
    )

    def noise_in_ranges(format: StateFormat) -> np.ndarray:
        if format.bits == 32:
            return np.zeros(())
        roundings = np.minimum(statistics.remembered_roundings(format.bits) / 2, horizon)
        return np.sqrt(roundings / format.round_every / 12) / largest_code(format.bits)

    noise, memory = state.by_value(noise_in_ranges).max(), statistics.memory_events.max()
    yield _finding(
        name,
        "runaway scales",
        noise <= MAX_NOISE,
        f"over its longest memory, {memory:,.0f} events, noise can reach {noise:.0%} of the range",
        "Use more --state-bits, or leave them unset so that slow channels get more.",
    )

    growth = float(statistics.mean("log decay").max()) if statistics.has_decay else -math.inf
    if statistics.has_decay:
        yield _finding(
            name,
            "unstable poles",
            growth <= 0,
            f"its slowest value is multiplied by exp({growth:.2g}) at each event",
            "Train with poles that are kept negative, or reset sessions well before the horizon.",
        )
    digits = math.log10(statistics.peak + 1e-30) + max(growth, 0) * horizon / math.log(10)
    yield _finding(
        name,
        "saturation",
        digits < math.log10(FLOAT32_MAX) / 2,  # the next norm squares it
        f"it reaches about 1e{digits:.0f}; scales follow it, and no code is clipped",
        "Scale the inputs down, or keep the poles stable.",
    )


def check_sum(name: str, statistics: StateStatistics, horizon: int) -> Iterator[Finding]:
    """A float32 sum that only grows, such as a count, stops when it outgrows its steps."""
    change = statistics.mean("change")
    one_way = np.abs(statistics.last - statistics.first) > 0.9 * change * statistics.events
    often = change**2 > 0.01 * statistics.mean("squared change")  # unlike a flag that is set once
    if (one_way & often).any():
        yield _finding(
            name,
            "counter wrap",
            horizon <= FLOAT32_COUNT,
            f"this float32 sum stops growing after about {FLOAT32_COUNT:,} events",
            "Reset sessions before then, or export with --window.",
        )


def check_angle(
    name: str, turns: np.ndarray, format: AngleFormat, horizon: int
) -> Iterator[Finding]:
    aliased = float(np.mean(np.abs(turns) > 0.5))
    yield _finding(
        name,
        "aliasing",
        aliased <= MAX_ALIASED,
        f"{aliased:.1%} of its steps turn more than π, in the float model too",
        "Such a step looks like a shorter one. Check the unit of time, or lower the frequencies.",
    )

    reach = np.abs(turns.mean(axis=0)) * horizon if format.form == "unwrapped" else 0.5
    resolution = np.spacing(np.float32(reach)) if format.bits == 32 else 2.0**-format.bits
    if format.form == "accumulated" and format.bits < 32:
        resolution = 0  # its last bit is dithered, so no turn is too small
    unresolved = float(np.mean((turns != 0) & (np.abs(turns) < resolution / 2)))
    remedy = "Use --angle-form accumulated, with --angle-bits 16 or fewer."
    yield _finding(
        name,
        "phase resolution",
        unresolved <= MAX_UNRESOLVED,
        f"{unresolved:.1%} of its turns are too small to register",
        remedy,
    )

    error, step = angle_error_turns(turns, format, horizon), 2.0 ** -min(format.bits, 8)
    yield _finding(
        name, "angular error", error <= step, f"it builds up to {error * 360:.2g}° RMS", remedy
    )

    # Forwards and back over the seam, by steps that every format holds exactly.
    crossing = np.array([[1 / 16]] * 4 + [[-1 / 16]] * 8, np.float32)
    jump = np.abs(replayed_angle_errors(crossing, format, start=3 / 8)).max()
    wraps = format.form != "unwrapped"
    yield _finding(
        name,
        "phase wrap",
        jump == 0 and (wraps or np.max(resolution) <= step / 256),
        f"crossing ±π moves it by {jump * 360:.2g}°"
        if wraps
        else f"it never wraps, and reaches {np.max(reach):.2g} turns",
        remedy,
    )


def check_clock(timing: Timing, gaps: np.ndarray, start_time: float, horizon: int) -> Finding:
    span = float(gaps.mean()) * horizon
    if timing.max_time is not None and not timing.restarts and span > timing.max_time:
        detail = f"times reach {span:.3g}, and events past {timing.max_time:g} are refused"
        return _finding("clock", "clock wrap", False, detail, "Pass --data, or --set max_time.")
    resolution = float(np.spacing(abs(start_time) + span))
    short = float(np.quantile(gaps[gaps > 0], 0.05)) if (gaps > 0).any() else math.inf
    return _finding(
        "clock",
        "clock wrap",
        resolution <= MAX_CLOCK_ERROR * short,
        f"float64 resolves times to {resolution:.2g}, and short gaps are {short:.2g}",
        "Pass `gap` instead of `time`, or count time from a recent origin.",
    )
