"""`brittle.load` and `Results.metrics`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from toys import Wrapped, exact_distances, labelled, linear, run

import brittle
from brittle import BrittleError

MODEL = linear()
DATA = labelled(MODEL, 40)


def snapshot():
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in Path().rglob("*")}


def test_a_loaded_run_needs_no_model_or_data_and_nothing_is_written(colours, command):
    command("compare", *colours, "--study", "fgsm")
    shutil.rmtree("images")
    Path("colour.py").unlink()
    before = snapshot()
    loaded = brittle.load("run")
    assert len(loaded.records) == 18 * 6
    assert list(loaded.summary.value) == pytest.approx(list(pd.read_csv("run/summary.csv").value))
    assert loaded.methods.strip() == Path("run/methods.txt").read_text(encoding="utf-8").strip()
    assert all([repr(loaded), loaded._repr_html_(), len(loaded.scorecard), loaded.metrics])
    assert snapshot() == before


def test_a_loaded_run_has_the_results_and_warnings_that_compare_gave(no_remedies):
    models = {"a": MODEL, "masked": Wrapped(MODEL, lambda net, x: net(x.detach()))}
    with pytest.warns(UserWarning, match="gradient") as first:
        made = run(models, DATA, out="run")
    with pytest.warns(UserWarning, match="gradient") as second:
        loaded = brittle.load(Path("run"))
    for table in ("summary", "records", "comparisons", "scorecard"):
        pd.testing.assert_frame_equal(getattr(loaded, table), getattr(made, table))
    assert (loaded.verdict, loaded.metrics) == (made.verdict, made.metrics)
    assert [str(w.message) for w in second] == [str(w.message) for w in first]
    assert {w.filename for w in second} == {__file__}


@pytest.mark.parametrize("folder", ["absent", "empty", "file"])
def test_what_is_no_run_folder_is_refused_and_left_alone(folder):
    Path("empty").mkdir()
    Path("file").touch()
    before = snapshot()
    with pytest.raises(BrittleError, match=f"^{folder} is not a run folder"):
        brittle.load(folder)
    assert snapshot() == before


def test_a_folder_of_runs_names_them_and_an_unfinished_run_is_refused():
    run(MODEL, DATA, out="runs/a")
    with pytest.raises(BrittleError, match=r"inside it: runs.a\."):
        brittle.load("runs")
    next(Path("runs/a/records").glob("pgd*")).unlink()
    with pytest.raises(BrittleError, match="runs/a is unfinished"):
        brittle.load("runs/a")


def test_the_metrics_are_a_linear_models_exact_accuracies():
    images, labels = DATA[0], torch.cat([1 - DATA[1][:4], DATA[1][4:]])
    models, expected = {"a": MODEL, "b": linear(seed=1)}, {}
    for name, model in models.items():
        linf, l2 = (exact_distances(model, images, labels, norm) for norm in ("linf", "l2"))
        expected |= {
            f"{name}/clean/accuracy": np.mean(linf > 0),
            f"{name}/worst_case/linf/0.5_255/accuracy": np.mean(linf > 0.5 / 255),
            f"{name}/worst_case/linf/1_255/accuracy": np.mean(linf > 1 / 255),
            f"{name}/worst_case/l2/0.06/accuracy": np.mean(l2 > 0.06),
            f"{name}/union/accuracy": np.mean((linf > 1 / 255) & (l2 > 0.06)),
        }
    eps = {"linf": "0.5/255,1/255", "l2": 0.06}
    metrics = run(models, (images, labels), norm="linf,l2", eps=eps, allow_chance=True).metrics
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert metrics.keys() - expected.keys() == {"a/clean/ece", "b/clean/ece"}
    assert {type(number) for number in metrics.values()} == {float}


def test_the_metrics_have_distances_hit_rates_and_means_over_conditions():
    exact = exact_distances(MODEL, *DATA, "l2")
    settings = {"corruptions.names": "contrast,shot_noise", "corruptions.severities": "1,5"}
    results = run({"m": MODEL}, DATA, "ddn,corruptions", norm="l2", settings=settings)
    metrics, corrupted = results.metrics, results.records.query("study == 'corruptions'")
    assert metrics["m/worst_case/l2/median_distance"] == pytest.approx(np.median(exact), rel=0.02)
    assert metrics["m/corruptions/mean_accuracy"] == pytest.approx(corrupted.correct.mean())
    aimed = run({"m": MODEL}, DATA, norm="l2", eps=0.06, target="random").metrics
    assert aimed["m/worst_case/l2/0.06/hit_rate"] == pytest.approx(np.mean(exact < 0.06))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_without_labels_no_metric_is_called_accuracy():
    kept = np.mean(exact_distances(MODEL, *DATA, "linf") > 0.005)
    metrics = run({"m": MODEL}, DATA[0], eps=0.005).metrics
    assert metrics == pytest.approx({"m/worst_case/linf/0.005/agreement": kept})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_figure_that_is_unknown_is_left_out():
    attacks = {"mine": lambda model, images, labels, eps: images + 0.1}
    metrics = run({"m": MODEL}, DATA, "mine", attacks=attacks, eps=0.005).metrics
    assert metrics.keys() == {"m/clean/accuracy", "m/clean/ece"}
