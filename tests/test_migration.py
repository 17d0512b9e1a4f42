"""Folders that the releases wrote open whole, and go on or are superseded without a loss."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import released
from released import FIXTURES, LIMIT, REVISED
from toys import slow_but

from brittle import BrittleError
from brittle.analysis.analyse import analyse
from brittle.config.settings import gather_settings
from brittle.runner.estimate import estimate
from brittle.store.examples import stored_examples
from brittle.store.files import DiskFiles
from brittle.store.run import RECORDS, RunStore
from brittle.store.superseding import supersede

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FOLDERS = ["first", "second", "both"]
KEYS = ["study", "model", "source", "norm", "eps", "image"]
VALUES = [*KEYS, "label", "prediction", "correct", "distance", "queries", "status", "attack"]


@pytest.fixture(autouse=True)
def _unpacked(_own_folder, no_report):
    shutil.unpack_archive(FIXTURES / "released.zip")


def snapshot(folder):
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def store(folder):
    return RunStore(DiskFiles(Path(folder)), folder)


def values(records, studies=None):
    """The records in one order, and with quick PGD under today's name."""
    records = records.replace({"study": {"pgd": "pgd_quick"}, "attack": {"pgd": "pgd_quick"}})
    records = records[records.study.isin(studies)] if studies else records
    return records[VALUES].sort_values(KEYS, ignore_index=True)


def on_disk(folder):
    return pd.read_parquet(Path(folder, "records"))


def exported(folder, records):
    named = records[records.file != ""].sort_values(KEYS)
    return [Path(folder, file).read_bytes() for file in named.file]


def add_nothing(folder):
    """A command that writes to the folder, and has no work to do."""
    return released.compare(folder, "clean")


@pytest.mark.slow
@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_opens_with_every_record_and_reading_changes_none(folder, command):
    before, old, summary = snapshot(folder), on_disk(folder), pd.read_csv(f"{folder}/summary.csv")
    records = analyse(store(folder)).records.whole()
    assert list(records.columns) == RECORDS.names
    assert "pgd" not in {*records.study, *records.attack}
    assert values(records).equals(values(old))
    assert exported(folder, records) == exported(folder, old)

    rule = ["--min-accuracy", 0, "--study", "clean", "--allow", "unlabelled"]
    assert command("check", folder, *rule)[0] == 0
    with pytest.raises(BrittleError, match=r"pass --set ddn\.steps=10"):
        released.revised(folder, limit=12, settings={"ddn.steps": 5})
    given = {"data": released.scattered(12, 3, 4, 4), "studies": "quick,ddn", "export": "exact"}
    settings = gather_settings({"a": released.Net()}, overrides=released.SHORT, **given)
    estimate(settings, Path(folder), progress=False)
    assert snapshot(folder) == before

    assert command("report", folder)[0] == 0
    kept = [name for name in before if name.startswith(("run.", "records", "examples", "adv"))]
    assert all(Path(folder, name).read_bytes() == before[name] for name in kept)
    old_rows, rows = (
        table.replace("pgd", "pgd_quick").query("metric == 'accuracy'").reset_index(drop=True)
        for table in (summary, pd.read_csv(f"{folder}/summary.csv"))
    )
    pd.testing.assert_frame_equal(
        rows.query("study != 'union'"), old_rows.query("study != 'union'")
    )


@pytest.mark.parametrize("folder", slow_but(FOLDERS, "first", "second"))
def test_the_first_write_saves_format_2(folder):
    old = on_disk(folder)
    files, examples = exported(folder, old), stored_examples(store(folder))
    add_nothing(folder)
    assert json.loads(Path(folder, "run.json").read_text())["format_version"] == 2
    assert not [name for name in snapshot(folder) if "pgd-" in name]
    for file in Path(folder, "records").iterdir():
        assert list(pd.read_parquet(file).columns) == RECORDS.names
    records = on_disk(folder)
    assert "pgd" not in {*records.study, *records.attack}
    assert values(records).equals(values(old))
    assert exported(folder, records) == files
    for name, example in stored_examples(store(folder)).items():
        assert np.array_equal(example.adversarial, examples.pop(name).adversarial)
        assert np.array_equal(example.adversarial, np.load(Path(folder, example.record.file)))
        assert f"-{example.record.study}-" in name
    assert not examples


