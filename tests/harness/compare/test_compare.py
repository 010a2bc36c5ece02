import csv
import json
import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, special, stats
from typer.testing import CliRunner

import edgessm
from edgessm.cli import app
from edgessm.data import Columns, Events, Splits, simulate, write_events
from edgessm.errors import CheckError, DataWarning, EdgessmError
from edgessm.harness.compare import Comparison, _without_repeated_warnings
from edgessm.models import saved, tasks
from edgessm.models.streaming import ModelSession
from edgessm.signature import Features, FileOptions, Ids, Origin, Signature, Timing
from edgessm.targets.meters import meter as trace
from tests.engines import LOG, point_process
from tests.sensors import plug_in_steady_jetson

GOLDEN = Path(__file__).parents[2] / "golden"
QUICK = {"split": "all", "events": 500, "check_events": 100, "seconds": 0.01, "meter": "none"}
WITHOUT_TORCH = """
import sys
from edgessm.cli import main
try:
    main()
finally:
    assert "torch" not in sys.modules
"""


def save(path, recipe=None, seed=0, signature=LOG):
    model = point_process(signature=signature, seed=seed, n_layers=1, d_state=4)
    saved.save(model, path, recipe and Origin(recipe=recipe, seeds=[seed]))
    return path


def save_task(path, task, signature, **more):
    settings = {"d_model": 8, "n_layers": 1, "d_state": 4}
    spec = tasks.Spec(family="mamba1", task=task, settings=settings, signature=signature, **more)
    saved.save(tasks.build(spec), path)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare")
    random = np.random.default_rng(0)
    columns = {"type": random.integers(0, 5, 120), "time": random.exponential(1, 120).cumsum()}
    write_events(Events(columns, np.array([0, 1, 40, 120]), "a log"), folder / "log.csv")
    save(folder / "mhp-seed0.pt", "a", 0)
    save(folder / "mhp-seed1.pt", "a", 1)
    save(folder / "longer.pt", "b", 2)
    return folder


def compare(folder, *names, **options):
    paths = [folder / name for name in names]
    return edgessm.compare(paths, folder / "log.csv", **QUICK | {"keep": folder / "kept"} | options)


@pytest.fixture(scope="module")
def result(folder):
    return compare(folder, "mhp-seed0.pt", "longer.pt", "mhp-seed1.pt")


@pytest.fixture(scope="module")
def bundles(folder, result):
    """By the seed of their model."""
    found = {}
    for bundle in (folder / "kept").glob("*-float32/model.edgessm"):
        (seed,) = json.loads((bundle / "origin.json").read_text())["seeds"]
        found[seed] = shutil.copytree(bundle, folder / f"run-{seed}.edgessm")
    return found


def test_seeds_share_a_row_and_equal_shapes_do_not(folder, result):
    both, alone = result.rows
    assert [(row.name, len(row.runs)) for row in result.rows] == [("mhp", 2), ("longer", 1)]
    seeds = [edgessm.evaluate(folder / f"mhp-seed{n}.pt", folder / "log.csv") for n in (0, 1)]
    for name in ("log_likelihood", "type_accuracy", "gap_rmse"):
        first, second = (getattr(quality, name) for quality in seeds)
        assert both.figures[name].value == pytest.approx((first + second) / 2, rel=1e-5)
        margin = stats.t.ppf(0.975, 1) * abs(first - second) / 2
        assert both.figures[name].margin == pytest.approx(margin, rel=1e-3, abs=1e-5)
    assert all(mean.margin is None for mean in alone.figures.values())


def reference_rows(model, events):
    """For each predicted event: history, gap, log-likelihood, integral, confidence and hit."""
    for sequence in events.sequences():
        session = ModelSession(model)
        for at, gap in enumerate(np.diff(sequence["time"])):
            logits = session.run(**{n: x[at : at + 1] for n, x in sequence.items()})["type_logits"]
            totals = lambda t: session.peek_many(t)["intensity"].sum(axis=1)  # noqa: B023, E731
            integral, kind = integrate.fixed_quad(totals, 0, gap, n=60)[0], sequence["type"][at + 1]
            score = np.log(session.peek(gap)["intensity"][kind]) - integral
            yield (
                at + 1,
                gap,
                score,
                integral,
                special.softmax(logits).max(),
                logits.argmax() == kind,
            )


