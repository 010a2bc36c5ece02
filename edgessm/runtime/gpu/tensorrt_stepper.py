"""Runs TensorRT engines on one stream. A step reads one copy of the state and writes the other."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from edgessm.bundle.launches import RESTART, spread
from edgessm.runtime.gpu.driver import DeviceMemory, PinnedMemory, Queue
from edgessm.runtime.gpu.stepper import Inputs, Stepper
from edgessm.runtime.gpu.tensorrt_build import sized
from edgessm.runtime.gpu.tensorrt_forms import PlainForm
from edgessm.targets.gpu import GpuError


class TensorRtStepper(Stepper):
    def __init__(self, form: PlainForm, initial_state: np.ndarray) -> None:
        super().__init__(form.gpu, form.manifest, 1, 4 * form.plan.state_words)
        self._form, self._parts = form, form.state_parts()
        self._initial = np.zeros_like(self._host)
        self._initial[0, : len(initial_state)] = initial_state
        self._offsets, size = spread({n: x.stop - x.start for n, x in self._parts.items()})
        self._offsets |= {name: self._offsets[first] for name, first in form.joined_parts().items()}
        self._sides = [DeviceMemory(self.gpu, size) for _ in range(2)]
        self._side = 0  # the one that is current
        hiding = (field.name for field in form.manifest.state if field.finite_check == "before")
        self._watched = [name for name in hiding if name in self._parts]  # none in a plugin's state
        self._calls: dict[tuple[str, int, bool], _Call] = {}

    def _most_events(self, entry: str) -> int:
        return self._form.most_events

    def _run(self, entry: str, inputs: Inputs, rows: np.ndarray) -> None:
        if RESTART in inputs and not self._form.restarts_itself:
            restarts = inputs[RESTART].any()
            if restarts:
                self._send_states(self._initial)
            if entry == "step" and self._form.manifest.meaning.having("restarted"):
                rows[..., -1] = restarts
        events = rows.shape[1]
        key = (entry, self._side, events == 1)
        if key not in self._calls:
            self._calls[key] = self._call(entry, 1 if events == 1 else self._form.most_events)
        self._calls[key].run(self._form.tensors(entry, inputs, rows), events)
        self._side ^= entry == "step"
        if entry == "step" and self._watched:
            self._fetch_watched()

    def _fetch_watched(self) -> None:
        """TensorRT's own operators may drop a NaN, so the host reads the floats that hide one."""
        self._fetch_parts(self._host, self._watched)
        self.queue.wait()
        self._unchecked = True

    def _call(self, entry: str, most_events: int) -> "_Call":
        sides = {"state": self._sides[self._side], "next": self._sides[1 - self._side]}
        states = {
            f"{role}.{name}": memory.address + offset
            for role, memory in sides.items()
            for name, offset in self._offsets.items()
        }
        return _Call(self._form, entry, self.queue, states, most_events)

    def _send_states(self, states: np.ndarray) -> None:
        for side in self._sides:  # both, for what a step does not write
            for name, part in self._parts.items():
                self.queue.send(side.address + self._offsets[name], states[0, part])

    def _fetch_states(self, states: np.ndarray) -> None:
        self._fetch_parts(states, self._parts)

    def _fetch_parts(self, states: np.ndarray, names: Iterable[str]) -> None:
        current = self._sides[self._side].address
        for name in names:
            self.queue.fetch(states[0, self._parts[name]], current + self._offsets[name])


class _Call:
    """An execution context with fixed addresses. A CUDA graph freezes one, so each has its own."""

    def __init__(
        self, form: PlainForm, entry: str, queue: Queue, states: Mapping[str, int], most_events: int
    ) -> None:
        engine = form.engines[entry]
        self._context, self._queue = engine.create_execution_context(), queue
        if self._context is None:
            raise GpuError("TensorRT cannot create a context. Free some of the GPU's memory.")
        names = [engine.get_tensor_name(at) for at in range(engine.num_io_tensors)]
        shapes = {name: tuple(engine.get_tensor_shape(name)) for name in names}
        inputs = [n for n in names if engine.get_tensor_mode(n) == form.trt.TensorIOMode.INPUT]
        self._open_shapes = {name: shapes[name] for name in inputs if -1 in shapes[name]}
        self._inputs = [name for name in inputs if name not in states]
        self._outputs = [name for name in names if name not in states and name not in inputs]

        moved = (
            *self._inputs,
            *self._outputs,
        )  # side by side, so that one copy takes them each way
        sizes = {name: 4 * math.prod(sized(shapes[name], most_events)) for name in moved}
        self._offsets, size = spread(sizes)
        self._pinned, self._device = PinnedMemory(form.gpu, size), DeviceMemory(form.gpu, size)
        self._outputs_at = self._offsets[self._outputs[0]]
        for name in names:
            address = states.get(name) or self._device.address + self._offsets[name]
            self._context.set_tensor_address(name, address)
        self._graph: Any = None

    def run(self, tensors: Inputs, events: int) -> None:
        for name in self._inputs:
            self._host_copy(name, tensors[name])[...] = tensors[name]
        if self._graph is not None:
            self._queue.replay(self._graph)
        else:
            for name, shape in self._open_shapes.items():
                self._context.set_input_shape(name, sized(shape, events))
            self._enqueue()
        self._queue.wait()
        if self._graph is None and events == 1:  # TensorRT must run once before it is captured
            self._graph = self._queue.capture(self._enqueue)
        for name in self._outputs:
            tensors[name][...] = self._host_copy(name, tensors[name])

    def _enqueue(self) -> None:
        host, address = self._pinned.bytes, self._device.address
        self._queue.send(address, host[: self._outputs_at])
        if not self._context.execute_async_v3(int(self._queue.handle)):
            raise GpuError("TensorRT cannot run the engine; its log is on standard error.")
        self._queue.fetch(host[self._outputs_at :], address + self._outputs_at)

    def _host_copy(self, name: str, like: np.ndarray) -> np.ndarray:
        return np.ndarray(like.shape, like.dtype, self._pinned.bytes.data, self._offsets[name])
