"""The back end that runs a bundle's ONNX graphs in ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from edgessm.bundle import Manifest
from edgessm.runtime.engine import Engine, Session, aligned_bytes, split, width
from edgessm.runtime.inputs import Checked

_ELEMENT_TYPES = {
    "tensor(float)": 1,
    "tensor(uint8)": 2,
    "tensor(int32)": 6,
    "tensor(bfloat16)": 16,
}


class OnnxEngine(Engine):
    backend = "onnx"

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(folder, manifest)
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        # Without this, byte products saturate on x86 processors that lack VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        self.graphs = {
            entry: ort.InferenceSession(folder / f"{entry}.onnx", options, ["CPUExecutionProvider"])
            for entry in manifest.outputs
        }

    def _new_session(self) -> Session:
        return OnnxSession(self)


class OnnxSession(Session):
    """Each step reads one copy of the state and writes the other."""

    engine: OnnxEngine

    def __init__(self, engine: OnnxEngine) -> None:
        super().__init__(engine)
        self.state, self._spare = (aligned_bytes(engine.state_bytes) for _ in range(2))
        features = engine.signature.features
        self._inputs: dict[str, np.ndarray] = {
            **{name: np.zeros(1, np.int32) for name in ("type", "token")},
            **{name: np.zeros(1, np.float32) for name in ("gap", "elapsed")},
            "x": np.zeros(features.count if features else 0, np.float32),
        }
        shapes = engine.manifest.outputs
        self._rows = {entry: np.zeros(width(shapes[entry]), np.float32) for entry in shapes}
        self._there = self._bind("step", self.state, self._spare)
        self._back = self._bind("step", self._spare, self.state)
        if "peek" in shapes:
            self._look = self._bind("peek", self.state, self._spare)

    def _bind(self, entry: str, before: np.ndarray, after: np.ndarray) -> Any:
        graph, manifest = self.engine.graphs[entry], self.engine.manifest
        sources = dict(self._inputs)
        targets = split(self._rows[entry], manifest.outputs[entry])
        for field in manifest.state:
            sources[f"state.{field.name}"] = before[field.offset_bytes :]
            targets[f"next.{field.name}"] = after[field.offset_bytes :]
        binding = graph.io_binding()
        for bind, tensors, arrays in (
            (binding.bind_input, graph.get_inputs(), sources),
            (binding.bind_output, graph.get_outputs(), targets),
        ):
            for tensor in tensors:
                address = arrays[tensor.name].ctypes.data
                bind(tensor.name, "cpu", 0, _ELEMENT_TYPES[tensor.type], tensor.shape, address)
        return binding

    def _run(self, events: Checked, rows: np.ndarray) -> None:
        ticks, columns = events.ticks, dict(events.columns)
        if ticks:
            columns |= {"gap": ticks.gap, "elapsed": ticks.elapsed}
        feeds = [(self._inputs[name], x) for name, x in columns.items() if name in self._inputs]
        run, row = self.engine.graphs["step"].run_with_iobinding, self._rows["step"]
        self._spare[:] = self.state  # for what a step does not write
        for at in range(events.length):
            for target, column in feeds:
                target[:] = column[at]
            if ticks and ticks.restarted[at]:
                self.state[:] = self._spare[:] = self.engine.initial_state
            run(self._back if at % 2 else self._there)
            rows[at] = row
        if events.length % 2:
            self.state[:] = self._spare
        if ticks:
            self._clock()[:] = ticks.clock
            if "restarted" in self.engine.outputs:
                rows[:, -1] = ticks.restarted

    def _peek(self, gap: float, row: np.ndarray) -> None:
        self._inputs["gap"][:] = gap
        self.engine.graphs["peek"].run_with_iobinding(self._look)
        row[:] = self._rows["peek"]
