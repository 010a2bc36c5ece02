"""The back end that runs a bundle's CUDA kernels. It needs only the driver and NVRTC."""

from pathlib import Path

from edgessm.bundle import Manifest
from edgessm.runtime.engine import Engine, Session
from edgessm.runtime.gpu.driver import Gpu
from edgessm.runtime.gpu.kernels import Kernels, KernelStepper
from edgessm.runtime.gpu.stepper import GpuSession
from edgessm.runtime.gpu.streams import GpuStreams
from edgessm.runtime.vectors import verify


class CudaEngine(Engine):
    backend = "cuda"

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        gpu = Gpu()
        self.device, self.path = gpu.device.name, f"sm_{gpu.device.architecture}"
        self._kernels = Kernels(gpu, folder, manifest)
        self.verified = verify(self)

    def _new_streams(self, count: int) -> GpuStreams:
        return GpuStreams(self, KernelStepper(self._kernels, count))

    def _new_session(self) -> Session:
        return GpuSession(self, KernelStepper(self._kernels, streams=1))
