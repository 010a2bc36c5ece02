"""A wrong key, unit or order of features, in a file and in a Python call."""

import warnings
from datetime import date, datetime, timedelta, timezone

import numpy as np
import polars as pl
import pytest

import edgessm
from edgessm.data import Columns, fit_to, read_events
from edgessm.data.summary import with_summary
from edgessm.errors import DataError, DataWarning, EventError
from edgessm.runtime import start
from edgessm.runtime.native import event_records
from edgessm.signature import Features, FileOptions, Ids, Signature, Timing
from edgessm.time_checks import doubt_about_alarms
from edgessm.tracing import trace
from tests.engines import engines_of, point_process

NOW = 1_714_741_201
TYPES = Ids(name="type", count=2)
DATED = Signature(ids=TYPES, timing=Timing(typical_gap=60, unit="s"))
OF_NUMBERS = Signature(ids=TYPES, timing=Timing(typical_gap=60))  # as in format 1
IMPORTED = Signature(ids=TYPES, timing=Timing())
BY_MACHINE = OF_NUMBERS.model_copy(update={"file_options": FileOptions(key="machine")})


def log(times, **others):
    return pl.DataFrame({"time": times, "type": np.arange(len(times)) % 2, **others}).write_csv()


def minutes(count=60):
    return 60 * np.arange(count)


