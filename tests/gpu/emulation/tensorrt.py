"""A stand-in for the `tensorrt` module on the emulated GPU, which insists on TensorRT's rules.

An engine is an ONNX model. ONNX Runtime runs a plain one, and the bundle's launcher a plugin's.
"""

import ctypes
import enum
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort

__version__ = "10.3.0"
NetworkDefinitionCreationFlag = enum.IntEnum("Flag", {"STRONGLY_TYPED": 1})
BuilderFlag = enum.Enum("BuilderFlag", "TF32")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")

emulation = None
_libraries = {}  # by namespace


def build_plugin_library(project, architecture, library):
    shutil.copy(emulation.build(project / "launch.cu"), library)
    shutil.copy(project / "launch.h", library.parent)


class IPluginRegistry:
    @property
    def all_creators(self):
        known = {"name": "EdgessmStep", "plugin_version": "1"}
        return [SimpleNamespace(**known, plugin_namespace=name) for name in _libraries]

    def load_library(self, path):
        header = Path(path).with_name("launch.h").read_text()
        namespace = re.search(r'NAMESPACE "(\w+)"', header)[1]
        return (
            None if namespace in _libraries else _libraries.setdefault(namespace, ctypes.CDLL(path))
        )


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
        self._network._model = onnx.load(path)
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
        self._work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: self._run_plain())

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
        if not hasattr(self._engine, "_session"):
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

    def _run_plugin(self, stream):
        (node,), (weights,) = self._engine._graph.node, self._engine._graph.initializer
        attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
        if not hasattr(self, "_weights"):
            self._weights = _on_device(np.frombuffer(weights.raw_data, np.uint8))
            self._workspace = _on_device(np.zeros(1 << 18, np.uint8))
        _, state, events, after, outputs = map(self._addresses.get, (*node.input, *node.output))
        pointers = map(
            ctypes.c_void_p, (self._weights, state, after, events, outputs, self._workspace)
        )
        launch = _libraries[attributes["plugin_namespace"].decode()].edgessm_launch
        return launch(attributes["entry"], *pointers, *self._shapes["events"][:2], stream)


def _on_device(array):
    pointer = ctypes.c_void_p()
    emulation.driver.cuMemHostAlloc(ctypes.byref(pointer), ctypes.c_size_t(array.nbytes), 0)
    ctypes.memmove(pointer, array.ctypes.data, array.nbytes)
    return pointer.value
