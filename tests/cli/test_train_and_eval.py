import json

import pytest
from typer.testing import CliRunner

from edgessm.cli import app
from edgessm.data import simulate_hawkes, write_events
from edgessm.errors import EdgessmError


def call(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "log.csv"
    write_events(simulate_hawkes(600), path)
    path.write_text(path.read_text().replace("type", "kind", 1))
    return path


def test_eval_repeats_the_dev_figure_of_train(log, tmp_path):
    model, column = tmp_path / "model.pt", ("--type-column", "kind")
    train = call(
        "train", "mhp", log, "-o", model, *column, "--epochs=2", "--set=d_model=8", "--json"
    )
    report = json.loads(train.stdout)
    assert "epoch 2 of 2" in train.stderr
    assert report["spec"]["settings"]["d_model"] == 8
    quality = json.loads(call("eval", model, log, *column, "--split=dev", "--json").stdout)
    assert quality["log_likelihood"] == pytest.approx(-report["dev_loss"])
    assert "type accuracy" in call("eval", model, log, *column).stdout


def test_train_does_not_write_over_its_data(log):
    before = log.read_bytes()
    with pytest.raises(EdgessmError, match="training data"):
        call("train", "mhp", log, "-o", log)
    assert log.read_bytes() == before
