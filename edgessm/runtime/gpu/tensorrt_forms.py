"""The ways in which TensorRT can run a bundle: which graph it builds, and what its tensors hold."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from edgessm.bundle import launches
from edgessm.bundle.manifest import CUDA_PROJECT, Manifest
from edgessm.runtime.engine import split
from edgessm.runtime.gpu import tensorrt_build as building
from edgessm.runtime.gpu.cache import cached
from edgessm.runtime.gpu.driver import Gpu
from edgessm.runtime.gpu.stepper import Inputs, pack_events
from edgessm.targets.gpu import GpuError
from edgessm.targets.packages import UnavailableError, pip_install


class PlainForm:
    """The bundle's ONNX graphs, in standard operators."""

    name = "plain"
    most_events = 1  # in one call
    restarts_itself = False

    def __init__(self, trt: Any, gpu: Gpu, folder: Path, manifest: Manifest, cache: Path) -> None:
        self.trt, self.gpu, self.folder, self.manifest = trt, gpu, folder, manifest
        self.plan = launches.read_launches(folder)
        gpu.enter()
        self._prepare(cache)
        self._runtime = trt.Runtime(building.logger_of(trt))  # it must outlive its engines
        self.engines = {entry: self._engine(entry, cache) for entry in manifest.outputs}

    def state_parts(self) -> dict[str, slice]:
        """The bytes of the state that each pair of tensors, `state.` and `next.`, holds."""
        fields = (field for field in self.manifest.state if field.role != "clock")
        return {f.name: slice(f.offset_bytes, f.offset_bytes + f.size_bytes) for f in fields}

    def joined_parts(self) -> dict[str, str]:
        """The first part in each pair of tensors that spans several."""
        return {}

    def tensors(self, entry: str, inputs: Inputs, rows: np.ndarray) -> Inputs:
        """The contents of the other inputs, and where the other outputs go."""
        return {**inputs, **split(rows, self.manifest.outputs[entry])}

    def _prepare(self, cache: Path) -> None:
        """Load what the engines need."""

    def _load_plugin(self, name: str, project: str, cache: Path) -> None:
        registry, library = self.trt.get_plugin_registry(), cache / f"lib{name}.so"
        loaded = {(x.name, x.plugin_version, x.plugin_namespace) for x in registry.all_creators}
        if (name, launches.PLUGIN_VERSION, launches.plugin_namespace(self.manifest)) in loaded:
            return
        if not library.is_file():
            architecture = self.gpu.device.architecture
            building.build_plugin_library(self.folder / project, architecture, library)
        if not registry.load_library(str(library)):
            library.unlink()
            raise GpuError("TensorRT cannot load the plugin; its log is on standard error.")

    def _build(self, entry: str) -> bytes:
        return building.build_engine(self.trt, self.folder / f"{entry}.onnx")

    def _engine(self, entry: str, cache: Path) -> Any:
        path = cache / f"{entry}.{self.name}.engine"
        engine = self._runtime.deserialize_cuda_engine(cached(path, lambda: self._build(entry)))
        if engine is None:
            path.unlink()
            raise GpuError("TensorRT cannot load the engine; its log is on standard error.")
        return engine


class ByteWeightsForm(PlainForm):
    """The same, with integer weights as uint8 and a Cast."""

    name = "bytes"

    def _build(self, entry: str) -> bytes:
        return _build_with_byte_weights(self.trt, self.folder / f"{entry}.onnx")


class ScanForm(PlainForm):
    """The same, but for the scan of each quantized state, which is a plugin layer."""

    name = "scan"

    def state_parts(self) -> dict[str, slice]:
        parts = super().state_parts()
        return {name: parts[name] for scan in self._scans.values() for name in scan.state} | parts

    def joined_parts(self) -> dict[str, str]:
        return {name: next(iter(scan.state)) for name, scan in self._scans.items()}

    def _prepare(self, cache: Path) -> None:
        if not (self.folder / launches.SCAN_GRAPH).is_file():
            raise UnavailableError(
                f"{self.folder} has no quantized scan. Use another form of tensorrt."
            )
        self._scans = launches.read_launches(self.folder, launches.SCAN_PROJECT).entries
        self._load_plugin(launches.SCAN_PLUGIN, launches.SCAN_PROJECT, cache)

    def _build(self, entry: str) -> bytes:
        graph = self.folder / (launches.SCAN_GRAPH if entry == "step" else f"{entry}.onnx")
        try:
            return building.build_engine(self.trt, graph)
        except GpuError:
            return _build_with_byte_weights(self.trt, graph)


class PluginForm(PlainForm):
    """The bundle's CUDA kernels as one plugin layer, which scans over many events."""

    name = "plugin"
    most_events = building.MOST_PLUGIN_EVENTS
    restarts_itself = True

    def state_parts(self) -> dict[str, slice]:
        return {launches.PLUGIN_STATE: slice(0, 4 * self.plan.state_words)}

    def tensors(self, entry: str, inputs: Inputs, rows: np.ndarray) -> Inputs:
        layout = self.plan.entries[entry]
        events = np.zeros((*rows.shape[:2], layout.event_words), np.int32)
        pack_events(layout, inputs, events)
        return {"events": events, "outputs": rows}

    def _prepare(self, cache: Path) -> None:
        self._load_plugin(launches.PLUGIN, CUDA_PROJECT, cache)

    def _build(self, entry: str) -> bytes:
        return building.build_engine(self.trt, self.folder / launches.plugin_graph(entry))


def _build_with_byte_weights(trt: Any, source: Path) -> bytes:
    try:
        from edgessm.runtime.gpu.byte_weights import write_with_byte_weights
    except ModuleNotFoundError:
        raise UnavailableError(f"Rewriting the weights needs {pip_install('onnx')}.") from None
    with tempfile.TemporaryDirectory() as folder:
        write_with_byte_weights(source, graph := Path(folder, source.name))
        return building.build_engine(trt, graph)
