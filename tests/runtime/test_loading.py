"""What is missing is named with its remedy, and nothing stands in for it."""

import os
import subprocess
import sys

import onnxruntime as ort
import pytest

import edgessm
from edgessm import runtime
from edgessm.errors import EdgessmError
from edgessm.runtime.tensorrt_build import find_tensorrt
from edgessm.targets.packages import UnavailableError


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


@pytest.mark.parametrize("failure", [ImportError, OSError])
def test_a_library_that_does_not_load_is_named(failure, monkeypatch, tmp_path):
    def broken(module):
        raise failure("libcudnn.so.9: cannot open shared object file")

    monkeypatch.setattr(runtime, "import_module", broken)
    with pytest.raises(EdgessmError, match=r"onnx back end.*libcudnn.*Install it anew"):
        runtime.start(tmp_path, None, "onnx")