@pytest.fixture
def fit(write):
    def fit(content, signature, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            columns = Columns(**options).only_for(signature)
            return fit_to(read_events(write(content), columns), signature)

    return fit


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Gives one compiled engine any timing, of which only the host's checks take notice."""
    features = Features(count=2, labels=("x0", "x1"))
    model = point_process(signature=DATED.model_copy(update={"features": features}), n_layers=1)
    model.tail.fit(np.linspace(-9, -8, 100))  # so that every event is an alarm
    (built,) = engines_of(trace(model), tmp_path_factory.mktemp("engine"), ["native"])

    def engine(like=DATED):
        signature = like.model_copy(update={"features": features})
        manifest = built.manifest.model_copy(update={"signature": signature})
        return start(built.folder, manifest, "native")

    return engine


def run(session, times):
    return session.run(type=[0] * len(times), x=np.ones((len(times), 2)), time=times)


def step(session, time):
    return session.step(type=0, x=[1, 1], time=time)


def test_a_key_under_another_name_is_asked_for(fit):
    content = log(minutes(), host=np.arange(60) % 2, load=np.arange(60) % 3 / 4)
    with pytest.raises(DataError, match=r"key 'machine'.*It has 'host'\. Pass --key"):
        fit(content, BY_MACHINE)
    assert fit(content, BY_MACHINE, key="host").bounds.tolist() == [0, 30, 60]
    assert fit(content, BY_MACHINE, key="none").bounds.tolist() == [0, 60]


def test_the_log_of_one_machine_needs_no_key(fit):
    assert len(fit(log(minutes(), host=["a"] * 60, line=np.arange(60)), BY_MACHINE)) == 60


def test_a_key_that_was_found_by_its_name_is_remembered(read):
    table = read(log(minutes(), Sequence=np.arange(60) % 2)).table
    assert table.options.to_remember().key == "Sequence"


@pytest.mark.parametrize("period", [256, 10**6])
def test_a_row_counter_is_no_key(fit, period):
    content = log(minutes(600), Sequence=np.arange(600) % period)
    with pytest.raises(DataError, match=r"'Sequence' seems to count the rows.*--key none"):
        fit(content, DATED)
    assert fit(content, DATED, key="none").bounds.tolist() == [0, 600]
    assert len(fit(content, DATED, key="Sequence", time_scale=1).bounds) == min(period, 600) + 1


def test_unix_milliseconds_are_refused_however_busy_the_file(fit):
    trained = with_summary(OF_NUMBERS, fit(log(NOW + minutes()), OF_NUMBERS))
    busy = log(1000 * NOW + minutes())
    for signature in DATED, trained:
        with pytest.raises(DataError, match=r"row 2.*Unix milliseconds.*--time-scale 0\.001"):
            fit(busy, signature)
        assert fit(busy, signature, time_scale=0.001).gaps() == pytest.approx(0.06, abs=1e-6)
    with pytest.raises(DataError, match="Unix milliseconds"):
        fit(log(1000 * NOW + 50 * minutes()), OF_NUMBERS)


def test_unix_seconds_are_refused_by_a_model_of_milliseconds(fit):
    trained = with_summary(OF_NUMBERS, fit(log(1000 * NOW + minutes()), OF_NUMBERS))
    with pytest.raises(DataError, match="Unix seconds, but the model reads milliseconds"):
        fit(log(NOW + minutes()), trained)
    scaling = DATED.model_copy(update={"file_options": FileOptions(time_scale=0.001)})
    with pytest.raises(DataError, match=r"Unix seconds, but the model remembers --time-scale"):
        fit(log(NOW + 1000 * minutes()), scaling)


@pytest.mark.filterwarnings("error::edgessm.errors.DataWarning")
def test_a_burst_in_the_models_own_unix_time_is_no_other_unit(fit, engine):
    trained = with_summary(OF_NUMBERS, fit(log(NOW + minutes()), OF_NUMBERS))
    burst = NOW + minutes() / 1000
    for signature in DATED, trained:
        assert len(fit(log(burst), signature)) == 60
    loaded = engine(DATED)
    loaded.awaits_review = True
    run(loaded.session(), burst)
    assert not loaded.awaits_review


def test_a_file_may_not_change_its_unit_midway(fit):
    with pytest.raises(DataError, match=r"row 52.*milliseconds, but the earlier times are seconds"):
        fit(log((NOW + minutes()) * np.repeat([1, 1000], [50, 10])), OF_NUMBERS)


@pytest.mark.parametrize("saved_as", ["parquet", "exact", "printed"])
def test_unix_times_in_float32_are_refused_in_files(read, saved_as, tmp_path):
    times = (NOW + minutes()).astype(np.float32)
    if saved_as == "parquet":
        pl.DataFrame({"time": times, "type": 0}).write_parquet(tmp_path / "events.parquet")
        events = read_events(tmp_path / "events.parquet")
    else:
        events = read(log(times.astype(float if saved_as == "exact" else str)))
    with pytest.raises(DataError, match=r"rounded to float32.*steps of 128"):
        fit_to(events, DATED)


def test_whole_days_are_not_taken_for_float32(fit):
    days = Signature(ids=TYPES, timing=Timing(typical_gap=86_400))
    assert len(fit(log(86_400 * (19_000 + np.arange(60) // 3)), days)) == 60


@pytest.mark.parametrize(
    ("signature", "doubt"),
    [(OF_NUMBERS, "minutes for seconds, which a factor of 60"), (IMPORTED, "does not record")],
)
def test_a_unit_that_cannot_be_told_is_remarked_on(fit, engine, signature, doubt):
    with pytest.raises(DataWarning, match=doubt):
        fit(log(np.arange(60)), signature)
    assert fit(log(np.arange(60)), signature, time_scale=60).gaps()[0] == 60
    loaded = engine(signature)
    loaded.awaits_review = True
    with pytest.warns(DataWarning, match=doubt) as told:
        run(loaded.session(), np.arange(60))
        run(loaded.session(), np.arange(60))
    assert len(told) == 1


def test_single_steps_in_minutes_are_remarked_on_and_then_take_the_hot_path(engine):
    loaded = engine(OF_NUMBERS)
    loaded.awaits_review = True
    session = loaded.session()
    with pytest.warns(DataWarning, match="minutes for seconds") as told:
        stepped = [step(session, time)["surprise"] for time in range(60)]
    assert len(told) == 1
    np.testing.assert_array_equal(stepped, run(engine(OF_NUMBERS).session(), range(60))["surprise"])
    session.run = None
    step(session, 60)


def test_an_imported_model_knows_the_gaps_of_its_export(fit):
    tied = np.repeat(minutes(100), 30)
    exported = with_summary(IMPORTED, fit(log(tied), IMPORTED, time_scale=1))
    assert len(fit(log(tied), exported)) == 3000
    with pytest.raises(DataError, match="another unit"):
        fit(log(1000 * tied), exported)


def test_alarm_rates_far_from_nominal_are_remarked_on():
    nominal = np.random.default_rng(0).random(2000)
    assert doubt_about_alarms(nominal) is None
    assert "another unit of time" in doubt_about_alarms(nominal**8)
    assert "merged" in doubt_about_alarms(0.2 + 0.8 * nominal)


def test_run_tells_its_doubts(engine, write, monkeypatch):
    monkeypatch.setattr("edgessm.live.run.open_engine", lambda *_, **__: engine(OF_NUMBERS))
    notices = []
    edgessm.run("model", write(log(60 * minutes(300), x0=1, x1=1)), notify=notices.append)
    assert "seconds for minutes" in notices[0].message
    assert "anomaly below 0.01" in notices[1].message


@pytest.mark.parametrize("kind", [int, float, np.int64, np.float64])
def test_python_calls_refuse_unix_milliseconds(engine, kind):
    for signature, earlier in (DATED, []), (DATED, [NOW]), (OF_NUMBERS, [NOW]):
        session = engine(signature).session()
        run(session, earlier)
        before = session.save()
        for call, time in (step, kind(1000 * NOW)), (run, [kind(1000 * NOW)]):
            with pytest.raises(EventError, match=r"Unix milliseconds.*by 0\.001"):
                call(session, time)
        assert session.save() == before
        step(session, kind(NOW + 1))


@pytest.mark.parametrize("earlier", [[], [NOW]])
def test_c_refuses_unix_milliseconds(engine, earlier):
    native, count = engine(), len(earlier) + 2
    columns = {"type": np.zeros(count), "x": np.ones((count, 2))}
    records = event_records(
        native.signature, columns | {"time": np.array([*earlier, 1000 * NOW, NOW + 1])}, count
    )
    state, row = native.fresh_state(), np.empty(64, np.float32)
    events = native.ffi.cast("event *", native.pointer(records))
    statuses = [
        native.function("step")(
            native.model, native.pointer(state), events + at, native.pointer(row)
        )
        for at in range(count)
    ]
    assert b"milliseconds" in native.ffi.string(native.function("explain")(statuses.pop(-2)))
    assert not any(statuses)


def test_many_streams_refuse_unix_milliseconds(engine):
    streams, times = engine().streams(2), [NOW, 1000 * NOW, NOW + 1]
    fed = streams.feed([0, 0, 0], type=[0] * 3, x=np.ones((3, 2)), time=times)
    assert list(fed.refused) == [1] and "Unix milliseconds" in fed.refused[1]
    expected = run(engine().session(), times[::2])["surprise"]
    np.testing.assert_array_equal(fed.outputs["surprise"][::2], expected)
    with pytest.raises(EventError, match=r"Stream 0.*Unix milliseconds"):
        streams.step(type=[0, 0], x=np.ones((2, 2)), time=times[1:])


def test_a_clock_may_run_on_through_every_size(engine):
    times = np.geomspace(1e8, 1e15, 40)
    session = engine(OF_NUMBERS).session()
    stepped = [step(session, time)["surprise"] for time in times]
    np.testing.assert_array_equal(stepped, run(engine(OF_NUMBERS).session(), times)["surprise"])


def test_python_calls_refuse_unix_times_in_float32(engine):
    session = engine().session()
    step(session, np.float32(5.5))
    for call, time in (step, np.float32(NOW)), (run, np.float32([NOW])):
        with pytest.raises(EventError, match="rounded to float32"):
            call(session, time)


class Row(list):
    """Like a row of pandas: a sequence of values that also has their names."""

    def keys(self):
        return ["x1", "x0"]

    def __getitem__(self, name):
        return super().__getitem__(self.keys().index(name) if name in self.keys() else name)


def test_named_features_are_taken_by_name(engine):
    frame, events = pl.DataFrame({"X1": [2.0], "other": "a", "x0": 1}), {"type": [0], "gap": [1]}
    expected = engine().session().run(x=[[1, 2]], **events)["intensity"]
    for x in frame, frame.to_numpy(structured=True), frame.to_dicts(), frame.to_dict():
        np.testing.assert_array_equal(engine().session().run(x=x, **events)["intensity"], expected)
    for x in Row([2, 1]), frame.row(0, named=True):
        assert (engine().session().step(x=x, type=0, gap=1)["intensity"] == expected).all()
    assert (engine().streams(1).step(x=frame, **events)["intensity"] == expected).all()
    with pytest.raises(EventError, match=r"the model reads \['x0', 'x1'\]"):
        engine().session().run(x=frame.drop("x0"), **events)


def test_dates_are_taken_as_a_file_gives_them(engine):
    seoul = timezone(timedelta(hours=9))
    dates = [date(2024, 5, 3), datetime(2024, 5, 3, 13, 0, 1), datetime(2024, 5, 4, tzinfo=seoul)]
    expected = run(engine().session(), [NOW - 46_801, NOW, NOW + 7199])["surprise"]
    session = engine().session()
    np.testing.assert_array_equal([step(session, x)["surprise"] for x in dates], expected)
    np.testing.assert_array_equal(run(engine().session(), dates)["surprise"], expected)
    assert session.peek(timedelta(minutes=1))["intensity"][0] == session.peek(60)["intensity"][0]
    with pytest.raises(EventError, match="not trained on dates"):
        step(engine(OF_NUMBERS).session(), dates[1])
