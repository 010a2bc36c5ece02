import numpy as np
import pytest

from edgessm.data import Events, simulate
from edgessm.data.summary import MIN_EVENTS, summarize, with_summary
from edgessm.signature import Features, Ids, Signature, Timing

SIGNATURE = Signature(ids=Ids(name="type", count=5), features=Features(count=5), timing=Timing())


def weather(count, seed=0):
    """A slow pressure, its noisy copy, a skewed value, a flag and a constant."""
    random = np.random.default_rng(seed)
    slow = np.convolve(random.standard_normal(count + 63), np.ones(64) / 8, "valid")
    noise = random.standard_normal((3, count))
    x = [1013 + 8 * slow, slow + noise[0], np.exp(noise[1]), noise[2] > 1, np.full(count, 7)]
    columns = {
        "x": np.stack(x, axis=1).astype(np.float32),
        "type": np.repeat(random.choice(3, count, p=[0.7, 0.2, 0.1]), 4)[:count].astype(np.int32),
        "time": 1.71e9 + np.cumsum(random.lognormal(sigma=2, size=count)),
    }
    return Events(columns, np.array([0, count // 2, count]), "weather")


def test_simulated_events_resemble_the_summarized_ones():
    real = weather(50_000)
    signature = with_summary(SIGNATURE, real)
    drawn = simulate(signature, 50_000)
    shares = [0.01, 0.25, 0.5, 0.75, 0.99]
    x, y = real.columns["x"], drawn.columns["x"]
    apart = abs(np.quantile(x, shares, axis=0) - np.quantile(y, shares, axis=0))
    assert (apart <= 0.3 * x.std(axis=0)).all()
    for lag in (0, 1, 200):
        want, got = (np.corrcoef(v[lag:, 0], v[: len(v) - lag, 1])[0, 1] for v in (x, y))
        assert got == pytest.approx(want, abs=0.2)
    gaps = np.quantile(drawn.gaps(), shares)
    np.testing.assert_allclose(gaps, np.quantile(real.gaps(), shares), rtol=0.3)
    types = drawn.columns["type"]
    np.testing.assert_allclose(np.bincount(types) / len(types), [0.7, 0.2, 0.1], atol=0.02)
    assert np.mean(types[1:] == types[:-1]) == pytest.approx(0.75 + 0.25 * 0.54, abs=0.02)
    assert (signature.summary.time_magnitude, signature.summary.sequence_events) == (1.7e9, 25_000)


@pytest.mark.parametrize("count", [MIN_EVENTS + 2, 50, 1000])
def test_a_summary_holds_no_value_of_any_event(count):
    events = weather(count)
    summary = summarize(events, SIGNATURE)
    columns = [*events.columns["x"].T[:3], events.gaps()]
    for column, kept in zip(columns, [*summary.features[:3], summary.gaps], strict=True):
        assert not np.isin(np.float32(kept.values), np.float32(column)).any()
        assert kept.low <= column.min() <= column.max() <= kept.high


def test_a_summary_does_not_tell_which_outlier_or_rare_id_there_was():
    def summary(outlier, rare_id):
        events = weather(1000)
        events.columns["x"][500, [0, 4]], events.columns["type"][500] = outlier, rare_id
        return summarize(events, SIGNATURE)

    assert summary(71_234.56, 3) == summary(123_456.78, 4)
    assert summary(71_234.56, 3).features[4].high >= 71_234.56


def test_ids_that_are_all_rare_are_drawn_evenly():
    events = Events({"token": np.arange(40, dtype=np.int32)}, np.array([0, 40]), "tokens")
    signature = with_summary(Signature(ids=Ids(name="token", count=50)), events)
    assert signature.summary.id_shares == ()
    assert len(set(simulate(signature, 2000).columns["token"])) == 50


def test_too_few_events_have_no_summary():
    assert summarize(weather(MIN_EVENTS - 1), SIGNATURE) is None


def test_a_summary_of_other_inputs_is_refused():
    fields = with_summary(SIGNATURE, weather(100)).model_dump()
    assert Signature.model_validate(fields).summary
    for change in ({"features": {"count": 4}}, {"ids": {"name": "type", "count": 1}}):
        with pytest.raises(ValueError, match="not of these inputs"):
            Signature.model_validate(fields | change)
