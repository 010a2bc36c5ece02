"""The expected counts are those published with the files."""

import numpy as np
import pytest

import edgessm
from edgessm.data import Columns, read_events, read_splits


@pytest.mark.parametrize(
    ("folder", "sequences", "count"),
    [
        ("events/earthquake", [3000, 400, 896], 70_723),
        ("events/financial", [90, 10, 100], 414_800),
        ("events/stackoverflow", [2828, 314, 1326], 327_487),
        ("events/synthetic_subset", [250, 100, 32], 22_320),
        ("events/taxi", [1400, 200, 400], 74_078),
        ("series/BasicMotions", [36, 4, 40], 80 * 100),
        ("series/Handwriting", [135, 15, 850], 1000 * 152),
        ("series/JapaneseVowels", [243, 27, 370], 9961),
        ("streams/norcal_earthquakes_1987_1996.csv.gz", [1, 1, 1], 208_119),
    ],
)
def test_data_sets_read_whole(public_data, folder, sequences, count):
    splits = read_splits(public_data / folder)
    assert [len(part.bounds) - 1 for part in splits] == sequences
    assert sum(map(len, splits)) == count


RAW = {
    "comcat_sample.csv": Columns(time="time_string", x=("M", "depth")),
    "loghub_HPC_2k.csv": Columns(type="EventId", key="Node"),
    "ncss_1966.ehpcsv": Columns(),
    "swiss_catalog_pandas.csv": Columns(),
    "easytpp_synthetic.json": Columns(),
    "easytpp_taxi_dev.pkl": Columns(),
    "nhp_hawkes_test.pkl": Columns(),
}


@pytest.mark.parametrize("name", RAW)
def test_published_files_train_and_are_scored_as_they_are(public_data, tmp_path, name):
    path, model, tiny = public_data / "raw" / name, tmp_path / "a.pt", {"d_model": 8, "n_layers": 1}
    edgessm.train("mhp", path, model, settings=tiny, epochs=1, columns=RAW[name])
    quality = edgessm.evaluate(model, path, split="test")
    assert np.isfinite(quality.log_likelihood or quality.rmse)


@pytest.mark.parametrize("name", [name for name in RAW if name.endswith("csv")])
def test_published_tables_give_an_event_for_each_line(public_data, name):
    path = public_data / "raw" / name
    events = read_events(path, RAW[name])
    assert len(events) == len(path.read_bytes().splitlines()) - 1
    assert events.gaps().min() >= 0


@pytest.mark.parametrize(
    ("name", "twin"),
    [("easytpp_taxi_dev.pkl", "taxi/dev.csv.gz"), ("nhp_hawkes_test.pkl", "synthetic_subset")],
)
def test_published_pickles_match_their_csv_copies(public_data, name, twin):
    events, copy = (
        read_events(public_data / "raw" / name),
        read_events(public_data / "events" / twin),
    )
    np.testing.assert_array_equal(events.bounds, copy.bounds)
    np.testing.assert_array_equal(events.columns["type"], copy.columns["type"])
    np.testing.assert_allclose(events.columns["time"], copy.columns["time"], rtol=1e-7)
