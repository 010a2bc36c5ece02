"""Writes the scans of quantized states as a TensorRT plugin, and the step's graph around it."""

from collections.abc import Hashable, Mapping
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

from edgessm.bundle import launches
from edgessm.bundle.launches import Launches
from edgessm.bundle.manifest import Manifest, onnx_state_names
from edgessm.export.cuda import CudaEntry, plugin_node, write_cuda_sources
from edgessm.export.layout import describe
from edgessm.export.onnx import ConstantKey, OnnxWriter, Value, stored_in
from edgessm.graph import Graph, GraphSlot, Node
from edgessm.graph.scans import CutScan, cut_scans
from edgessm.kernels.cuda.phases import ByteRange
from edgessm.kernels.memory import CACHE_LINE_BYTES
from edgessm.kernels.program import Function, schedule

MAX_COPIED_BYTES = 256  # a larger constant is read from where the plain graph has it


def write_scan_plugin(graph: Graph, plain: OnnxWriter) -> None:
    """Beside the plain graph of the step. A model with no quantized scan gets nothing."""
    rest, scans = cut_scans(graph)
    if not scans:
        return
    entries = {name: scan.entry for name, scan in scans.items()}
    program = schedule(Graph(graph.signature, graph.slots, entries))
    arrays = [np.zeros(CACHE_LINE_BYTES, np.uint8), *program.weights.chunks()]  # never empty
    weights = np.frombuffer(b"".join(array.tobytes() for array in arrays), np.int32)
    manifest = describe(graph, "model")
    plan = write_cuda_sources(
        launches.SCAN_PLUGIN,
        {name: _entry(scan, program.functions[name], graph.slots) for name, scan in scans.items()},
        ByteRange("weights", CACHE_LINE_BYTES, weights.nbytes),
        manifest,
        plain.path.parent / launches.SCAN_PROJECT,
    )
    _Writer(plain, manifest, plan, weights).write(rest)


def _entry(scan: CutScan, loops: Function, slots: Mapping[str, GraphSlot]) -> CudaEntry:
    """Each field is aligned, so that the plain graph of a peek can read it where it lies."""
    offsets, size = launches.spread({name: slots[name].nbytes for name in scan.fields})
    state = {name: ByteRange("state", at, at + slots[name].nbytes) for name, at in offsets.items()}
    return CudaEntry(loops, scan.entry.inputs, scan.entry.output_shapes, state, size // 4)


class _Writer(OnnxWriter):
    def __init__(
        self, plain: OnnxWriter, manifest: Manifest, plan: Launches, weights: np.ndarray
    ) -> None:
        super().__init__(plain.slots, plain.path.with_name(launches.SCAN_GRAPH), plain.features)
        self._manifest, self._plan, self._plain_path = manifest, plan, plain.path
        self._written = {contents: tensor for (contents, _), tensor in plain.constants.items()}
        self._offsets = _inline_offsets(self._written, plain.path)
        self._weights = self.constant(weights)

    def lower(self, node: Node) -> Value | None:
        if node.op != "scan":
            return super().lower(node)
        name, (x,) = node.arg, node.inputs
        shape = (1, self._plan.entries[name].state_words)
        before, after = onnx_state_names(name)
        state = self.declare_input(before, "int32", shape)
        self.outputs.append(helper.make_tensor_value_info(after, TensorProto.INT32, shape))
        inputs = [self._weights.name, state.name, self.reshape(self.value(x), (1, 1, x.size)).name]
        entry, outputs = list(self._plan.entries).index(name), [after, f"{name}_outputs"]
        self.nodes.append(plugin_node(launches.SCAN_PLUGIN, entry, inputs, outputs, self._manifest))
        return self.reshape(Value(outputs[1], 3), (1, *node.shape))

    def declare_next(self, name: str, node: Node) -> None:
        if name not in self._plan.entries:  # a plugin writes its own
            super().declare_next(name, node)

    def tensor(self, array: np.ndarray, name: str, key: ConstantKey) -> TensorProto:
        contents, _ = key
        if contents in self._offsets:
            return stored_in(self._plain_path, self._offsets[contents], array, name)
        if contents not in self._written:
            return super().tensor(array, name, key)
        tensor = TensorProto()
        tensor.CopyFrom(self._written[contents])  # it is small, or points into the data file
        tensor.name = name
        return tensor


def _inline_offsets(tensors: Mapping[Hashable, TensorProto], graph: Path) -> dict[Hashable, int]:
    """Where the file has the bytes of each large tensor. Protobuf keeps them whole and in order."""
    file, offsets, at = graph.read_bytes(), {}, 0
    for contents, tensor in tensors.items():
        if len(data := tensor.raw_data) > MAX_COPIED_BYTES:
            offsets[contents] = at = file.index(data, at)
    return offsets
