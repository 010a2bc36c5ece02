"""The plugin library, built by its CMake project, in TensorRT's lean runtime with no GPU."""

import shutil

import onnx
import pytest

from edgessm.bundle import launches
from edgessm.runtime.gpu.tensorrt_build import build_plugin_library
from tests.gpu.graphs import graph_for, write_sources
from tests.gpu.headers import tensorrt_headers
from tests.gpu.tools import run_python

REGISTER_CREATE_AND_SERIALIZE = """
import sys
import numpy as np
import tensorrt_lean_bindings as trt
library, *identity = sys.argv[1:]
registry = trt.get_plugin_registry()
assert registry.load_library(library)
assert identity in [[x.name, x.plugin_version, x.plugin_namespace] for x in registry.all_creators]
creator = registry.get_creator(*identity)
for entry in (0, 1, 2):
    value = np.array([entry], np.int32)
    fields = trt.PluginFieldCollection([trt.PluginField("entry", value, trt.PluginFieldType.INT32)])
    plugin = creator.create_plugin("layer", fields, trt.TensorRTPhase.BUILD)
    if plugin is not None:
        stored = trt.IPluginV3OneRuntime.get_fields_to_serialize(plugin)
        again = creator.create_plugin("layer", stored, trt.TensorRTPhase.RUNTIME)
        (field,) = trt.IPluginV3OneRuntime.get_fields_to_serialize(again)
        print(field.name, np.ravel(field.data)[0])
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not shutil.which("cmake") or not shutil.which("nvcc"):
        pytest.skip("building the plugin needs cmake and nvcc")
    headers, folder = tensorrt_headers(), tmp_path_factory.mktemp("plugin") / "a bundle"
    manifest = write_sources(graph_for("mhp", "int4"), folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORRT_INCLUDE_DIR", str(headers))
        build_plugin_library(folder / "cuda", 87, folder / "plugin.so")
    return folder / "plugin.so", manifest


@pytest.mark.parametrize("runtime", ["lean10", "lean11"])
def test_it_registers_and_is_created_and_serialized(runtime, built):
    library, manifest = built
    identity = (launches.PLUGIN, launches.PLUGIN_VERSION, launches.plugin_namespace(manifest))
    printed = run_python("-c", REGISTER_CREATE_AND_SERIALIZE, library, *identity, tool=runtime)
    assert printed.splitlines() == ["entry 0", "entry 1"]


def test_its_graphs_use_the_weights_file_of_the_c(int8_bundle):
    for entry in ("step", "peek"):
        path = int8_bundle / launches.plugin_graph(entry)
        onnx.checker.check_model(path)
        assert path.stat().st_size < 1000
        (weights,) = onnx.load(path).graph.initializer
        assert weights.raw_data == (int8_bundle / "c/weights.bin").read_bytes()