def test_strongs_effort_and_rounds_get_their_own_columns():
    old = on_disk("second").query("study == 'strong'")
    summary = pd.read_csv("second/summary.csv").query("metric.str.endswith('by_effort')")
    results = released.default("second")
    new = on_disk("second").query("study == 'strong'")
    assert "pgd" in set(old.attack) and old.trace_queries.notna().any()
    assert set(new.effort) == {0.1234567} and set(new.condition) == {""}
    assert new.trace_queries.isna().all() and new.trace_distances.isna().all()
    for now, then in (("round_passes", "trace_queries"), ("round_efforts", "trace_distances")):
        assert list(map(list, new[now].dropna())) == list(map(list, old[then].dropna()))
    by_effort = results.summary.query("metric.str.endswith('by_effort')")
    assert list(by_effort.value) == pytest.approx(list(summary.value))


def killed_at(step, monkeypatch, work):
    """Do the work up to its `step`th change to a file. Say whether it got that far."""
    changes = itertools.count(1)

    def stopping(change):
        def stop_or_change(files, *arguments):
            if next(changes) == step:
                raise KeyboardInterrupt
            change(files, *arguments)

        return stop_or_change

    with monkeypatch.context() as patch:
        for name in ("write", "move", "remove"):
            patch.setattr(DiskFiles, name, stopping(getattr(DiskFiles, name)))
        try:
            work()
        except KeyboardInterrupt:
            return True
    return False


@pytest.mark.slow
def test_a_kill_at_any_point_of_the_migration_loses_nothing(monkeypatch):
    def save(folder):
        store(folder).save_manifest(store(folder).manifest())

    old = on_disk("second")
    files = exported("second", old)
    save(shutil.copytree("second", "whole"))
    for step in itertools.count(1):
        folder = shutil.copytree("second", f"run{step}")
        if not killed_at(step, monkeypatch, lambda: save(folder)):  # noqa: B023
            break
        # An earlier release must refuse a folder that is partly converted.
        assert json.loads(Path(folder, "run.json").read_text())["format_version"] == min(step, 2)
        records = store(folder).records().to_pandas()
        assert values(records).equals(values(old))
        assert exported(folder, records) == files
        save(folder)
        assert snapshot(folder) == snapshot("whole")
    assert step > 30


def assert_only_strong_starts_afresh(folder, old, new):
    aside = [values(on_disk(each)) for each in Path(folder).glob("superseded/*")]
    assert all(set(table.study) == {"strong"} for table in aside)
    kept = old[old.study != "strong"] if aside else old
    assert len(new.merge(kept)) == len(kept) < len(new)
    assert sum(len(table.merge(old)) for table in aside) == len(old) - len(kept)


