"""The plugin library, built by its CMake project, in TensorRT's lean runtime with no GPU."""

import shutil
import subprocess

import onnx
import pytest

from edgessm.bundle import launches
from edgessm.export import write_onnx_graphs
from edgessm.runtime.tensorrt_build import PLUGIN_LIBRARY, build_plugin_library
from tests.gpu.graphs import graph_for, write_sources
from tests.gpu.headers import tensorrt_headers
from tests.gpu.tools import ROOT, run_python

# Each has two entries: the step and the peek, or the scans of two layers.
PROJECTS = {launches.PLUGIN: ("cuda", 1), launches.SCAN_PLUGIN: (launches.SCAN_PROJECT, 2)}
REGISTER_CREATE_AND_SERIALIZE = """
import ctypes, sys
import numpy as np
import tensorrt_lean_bindings as trt
library, host, *identity = sys.argv[1:]
registry = trt.get_plugin_registry()
assert registry.load_library(library)
assert identity in [[x.name, x.plugin_version, x.plugin_namespace] for x in registry.all_creators]
creator = registry.get_creator(*identity)
for entry in (0, 1, 2):
    value = np.array([entry], np.int32)
    fields = trt.PluginFieldCollection([trt.PluginField("entry", value, trt.PluginFieldType.INT32)])
    plugin = creator.create_plugin("layer", fields, trt.TensorRTPhase.BUILD)
    if plugin is not None:  # Python's bindings cannot ask a C++ plugin for its fields
        print(plugin.get_capability_interface(trt.PluginCapabilityType.CORE).plugin_name)
        print(ctypes.CDLL(host).entry_after_serializing(entry))
"""


@pytest.fixture(scope="module", params=PROJECTS)
def built(request, tmp_path_factory):
    if not shutil.which("cmake") or not shutil.which("nvcc"):
        pytest.skip("building the plugin needs cmake and nvcc")
    headers, folder = tensorrt_headers(), tmp_path_factory.mktemp("plugin") / "a bundle"
    project, layers = PROJECTS[request.param]
    manifest = write_sources(graph := graph_for("mhp", "int4", layers), folder)
    write_onnx_graphs(graph, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORRT_INCLUDE_DIR", str(headers))
        build_plugin_library(folder / project, 87, folder / PLUGIN_LIBRARY)
    includes = [f"-I{headers}", f"-I{ROOT / 'tests/gpu/emulation'}"]
    sources = [ROOT / "tests/gpu/plugin_host.cpp", folder / PLUGIN_LIBRARY]
    command = ["g++", "-w", "-shared", "-fPIC", *includes, *sources, f"-Wl,-rpath,{folder}"]
    subprocess.run([*command, "-o", folder / "host.so"], check=True)
    return [folder / PLUGIN_LIBRARY, folder / "host.so"], request.param, manifest


@pytest.mark.parametrize("runtime", ["lean10", "lean11"])
def test_it_registers_and_is_created_and_serialized(runtime, built):
    libraries, plugin, manifest = built
    identity = (plugin, launches.PLUGIN_VERSION, launches.plugin_namespace(manifest))
    printed = run_python("-c", REGISTER_CREATE_AND_SERIALIZE, *libraries, *identity, tool=runtime)
    assert printed.split() == [plugin, "0", plugin, "1"]


def test_its_graphs_use_the_weights_file_of_the_c(int8_bundle):
    for entry in ("step", "peek"):
        path = int8_bundle / launches.plugin_graph(entry)
        onnx.checker.check_model(path)
        assert path.stat().st_size < 1000
        (weights,) = onnx.load(path).graph.initializer
        assert weights.raw_data == (int8_bundle / "c/weights.bin").read_bytes()
