import numpy as np
import pytest

from edgessm.data import Columns, read_events, read_splits
from edgessm.errors import DataError


def table(header, rows):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])


def names(events):
    return [events.type_labels[at] for at in events.columns["type"]]


def test_a_name_has_one_id_in_every_split(write):
    write("type\nb\n404\n", "set/train.csv")
    write("type\n404\n", "set/log_validation.csv")
    folder = write('{"type": "a"}\n{"type": "b"}', "set/TEST.jsonl").parent
    splits = read_splits(folder)
    assert {part.type_labels for part in splits} == {("404", "a", "b")}
    assert [names(part) for part in splits] == [["b", "404"], ["404"], ["a", "b"]]
    assert names(read_events(folder)) == ["a", "b"]
    assert names(read_events(folder, split="train")) == ["b", "404"]


def test_features_have_one_order_in_every_split(write):
    write("x0,x1\n1,2\n", "set/train.csv")
    write("x1,x0\n2,1\n", "set/dev.csv")
    folder = write("X0,X1\n1,2\n", "set/test.csv").parent
    assert [part.columns["x"].tolist() for part in read_splits(folder)] == [[[1, 2]]] * 3


@pytest.mark.parametrize("streams", [1, 20])
def test_streams_on_one_clock_are_cut_by_time(write, streams):
    splits = read_splits(write(table("sequence,time", [(t % streams, t) for t in range(200)])))
    assert [sorted(part.columns["time"]) for part in splits] == [
        list(range(160)),
        list(range(160, 180)),
        list(range(180, 200)),
    ]


def test_samples_that_each_start_at_zero_stay_whole(write):
    rows = [(sample, time, sample) for sample in range(20) for time in range(3)]
    splits = read_splits(write(table("sequence,time,type", rows)))
    assert [np.diff(part.bounds).tolist() for part in splits] == [[3] * 16, [3] * 2, [3] * 2]
    assert sorted(k for part in splits for k in set(part.columns["type"])) == list(range(20))


def test_dev_takes_a_share_of_every_class(write):
    write(table("sequence,x0,label", [(at, at, at % 2) for at in range(40)]), "set/train.csv")
    folder = write("sequence,x0,label\n0,0,0\n", "set/test.csv").parent
    splits = read_splits(folder, Columns(key="sequence"))
    assert sorted(splits.dev.columns["label"]) == [0, 0, 1, 1]
    assert (len(splits.train), len(splits.test)) == (36, 1)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test.csv": "time\n1"}, "has no train file"),
        ({"train.csv": "time\n1"}, "too few distinct events"),
        ({"train.csv": "time\n1", "train.tsv": "time\n1"}, "several train files"),
        ({"train.csv": "time\n1", "dev.csv": "time\n2024-01-01"}, "has dates, but"),
    ],
)
def test_an_unusable_folder_is_refused(write, files, message):
    folder = [write(content, f"set/{name}") for name, content in files.items()][-1].parent
    with pytest.raises(DataError, match=message):
        read_splits(folder)


DATA_SECTION = """
data:
  taxi: {train_dir: ./data/a.csv, valid_dir: ./data/b.csv, test_dir: ./data/c.csv}
  retweet: {train_dir: easytpp/retweet}
"""


@pytest.mark.parametrize(
    ("config", "choice"),
    [
        (DATA_SECTION, ":taxi"),
        (DATA_SECTION + "S2P2_train: {base_config: {dataset_id: taxi}}", ""),
        ("data_config: {train_dir: data/a.csv, valid_dir: data/b.csv, test_dir: data/c.csv}", ""),
    ],
)
def test_an_easytpp_configuration_names_the_splits(write, config, choice):
    for name in "abc":
        write(f"type\n{name}\n", f"data/{name}.csv")
    splits = read_splits(f"{write(config, 'configs/run.yaml')}{choice}")
    assert [names(part) for part in splits] == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize(
    ("config", "choice", "message"),
    [
        (DATA_SECTION, "", r"Choose one, as in .*run\.yaml:taxi"),
        (DATA_SECTION, ":retweet", "names easytpp/retweet"),
        ("- 1", "", "no data section"),
        ("data: !!python/object/apply:os.getcwd []", "", "cannot be read as YAML"),
    ],
)
def test_an_unusable_configuration_is_refused(write, config, choice, message):
    with pytest.raises(DataError, match=message):
        read_splits(f"{write(config, 'run.yaml')}{choice}")
