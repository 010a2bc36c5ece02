"""Spends a preset's spare state bytes on the channels that matter most to the outputs."""

from edgessm.bundle.formats import AngleFormat, Plan, StateFormat, WindowFormat
from edgessm.graph import Graph
from edgessm.quant.quantizer import Quantizer

BYTE_SHARES = {"int8": 1 / 3, "int4": 1 / 4.5}  # of the float32 state's
STATE_SHARE_OF_BUDGET = 1 / 3
CLOCK_BYTES = 16


def allocate(quantizer: Quantizer, plan: Plan, preset: str, budget: float) -> Plan:
    """Widen groups of channels until their predicted error is small, or the bytes are used up."""
    if preset not in BYTE_SHARES:
        return plan
    plan, parts = dict(plan), quantizer.parts
    exact_bytes = _state_bytes(quantizer.graph)

    def spare_bytes(plan: Plan) -> float:
        used = _state_bytes(quantizer.apply(plan))
        return exact_bytes * BYTE_SHARES[preset] - used - CLOCK_BYTES

    spare = spare_bytes(plan)
    if spare < 0:  # slow channels took it all; narrower windows may make up for them
        windows = (name for name, format in plan.items() if format == WindowFormat(16))
        thrifty = plan | {name: WindowFormat(8) for name in windows if len(parts[name].ladder) > 1}
        return thrifty if spare_bytes(thrifty) >= 0 else without_dear_angles(quantizer, plan)

    states = {name: f for name, f in plan.items() if isinstance(f, StateFormat) and f.bits < 16}
    errors = {name: parts[name].squared_errors.get(f.bits, 0) for name, f in states.items()}
    for name in sorted(
        errors, key=lambda name: -errors[name] / parts[name].values / states[name].bits
    ):
        if sum(errors.values()) <= (budget * STATE_SHARE_OF_BUDGET) ** 2:
            break
        added_bytes = parts[name].values * states[name].bits / 8
        if added_bytes <= spare and len(parts[name].ladder) > 1:
            plan[name], errors[name], spare = parts[name].ladder[1], 0, spare - added_bytes
    return plan


def without_dear_angles(quantizer: Quantizer, plan: Plan) -> Plan:
    """A rotating state keeps no angle in float32, and an accumulator per mode in fewer bits.

    Where those would leave the state no smaller than float32's, they go, unless set by name.
    """
    slots, parts = quantizer.graph.slots, quantizer.parts
    exact = {
        name: AngleFormat()
        for name in plan
        if AngleFormat() in parts[name].ladder and slots[parts[name].slot or ""].role != "phase"
    }
    if exact and _state_bytes(quantizer.apply(plan)) >= _state_bytes(quantizer.graph):
        return plan | exact
    return plan


def _state_bytes(graph: Graph) -> int:
    return sum(slot.nbytes for slot in graph.slots.values())
