import numpy as np
import pytest

from edgessm.data.simulation import LABELS, NO_CAUSE, simulate_planted


@pytest.mark.parametrize("reach", [10, 48])
def test_causes_are_what_reading_the_log_backwards_finds(reach):
    planted = simulate_planted(5000, seed=3, reach=reach)
    names = [LABELS[at] for at in planted.events.columns["type"]]
    expected = np.full(len(names), NO_CAUSE)
    for at in (at for at in range(1, len(names)) if names[at - 1].startswith("get")):
        wanted = names[at - 1].replace("get", "set")
        stores = [i for i in range(max(at - reach, 1), at) if names[i - 1] == wanted]
        assert names[at] == (names[stores[-1]] if stores else "miss")
        expected[at] = stores[-1] if stores else NO_CAUSE
    np.testing.assert_array_equal(planted.causes, expected)
    assert len(set(planted.causes[planted.effects])) == len(planted.effects) > 20


def test_most_events_are_background_and_names_are_in_the_order_of_training():
    events = simulate_planted(20_000).events
    assert np.mean([LABELS[at].startswith("background") for at in events.columns["type"]]) > 0.5
    assert events.gaps().min() > 0 and list(LABELS) == sorted(LABELS)
