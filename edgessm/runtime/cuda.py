"""The back end that runs a bundle's CUDA kernels. It needs only the driver and NVRTC."""

from functools import cached_property, partial
from pathlib import Path

import numpy as np

from edgessm.bundle.launches import KERNELS, read_launches
from edgessm.bundle.manifest import WEIGHTS, Manifest
from edgessm.runtime.driver import HostEngine, ParallelStreams, Stepper
from edgessm.runtime.gpu import (
    CubinModule,
    CudaContext,
    CudaStream,
    DeviceMemory,
    KernelArguments,
    PinnedMemory,
    cache_folder,
    cached,
)
from edgessm.runtime.rows import kernel_struct
from edgessm.runtime.vectors import verify
from edgessm.targets.gpu import NVRTC_FLAGS, Device, compile_cubin, nvrtc_version

MAX_EVENTS = 256  # in one launch: a display's watchdog ends kernels that run for seconds
MAX_EXCHANGE_BYTES = 16 << 20  # of the events and outputs of one launch


class CudaEngine(HostEngine):
    backend = "cuda"

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        gpu = CudaContext()
        self.device, self.path = gpu.device.name, f"sm_{gpu.device.architecture}"
        self._kernels = LoadedKernels(gpu, folder, manifest)
        self.verified = verify(self)

    def _new_stepper(self) -> Stepper:
        return CudaStepper(self._kernels, streams=1)

    def _new_streams(self, count: int) -> ParallelStreams:
        return ParallelStreams(self, CudaStepper(self._kernels, count))


class LoadedKernels:
    """The code and the weights on the device, which all streams share."""

    def __init__(self, gpu: CudaContext, folder: Path, manifest: Manifest) -> None:
        self.gpu, self.manifest, self.plan = gpu, manifest, read_launches(folder)
        cubin = _cubin(folder / KERNELS, gpu.device)
        gpu.enter()
        self.module = CubinModule(gpu, cubin)
        weights = np.fromfile(folder / WEIGHTS, np.uint8, offset=self.plan.weights_at)
        self.weights, queue = DeviceMemory(gpu, weights.nbytes), CudaStream(gpu)
        queue.send(self.weights.address, weights)
        queue.wait()


def _cubin(source: Path, device: Device) -> bytes:
    facts = (device.architecture, nvrtc_version(), NVRTC_FLAGS)
    files = [file for pattern in ("*.cu", "*.cuh", "*.h") for file in source.parent.glob(pattern)]
    path = cache_folder("cuda", facts, files) / "kernels.cubin"
    return cached(path, partial(compile_cubin, source, device.architecture))


class CudaStepper(Stepper):
    """The states stay on the device, where the kernels update them in place."""

    restarts_itself = True

    def __init__(self, kernels: LoadedKernels, streams: int) -> None:
        self._gpu, plan, signature = kernels.gpu, kernels.plan, kernels.manifest.signature
        self._gpu.enter()
        self.states = np.zeros((streams, 4 * plan.state_words), np.uint8)
        self.structs = {name: kernel_struct(signature, x) for name, x in plan.entries.items()}
        self._queue = CudaStream(self._gpu)
        self._current = DeviceMemory(self._gpu, self.states.nbytes)
        self._entries = {
            name: _EntryPoint(kernels, name, self._queue, self._current, streams)
            for name in plan.entries
        }
        self.max_events = self._entries["step"].max_events

    @cached_property
    def _earlier(self) -> DeviceMemory:
        """The states before the last call of several events."""
        return DeviceMemory(self._gpu, self.states.nbytes)

    def send(self) -> None:
        self._gpu.enter()
        self._queue.send(self._current.address, self.states)

    def fetch(self) -> None:
        self._gpu.enter()
        self._queue.fetch(self.states, self._current.address)
        self._queue.wait()

    def run(self, entry: str, events: np.ndarray, rows: np.ndarray) -> None:
        self._gpu.enter()
        if rows.shape[1] > 1:
            self._queue.copy(self._earlier, self._current)
        self._entries[entry].run(events, rows)

    def undo(self) -> None:
        self._queue.copy(self._current, self._earlier)


class _EntryPoint:
    """One entry point's launches, and the buffers that events and outputs pass through."""

    def __init__(
        self,
        kernels: LoadedKernels,
        name: str,
        queue: CudaStream,
        states: DeviceMemory,
        streams: int,
    ) -> None:
        gpu, layout = kernels.gpu, kernels.plan.entries[name]
        self._kernels, self._queue, self._streams = kernels, queue, streams
        self._launches = [(kernels.module.kernel(x.kernel), x.blocks) for x in layout.launches]
        row_bytes = [4 * streams * words for words in (layout.event_words, layout.output_words)]
        fitting = min(max(MAX_EXCHANGE_BYTES // sum(row_bytes), 1), MAX_EVENTS)
        self.max_events = fitting if len(self._launches) == 1 else 1

        self._pinned = [PinnedMemory(gpu, size * self.max_events) for size in row_bytes]
        self._copies = [DeviceMemory(gpu, size * self.max_events) for size in row_bytes]
        self._states, self._scratch = states, DeviceMemory(gpu, layout.scratch_bytes * streams)
        self._lone_event = self._arguments(self._pinned, count=1)
        self._graph = queue.capture(partial(self._enqueue, 1)) if len(self._launches) > 1 else None

    def run(self, events: np.ndarray, rows: np.ndarray) -> None:
        pinned_events, outputs = self._host_bytes(count := rows.shape[1])
        pinned_events.reshape(events.shape)[...] = events
        if self._graph is None:
            self._enqueue(count)
        else:
            self._queue.replay(self._graph)
        self._queue.wait()
        rows[:] = outputs.view(np.float32).reshape(rows.shape)

    def _enqueue(self, count: int) -> None:
        if self._streams * count == 1:  # reaching into host memory costs less than two copies
            self._launch(self._lone_event)
            return
        events, outputs = self._host_bytes(count)
        self._queue.send(self._copies[0].address, events)
        self._launch(self._arguments(self._copies, count))
        self._queue.fetch(outputs, self._copies[1].address)

    def _launch(self, arguments: KernelArguments) -> None:
        threads = self._kernels.plan.block_threads
        for kernel, blocks in self._launches:
            self._queue.launch(kernel, (self._streams, blocks), threads, arguments)

    def _arguments(
        self, exchange: list[PinnedMemory] | list[DeviceMemory], count: int
    ) -> KernelArguments:
        weights, states, scratch = self._kernels.weights, self._states, self._scratch
        events, outputs = (memory.address for memory in exchange)
        addresses = [weights.address, states.address, events, outputs, scratch.address]
        return KernelArguments(addresses, [count, count])

    def _host_bytes(self, count: int) -> list[np.ndarray]:
        return [x.bytes[: len(x.bytes) // self.max_events * count] for x in self._pinned]
