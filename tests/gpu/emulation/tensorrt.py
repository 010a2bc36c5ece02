"""A stand-in for the `tensorrt` module on the emulated GPU, which insists on TensorRT's rules.

An engine is an ONNX model. ONNX Runtime runs a plain one, and the bundle's launcher a plugin's.
ONNX's reference evaluator runs one that has both.
"""

import ctypes
import enum
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort

from edgessm.bundle.launches import Launches
from tests.gpu.emulation.parser import as_tensorrt_reads
from tests.gpu.emulation.plugin_calls import evaluator, through_c

__version__ = "10.3.0"
NetworkDefinitionCreationFlag = enum.IntEnum("Flag", {"STRONGLY_TYPED": 1})
BuilderFlag = enum.Enum("BuilderFlag", "TF32")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")

emulation = None
_libraries = {}  # by name and namespace, each with its plan


def build_plugin_library(project, architecture, library):
    shutil.copy(emulation.build(project / "launch.cu"), library)
    for file in ("launch.h", "launches.json"):
        shutil.copy(project / file, f"{library}.{file}")


class IPluginRegistry:
    @property
    def all_creators(self):
        return [
            SimpleNamespace(name=name, plugin_version="1", plugin_namespace=namespace)
            for name, namespace in _libraries
        ]

    def load_library(self, path):
        header = Path(f"{path}.launch.h").read_text()
        identity = tuple(re.findall(r'NAME(?:SPACE)? "(\w+)"', header))
        if identity in _libraries:
            return None
        plan = Launches.model_validate_json(Path(f"{path}.launches.json").read_text())
        return _libraries.setdefault(identity, (ctypes.CDLL(path), plan))


def _attributes(node):
    return {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}


def _library_of(node):
    return _libraries[node.op_type, _attributes(node)["plugin_namespace"].decode()]


get_plugin_registry = IPluginRegistry


class Logger:
    ERROR = 1

    def __init__(self, severity):
        pass


def _shape(tensor):
    return tuple(axis.dim_value or -1 for axis in tensor.type.tensor_type.shape.dim)


class INetworkDefinition:
    @property
    def num_inputs(self):
        return len(self._model.graph.input)

    def get_input(self, at):
        tensor = self._model.graph.input[at]
        return SimpleNamespace(name=tensor.name, shape=_shape(tensor))


class OnnxParser:
    num_errors = 1
    _refused = ()  # operators

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, path):
        self._network._model = as_tensorrt_reads(onnx.load(path))
        return not any(node.op_type in self._refused for node in self._network._model.graph.node)

    def get_error(self, at):
        return f"one of {self._refused} is not supported"


class IOptimizationProfile:
    def set_shape(self, name, least, best, most):
        assert all(0 < a <= b <= c for a, b, c in zip(least, best, most, strict=True))


class IBuilderConfig:
    _tf32, _profiles = True, 0

    def clear_flag(self, flag):
        self._tf32 &= flag != BuilderFlag.TF32

    def add_optimization_profile(self, profile):
        self._profiles += 1


class Builder:
    _builds = 0
    create_builder_config = IBuilderConfig
    create_optimization_profile = IOptimizationProfile

    def __init__(self, logger):
        pass

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def build_serialized_network(self, network, config):
        assert not config._tf32
        assert config._profiles == any(-1 in _shape(x) for x in network._model.graph.input)
        Builder._builds += 1
        return memoryview(network._model.SerializeToString())


class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, plan):
        return ICudaEngine(plan)


class ICudaEngine:
    def __init__(self, plan):
        self._plan, self._graph = plan, onnx.load_from_string(plan).graph
        self._tensors = {x.name: x for x in (*self._graph.output, *self._graph.input)}

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    def get_tensor_name(self, at):
        return list(self._tensors)[at]

    def get_tensor_shape(self, name):
        return _shape(self._tensors[name])

    def get_tensor_mode(self, name):
        return (
            TensorIOMode.INPUT if self._tensors[name] in self._graph.input else TensorIOMode.OUTPUT
        )

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._addresses, self._shapes = engine, {}, {}
        self._has_run = self._frozen = False
        self._scan = next((x for x in engine._graph.node if x.op_type == "EdgessmScan"), None)
        run = self._run_with_scans if self._scan else self._run_plain
        self._work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: run())

    def set_tensor_address(self, name, address):
        assert address % 256 == 0 and not self._frozen
        self._addresses[name] = address

    def set_input_shape(self, name, shape):
        assert not self._frozen
        self._shapes[name] = shape

    def execute_async_v3(self, stream):
        assert len(set(self._addresses.values())) == self._engine.num_io_tensors and stream
        stream = ctypes.c_void_p(stream)
        self._frozen |= emulation.driver.emulated_capturing(stream)
        assert self._has_run or not self._frozen
        self._has_run = True
        if self._engine._graph.node[0].domain:
            return self._run_plugin(stream) == 0
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if not self._scan and not hasattr(self._engine, "_session"):
            self._engine._session = ort.InferenceSession(self._engine._plan, options)
        return emulation.driver.cuLaunchHostFunc(stream, self._work, None) == 0

    def _run_plain(self):
        graph, binding = self._engine._graph, self._engine._session.io_binding()
        for bind, tensors in (
            (binding.bind_input, graph.input),
            (binding.bind_output, graph.output),
        ):
            for x in tensors:
                kind = x.type.tensor_type.elem_type
                bind(x.name, "cpu", 0, kind, _shape(x), self._addresses[x.name])
        self._engine._session.run_with_iobinding(binding)

    def _run_with_scans(self):
        engine = self._engine
        if not hasattr(engine, "_evaluate"):
            scan = partial(through_c, *_library_of(self._scan))
            engine._evaluate = evaluator(onnx.load_from_string(engine._plan), scan)
        inputs = {x.name: self._bound(x) for x in engine._graph.input}
        for tensor, value in zip(engine._graph.output, engine._evaluate(inputs), strict=True):
            self._bound(tensor)[...] = value

    def _bound(self, tensor):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.type.tensor_type.elem_type)
        memory = ctypes.c_char * int(np.prod(_shape(tensor)) * dtype.itemsize)
        return np.ndarray(_shape(tensor), dtype, memory.from_address(self._addresses[tensor.name]))

    def _run_plugin(self, stream):
        (node,), (weights,) = self._engine._graph.node, self._engine._graph.initializer
        if not hasattr(self, "_weights"):
            self._weights = _on_device(np.frombuffer(weights.raw_data, np.uint8))
            self._workspace = _on_device(np.zeros(1 << 18, np.uint8))
        _, state, events, after, outputs = map(self._addresses.get, (*node.input, *node.output))
        pointers = map(
            ctypes.c_void_p, (self._weights, state, after, events, outputs, self._workspace)
        )
        launch = _library_of(node)[0].edgessm_launch
        return launch(_attributes(node)["entry"], *pointers, *self._shapes["events"][:2], stream)


def _on_device(array):
    pointer = ctypes.c_void_p()
    emulation.driver.cuMemHostAlloc(ctypes.byref(pointer), ctypes.c_size_t(array.nbytes), 0)
    ctypes.memmove(pointer, array.ctypes.data, array.nbytes)
    return pointer.value
