"""What a user asks for, and the formats that each part may then take."""

from dataclasses import dataclass, field, replace
from typing import get_args

from edgessm.bundle.formats import (
    AngleForm,
    AngleFormat,
    MatrixFormat,
    Rounding,
    StateFormat,
    WindowFormat,
)
from edgessm.errors import ExportError

# The bits of weights, and of state and angle.
PRESETS = {"float32": (32, 32), "int8": (8, 8), "int4": (8, 4)}
BUDGETS = {32: 0.001, 16: 0.03, 8: 0.03, 4: 0.06}  # by the fewest bits in use
WIDTHS = (4, 8, 16, 32)
MOST_EVENTS_BETWEEN_ROUNDINGS = 32


@dataclass(frozen=True)
class Precision:
    """A preset, and the bits set by name, which are never raised."""

    preset: str = "float32"
    state_bits: int | None = None
    angle_bits: int | None = None
    weight_bits: int | None = None
    rounding: Rounding = "dither"
    angle_form: AngleForm = "accumulated"
    round_every: int = 1
    # No real features were seen. The error of 8 bits and of bfloat16 then depends on what nobody
    # measured: a step of 1013 / 127 hides a signal of ±8. So the preset gives only 16-bit codes.
    scale_unknown: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        for option, value, allowed in (
            ("precision", self.preset, tuple(PRESETS)),
            ("--state-bits", self.state_bits, (*WIDTHS, None)),
            ("--angle-bits", self.angle_bits, (*WIDTHS, None)),
            ("--weight-bits", self.weight_bits, (4, 8, 32, None)),
            ("--rounding", self.rounding, get_args(Rounding)),
            ("--angle-form", self.angle_form, get_args(AngleForm)),
        ):
            if value not in allowed:
                choices = ", ".join(str(choice) for choice in allowed if choice)
                raise ExportError(f"{option} {value}: pass one of {choices}.")
        if self.round_every not in range(1, MOST_EVENTS_BETWEEN_ROUNDINGS + 1):
            raise ExportError(f"--round-every: pass 1 to {MOST_EVENTS_BETWEEN_ROUNDINGS} events.")
        if (self.rounding != "dither" or self.round_every > 1) and self.state()[0].bits == 32:
            raise ExportError("A float32 state is not rounded. Add --int8, --int4 or --state-bits.")
        if self.angle_form == "stored" and self.angle()[0].bits == 32:
            raise ExportError("--angle-form stored needs --int8, --int4 or --angle-bits.")
        if self.angle_form == "unwrapped" and self.angle_bits not in (None, 32):
            raise ExportError("An unwrapped angle is float32, so --angle-bits does not apply.")

    @property
    def name(self) -> str:
        return self.preset if self == Precision(self.preset) else "custom"

    @property
    def is_exact(self) -> bool:
        narrowest = (self.matrix()[0], self.state()[0], self.angle()[0])
        return narrowest == (MatrixFormat(), StateFormat(), AngleFormat())

    @property
    def budget(self) -> float:
        bits = (self.matrix()[0].weight_bits, self.state()[0].bits, self.angle()[0].bits)
        return BUDGETS[min(*bits, 32 if self.is_exact else 16)]

    # Each of these is a ladder: the format asked for, then those that it may be raised to.

    def matrix(self) -> list[MatrixFormat]:
        bits = self.weight_bits or (32 if self.scale_unknown else PRESETS[self.preset][0])
        narrow = [MatrixFormat(bits, 8), MatrixFormat(bits, 16)] if bits < 32 else []
        return narrow if narrow and self.weight_bits else [*narrow, MatrixFormat()]

    def state(self) -> list[StateFormat]:
        rounded = StateFormat(rounding=self.rounding, round_every=self.round_every)
        widths = self._widths(self.state_bits)
        return [replace(rounded, bits=bits) if bits < 32 else StateFormat() for bits in widths]

    def window(self) -> list[WindowFormat]:
        """Twice the bits of the state: a window is small, and its error is seen at once."""
        if self.scale_unknown and not self.state_bits:
            return [WindowFormat()]
        widths = (min(2 * bits, 16) if bits < 32 else 32 for bits in self._widths(self.state_bits))
        return [WindowFormat(bits) for bits in dict.fromkeys(widths)]

    def angle(self) -> list[AngleFormat]:
        if self.angle_form == "unwrapped":
            return [AngleFormat(form="unwrapped")]
        widths = self._widths(self.angle_bits)
        if self.angle_form == "stored":  # chosen to see what it costs
            widths = widths[:1]
        return [
            AngleFormat(bits, self.angle_form) if bits < 32 else AngleFormat() for bits in widths
        ]

    def _widths(self, named: int | None) -> list[int]:
        fewest = max(PRESETS[self.preset][1], 16 if self.scale_unknown else 0)
        return [named] if named else [bits for bits in WIDTHS if bits >= fewest]
