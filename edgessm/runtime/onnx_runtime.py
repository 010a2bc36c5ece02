"""The back end that runs a bundle's ONNX graphs in ONNX Runtime."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from edgessm.bundle import Manifest
from edgessm.errors import StateError
from edgessm.runtime.engine import Engine, Session, aligned_bytes, split, width
from edgessm.runtime.gpu.cache import cache_folder
from edgessm.runtime.inputs import Checked
from edgessm.runtime.vectors import verify
from edgessm.targets.board import identify_board
from edgessm.targets.gpu import GpuError
from edgessm.targets.packages import UnavailableError, pip_command, pip_install

_PROVIDERS = {
    "cpu": "CPUExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "tensorrt": "TensorrtExecutionProvider",
}
_ELEMENT_TYPES = {
    "tensor(float)": 1,
    "tensor(uint8)": 2,
    "tensor(int32)": 6,
    "tensor(bfloat16)": 16,
}


class OnnxEngine(Engine):
    backend = "onnx"
    options = tuple(_PROVIDERS)

    def __init__(self, folder: Path, manifest: Manifest, provider: str = "cpu") -> None:
        super().__init__(folder, manifest)
        self.on_gpu = provider != "cpu"
        self.graphs = {entry: self._open(entry, provider) for entry in manifest.outputs}
        if self.on_gpu:
            self.path, self.verified = provider, verify(self)

    def _open(self, entry: str, provider: str) -> ort.InferenceSession:
        wanted, path = _PROVIDERS[provider], self.folder / f"{entry}.onnx"
        if wanted not in ort.get_available_providers():
            raise UnavailableError(f"This ONNX Runtime has no {wanted}. {_gpu_build_remedy()}")
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        # Without this, byte products saturate on x86 processors that lack VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        remedy = "Check that the GPU's driver, CUDA, cuDNN and TensorRT are those that it needs."
        try:  # left alone, it would carry on with the CPU
            graph = ort.InferenceSession(
                path, options, self._providers(provider), enable_fallback=0
            )
        except Exception as error:  # its exceptions share no narrower base
            if not self.on_gpu:
                raise
            raise GpuError(f"ONNX Runtime cannot use {wanted}: {error}\n{remedy}") from None
        if graph.get_providers()[0] != wanted:
            raise UnavailableError(f"ONNX Runtime could not load {wanted}. {remedy}")
        return graph

    def _providers(self, provider: str) -> list[tuple[str, dict[str, str]]]:
        """The provider and its settings, then the one that takes the nodes that it leaves."""
        if provider == "cpu":
            return [(_PROVIDERS["cpu"], {})]
        cuda = (_PROVIDERS["cuda"], {"use_tf32": "0"})
        if provider == "cuda":
            return [cuda]
        # Its own names for engines tell GPU architectures apart, but not weights.
        cache = cache_folder("onnxruntime", (ort.__version__, self.manifest.fingerprint), [])
        settings = {"trt_engine_cache_enable": "True", "trt_engine_cache_path": str(cache)}
        return [(_PROVIDERS["tensorrt"], settings), cuda]

    def _new_session(self) -> Session:
        return OnnxSession(self)


def _gpu_build_remedy() -> str:
    if identify_board().machine != "x86_64":
        return "PyPI has no GPU build of it for JetPack 6. Use the cuda or tensorrt back end."
    removal, install = pip_command("uninstall", "onnxruntime"), pip_install("onnxruntime-gpu")
    return f"Run {removal} and then {install}, or use the cuda back end."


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
        self._there = self._runner("step", self.state, self._spare)
        self._back = self._runner("step", self._spare, self.state)
        if "peek" in shapes:
            self._look = self._runner("peek", self.state, self._spare)

    def _runner(self, entry: str, before: np.ndarray, after: np.ndarray) -> Callable[[], None]:
        run = self.engine.graphs[entry].run_with_iobinding
        if self.engine.on_gpu:  # an input is copied to the device when it is bound, not when run
            return lambda: run(self._bind(entry, before, after))
        return partial(run, self._bind(entry, before, after))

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
        if not self.engine.is_finite.before(self.state):
            self._fail_from(0, rows)
        ticks, columns = events.ticks, dict(events.columns)
        if ticks:
            columns |= {"gap": ticks.gap, "elapsed": ticks.elapsed}
        feeds = [(self._inputs[name], x) for name, x in columns.items() if name in self._inputs]
        row = self._rows["step"]
        self._spare[:] = self.state  # for what a step does not write
        for at in range(events.length):
            for target, column in feeds:
                target[:] = column[at]
            if ticks and ticks.restarted[at]:
                self.state[:] = self._spare[:] = self.engine.initial_state
            (self._back if at % 2 else self._there)()
            rows[at] = row
        if events.length % 2:
            self.state[:] = self._spare
        if ticks:
            self._clock()[:] = ticks.clock
            if self.engine.manifest.meaning.having("restarted"):
                rows[:, -1] = ticks.restarted
        self._check_after(rows)

    def _peek(self, gap: float, row: np.ndarray) -> None:
        self._inputs["gap"][:] = gap
        self._look()
        row[:] = self._rows["peek"]
        if not self.engine.is_finite.before(self.state):
            raise StateError
        self._check_after(row[None])