@pytest.mark.parametrize(
    ("folder", "command"),
    [
        ("first", released.quick),
        ("second", released.default),
        pytest.param("second", released.revised, marks=pytest.mark.slow),
        pytest.param("both", released.default, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Strong, L∞ was begun at revision")
def test_a_study_of_todays_revision_goes_on(folder, command):
    old = values(on_disk(folder))
    new = values(command(folder, limit=12).records)
    assert_only_strong_starts_afresh(folder, old, new)
    if folder != "both":  # which has more radii
        fresh = values(command("fresh", limit=12).records)
        fresh = fresh[fresh.study != "strong"]  # which there goes on from quick PGD's points
        assert list(fresh[KEYS].merge(new).correct) == list(fresh.correct)


@pytest.mark.parametrize("folder", ["first", "both"])
def test_an_older_study_with_nothing_to_add_is_left_as_it_is(folder):
    old = values(on_disk(folder), REVISED)
    results = released.revised(folder, settings={"hopskipjump.norm": "l2"})
    assert values(results.records, REVISED).equals(old)
    assert not Path(folder, "superseded").exists()
    entries = store(folder).manifest().measurements.values()
    assert {entry.revision for entry in entries if entry.study in REVISED} == {1}


@pytest.mark.parametrize("folder", slow_but(["first", "both"], "first"))
def test_adding_to_an_older_study_sets_it_aside_and_runs_it_afresh(folder):
    before, old = snapshot(folder), on_disk(folder)
    with pytest.warns(UserWarning, match="DDN, L2 was begun at revision 1.*superseded/"):
        results = released.revised(folder, limit=12)
    assert "DDN, L2 was begun at revision 1" in str(results.notes)
    fresh = released.revised("fresh", limit=12).records
    # HopSkipJump's default norm has changed, so the command adds nothing to its old study.
    is_old_hop = (results.records.study == "hopskipjump") & (results.records.norm == "l2")
    assert values(results.records[is_old_hop]).equals(values(old, ["hopskipjump"]))
    assert values(results.records[~is_old_hop], REVISED).equals(values(fresh, REVISED))

    for key in ("ddn-l2", "fmn-linf", "square-linf", "boundary-l2"):
        aside, study = f"{folder}/superseded/{key}-revision-1", key.partition("-")[0]
        assert values(on_disk(aside)).equals(values(old, [study]))
        its = {name: content for name, content in before.items() if key in name}
        its = {name: its[name] for name in its if name.startswith(("adversarial", "examples"))}
        assert its and its.items() <= snapshot(aside).items()
        now, anew = ([n for n in snapshot(f) if key in n] for f in (folder, "fresh"))
        assert {n for n in now if not n.startswith("superseded")} == set(anew)


def test_a_model_that_the_command_leaves_out_is_unfinished_after_superseding():
    results = released.compare("first", "ddn", limit=12)
    assert set(results.records.query("study == 'ddn'").model) == {"a"}
    assert "b: DDN, L2 is unfinished" in str(results.notes)
    assert set(on_disk("first/superseded/ddn-l2-revision-1").model) == {"a", "b"}


def test_nothing_in_superseded_is_overwritten():
    shutil.copytree("first", "copy")
    released.compare("copy", "ddn", limit=12)
    shutil.copytree("copy/superseded", "first/superseded")
    (file := min(Path("first/superseded").rglob("*.npy"))).write_text("mine")
    released.compare("first", "ddn", limit=12)
    assert file.read_text() == "mine"
    assert snapshot("first/superseded/ddn-l2-revision-1-2") == snapshot(
        "copy/superseded/ddn-l2-revision-1"
    )


def test_a_kill_while_a_study_is_set_aside_loses_nothing(monkeypatch):
    def set_aside(folder):
        supersede(store(folder), store(folder).manifest().measurements["ddn-l2"])

    add_nothing("first")
    set_aside(shutil.copytree("first", "whole"))
    for step in itertools.count(1):
        folder = shutil.copytree("first", f"run{step}")
        if not killed_at(step, monkeypatch, lambda: set_aside(folder)):  # noqa: B023
            break
        set_aside(folder)
        assert snapshot(folder) == snapshot("whole")
    assert step > 20


@pytest.mark.slow
def test_the_same_command_goes_on_after_a_kill_among_the_moves(monkeypatch):
    add_nothing("first")
    whole = released.compare(shutil.copytree("first", "whole"), "ddn", limit=12).records
    assert killed_at(3, monkeypatch, lambda: released.compare("first", "ddn", limit=12))
    assert values(released.compare("first", "ddn", limit=12).records).equals(values(whole))
    assert snapshot("first/superseded") == snapshot("whole/superseded")


@pytest.mark.parametrize(
    ("study", "attack", "folder", "revision"),
    [
        ("strong", "strong.Strong", "searches/strong-linf", 1),
        ("transfer", "ifgsm.IFGSM", "perturbations/transfer", 1),
    ],
)
def test_histories_and_perturbations_go_with_their_study(
    study, attack, folder, revision, monkeypatch
):
    before = snapshot(f"second/{folder}")
    monkeypatch.setattr(f"brittle.attacks.{attack}.revision", 99)
    # As in the old folder, quick PGD has left no points for the first images.
    released.quick("fresh", settings={"fgsm.eps": 0.001})
    results, fresh = (released.default(out, limit=12).records for out in ("second", "fresh"))
    aside = f"second/superseded/{study}-linf-revision-{revision}/{folder}"
    assert before and snapshot(aside) == before
    assert values(results, [study]).equals(values(fresh, [study]))


@pytest.mark.parametrize("folder", slow_but(["first", "second"], "second"))
def test_an_own_attack_with_another_digest_runs_again(folder, monkeypatch):
    """Its code may have changed in a part that the release's digest didn't cover."""
    old = values(on_disk(folder), ["darken"])
    assert not old.correct.all()
    monkeypatch.setattr(released.Darken, "step", staticmethod(lambda eps: 0 * eps))
    with pytest.warns(UserWarning, match="darken, L∞ was begun with code that may have changed"):
        results = released.own(folder)
    assert values(results.records, ["darken"]).correct.all()
    assert values(on_disk(f"{folder}/superseded/darken-linf-revision-1")).equals(old)

    monkeypatch.setattr(released.Darken, "__call__", lambda self, model, x, y, eps: x)
    with pytest.raises(BrittleError, match="give your attack another name"):
        released.own(folder)


@pytest.mark.parametrize("folder", slow_but(["first", "second"], "second"))
def test_an_own_attack_with_the_same_digest_goes_on(folder, monkeypatch):
    code = store(folder).manifest().measurements["brighten-linf"].settings["code"]
    monkeypatch.setattr("brittle.studies.plan.code_fingerprint", lambda _: code)
    results = released.own(folder, attacks={"brighten": released.brighten}, limit=12)
    assert values(results.records, ["brighten"]).image.nunique() == 12
    assert not Path(folder, "superseded").exists()


def test_boundary_at_revision_2_is_the_original_walk():
    """No release wrote that revision, so this edits a released run.json."""
    manifest = json.loads(Path("first/run.json").read_text())
    manifest["measurements"]["boundary-l2"]["settings"]["revision"] = 2
    Path("first/run.json").write_text(json.dumps(manifest))
    with pytest.raises(BrittleError, match=r"pass --set boundary\.original=true"):
        released.compare("first", "boundary", limit=12)
    released.compare("first", "boundary", limit=12, settings={"boundary.original": True})
    assert not Path("first/superseded").exists()


def test_the_first_releases_deep_images_stay_at_16_bits():
    grown = released.pngs("first-pngs", limit=12).records
    assert values(grown).correct.equals(
        values(released.pngs("fresh", limit=12, bit_depth=16).records).correct
    )
    with pytest.raises(BrittleError, match="the bit depth 16, not 12"):
        released.pngs("first-pngs", bit_depth=12)


def test_the_first_releases_12_bit_tiffs_take_no_more_work():
    assert len(analyse(store("first-tiffs")).records.whole()) == LIMIT
    with pytest.raises(BrittleError, match="read its 12-bit files as 16-bit"):
        released.tiffs("first-tiffs", limit=12)


def test_a_damaged_file_of_an_old_folder_is_named_as_it_is_on_the_disk():
    (file,) = Path("first/records").glob("pgd-*")
    file.write_bytes(b"cut")
    with pytest.raises(BrittleError, match=f"{file.name} in first is damaged"):
        released.quick("first")
    file.unlink()
    assert len(values(released.quick("first").records, ["pgd_quick"])) == 2 * LIMIT


def test_a_folder_of_format_2_opens_and_goes_on():
    shutil.unpack_archive(FIXTURES / "format-2.zip")
    old = values(on_disk("run"))
    assert values(analyse(store("run")).records.whole()).equals(old)
    with pytest.warns(UserWarning, match="Strong, L∞ was begun at revision 1"):
        new = values(released.default("run", limit=12).records)
    assert_only_strong_starts_afresh("run", old, new)