def test_calibration_and_breakdowns_match_the_model_integrated_numerically(folder, result):
    model = point_process(seed=2, n_layers=1, d_state=4)
    rows = reference_rows(model, edgessm.data.read_events(folder / "log.csv"))
    history, gaps, scores, integrals, confidences, hits = np.array(list(rows)).T
    row = result.rows[1]
    assert row.figures["ks"].value == pytest.approx(stats.kstest(integrals, "expon")[0], abs=1e-4)
    errors = stats.binned_statistic(confidences, hits - confidences, "sum", 10, (0, 1)).statistic
    assert row.figures["ece"].value == pytest.approx(np.abs(errors).mean() * 10 / 117, abs=1e-5)
    assert [(x.lowest, x.highest) for x in row.by_history] == [(1, 3), (4, 15), (16, 63), (64, 79)]
    assert [x.predictions for x in row.by_gap] == [24, 23, 23, 23, 24]
    for slices, keys in ((row.by_history, history), (row.by_gap, gaps)):
        for part in slices:
            within = (part.lowest <= keys) & (keys <= part.highest)
            assert part.predictions == within.sum()
            assert part.figures["log_likelihood"].value == pytest.approx(
                scores[within].mean(), 1e-4
            )


def test_kept_work_is_reused(folder, result):
    stages = []
    again = compare(folder, "longer.pt", on_progress=stages.append)
    assert again.rows[0].runs[0].assessment == result.rows[1].runs[0].assessment
    assert not any("scoring" in stage for stage in stages)


def test_bundles_group_by_their_origin_and_need_no_torch(folder, result, bundles):
    options = ["--data", folder / "log.csv", "--split", "all", "--seconds", "0.01", "--json"]
    options += ["--meter", "none"]
    command = [sys.executable, "-c", WITHOUT_TORCH, "compare", bundles[0], bundles[1], *options]
    printed = subprocess.check_output(command)
    (fields,) = json.loads(printed)["rows"]
    assert fields["figures"]["drift"] is fields["figures"]["energy_j"] is None
    assert fields["runs"][0]["costs"]["figures"]["energy_j"] is None
    (row,) = Comparison.model_validate_json(printed).rows
    assert (row.name, row.by_gap) == ("run", result.rows[0].by_gap)


def test_kept_scores_of_other_events_are_not_taken(folder, bundles):
    whole, test = (compare(folder, bundles[2], split=split) for split in ("all", "test"))
    assert (whole.events, test.events) == (120, 12)
    assert test.rows[0].runs[0].assessment.predictions == 11


def test_a_name_joins_seeds_and_energy_comes_from_the_meter(folder, bundles, monkeypatch, tmp_path):
    plug_in_steady_jetson(tmp_path, monkeypatch)
    monkeypatch.setattr(trace, "MAX_HOLE_SHARE", np.inf)  # a busy machine may starve the poller
    named = [f"mine={bundles[0]}", f"mine={bundles[2]}"]
    (row,) = edgessm.compare(named, folder / "log.csv", **QUICK | {"meter": "auto"}).rows
    assert (row.name, len(row.runs)) == ("mine", 2)
    assert row.figures["energy_j"].value > 0


def test_a_narrow_engine_shows_its_bits_its_bytes_and_its_drift(folder, result, tmp_path):
    narrow = compare(folder, "longer.pt", precisions=["int4", "float32"], budget=None)
    (bundle,) = (folder / "kept").glob("*-int4/model.edgessm")
    drift = edgessm.drift(bundle, folder / "log.csv", events=500)
    edgessm.compare_report(narrow, tmp_path / "table.csv")
    exact, row = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert (exact["bits"], exact["drift"], exact["energy_j"]) == ("32", "", "")
    assert row["bits"] == "weights 8, inputs 8, state 4, window 8"
    assert float(row["drift"]) == drift.error_last_tenth > 0
    assert float(row["state_bytes"]) == drift.state_bytes < float(exact["state_bytes"])


