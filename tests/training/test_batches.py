import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgessm.data import Events
from edgessm.training.batches import Batches


@given(
    lengths=st.lists(st.integers(1, 80), min_size=1, max_size=12),
    batch_events=st.integers(1, 256),
    window=st.integers(1, 32),
    cut=st.booleans(),
)
def test_each_event_comes_once_and_each_row_runs_in_order(lengths, batch_events, window, cut):
    bounds = np.cumsum([0, *lengths])
    index = np.arange(bounds[-1])
    events = Events({"token": index, "time": 1.7e9 + index / 4}, bounds, "counting")
    batches = Batches(events, batch_events, window, torch.device("cpu"), cut=cut)
    seen = []
    for group in batches.groups(np.random.default_rng(0)):
        rows = [[] for _ in group]
        for now, following, present, followed, progress in batches.windows(group):
            real, last = present > 0, torch.tensor(np.isin(now["token"] + 1, bounds))
            assert torch.equal(followed > 0, real & ~last)
            assert torch.equal(progress[real] == 1, last[real])
            assert (following["token"] - now["token"])[followed > 0].eq(1).all()
            assert following["gap"][followed > 0].eq(0.25).all()  # Unix times, in float64
            for row, tokens, keep in zip(rows, now["token"], real, strict=True):
                row += tokens[keep].tolist()
        for row in rows:
            assert row == list(range(row[0], row[-1] + 1))
            assert not np.isin(row[1:], bounds).any()
            seen += row
    assert sorted(seen) == index.tolist()


def test_one_stream_fills_a_batch():
    events = Events({"token": np.zeros(10_000, np.int32)}, np.array([0, 10_000]), "one stream")
    batches = Batches(events, 1024, 128, torch.device("cpu"), cut=True)
    (group,) = batches.groups(np.random.default_rng(0))
    assert [batch.present.shape for batch in batches.windows(group)] == [(8, 125)] * 10
