"""The C entry point, and the plugin class over it, on several streams and events."""

import ctypes
from pathlib import Path

import numpy as np
import pytest

from edgessm.bundle.launches import read_launches
from edgessm.runtime.gpu.driver import DeviceMemory, Gpu, Queue
from tests.engines import interpret
from tests.gpu.graphs import graph_for, write_sources
from tests.gpu.headers import tensorrt_headers

STREAMS, EVENTS = 2, 3


@pytest.mark.parametrize("caller", ["c", "plugin"])
def test_it_matches_the_interpreter(caller, emulation, as_if_large, tmp_path):
    glue = []
    if caller == "plugin":
        host = Path(__file__).parents[1] / "plugin_host.cpp"
        glue = ["-isystem", tensorrt_headers(), host, tmp_path / "cuda/plugin.cpp"]
    write_sources(graph := graph_for("mhp", "float32"), tmp_path)
    library = ctypes.CDLL(emulation.build(tmp_path / "cuda/launch.cu", *glue))
    plan = read_launches(tmp_path)
    step = plan.entries["step"]

    types = np.arange(STREAMS * EVENTS, dtype=np.int32).reshape(STREAMS, EVENTS) % 5
    gaps = np.float32(0.25) * (types + 1).astype(np.float32)
    events = np.zeros((STREAMS, EVENTS, step.event_words), np.int32)
    events[..., step.inputs["type"]], events[..., step.inputs["gap"]] = types, gaps.view(np.int32)
    events[:, 0, step.inputs["restart"]] = np.float32(1).view(np.int32)
    weights = np.fromfile(tmp_path / "c/weights.bin", np.int32)
    states = np.full((STREAMS, plan.state_words), -1, np.int32)
    outputs = np.zeros((STREAMS, EVENTS, step.output_words), np.float32)

    (gpu := Gpu()).enter()
    queue, scratch = Queue(gpu), DeviceMemory(gpu, STREAMS * step.scratch_bytes)
    arrays = [weights, states, events, states, outputs]
    memory = [DeviceMemory(gpu, array.nbytes) for array in arrays]
    for block, array in zip(memory[:3], arrays, strict=False):
        queue.send(block.address, array)
    pointers = [ctypes.c_void_p(block.address) for block in memory]
    workspace, stream = ctypes.c_void_p(scratch.address), ctypes.c_void_p(int(queue.handle))
    if caller == "c":
        ordered = [pointers[at] for at in (0, 1, 3, 2, 4)]
        assert library.edgessm_launch(0, *ordered, workspace, STREAMS, EVENTS, stream) == 0
    else:
        sizes = (ctypes.c_int64 * 5)(weights.size, *states.shape, *events.shape[1:])
        size_bytes = ctypes.c_size_t(STREAMS * step.scratch_bytes)
        tensors = (ctypes.c_void_p * 5)(*pointers)
        assert library.run_plugin(sizes, tensors, workspace, size_bytes, stream) == 0
    queue.fetch(outputs, memory[4].address)
    queue.wait()

    for at in range(STREAMS):
        expected = interpret(graph, type=types[at], gap=gaps[at]).values()
        side_by_side = np.hstack([values.reshape(EVENTS, -1) for values in expected])
        np.testing.assert_allclose(outputs[at], side_by_side, rtol=1e-3, atol=1e-4)
