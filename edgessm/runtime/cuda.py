"""The back end that runs a bundle's CUDA kernels. It needs only the driver and NVRTC."""

from pathlib import Path

from edgessm.bundle import Manifest
from edgessm.errors import EdgessmError
from edgessm.runtime.engine import Engine, Session
from edgessm.runtime.gpu.driver import Gpu
from edgessm.runtime.gpu.kernels import Kernels, KernelStepper
from edgessm.runtime.gpu.stepper import GpuSession
from edgessm.runtime.gpu.streams import Streams
from edgessm.runtime.vectors import verify


class CudaEngine(Engine):
    backend = "cuda"

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        gpu = Gpu()
        self.device, self.path = gpu.device.name, f"sm_{gpu.device.architecture}"
        self._kernels = Kernels(gpu, folder, manifest)
        self.verified = verify(self)

    def streams(self, count: int) -> Streams:
        """`count` new streams that step together."""
        if not isinstance(count, int) or count < 1:
            raise EdgessmError(f"streams({count!r}): pass a whole number from 1 up.")
        return Streams(self, KernelStepper(self._kernels, count))

    def _new_session(self) -> Session:
        return GpuSession(self, KernelStepper(self._kernels, streams=1))
