"""Nothing here depends on how fast the machine is."""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import edgessm
from edgessm import EdgessmError
from edgessm.cli import app
from edgessm.data import simulate
from edgessm.errors import CheckError
from edgessm.harness.bench import benchmark
from edgessm.harness.bench.benchmark import footprint
from edgessm.measure.latency import NativeStopwatch, PythonStopwatch
from edgessm.measure.stream import Chunk
from edgessm.runtime.native import NativeSession
from edgessm.targets import meters
from edgessm.targets.meters import MeterError
from edgessm.targets.meters import meter as trace
from edgessm.targets.meters.sensors import JetsonRails
from tests.sensors import plug_in_steady_jetson


@pytest.fixture(autouse=True)
def no_sensors_and_no_second_process(monkeypatch):
    monkeypatch.setattr(meters, "SENSORS", ())
    monkeypatch.setattr(benchmark, "footprint", lambda *arguments: None)


@pytest.mark.parametrize("kind", [PythonStopwatch, NativeStopwatch])
def test_a_stopwatch_really_takes_its_events_and_an_empty_one_does_not(kind, int8_bundle):
    engine = edgessm.load(int8_bundle)
    chunk = Chunk(0, {"type": np.arange(50, dtype=np.int32) % 4, "gap": np.ones(50)}, False)
    expected = engine.session()
    expected.run(**chunk.columns)
    for empty, state in (False, expected.state), (True, engine.session().state):
        stopwatch = kind(engine, empty)
        stopwatch.load(chunk)
        assert len(stopwatch.time_ns(slice(20))) + len(stopwatch.time_ns(slice(20, None))) == 50
        assert stopwatch._session.state.tobytes() == state.tobytes()

    stopwatch = kind(engine)
    stopwatch.load(Chunk(0, chunk.columns | {"gap": -np.ones(50)}, False))
    with pytest.raises(EdgessmError, match=r"negative|before the last"):
        stopwatch.time_ns()


def test_the_clock_is_not_in_what_users_link(int8_bundle):
    assert "bench" not in (int8_bundle / "c/CMakeLists.txt").read_text()
    linked = [*int8_bundle.glob("c/*.h"), *int8_bundle.glob("c/src/*")]
    assert not [file for file in linked if "clock_gettime" in file.read_text()]


def test_memory_is_not_the_callers(int8_bundle):
    ballast = np.ones(256 << 20, np.uint8)
    memory = footprint(int8_bundle, "native")
    weights_bytes = (int8_bundle / "c/weights.bin").stat().st_size
    assert weights_bytes < memory.engine_bytes < memory.peak_bytes < ballast.nbytes


def test_the_command_gives_json_and_a_page_where_names_stay_text(int8_bundle, tmp_path):
    bundle, log = shutil.copytree(int8_bundle, tmp_path / "<b>.edgessm"), tmp_path / "<script>.csv"
    log.write_text("time,type\n" + "".join(f"{at},{['open', 'read'][at % 2]}\n" for at in range(9)))
    options = f"--time-scale 1 --seconds 0.02 --paced --streams 3 --json -o {tmp_path}/b.html"
    done = CliRunner().invoke(app, ["bench", str(bundle), str(log), *options.split()])
    fields = json.loads(done.stdout)
    assert (fields["source"], fields["rate_hz"], fields["energy"]) == (log.name, 1, None)
    assert "--meter-log" in fields["not_measured"]["energy"]
    assert [x["streams"] for x in fields["throughput"]] == [3]
    for timed in fields, fields["native"], fields["paced"], fields["native"]["paced"]:
        assert 0 < timed["p50_us"] <= timed["p95_us"] <= timed["p99_us"] <= timed["max_us"]
    page = (tmp_path / "b.html").read_text()
    assert "&lt;script&gt;.csv" in page and "&lt;b&gt;.edgessm" in page and "<script" not in page
    assert "Energy: not measured" in page and page.count("<img") == 2


def test_a_state_that_is_not_finite_is_not_timed(int8_bundle, monkeypatch):
    monkeypatch.setattr(NativeSession, "reset", lambda self: self.state.fill(0xFF))  # NaNs
    with pytest.raises(CheckError, match="cannot be timed"):
        edgessm.bench(int8_bundle / "twin", seconds=0.01)


def test_other_back_ends_have_no_clock_in_c(int8_bundle):
    result = edgessm.bench(int8_bundle, backend="onnx", seconds=0.01, streams=[])
    assert result.native is None
    assert "only from Python" in result.not_measured["native"]


def test_energy_per_correct_prediction_follows_from_the_accuracy(
    int8_bundle, tmp_path, monkeypatch
):
    plug_in_steady_jetson(tmp_path, monkeypatch)
    monkeypatch.setattr(trace, "MAX_HOLE_SHARE", np.inf)  # a busy machine may starve the poller
    engine = edgessm.load(int8_bundle)
    events = simulate(engine.signature, 300)
    logits = engine.session().run(**events.inputs(engine.signature))["type_logits"]
    correct = np.sum(logits[:-1].argmax(axis=1) == events.columns["type"][1:])

    energy = edgessm.bench(int8_bundle, events, seconds=0.02, streams=[]).energy
    assert (energy.rails, energy.busy_w.median) == (("VDD_IN",), pytest.approx(6))
    assert energy.per_event_above_idle_j is None
    assert energy.per_correct_j.median == pytest.approx(energy.per_event_j.median * 300 / correct)


def test_a_meter_that_fails_halfway_costs_only_the_energy(int8_bundle, tmp_path, monkeypatch):
    plug_in_steady_jetson(tmp_path, monkeypatch)
    answers = [[6.0], [6.0]]

    def read(self):
        if not answers:
            raise MeterError("It is gone.")
        return answers.pop()

    monkeypatch.setattr(JetsonRails, "read", read)
    result = edgessm.bench(int8_bundle, seconds=0.01, streams=[])
    assert (result.energy, result.not_measured["energy"]) == (None, "jetson: It is gone.")
    assert result.events > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": float("nan")}, "--seconds nan"),
        ({"rate": 0}, "--rate 0"),
        ({"streams": [0]}, "--streams 0"),
        ({"streams": [10**12]}, "within 4 GiB"),
        ({"meter": "ammeter"}, "--meter ammeter: choose"),
        ({"meter_log": "no such.csv"}, "does not exist"),
    ],
)
def test_mistakes_are_named(options, message, int8_bundle):
    with pytest.raises(EdgessmError, match=message):
        edgessm.bench(int8_bundle, **options)
