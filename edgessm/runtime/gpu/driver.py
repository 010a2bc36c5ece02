"""The little of the CUDA driver that engines need. Each object frees what it holds."""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from edgessm.targets.gpu import bindings, call, find_device


class Gpu:
    """The GPU's primary context, which TensorRT and torch use too."""

    def __init__(self) -> None:
        self.device, self.driver = find_device(), bindings("driver")
        self._context = call(self.driver.cuDevicePrimaryCtxRetain, self.device.handle)

    def enter(self) -> None:
        """A context is current in one thread only, and sessions may move between threads."""
        call(self.driver.cuCtxSetCurrent, self._context)

    def owned(self, owner: object, handle: Any, destroy: Callable[[Any], Any]) -> Any:
        """Have `handle` destroyed when `owner` is. At exit, the driver does that itself."""

        def release() -> None:
            self.driver.cuCtxSetCurrent(self._context)
            destroy(handle)

        weakref.finalize(owner, release).atexit = False
        return handle


class DeviceMemory:
    """Aligned to 256 bytes."""

    def __init__(self, gpu: Gpu, size_bytes: int) -> None:
        pointer = call(gpu.driver.cuMemAlloc, max(size_bytes, 1))
        self.address = int(gpu.owned(self, pointer, gpu.driver.cuMemFree))


class PinnedMemory:
    """Host memory that the GPU can copy while the host goes on, or use directly at `address`."""

    def __init__(self, gpu: Gpu, size_bytes: int) -> None:
        driver, size_bytes = gpu.driver, max(size_bytes, 1)
        pointer = call(driver.cuMemHostAlloc, size_bytes, driver.CU_MEMHOSTALLOC_DEVICEMAP)
        block = (ctypes.c_uint8 * size_bytes).from_address(pointer)
        gpu.owned(block, pointer, driver.cuMemFreeHost)  # every view of it keeps it alive
        self.bytes = np.frombuffer(memoryview(block), np.uint8)
        self.address = int(call(driver.cuMemHostGetDevicePointer, pointer, 0))


class Module:
    def __init__(self, gpu: Gpu, cubin: bytes) -> None:
        self._driver = gpu.driver
        handle = call(gpu.driver.cuModuleLoadData, cubin)
        self._handle = gpu.owned(self, handle, gpu.driver.cuModuleUnload)

    def kernel(self, name: str) -> Any:
        return call(self._driver.cuModuleGetFunction, self._handle, name.encode())


class Arguments:
    """A kernel's parameters, packed once for many launches. Addresses come first, then ints."""

    def __init__(self, addresses: list[int], integers: list[int]) -> None:
        self._values = [*map(ctypes.c_void_p, addresses), *map(ctypes.c_int, integers)]
        self._table = (ctypes.c_void_p * len(self._values))(*map(ctypes.addressof, self._values))
        self.address = ctypes.addressof(self._table)


class Queue:
    """A CUDA stream. Its work is done in order, and not before `wait` for certain."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._driver = gpu, gpu.driver
        flags = gpu.driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        handle = call(gpu.driver.cuStreamCreate, int(flags))
        self.handle = gpu.owned(self, handle, gpu.driver.cuStreamDestroy)

    def send(self, address: int, array: np.ndarray) -> None:
        call(self._driver.cuMemcpyHtoDAsync, address, array.ctypes.data, array.nbytes, self.handle)

    def fetch(self, array: np.ndarray, address: int) -> None:
        call(self._driver.cuMemcpyDtoHAsync, array.ctypes.data, address, array.nbytes, self.handle)

    def launch(self, kernel: Any, grid: tuple[int, int], threads: int, given: Arguments) -> None:
        shape = (*grid, 1, threads, 1, 1)
        call(self._driver.cuLaunchKernel, kernel, *shape, 0, self.handle, given.address, 0)

    def wait(self) -> None:
        call(self._driver.cuStreamSynchronize, self.handle)

    def capture(self, enqueue: Callable[[], None]) -> Any:
        """What `enqueue` would queue, as a CUDA graph. It lives as long as this queue."""
        driver = self._driver
        # Relaxed, so that another session may allocate or free memory meanwhile.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call(driver.cuStreamBeginCapture, self.handle, mode)
        try:
            enqueue()
        except BaseException:
            driver.cuStreamEndCapture(self.handle)
            raise
        graph = call(driver.cuStreamEndCapture, self.handle)
        executable = call(driver.cuGraphInstantiate, graph, 0)
        call(driver.cuGraphDestroy, graph)
        return self._gpu.owned(self, executable, driver.cuGraphExecDestroy)

    def replay(self, graph: Any) -> None:
        call(self._driver.cuGraphLaunch, graph, self.handle)
