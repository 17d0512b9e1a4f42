"""Resuming, extending and protecting a run folder."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from toys import (
    COLOUR_MODEL,
    Wrapped,
    colour_folders,
    colour_model,
    labelled,
    linear,
    run,
)

import brittle
from brittle import BrittleError
from brittle.data import open_source
from brittle.runner.progress import Display
from brittle.store.files import locked
from brittle.studies.task import Task

DATA = labelled(linear(), 30)


def snapshot(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def worked(monkeypatch):
    """The (model, study, image) of all work that reaches the engine."""
    seen, image = [], Task.image

    def noted(task, sample):
        seen.append((task.model, task.description.study, sample.item.id))
        return image(task, sample)

    monkeypatch.setattr(Task, "image", noted)
    return seen


@pytest.mark.figures
def test_the_folder_has_the_documented_files():
    results = run({"a": linear(), "b": linear()}, DATA, "quick", out="run")
    records = pd.read_parquet("run/records")
    assert len(records) == len(results.records) == 2 * 30 * 11
    assert list(records.columns[:13]) == [
        "study", "model", "source", "condition", "norm", "eps", "image", "label", "prediction",
        "correct", "distance", "queries", "status",
    ]  # fmt: skip
    summary = pd.read_csv("run/summary.csv")
    assert list(summary.columns) == [
        "study", "model", "source", "condition", "norm", "eps", "metric", "value", "low", "high",
        "n",
    ]  # fmt: skip
    assert ((summary.low <= summary.value) & (summary.value <= summary.high)).all()
    assert set(pd.read_csv("run/comparisons.csv").better) == {"cannot tell"}
    for name in (
        "figures/pgd_quick-linf.png",
        "figures/pgd_quick-linf.pdf",
        "tables/fgsm-linf.md",
        "tables/clean.tex",
    ):
        assert Path("run", name).stat().st_size > 100
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 2


def test_without_out_nothing_is_written(tmp_path):
    run(linear(), DATA)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_growing_a_run_does_each_piece_of_work_once(worked, monkeypatch):
    monkeypatch.setattr("brittle.studies.context.SHARD", 16)
    monkeypatch.setattr("brittle.runner.preflight.models.SHARD", 16)
    monkeypatch.setattr("brittle.runner.preflight.models.misreading", lambda *_: "")  # its own work
    monkeypatch.setattr("brittle.runner.preflight.models.TRIAL_IMAGES", 5)
    models = {"a": linear(), "b": linear()}
    run({"a": linear()}, DATA, "fgsm", limit=10, out="run")
    run({"a": linear()}, DATA, "fgsm", limit=20, out="run", batch_size=3)
    run({"b": linear()}, DATA, "pgd", limit=7, out="run", settings={"pgd.quick": True})
    assert sum(model == "b" for model, _, _ in worked) == 14
    run(models, DATA, "quick", out="run")
    grown = run(models, DATA, "quick", out="run")
    assert len(worked) == len(set(worked)) == 2 * 3 * 30
    fresh = run(models, DATA, "quick")
    pd.testing.assert_frame_equal(grown.records, fresh.records)
    pd.testing.assert_frame_equal(grown.summary, fresh.summary)


def test_another_norm_joins_the_run():
    run(linear(), DATA, out="run")
    results = run(linear(), DATA, norm="l2", out="run")
    assert set(results.summary.query("study == 'pgd'").norm) == {"linf", "l2"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"models": {"m": linear(seed=1)}}, "other weights"),
        ({"models": {"m": {"model": linear(), "mean": 0.1, "std": 1}}}, "other weights or options"),
        ({"models": {"m": Wrapped(linear(), lambda f, x: 2 * f(x))}}, "computes otherwise"),
        ({"data": (DATA[0].flip(2), DATA[1])}, "on other data"),
        ({"data": (DATA[0], 1 - DATA[1])}, "on other data"),
        ({"data": (DATA[0][:9], DATA[1][:9])}, "on other data"),
        ({"settings": {"pgd.steps": 5}}, "pgd.steps 20, not 5.*or pass --set pgd.steps=20"),
        ({"protocol": "paper"}, "protocol default, not paper.*or pass --protocol default"),
        ({"seed": 1}, "seed 0, not 1.*or pass --seed 0"),
        ({"size": 16}, "images of shape"),
        ({"crop": 0.5}, "crop"),
    ],
)
@pytest.mark.usefixtures("no_report")
def test_stale_records_are_neither_reused_nor_overwritten(change, message):
    arguments = {"models": {"m": linear()}, "data": DATA, "out": "run"}
    run(**arguments)
    before = snapshot()
    with pytest.raises(BrittleError, match=message):
        run(**arguments | change)
    assert snapshot() == before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_a_stopped_run_loses_only_the_work_in_flight(stop, colours, command, worked):
    slow = "import time\n        time.sleep(0.02 * pixels.requires_grad)\n        return 20"
    Path("colour.py").write_text(COLOUR_MODEL.replace("return 20", slow))
    arguments = ["compare", *colours, "--study", "pgd", "--batch-size", "2"]
    process = subprocess.Popen(
        [sys.executable, "-m", "brittle", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not list(Path("run").glob("records/pgd*")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    process.send_signal(getattr(signal, stop))
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if stop == "SIGINT" else -9)
    saved = set(pd.read_parquet("run/records").query("study == 'pgd'").image)
    assert 0 < len(saved) < 18
    assert "is unfinished" in command("report", "run")[1]

    Path("colour.py").write_text(COLOUR_MODEL)
    assert command(*arguments)[0] == 0
    assert len(worked) == 18 - len(saved)
    assert command(*arguments, "--out", "whole")[0] == 0
    assert Path("run/summary.csv").read_text() == Path("whole/summary.csv").read_text()


def test_a_failed_write_damages_nothing(monkeypatch):
    run(linear(), DATA, "fgsm", out="run")
    before = snapshot()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(BrittleError, match="No space left"):
        run(linear(), DATA, "pgd", out="run")
    assert snapshot() == before


def test_a_second_writer_is_refused():
    with locked(Path("run")), pytest.raises(BrittleError, match="Another process"):
        run(linear(), DATA, out="run")


def test_somebody_elses_files_are_not_overwritten():
    Path("mine").mkdir()
    Path("mine/report.html").write_text("my thesis")
    with pytest.raises(BrittleError, match="would overwrite"):
        run(linear(), DATA, out="mine")
    assert list(snapshot("mine").values()) == [b"my thesis"]


def test_a_damaged_file_is_named_and_deleting_it_mends_the_run():
    whole = run(linear(), DATA, out="run").records
    (file,) = Path("run/records").glob("pgd*")
    file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(BrittleError, match=f"{file.name} in run is damaged"):
        run(linear(), DATA, out="run")
    file.unlink()
    assert run(linear(), DATA, out="run").records.equals(whole)


def test_damaged_class_names_are_mended_by_deleting_them():
    run(linear(), DATA, out="run")
    whole = Path("run/classes.json").read_text()
    Path("run/classes.json").write_text(whole[:9])
    with pytest.raises(BrittleError, match=r"classes\.json in run is damaged.*Delete that file"):
        run(linear(), DATA, out="run")
    Path("run/classes.json").unlink()
    run(linear(), DATA, out="run")
    assert Path("run/classes.json").read_text() == whole


@pytest.mark.parametrize(("key", "revision"), [("pgd-linf", 99), ("clean", 0)])
def test_a_later_revision_and_older_clean_records_are_refused(key, revision):
    run(linear(), DATA, out="run")
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["measurements"][key]["settings"]["revision"] = revision
    Path("run/run.json").write_text(json.dumps(manifest))
    with pytest.raises(BrittleError, match=f"revision {revision}, not .* release that began it"):
        run(linear(), DATA, out="run")


def test_a_newer_format_is_refused():
    Path("run").mkdir()
    Path("run/run.json").write_text('{"format_version": 99}')
    with pytest.raises(BrittleError, match="newer Brittle"):
        run(linear(), DATA, out="run")


@pytest.mark.filterwarnings("ignore:m:")
@pytest.mark.parametrize(
    "edit",
    [
        lambda inner, images: inner(images).detach(),  # the same logits, another gradient
        lambda inner, images: inner(images).index_fill(1, torch.tensor(11), -torch.inf),
    ],
)
@pytest.mark.usefixtures("no_remedies")
def test_an_edit_to_the_models_code_is_noticed(edit):
    data = labelled(linear(12))
    run({"m": linear(12)}, data, out="run")
    with pytest.raises(BrittleError, match="computes otherwise"):
        run({"m": Wrapped(linear(12), edit)}, data, out="run")


def test_records_without_their_image_list_are_not_trusted():
    run(linear(), DATA, out="run")
    Path("run/images.parquet").unlink()
    with pytest.raises(BrittleError, match=r"images\.parquet is gone"):
        run(linear(), DATA, out="run")


def test_new_images_that_would_change_the_label_mapping_are_refused(tmp_path):
    model = {"m": {"model": colour_model(), "classes": ["1", "2", "3"], "size": 8}}
    run(model, colour_folders(tmp_path / "set", names=("1", "2")), "clean", out="run")
    with pytest.raises(BrittleError, match="went to other outputs"):
        run(model, colour_folders(tmp_path / "set", names=("0",)), "clean", out="run")


def test_a_skipped_image_stays_counted_and_doesnt_stretch_the_limit(tmp_path):
    root = colour_folders(tmp_path / "set", names=("0", "1", "2"))
    (root / open_source(root).shuffled(0)[3].id).write_bytes(b"")
    arguments = {"studies": "clean", "size": 8, "skip_unreadable": True, "out": root / "run"}
    run({"a": colour_model()}, root, **arguments)
    assert (run({"b": colour_model()}, root, limit=5, **arguments).records.model == "b").sum() == 4
    assert "1 in all" in str(run({"b": colour_model()}, root, limit=2, **arguments).notes)


def test_new_files_dont_stretch_the_limit(tmp_path):
    def images(limit):
        given = {"size": 8, "limit": limit, "out": "run"}
        return list(run(colour_model(), tmp_path / "set", "clean", **given).records.image)

    colour_folders(tmp_path / "set", 6, ("0", "1", "2"))
    first = images(9)
    colour_folders(tmp_path / "set", 20, ("0", "1", "2"))
    assert images(9) == first
    more = images(15)
    assert (len(more), more[:9]) == (15, first)
    assert len(images(None)) == 60


def test_deepfool_on_1000_classes_stopped_halfway_ends_with_the_same_records(monkeypatch, capsys):
    given = {"models": linear(1000), "data": labelled(linear(1000), 12), "studies": "deepfool"}
    advance, finished = Display.advance, []

    def stopping(display, title, count, seconds):
        advance(display, title, count, seconds)
        finished.append(count)
        if sum(finished) >= 6:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Display, "advance", stopping)
        with pytest.raises(KeyboardInterrupt):
            brittle.compare(**given, batch_size=2, out="run")
    assert "0/12 images, about" in capsys.readouterr().err
    assert 12 + 6 <= len(pd.read_parquet("run/records")) < 24
    pd.testing.assert_frame_equal(run(**given, out="run").records, run(**given).records, rtol=1e-3)


def test_a_model_that_lacks_an_added_radius_is_unfinished_until_it_has_it():
    models = {"a": linear(), "b": linear()}
    run(models, DATA, eps=0.01, out="run")
    with pytest.warns(UserWarning, match="b: PGD, L∞ is unfinished.*with all the models"):
        part = run({"a": linear()}, DATA, eps=0.002, out="run")
    assert set(part.summary.query("study == 'pgd'").model) == {"a"}
    whole = run(models, DATA, eps=0.01, out="run")
    pd.testing.assert_frame_equal(whole.summary, run(models, DATA, eps=[0.002, 0.01]).summary)


def test_added_radii_leave_each_exported_file_to_its_own_record():
    for eps in (0.01, 0.002, 0.02):
        broken = run(linear(), DATA, "fgsm,pgd", eps=eps, out="run", export=True).records
    for row in broken.query("file != ''").itertuples():
        change = np.load(f"run/{row.file}") - DATA[0][int(row.image)].numpy()
        assert np.abs(change).max() == pytest.approx(row.distance)
    assert broken.query("file != ''").eps.nunique() == 3


@pytest.mark.parametrize(
    "order", [("quick", "pgd"), pytest.param(("pgd", "quick"), marks=pytest.mark.slow)]
)
def test_full_and_quick_pgd_share_a_folder_in_either_order(order, worked):
    given = {"models": {"m": linear()}, "data": DATA, "eps": [0.002, 0.01], "export": True}
    for study in (*order, *order):
        both = run(**given, studies=study, out="run").records
    assert len(worked) == 4 * 30
    for study, name in (("pgd", "pgd"), ("quick", "pgd_quick")):
        alone = run(**given, studies=study, out=study).records.query("study == @name")
        shared = both[both.study == name]
        pd.testing.assert_frame_equal(*(r.reset_index(drop=True) for r in (shared, alone)))
        for ours, theirs in zip(shared.file, alone.file, strict=True):
            assert not theirs or Path("run", ours).read_bytes() == Path(study, theirs).read_bytes()
    assert set(pd.read_parquet("run/records").attack) == {"", "fgsm", "pgd", "pgd_quick"}
    assert "Quick PGD" in Path("run/report.html").read_text(encoding="utf-8")
    with pytest.raises(BrittleError, match=r"or pass --set pgd\.steps=20"):
        run(**given, studies="quick", settings={"pgd.steps": 5}, out="run")


@pytest.mark.parametrize("how", [{"studies": "pgd_quick"}, {"settings": {"pgd_quick.steps": 5}}])
def test_the_name_of_quick_pgds_records_is_told_from_its_settings(how):
    with pytest.raises(BrittleError, match=r"--study quick.*--set pgd\.steps"):
        run(linear(), DATA, **how)


def test_the_image_list_keeps_further_columns_as_it_grows():
    run(linear(), DATA, "clean", limit=5, out="run")
    pd.read_parquet("run/images.parquet").assign(camera="old").to_parquet("run/images.parquet")
    run(linear(), DATA, "clean", limit=8, out="run")
    cameras = pd.read_parquet("run/images.parquet").camera
    assert list(cameras.fillna("")) == ["old"] * 5 + [""] * 3


def test_a_resumed_run_with_other_settings_is_refused_before_any_model_loads(monkeypatch):
    run(linear(), DATA, "fourier", out="run")
    monkeypatch.delattr("brittle.runner.cache.load_model")
    with pytest.raises(BrittleError, match=r"pass --set fourier\.grid=9"):
        run(linear(), DATA, "fourier", settings={"fourier.grid": 3}, out="run")