def test_an_engine_that_fails_its_check_is_left_out(folder, bundles, monkeypatch):
    def refuse(**options):
        raise CheckError("It is off.")

    monkeypatch.setattr("edgessm.pipeline.convert", refuse)
    found = compare(folder, "longer.pt", bundles[0], keep=None)
    assert found.left_out == {f"{folder / 'longer.pt'} at float32": "It is off."}
    with pytest.raises(CheckError, match="It is off"):
        compare(folder, "longer.pt", keep=None)


def test_each_warning_is_shown_once():
    with pytest.warns(DataWarning) as warned, _without_repeated_warnings():
        for doubt in ("gaps", "gaps", "scale", "gaps"):
            warnings.warn(doubt, DataWarning, stacklevel=1)
    assert [str(x.message) for x in warned] == ["gaps", "scale"]


@pytest.mark.filterwarnings("error::edgessm.errors.DataWarning")
def test_a_file_that_starts_with_a_burst_is_in_no_other_unit(tmp_path):
    gaps = np.repeat([0.01, 1], [60, 240])
    columns = {"type": np.arange(300) % 5, "time": gaps.cumsum()}
    write_events(Events(columns, np.array([0, 60, 300]), "a log"), log := tmp_path / "log.csv")
    settings = {"d_model": 8, "n_layers": 1, "d_state": 4}
    model = edgessm.train("mhp", log, tmp_path / "model.pt", settings=settings, epochs=1).path
    (row,) = edgessm.compare([model], log, workers=1, **QUICK).rows
    assert "log_likelihood" in row.figures


def test_only_an_import_that_was_trained_for_the_likelihood_gets_one(tmp_path):
    events = simulate(Signature(ids=Ids(name="type", count=3), timing=Timing()), 60)
    write_events(events, log := tmp_path / "log.csv")
    with pytest.warns(DataWarning, match="unit of time") as warned:
        found = edgessm.compare([GOLDEN / "mhp", GOLDEN / "s2p2"], log, workers=1, **QUICK)
    assert len(warned) == 1  # not once for each model and each split
    released, causal = found.rows
    assert released.not_measured.keys() == {"log_likelihood", "ks"}
    assert "log_likelihood" not in released.figures and "ece" in released.figures
    assert json.loads(released.runs[0].model_dump_json())["assessment"]["figures"]["ks"] is None
    expected = edgessm.evaluate(GOLDEN / "s2p2", events).log_likelihood
    assert causal.figures["log_likelihood"].value == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("task", "spec", "target", "figures", "gap_slices"),
    [
        ("classifier", {"classes": ("0", "1")}, "label", {"accuracy", "cross_entropy", "ece"}, 0),
        ("forecaster", {"targets": 2}, "y", {"rmse", "standardized_rmse"}, 5),
    ],
)
def test_other_tasks_get_the_figures_that_apply(tmp_path, task, spec, target, figures, gap_slices):
    signature = Signature(features=Features(count=2), timing=Timing())
    model, events = save_task(tmp_path / "m.pt", task, signature, **spec), simulate(signature, 60)
    targets = {"label": np.repeat([0, 1, 1], 20), "y": events.columns["x"] * 2}
    columns = events.columns | {target: targets[target]}
    events = replace(events, columns=columns, bounds=np.array([0, 20, 40, 60]))
    found = edgessm.compare([model], Splits(*[events] * 3), **QUICK | {"split": "test"})
    (row,), expected = found.rows, edgessm.evaluate(model, events)
    assert row.runs[0].assessment.figures.keys() == figures and not row.not_measured
    for name in figures - {"ece"}:
        assert row.figures[name].value == pytest.approx(getattr(expected, name), rel=1e-4)
    assert len(row.by_gap) == gap_slices
    edgessm.compare_report(found, tmp_path / "page.html")
    assert "og-likelihood" not in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("changes", "columns", "reason"),
    [
        ({"file_options": FileOptions(time_scale=2)}, None, "multiply times by 1 and 2"),
        ({"ids": None}, None, "predict different things"),
        ({"timing": Timing(typical_gap=60)}, Columns(time_scale=1), "different units of time"),
    ],
)
def test_likelihoods_of_different_things_are_refused(folder, tmp_path, changes, columns, reason):
    usual = LOG.model_copy(update={"timing": Timing(typical_gap=0.9)})
    one = save(tmp_path / "one.pt", signature=usual)
    other = save(tmp_path / "other.pt", signature=usual.model_copy(update=changes))
    with pytest.raises(EdgessmError, match=reason):
        compare(folder, one, other, columns=columns)


