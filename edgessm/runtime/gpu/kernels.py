"""Compiles a bundle's CUDA kernels with NVRTC, and launches them."""

from functools import partial
from pathlib import Path

import numpy as np

from edgessm.bundle.launches import KERNELS, read_launches
from edgessm.bundle.manifest import WEIGHTS, Manifest
from edgessm.runtime.gpu.cache import cache_folder, cached
from edgessm.runtime.gpu.driver import Arguments, DeviceMemory, Gpu, Module, PinnedMemory, Queue
from edgessm.runtime.gpu.stepper import Inputs, Stepper, pack_events
from edgessm.targets.gpu import NVRTC_FLAGS, Device, compile_cubin, nvrtc_version

MOST_EVENTS = 256  # in one launch: a display's watchdog ends kernels that run for seconds
MOST_EXCHANGE_BYTES = 16 << 20


class Kernels:
    """The code and the weights on the device, which all streams share."""

    def __init__(self, gpu: Gpu, folder: Path, manifest: Manifest) -> None:
        self.gpu, self.manifest, self.plan = gpu, manifest, read_launches(folder)
        cubin = _cubin(folder / KERNELS, gpu.device)
        gpu.enter()
        self.module = Module(gpu, cubin)
        weights = np.fromfile(folder / WEIGHTS, np.uint8, offset=self.plan.weights_at)
        self.weights, queue = DeviceMemory(gpu, weights.nbytes), Queue(gpu)
        queue.send(self.weights.address, weights)
        queue.wait()


def _cubin(source: Path, device: Device) -> bytes:
    facts = (device.architecture, nvrtc_version(), NVRTC_FLAGS)
    files = [file for pattern in ("*.cu", "*.cuh", "*.h") for file in source.parent.glob(pattern)]
    path = cache_folder("cuda", facts, files) / "kernels.cubin"
    return cached(path, partial(compile_cubin, source, device.architecture))


class KernelStepper(Stepper):
    def __init__(self, kernels: Kernels, streams: int) -> None:
        super().__init__(kernels.gpu, kernels.manifest, streams, 4 * kernels.plan.state_words)
        self._states = DeviceMemory(self.gpu, self._host.nbytes)
        self._entries = {
            entry: _Entry(kernels, entry, self.queue, self._states, streams)
            for entry in kernels.plan.entries
        }

    def _most_events(self, entry: str) -> int:
        return self._entries[entry].most_events

    def _run(self, entry: str, inputs: Inputs, rows: np.ndarray) -> None:
        self._entries[entry].run(inputs, rows)

    def _send_states(self, states: np.ndarray) -> None:
        self.queue.send(self._states.address, states)

    def _fetch_states(self, states: np.ndarray) -> None:
        self.queue.fetch(states, self._states.address)


class _Entry:
    """One entry point's launches, and the buffers that events and outputs pass through."""

    def __init__(
        self, kernels: Kernels, name: str, queue: Queue, states: DeviceMemory, streams: int
    ) -> None:
        gpu, layout = kernels.gpu, kernels.plan.entries[name]
        self._kernels, self._layout, self._queue, self._streams = kernels, layout, queue, streams
        self._launches = [(kernels.module.kernel(x.kernel), x.blocks) for x in layout.launches]
        row_bytes = [4 * streams * words for words in (layout.event_words, layout.output_words)]
        fitting = min(max(MOST_EXCHANGE_BYTES // sum(row_bytes), 1), MOST_EVENTS)
        self.most_events = fitting if len(self._launches) == 1 else 1

        self._pinned = [PinnedMemory(gpu, size * self.most_events) for size in row_bytes]
        self._copies = [DeviceMemory(gpu, size * self.most_events) for size in row_bytes]
        self._pinned[0].bytes[:] = 0
        self._states, self._scratch = states, DeviceMemory(gpu, layout.scratch_bytes * streams)
        self._lone_event = self._arguments(self._pinned, count=1)
        self._graph = queue.capture(partial(self._enqueue, 1)) if len(self._launches) > 1 else None

    def run(self, inputs: Inputs, rows: np.ndarray) -> None:
        events, outputs = self._host_bytes(count := rows.shape[1])
        pack_events(self._layout, inputs, events.view(np.int32).reshape(self._streams, count, -1))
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

    def _launch(self, arguments: Arguments) -> None:
        threads = self._kernels.plan.block_threads
        for kernel, blocks in self._launches:
            self._queue.launch(kernel, (self._streams, blocks), threads, arguments)

    def _arguments(
        self, exchange: list[PinnedMemory] | list[DeviceMemory], count: int
    ) -> Arguments:
        weights, states, scratch = self._kernels.weights, self._states, self._scratch
        events, outputs = (memory.address for memory in exchange)
        addresses = [weights.address, states.address, events, outputs, scratch.address]
        return Arguments(addresses, [count, count])

    def _host_bytes(self, count: int) -> list[np.ndarray]:
        return [x.bytes[: len(x.bytes) // self.most_events * count] for x in self._pinned]
