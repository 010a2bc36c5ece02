"""What is missing is named with its remedy, and nothing stands in for it."""

import ctypes
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

import edgessm
from edgessm import runtime
from edgessm.errors import EdgessmError
from edgessm.runtime.tensorrt_build import find_tensorrt
from edgessm.runtime.vectors import stored_events
from edgessm.targets.packages import UnavailableError
from tests.engines import assert_same_bits


@pytest.mark.parametrize("backend", ["cuda", "tensorrt"])
def test_no_gpu_is_exit_2_with_a_remedy(backend, int8_bundle):
    command = [sys.executable, "-m", "edgessm", "bench", int8_bundle, "--backend", backend]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    message = " ".join(done.stderr.split())
    assert done.returncode == 2 and "Traceback" not in message
    assert "use the native back end" in message or "pip install" in message


def test_missing_packages_are_named(int8_bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(UnavailableError, match=r"install tensorrt-cu1|python3-libnvinfer"):
        find_tensorrt()
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(UnavailableError, match=r"install onnxruntime-gpu|no GPU build"):
        edgessm.load(int8_bundle, "onnx:cuda")


def test_unknown_options_list_the_known(int8_bundle):
    with pytest.raises(EdgessmError, match=r"no option 'rocm'.*onnx:cuda"):
        edgessm.load(int8_bundle, "onnx:rocm")
    with pytest.raises(EdgessmError, match=r"no option 'fast'. Use native"):
        edgessm.load(int8_bundle, "native:fast")


class CopyingAtBind(ort.InferenceSession):
    """Runs on the CPU, but like a GPU provider it takes each input's value when it is bound."""

    loads = True

    def __init__(self, path, options, providers, enable_fallback):
        assert not enable_fallback and dict(providers)["CUDAExecutionProvider"]["use_tf32"] == "0"
        super().__init__(path, options, ["CPUExecutionProvider"])
        self.asked = [name for name, _ in providers]

    def get_providers(self):
        return self.asked if self.loads else super().get_providers()

    def io_binding(self):
        real, copies = super().io_binding(), []

        def bind_input(name, device, index, kind, shape, address):
            size_bytes = int(np.prod(shape)) * {2: 1, 16: 2}.get(kind, 4)
            copies.append(np.frombuffer(ctypes.string_at(address, size_bytes), np.uint8).copy())
            real.bind_input(name, device, index, kind, shape, copies[-1].ctypes.data)

        return SimpleNamespace(real=real, bind_input=bind_input, bind_output=real.bind_output)

    def run_with_iobinding(self, binding):
        super().run_with_iobinding(binding.real)


@pytest.mark.parametrize("failure", [ImportError, OSError])
def test_a_library_that_does_not_load_is_named(failure, monkeypatch, tmp_path):
    def broken(module):
        raise failure("libcudnn.so.9: cannot open shared object file")

    monkeypatch.setattr(runtime, "import_module", broken)
    with pytest.raises(EdgessmError, match=r"onnx back end.*libcudnn.*Install it anew"):
        runtime.start(tmp_path, None, "onnx")


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_the_gpu_providers_of_onnx_runtime(provider, int8_bundle, tmp_path, monkeypatch):
    on_cpu = edgessm.load(int8_bundle, "onnx")
    providers = ["TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
    monkeypatch.setattr(ort, "InferenceSession", CopyingAtBind)
    engine, events = edgessm.load(int8_bundle, f"onnx:{provider}"), stored_events(on_cpu)
    assert engine.verified.events == 32
    assert_same_bits(engine.session().run(**events), on_cpu.session().run(**events))
    monkeypatch.setattr(CopyingAtBind, "loads", False)
    with pytest.raises(UnavailableError, match="could not load"):
        edgessm.load(int8_bundle, f"onnx:{provider}")
