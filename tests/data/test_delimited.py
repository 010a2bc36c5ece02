import gzip
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgessm.data import read_events
from edgessm.errors import DataError

CLEAN = "sequence,time,type\n2,0.5,오류\n2,1.25,café\n10,0.25,café\n"
SEMICOLONS = CLEAN.replace(",", ";")
AS_SAVED = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r"),
    "unicode text from a spreadsheet": CLEAN.replace(",", "\t").encode("utf-16"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "letter case": CLEAN.replace("sequence,time,type", "Sequence , TIME,Type "),
    "title": "Type,export of 3 May\nTime of events, by type, and more, and more\n\n" + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "decomposed letters": unicodedata.normalize("NFD", CLEAN),
    "keys as floats": CLEAN.replace("\n2,", "\n2.0,").replace("\n10,", "\n1.000e+01,"),
    "shuffled": "type,time,sequence\ncafé,1.25,2\ncafé,0.25,10\n오류,5e-1,2",
    "quotes": 'sequence, time, type, note\n2, 0.5, "오류", 5" disk\n2,1.25,café, "a,\nb"\n'
    "10,.25,café",
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_every_way_of_saving_gives_the_same_events(read, form):
    events = read(AS_SAVED[form])
    assert events.bounds.tolist() == [0, 2, 3]
    assert events.columns["time"].tolist() == [0.5, 1.25, 0.25]
    assert events.type_labels == ("café", "오류")
    assert events.columns["type"].tolist() == [1, 0, 0]


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(-3, 3), st.integers(0, 99)), min_size=1))
def test_events_are_sorted_by_sequence_and_time_and_ties_keep_their_order(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "sorted.csv"
    path.write_text("sequence,time,type\n" + "".join(f"{s},{t},{k}\n" for s, t, k in rows))
    found = [
        list(zip(one["time"].tolist(), one["type"].tolist(), strict=True))
        for one in read_events(path).sequences()
    ]
    assert found == [
        sorted([(t, k) for s, t, k in rows if s == key], key=lambda event: event[0])
        for key in sorted({row[0] for row in rows})
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("time,type\n", "has no events"),
        ("when,what\n1,a\n", "'when', 'what'.*--time-column"),
        ("Log\n\ntime,type\n1,a\n\n2,\n", "row 6: 'type' is empty"),
        ("time,type\n1,a\n2\n", "row 3: 'type' is empty"),
        ("time,type\nsoon,a\n2,a\n3,a\n", "row 2: 'soon' in 'time' is not a finite number"),
        ("time,type\n1,a\nNaN,a\n2,a\n", "row 3: 'NaN' in 'time'"),
        ("time,type\n" + "1,a\n" * 700 + "1,5,a\n", "row 702: 3 fields, but the header has 2"),
        ('time,type\n1,"a\n2,b\n', "line 3.*quote"),
        ("time,time,type\n1,2,a\n", "two columns named 'time'"),
        ("Time,TIME,type\n1,2,a\n", "could be 'Time', 'TIME'"),
        ("gap,type\n1,a\n-1,a\n", "row 3: '-1' in 'gap' is negative"),
        ("time,x0\n1,1e39\n", "row 2.*not finite in float32"),
        ("time;x0\n1,500;1\n", "row 2: '1,500'.*--decimal"),
        ("time;x0\n1.500;0,5\n", "row 2: '1.500'.*--decimal"),
        ("time;x0\n0.5;1\n0,7;1\n", "row 3: '0,7'.*--decimal"),
        ("time,type\n1,오류\n".encode("cp949"), "line 2.*--encoding"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot be read"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_doubtful_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("row", "decimal", "expected"),
    [
        ("1,500;1", ",", 1.5),
        ("1,500;1", ".", 1500),
        ("1.234,5;1", ",", 1234.5),
        ("1,234,567.5;1", ".", 1234567.5),
        ("1,500;0,25", None, 1.5),
        ("1.500;0.25", None, 1.5),
    ],
)
def test_the_option_or_another_number_settles_the_decimal_mark(read, row, decimal, expected):
    assert read("time;x0\n" + row, decimal=decimal).columns["time"].tolist() == [expected]


def test_a_decimal_option_that_contradicts_the_file_is_refused(read):
    with pytest.raises(DataError, match="does not fit --decimal"):
        read("time\n0.5\n", decimal=",")


def test_a_named_encoding_reads_korean_columns_and_types(read):
    events = read("시각,종류\n1,오류\n".encode("cp949"), time="시각", type="종류", encoding="cp949")
    assert events.type_labels == ("오류",)


@pytest.mark.parametrize(
    ("written", "ids", "labels"),
    [
        (["7", "2.0", "3E+00"], [7, 2, 3], None),
        (["-1", "1"], [0, 1], ("-1", "1")),
        (["007", "7"], [0, 1], ("007", "7")),
        (["1.10", "1.1"], [1, 0], ("1.1", "1.10")),
        (["NA", "null"], [0, 1], ("NA", "null")),
        (["99999999999", "5"], [1, 0], ("5", "99999999999")),
    ],
)
def test_small_integers_are_ids_and_all_else_is_a_name(read, written, ids, labels):
    events = read("\n".join(["type", *written]))
    assert (events.columns["type"].tolist(), events.type_labels) == (ids, labels)


def test_numbered_features_and_targets_come_in_numeric_order(read):
    events = read("x10,x2,y,label,x1\n10,2,0.5,walk,1\n")
    assert events.columns["x"].tolist() == [[1, 2, 10]]
    assert events.columns["y"].tolist() == [[0.5]]
    assert events.class_labels == ("walk",)


def test_a_column_that_the_user_names_plays_no_other_part(read):
    events = read("time,x,y,label\n0,1,2,go\n", x=("y", "x"), type="label")
    assert set(events.columns) == {"time", "x", "type"}
    assert events.columns["x"].tolist() == [[2, 1]]


def test_time_still_orders_events_when_it_is_also_a_feature(read):
    assert read("time,v\n2,20\n1,10\n", x=("time", "v")).columns["x"].tolist() == [[1, 10], [2, 20]]
