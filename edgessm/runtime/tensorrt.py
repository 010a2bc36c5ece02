"""The back end that builds TensorRT engines from a bundle, on the machine that runs them."""

import json
from pathlib import Path
from time import perf_counter_ns

import numpy as np

from edgessm.bundle import Manifest
from edgessm.bundle.manifest import CUDA_PROJECT
from edgessm.errors import CheckError
from edgessm.runtime.engine import Engine, Session
from edgessm.runtime.gpu.cache import cache_folder, cached
from edgessm.runtime.gpu.driver import Gpu
from edgessm.runtime.gpu.stepper import GpuSession
from edgessm.runtime.gpu.tensorrt_build import find_tensorrt
from edgessm.runtime.gpu.tensorrt_forms import ByteWeightsForm, PlainForm, PluginForm, ScanForm
from edgessm.runtime.gpu.tensorrt_stepper import TensorRtStepper
from edgessm.runtime.vectors import stored_events, verify
from edgessm.targets.gpu import GpuError
from edgessm.targets.packages import UnavailableError

FORMS = {form.name: form for form in (PlainForm, ByteWeightsForm, PluginForm, ScanForm)}
FAILURES = (CheckError, GpuError, UnavailableError)  # the gravest first


class TensorRtEngine(Engine):
    """Unless a form is named, the fastest that passes the test vectors is found once and kept.

    `trials` says what became of each: its time for an event in µs, or why it was dropped.
    """

    backend = "tensorrt"
    options = tuple(FORMS)

    def __init__(self, folder: Path, manifest: Manifest, form: str | None = None) -> None:
        super().__init__(folder, manifest)
        self._gpu, self._trt = Gpu(), find_tensorrt()
        device = self._gpu.device
        facts = (device.name, device.architecture, self._trt.__version__, manifest.fingerprint)
        files = [*folder.glob("*.onnx"), *filter(Path.is_file, folder.glob(f"{CUDA_PROJECT}/**/*"))]
        self._cache = cache_folder("tensorrt", facts, files)
        self.trials: dict[str, float | str] = {}
        if form is None:
            self.trials = json.loads(cached(self._cache / "trials", self._try_forms))
            times_us = {name: x for name, x in self.trials.items() if isinstance(x, float)}
            form = min(times_us, key=times_us.__getitem__)
        self.device, self.path = device.name, form
        self._use(form)

    def _use(self, form: str) -> None:
        self._form = FORMS[form](self._trt, self._gpu, self.folder, self.manifest, self._cache)
        self.verified = verify(self)

    def _try_forms(self) -> bytes:
        trials: dict[str, float | str] = {}
        failures = []
        for form in FORMS:
            if form == ByteWeightsForm.name and isinstance(trials[PlainForm.name], float):
                continue  # it only stands in for the plain graph
            try:
                self._use(form)
                trials[form] = self._latency_us()
            except FAILURES as error:
                trials[form] = str(error)
                failures.append(type(error))
        if len(failures) == len(trials):
            reasons = "".join(f"\n{form}: {reason}" for form, reason in trials.items())
            failure = min(failures, key=FAILURES.index)
            raise failure(
                f"TensorRT runs no form of {self.folder}. Try the cuda back end.{reasons}"
            )
        return json.dumps(trials).encode()

    def _latency_us(self) -> float:
        session, events, times_ns = self.session(), stored_events(self), []
        for values in zip(*events.values(), strict=True):
            started_ns = perf_counter_ns()
            session.step(**dict(zip(events, values, strict=True)))
            times_ns.append(perf_counter_ns() - started_ns)
        return float(np.median(times_ns)) / 1e3

    def _new_session(self) -> Session:
        return GpuSession(self, TensorRtStepper(self._form, self.initial_state))
