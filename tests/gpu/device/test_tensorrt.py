"""How the tensorrt back end builds, chooses and keeps its engines."""

import numpy as np
import pytest

import edgessm
from edgessm.errors import CheckError
from edgessm.runtime import tensorrt as backend
from edgessm.runtime import tensorrt_build
from edgessm.targets.gpu import GpuError
from edgessm.targets.packages import UnavailableError


@pytest.fixture
def trt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return pytest.importorskip("tensorrt")


def test_a_quantized_model_passes_in_a_form_without_plugins(trt, log_bundle):
    engine = edgessm.load(log_bundle, "tensorrt")
    passed = {form for form, outcome in engine.trials.items() if isinstance(outcome, float)}
    assert passed & {"plain", "bytes"}, engine.trials
    assert engine.path == min(passed, key=engine.trials.get)


def test_byte_weights_stand_in_where_the_graph_is_refused(trt, emulation, log_bundle, monkeypatch):
    latency_us = lambda engine: 1.0 if engine._form.name == "bytes" else 2.0  # noqa: E731
    monkeypatch.setattr(backend.TensorRtEngine, "_latency_us", latency_us)
    monkeypatch.setattr(trt.OnnxParser, "_refused", ("DequantizeLinear", "EdgessmStep"))
    engine = edgessm.load(log_bundle, "tensorrt")
    assert engine.path == "bytes" and "cannot read step.onnx" in engine.trials["plain"]
    assert isinstance(engine.trials["scan"], float)
    monkeypatch.setattr(trt.OnnxParser, "_refused", ("Add", "EdgessmStep"))
    monkeypatch.setattr(trt, "__version__", "11.1.0")
    with pytest.raises(GpuError, match=r"runs no form(.*\n){3}plugin: "):
        edgessm.load(log_bundle, "tensorrt")


@pytest.mark.parametrize("fastest", ["plain", "plugin"])
def test_the_faster_form_is_kept(fastest, trt, emulation, restarting_bundle, monkeypatch):
    latency_us = lambda engine: 1.0 if engine._form.name == fastest else 2.0  # noqa: E731
    monkeypatch.setattr(backend.TensorRtEngine, "_latency_us", latency_us)
    assert edgessm.load(restarting_bundle, "tensorrt").path == fastest
    builds, replays = trt.Builder._builds, emulation.calls("cuGraphLaunch")
    session = edgessm.load(restarting_bundle, "tensorrt").session()
    for _ in range(3):
        session.step(x=np.ones(3), gap=1)
    assert trt.Builder._builds == builds and emulation.calls("cuGraphLaunch") > replays
    monkeypatch.setattr(trt, "__version__", "10.4.0")
    edgessm.load(restarting_bundle, "tensorrt")
    assert trt.Builder._builds > builds


def test_a_form_with_wrong_answers_is_dropped(trt, emulation, restarting_bundle, monkeypatch):
    monkeypatch.setattr(trt.IExecutionContext, "_run_plain", lambda context: None)
    engine = edgessm.load(restarting_bundle, "tensorrt")
    assert engine.path == "plugin" and "fails the bundle's test vectors" in engine.trials["plain"]
    with pytest.raises(CheckError):
        edgessm.load(restarting_bundle, "tensorrt:plain")


def test_an_old_tensorrt_is_refused(trt, monkeypatch):
    monkeypatch.setattr(trt, "__version__", "8.6.2")
    with pytest.raises(UnavailableError, match=r"too old.*cuda back end"):
        tensorrt_build.find_tensorrt()
