"""A model's remembered options stand in for those that the user leaves out."""

import pytest

from edgessm.data import Columns, fit_to, read_events
from edgessm.errors import DataError
from edgessm.signature import FileOptions, Ids, Signature, Timing

LOG = "machine,at,code\na,1,0\nb,2,1\na,3,1\n"
NAMES = {"key": "machine", "time": ("at",), "type": "code"}


@pytest.fixture
def read_as(tmp_path):
    def read(content, remembered, **given):
        path = tmp_path / "events.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        signature = Signature(
            ids=Ids(name="type", count=2),
            timing=Timing(typical_gap=2),
            file_options=FileOptions(**remembered),
        )
        return fit_to(read_events(path, Columns(**given).only_for(signature)), signature)

    return read


def test_columns_are_found_below_a_title(read_as):
    events = read_as("plant,north,2,shift\n" + LOG, NAMES)
    assert [part["time"].tolist() for part in events.sequences()] == [[1, 3], [2]]


def test_a_file_without_them_is_read_by_the_usual_names(read_as):
    assert read_as("time,type\n1,0\n2,1\n", NAMES).bounds.tolist() == [0, 2]


def test_a_given_option_wins_and_takes_its_column(read_as):
    events = read_as("machine,at,code,type\na,1,0,1\nb,2,0,1\n", NAMES, key="code")
    assert events.bounds.tolist() == [0, 2]
    assert events.columns["type"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("time", "remembered", "given", "expected"),
    [
        ("02/01/1970", {"time_format": "%d/%m/%Y"}, {}, 86400),
        ("1970-01-02", {"time_format": "%d/%m/%Y"}, {}, 86400),
        ("7", {"time_format": "%d/%m/%Y"}, {}, 7),
        ("7", {"time_scale": 60}, {}, 420),
        ("7", {"time_scale": 60}, {"time_scale": 1}, 7),
        ("1,500", {"decimal": ","}, {}, 1.5),
        ("1,500", {"decimal": "."}, {}, 1500),
        ("1.25", {"decimal": ","}, {}, 1.25),
    ],
)
def test_ways_of_writing_times(time, remembered, given, expected, read_as):
    assert read_as(f"time;type\n{time};0\n", remembered, **given).columns["time"] == [expected]


@pytest.mark.parametrize("encoding", ["cp949", "utf-8"])
def test_unicode_is_tried_before_the_remembered_encoding(encoding, read_as):
    content = "시각,type\n5,0\n".encode(encoding)
    assert read_as(content, {"time": ("시각",), "encoding": "cp949"}).columns["time"] == [5]


def test_a_remembered_scale_does_not_confirm_another_unit(read_as):
    content = "time,type\n" + "".join(f"{2 * at},0\n" for at in range(10))
    with pytest.raises(DataError, match="another unit"):
        read_as(content, {"time_scale": 1e-3})
