import pytest

from edgessm.data import read_events
from edgessm.errors import DataError


def read(folder, text):
    (folder / "a.ts").write_text(f"@missing true\n{text}")
    return read_events(folder / "a.ts").columns


@pytest.mark.parametrize(
    "text",
    [
        "@data\n?,1,NaN,2,?:?,3,?,4,?",
        "@timestamps true\n@data\n(1,1),(2,?),(3,2):(1,3),(2,?),(3,4)",
    ],
)
def test_a_step_that_every_channel_misses_becomes_a_gap(tmp_path, text):
    columns = read(tmp_path, text)
    assert (columns["time"].tolist(), columns["x"].tolist()) == ([1, 3], [[1, 3], [2, 4]])


def test_no_value_is_made_up_or_thrown_away(tmp_path):
    with pytest.raises(DataError, match=r"line 3: a channel is missing.*Fill in"):
        read(tmp_path, "@data\n1,?,2:3,4,5")
