"""How each part of a model is stored, and the steps by which it can be widened."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class MatrixFormat:
    """A constant matrix with one scale per output, and its input with one scale per event."""

    weight_bits: int = 32
    input_bits: int = 32

    def wider(self) -> "MatrixFormat | None":
        if self.input_bits == 8:
            return replace(self, input_bits=16)
        return MatrixFormat() if self.weight_bits < 32 else None

    def __str__(self) -> str:
        if self.weight_bits == 32:
            return "float32"
        return f"{self.weight_bits}-bit weights, {self.input_bits}-bit inputs"


@dataclass(frozen=True)
class SlotFormat:
    """A carried tensor. What the bits mean depends on its role."""

    bits: int = 32

    def wider(self) -> "SlotFormat | None":
        return replace(self, bits=self.bits * 2) if self.bits < 32 else None

    def __str__(self) -> str:
        return "float32" if self.bits == 32 else f"{self.bits}-bit"


Format = MatrixFormat | SlotFormat
Plan = dict[str, Format]  # by the name of the matrix or slot
