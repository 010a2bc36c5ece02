"""Runs a few events side by side, so that a large matrix is read once for all of them.

The events may be of one stream or of several. Each has its own scratch area. A kernel that touches
no state can then run for all of them before the next kernel begins.
"""

from dataclasses import dataclass

from edgessm.kernels.loops import Buffer, Kernel, Routine, buffers_of, is_product, size_bytes

BLOCK_EVENTS = 8
MIN_WEIGHT_BYTES = 1 << 10  # with fewer, the products are too small a part of a step
CACHED_SCRATCH_BYTES = 1 << 19  # a block that needs no more stays close to the core


@dataclass(frozen=True)
class Stage:
    """Kernels that run for each event in turn, or one matrix product that runs for all at once."""

    kernels: list[Kernel]
    shared: bool

    @property
    def product(self) -> Routine | None:
        return self.kernels[0] if self.shared and is_product(self.kernels[0]) else None

    @property
    def slots(self) -> set[str]:
        buffers = (x for kernel in self.kernels for x in buffers_of(kernel))
        return {buffer.name for buffer in buffers if buffer.space == "state"}


def stages(kernels: list[Kernel]) -> list[Stage]:
    """An event must be done with a slot before the next touches it, so no stage ends in between."""
    last_use: dict[Buffer, int] = {}
    for at, kernel in enumerate(kernels):
        last_use |= {x: at for x in buffers_of(kernel) if x.space == "state"}
    result: list[Stage] = []
    busy_until = -1
    for at, kernel in enumerate(kernels):
        busy_until = max(busy_until, *(last_use.get(x, -1) for x in buffers_of(kernel)))
        shared = at > busy_until and _is_product_of_scratch(kernel)
        if shared or not result or result[-1].shared:
            result.append(Stage([], shared))
        result[-1].kernels.append(kernel)
    return result


def blocks_pay(found: list[Stage], scratch_bytes: int) -> bool:
    """A block saves reading its weights again, but pushes its temporaries out of the cache."""
    weight_bytes = sum(size_bytes(x.product.operands[1].buffer) for x in found if x.product)
    fits = BLOCK_EVENTS * scratch_bytes <= max(weight_bytes, CACHED_SCRATCH_BYTES)
    return weight_bytes >= MIN_WEIGHT_BYTES and fits


def _is_product_of_scratch(kernel: Kernel) -> bool:
    return is_product(kernel) and not kernel.guard and kernel.operands[0].buffer.space == "scratch"
