"""Prints kernels as CUDA: the C printer's statements, with one lane to a thread."""

from collections.abc import Iterator, Mapping

from edgessm.kernels.c.printer import C_TYPES, KernelText, Printer
from edgessm.kernels.cuda.phases import ByteRange, ThreadPhase, phase_of, repeated
from edgessm.kernels.loops import Buffer, Kernel, Loop, Repeat, size_bytes

Places = Mapping[tuple[str, str], ByteRange]  # of inputs, outputs and slots, by space and name


class CudaPrinter(Printer):
    specializes = False

    def __init__(self) -> None:
        super().__init__(fields={})
        self._places: Places = {}

    def phase(self, kernel: Kernel, places: Places) -> ThreadPhase:
        """The phase that runs a kernel with no folds."""
        self._places = places
        if isinstance(kernel, Repeat):
            header = self.loop_header(kernel)
            return repeated(header, [self.phase(inner, places) for inner in kernel.body])
        return phase_of(kernel, self.call(kernel), self._span)

    def _span(self, buffer: Buffer) -> ByteRange:
        if buffer.space in ("weights", "scratch"):
            return ByteRange(
                buffer.space, buffer.offset_bytes, buffer.offset_bytes + size_bytes(buffer)
            )
        return self._places[buffer.space, buffer.name]

    def _base(self, buffer: Buffer) -> str:
        span = self._span(buffer)
        return f"{span.space.upper()}({C_TYPES[buffer.storage]}, {span.start})"

    def _function(self, loop: Loop) -> KernelText:
        return _ThreadText(loop)


class _ThreadText(KernelText):
    pointer = "*"  # `restrict` would let the compiler carry a value across a barrier
    vectors = False

    def _lanes(self, loop: Loop) -> Iterator[str]:
        yield f"EACH(i, {loop.extent}) {{"
        yield "  const int n = LANES;"
        yield from self._body(loop, depth=0)
        yield "}"