def test_different_tasks_and_repeated_seeds_are_refused(folder, bundles, tmp_path):
    tokens = save_task(tmp_path / "tokens.pt", "tokens", Signature(ids=LOG.ids))
    with pytest.raises(EdgessmError, match="their tasks are point-process and tokens"):
        compare(folder, "longer.pt", tokens)
    with pytest.raises(EdgessmError, match="the same model at float32"):
        compare(folder, "longer.pt", bundles[2])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--precisions", "int8,int2"], "--precisions int8,int2"),
        (["--events", "5"], "--events 5"),
        (["--split", "holdout"], "--split holdout"),
        (["-o", "table.xlsx"], "table.csv or table.tex"),
        (["-o", "log.csv"], "would replace the events"),
    ],
)
def test_bad_options_are_refused_before_any_work(folder, monkeypatch, options, reason):
    monkeypatch.chdir(folder)
    with pytest.raises(EdgessmError, match=reason):
        arguments = ["compare", "missing.pt", "--data", "log.csv", *options]
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_names_stay_text_in_every_file(result, tmp_path):
    name = "=1+<b>$x_1$&\\input{y}%\n[z]"
    rows = (result.rows[0].model_copy(update={"name": name}), result.rows[1])
    for suffix in ("html", "csv", "tex"):
        edgessm.compare_report(result.model_copy(update={"rows": rows}), tmp_path / f"t.{suffix}")
    page = (tmp_path / "t.html").read_text()
    assert "=1+&lt;b&gt;$x_1$&amp;" in page and "=1+<b>" not in page
    assert page.count('src="data:image/svg') == 4 and "http" not in page.replace("http-equiv", "")
    assert "Energy: not measured. --meter none leaves it out." in page
    with (tmp_path / "t.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["model"] == f"'{name}"
    escaped = r"=1+\textless{}b\textgreater{}\$x\_1\$\&\textbackslash{}input\{y\}\% {[}z]"
    assert f"\n{escaped} & float32 & 2 & $-$" in (tmp_path / "t.tex").read_text()


def test_training_records_what_tells_seeds_from_other_runs(folder, tmp_path):
    def origin(family="mhp", seed=0, init=None, **settings):
        sizes = {} if init else {"d_model": 8, "n_layers": 1}
        path = tmp_path / f"{seed}-{bool(init)}-{len(settings)}.pt"
        options = {"settings": sizes | settings, "epochs": 1, "seed": seed, "init": init}
        edgessm.train(family, folder / "log.csv", path, **options)
        return saved.origin_of(edgessm.importers.load_model(path).model)

    first, second, faster = origin(), origin(seed=1), origin(learning_rate=0.01)
    assert first.recipe == second.recipe != faster.recipe
    tuned = [origin(seed=5, init=tmp_path / f"{seed}-False-0.pt") for seed in (0, 1)]
    assert tuned[0].recipe == tuned[1].recipe != first.recipe
    assert [x.seeds for x in (first, *tuned)] == [(0,), (0, 5), (1, 5)]
