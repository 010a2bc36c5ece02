from dataclasses import replace

import numpy as np
import pytest

from edgessm.data import Events
from edgessm.measure.stream import Stream
from tests.engines import LOG

NUMBERED = Stream({"row": np.arange(50)}, 1000, np.zeros(0, int))


def column(stream, name, *chunking):
    return np.concatenate([chunk.columns[name] for chunk in stream.chunks(*chunking)])


def test_sequences_are_joined_by_the_median_gap_with_no_reset():
    columns = {"type": np.zeros(5, np.int32), "time": np.array([100.0, 101, 104, 7, 9])}
    stream = Stream.looping(Events(columns, np.array([0, 3, 5]), "two"), LOG, 7)
    assert column(stream, "gap", 4).tolist() == [2, 1, 3, 2, 2, 2, 1]
    assert not any(chunk.afresh for chunk in stream.chunks(4))


def test_chunks_end_at_cuts_and_resets():
    stream = replace(NUMBERED, length=70, resets=np.array([0, 30]))
    chunks = list(stream.chunks(16, [-3, 0, 5, 30, 64, 99]))
    assert [chunk.stop for chunk in chunks] == [5, 21, 30, 46, 50, 64, 70]
    assert [chunk.start for chunk in chunks if chunk.afresh] == [0, 30, 50]


@pytest.mark.parametrize("most_events", [1, 7, 10, 333])
def test_resampled_blocks_are_runs_of_the_file_however_they_are_cut(most_events):
    stream = replace(NUMBERED, block_events=10, seed=3)
    rows = column(stream, "row", most_events)
    assert np.array_equal(rows, column(stream, "row", 1000))
    assert (np.diff(rows.reshape(-1, 10)) % 50 == 1).all()
    assert len(set(rows[::10])) > 30
    assert not np.array_equal(rows, column(replace(stream, seed=4), "row", most_events))
