"""Training on small simulated data whose best possible score is known."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import edgessm
from edgessm.data import Columns, Events, fit_to, read_events, simulate_hawkes
from edgessm.data.events import complete
from edgessm.errors import EdgessmError
from edgessm.models.saved import restore
from edgessm.models.streaming import ModelSession
from edgessm.training import loop

SMALL = {"d_model": 16, "n_layers": 1, "learning_rate": 0.02, "window": 32, "batch_events": 256}
LOG = simulate_hawkes(1000)


def stream(count, sequences=1, **columns):
    return Events(columns, np.linspace(0, count, sequences + 1).astype(int), "a test stream")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def fit(path, events, family="mhp", epochs=5, **options):
    settings = SMALL | options.pop("settings", {})
    return edgessm.train(family, events, path, settings=settings, epochs=epochs, **options)


def session(path):
    return ModelSession(restore(torch.load(path, weights_only=True)))


@pytest.mark.parametrize("family", ["mhp", "mamba1"])
def test_a_point_process_reaches_the_likelihood_of_the_true_one(path, family):
    """Types alternate, and each sets the rate of the gap after it."""
    types = np.arange(6000, dtype=np.int32) % 2
    means = np.where(types, 0.01, 1.0)
    gaps = np.random.default_rng(0).exponential(means)
    splits = complete(stream(6000, type=types, time=1.7e9 + np.cumsum(gaps)))
    result = fit(path, splits, family)
    true = -(np.log(means) + gaps / means)[-599:].mean()
    quality = edgessm.evaluate(path, splits.test)
    assert result.spec.task == "point-process"
    assert quality.log_likelihood == pytest.approx(true, abs=0.03)
    assert quality.type_accuracy == 1
    assert quality.gap_rmse < 1.05 * np.sqrt(np.mean((gaps - means)[-599:] ** 2))
    assert edgessm.evaluate(path, splits.dev).log_likelihood == pytest.approx(-result.dev_loss)
    anomaly = session(path).run(**splits.dev.columns)["anomaly"][1:]
    for share in (0.05, 0.25, 0.75):
        assert np.mean(anomaly < share) == pytest.approx(share, abs=0.03)


def test_times_alone_are_a_point_process_of_one_type(path):
    events = stream(2000, time=np.cumsum(np.random.default_rng(0).exponential(5, 2000)))
    fit(path, events)
    assert edgessm.evaluate(path, events).log_likelihood == pytest.approx(-np.log(5) - 1, abs=0.05)


def test_a_classifier_learns_and_keeps_its_class_names(path):
    label = np.repeat(np.arange(60, dtype=np.int32) % 2, 40)
    x = 1e4 + 50 * (np.random.default_rng(0).normal(size=(2400, 1)) + 1.5 * label[:, None])
    events = replace(stream(2400, 60, x=x.astype("f"), label=label), class_labels=("lo", "up"))
    assert fit(path, events, "mamba2").spec.classes == ("lo", "up")
    ups = events.select(label == 1)
    ups = replace(ups, columns=ups.columns | {"label": 0 * label[:1200]}, class_labels=("up",))
    assert edgessm.evaluate(path, events).accuracy == edgessm.evaluate(path, ups).accuracy == 1
    with pytest.raises(EdgessmError, match="'down'"):
        edgessm.evaluate(path, replace(ups, class_labels=("down",)))


def test_a_forecaster_peeks_at_later_times(path):
    time = np.cumsum(np.random.default_rng(0).uniform(0.05, 1.5, 4000))

    def circle(t):
        return (100 + 10 * np.stack([np.cos(t), np.sin(t)], axis=-1)).astype("f")

    assert fit(path, stream(4000, time=time, x=circle(time)), "s5", 10).spec.task == "forecaster"
    forecaster = session(path)
    forecaster.run(time=time[:50], x=circle(time[:50]))
    for gap in (0.2, 1.2):  # these lie 9.6 apart
        np.testing.assert_allclose(forecaster.peek(gap=gap)["y"], circle(time[49] + gap), atol=1.5)


def test_a_forecaster_learns_the_column_y(path):
    x = np.random.default_rng(0).normal(size=(3000, 1)).astype("f")
    events = stream(3000, x=x, y=50 + 5 * np.roll(x, 1))
    fit(path, events, "mamba1", 10)
    assert edgessm.evaluate(path, events).rmse < 1  # 5 without memory


def test_a_forecaster_follows_a_series_beyond_the_levels_of_training(path):
    walk = np.cumsum(np.random.default_rng(0).normal(size=(3000, 1)), axis=0).astype("f")
    fit(path, stream(3000, x=walk), "mamba1")
    shift = 10 * walk.std()
    assert edgessm.evaluate(path, stream(3000, x=walk + shift)).rmse < 0.1 * shift


def test_a_token_model_remembers(path):
    events = stream(2000, token=np.tile(np.array([0, 0, 1, 0, 2], np.int32), 400))
    assert fit(path, events, "mamba3").spec.task == "tokens"
    assert edgessm.evaluate(path, events).accuracy > 0.99


@pytest.mark.parametrize(
    "stamp", ["{}.5", "2024-05-03 09:00:{:02}", "03/May/2024:13:00:{:02} +0900"]
)
def test_times_under_another_name_are_not_left_out_silently(path, tmp_path, stamp):
    rows = [f"{stamp.format(second)},{'ab'[second % 2]},fine" for second in range(60)]
    (log := tmp_path / "log.csv").write_text("\n".join(["timestamp,type,note", *rows]))
    with pytest.raises(EdgessmError, match="but 'timestamp' could hold times"):
        fit(path, log)
    assert fit(path, log, epochs=1, task="tokens").spec.task == "tokens"
    assert fit(path, log, epochs=1, columns=Columns("timestamp")).spec.task == "point-process"


def test_types_beside_words_are_tokens(path, tmp_path):
    (log := tmp_path / "log.csv").write_text("sequence,type,note\n" + "7,a,up\n7,b,down\n" * 30)
    assert fit(path, log, epochs=1).spec.task == "tokens"


def test_named_types_get_an_unknown_id_that_is_surprising(path):
    ids = fit(path, LOG).spec.signature.ids
    assert (ids.labels, ids.count, ids.unknown) == (LOG.type_labels, 5, 4)
    columns = {name: column[:50].copy() for name, column in LOG.columns.items()}
    columns["type"][-1] = ids.unknown
    assert session(path).run(**columns)["anomaly"][-1] < 0.05


def test_training_stops_early_and_keeps_the_best_epoch(path):
    noise = complete(stream(400, token=np.random.default_rng(0).integers(20, size=400)))
    result = fit(path, noise, epochs=40, settings={"patience": 2})
    assert len(result.dev_losses) == result.best_epoch + 2 < 40
    assert edgessm.evaluate(path, noise.dev).cross_entropy == pytest.approx(min(result.dev_losses))


def test_an_interrupted_run_resumes_to_the_same_model(path, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SAVE_EVERY_S", 0)
    events, seen = simulate_hawkes(50, sequences=40), []

    def interrupt(progress):
        if progress.done > 0.55:
            raise KeyboardInterrupt

    path.write_text("an earlier model")
    with pytest.raises(KeyboardInterrupt):
        fit(path, events, epochs=3, on_progress=interrupt)
    assert path.read_text() == "an earlier model"
    assert not fit(path, events, epochs=3, seed=1).resumed  # another run neither takes nor ends it
    other_seed = path.read_bytes()
    assert fit(path, events, epochs=3, on_progress=seen.append).resumed
    assert seen[0].done > 0.4
    fit(tmp_path / "whole.pt", events, epochs=3)
    assert path.read_bytes() == (tmp_path / "whole.pt").read_bytes() != other_seed
    assert not list(tmp_path.glob("*.resume"))


@pytest.mark.parametrize(
    ("events", "options", "message"),
    [
        (LOG, {"family": "lstm"}, "Choose from mhp"),
        (LOG, {"task": "ranking"}, "Choose from point-process"),
        (LOG, {"task": "classifier"}, "column named label"),
        (LOG, {"settings": {"width": "3"}}, "no setting 'width'"),
        (LOG, {"settings": {"d_model": "wide"}}, "d_model=wide"),
        (LOG, {"settings": {"learning_rate": 1e30}}, "diverged"),
        (LOG, {"epochs": 0}, "epochs=0"),
        (LOG, {"seed": -1}, "--seed"),
        (LOG, {"device": "tpu"}, "no device"),
        (stream(40, 20, type=np.zeros(40, int), time=np.zeros(40)), {}, "no time passes"),
        (stream(40, type=np.full(40, 10**9), time=np.arange(40.0)), {}, "used as ids"),
        (stream(5, type=np.zeros(5, int), time=np.arange(5.0)), {}, "Give more events"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(path, events, options, message):
    with pytest.raises(EdgessmError, match=message):
        fit(path, events, **options)
    assert not list(path.parent.iterdir())


def test_labels_that_change_in_a_sequence_are_learned_and_scored_at_each_event(path, tmp_path):
    """An event's label is the type of the event before it, which only a memory can tell."""
    types = np.random.default_rng(0).integers(0, 2, 3000).astype(np.int32)
    splits = complete(stream(3000, type=types, label=np.roll(types, 1)))
    assert fit(path, splits, "mamba1").spec.task == "tagger"
    bundle = edgessm.convert(path, tmp_path / "bundle", precision="int8", check_events=500)
    session = edgessm.load(bundle).session()
    chosen = session.run(type=splits.test.columns["type"])["logits"].argmax(axis=1)
    accuracy = (chosen == splits.test.columns["label"]).mean()
    assert edgessm.evaluate(bundle, splits.test).accuracy == pytest.approx(accuracy)
    assert accuracy > 0.99


def test_a_log_with_a_label_in_each_row_is_no_single_sample(path):
    log = Path(__file__).parents[1] / "data" / "saved" / "label_per_row.csv"
    assert fit(path, log, epochs=1).spec.task == "tagger"
    events = read_events(log)
    chosen = session(path).run(**fit_to(events, session(path).signature).columns)["logits"]
    expected = (chosen.argmax(axis=1) == events.columns["label"]).mean()
    assert edgessm.evaluate(path, log).accuracy == pytest.approx(expected)
    with pytest.raises(EdgessmError, match="labels change within a sequence"):
        fit(path, log, task="classifier")
