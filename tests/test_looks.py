"""--until-decided, and the level of every interval and test in a run that has had looks."""

import json
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.proportion import proportion_confint
from toys import labelled, linear, margins, reads_channel, run, run_unanalysed, run_unreported

import brittle
from brittle.analysis.comparisons import paired_test
from brittle.analysis.looks import share_of_look
from brittle.analysis.score_intervals import p_within
from brittle.core.errors import BrittleError

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("no_remedies", "short_probe"),
]

LEVEL = 0.005  # of each of the first eight looks
MODELS = {name: {"model": reads_channel(i), "layout": "rgb"} for i, name in enumerate("abc")}
TWO = {name: MODELS[name] for name in "ab"}
FGSM = {"studies": "fgsm", "eps": 0.05}


def breaking(count, *every):
    """Images of which FGSM breaks every so many, for each model. With 0 it breaks none."""
    return margins(*([0.01 if n and i % n == 1 else 0.1 for i in range(count)] for n in every))


def looks(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())["looks"]["images"]


def test_the_shares_of_any_number_of_looks_stay_under_the_whole():
    assert 0.99 < sum(map(share_of_look, range(1, 1000))) < 1


def test_a_rare_one_sided_gap_is_not_called_alike():
    """With no image that differs, the score test has a closed form."""
    for count in (100, 400):
        z = np.sqrt(count * 0.02 / 0.98)
        assert p_within(np.zeros(count), 0.02) == pytest.approx(2 * stats.norm.sf(z), rel=1e-4)
    called_alike = 0
    for lost in range(13):  # of 640 images, when the true gap is 2 points
        ours = (np.arange(640) >= lost).astype(float)[:, None]
        if paired_test(ours, np.ones_like(ours), 0.02).p_alike < LEVEL:
            called_alike += stats.binom.pmf(lost, 640, 0.02)
    assert 0 < called_alike < LEVEL / 2


def test_it_stops_at_the_first_look_that_has_a_winner_and_every_reader_has_its_level(
    command, monkeypatch
):
    # With no default, an interval or a test that is made outside a look is an error.
    monkeypatch.setattr("brittle.analysis.looks._share", ContextVar("share"))
    for module in ("chance", "misreading"):
        monkeypatch.setattr(f"brittle.runner.preflight.{module}.wilson", lambda *_: (0.9, 1))
    data = breaking(600, 0, 10, 0)
    given = {"shifts": {"far": breaking(30, 0, 0, 0)}, "transforms": {"same": lambda x: x}}
    results = run(TWO, data, until_decided=True, margin=0.3, out="run", **FGSM, **given)
    assert looks() == [40]  # they are within 30 points
    assert "a and b are alike under attack, to within 30 points." in results.verdict

    results = run(TWO, data, until_decided=True, out="fine", **FGSM)
    broken = results.records.query("study == 'fgsm' and model == 'b'").correct.eq(False).cumsum()
    count = next(n for n in (40, 80, 160, 320) if 2 * 0.5 ** broken.iloc[n - 1] < LEVEL)
    assert looks("fine") == [n for n in (40, 80, 160, 320) if n <= count] != [40]
    assert results.verdict.startswith("b breaks first. a holds longest.")
    assert f"and {count} images" in results.methods and "level of 0.5%" in results.methods

    loaded, lost = brittle.load("fine"), broken.iloc[-1]
    expected = pytest.approx(proportion_confint(count - lost, count, LEVEL, "wilson"))
    row = loaded.summary.query("study == 'fgsm' and model == 'b' and metric == 'accuracy'").iloc[0]
    assert (row.low, row.high) == expected
    test = loaded.comparisons.query("metric == 'mean_accuracy'").iloc[0]
    assert test.p_adjusted == pytest.approx(10 * 2 * 0.5**lost)
    row = loaded.slices.query("study == 'clean' and metric == 'accuracy'").iloc[0]
    assert row.low == pytest.approx(proportion_confint(row.n, row.n, LEVEL, "wilson")[0])
    assert len(loaded.scorecard) == 2 and repr(loaded) and loaded._repr_html_() and loaded.metrics

    flags = ["--model", "b", "--allow", "weak_attacks", "--json"]
    checks = json.loads(command("check", "fine", "--min-accuracy", 0.5, *flags)[1])["checks"]
    assert (checks[-1]["low"], checks[-1]["high"]) == expected
    run_unreported(TWO, data, out="plain", **FGSM)
    checks = json.loads(command("check", "plain", "--against", "fine", *flags)[1])["checks"]
    squared = stats.norm.isf(LEVEL / 2) ** 2
    assert checks[-1]["low"] == pytest.approx(-squared / (count + squared), rel=1e-4)


def test_the_two_weakest_can_be_alike_and_copies_of_images_decide_nothing():
    images, labels = breaking(400, 0, 2, 2)
    given = {"until_decided": True, "margin": 0.1, **FGSM}
    results = run_unreported(MODELS, (images, labels), **given)
    assert results.verdict.startswith("b and c are alike under attack, to within 10 points, and")
    better = results.comparisons.query("metric == 'mean_accuracy'").better
    assert list(better) == ["a", "a", "alike"]
    assert set(results.summary.query("metric == 'accuracy'").n) == {160}

    copies = images[:8].repeat(20, 1, 1, 1), labels[:8].repeat(20)
    results = run_unreported(MODELS, copies, **given)
    assert results.verdict.startswith("Cannot tell") and "with --until-decided" in results.verdict


def test_a_resume_keeps_its_looks_and_a_plain_command_is_one_more():
    data, given = breaking(300, 0, 0, 0), {"out": "run", **FGSM}
    run_unanalysed(TWO, data, limit=50, **given)
    for _ in range(2):
        run_unanalysed(TWO, data, until_decided=True, limit=120, **given)
        assert looks() == [50, 100, 120]
    run_unanalysed(TWO, data, limit=130, **given)
    run_unanalysed(TWO, data, limit=20, **given)
    assert looks() == [50, 100, 120, 130]
    assert len(json.loads(Path("run/run.json").read_text())["invocations"]) == 5
    with pytest.raises(BrittleError, match="also rests on FGSM"):
        run_unanalysed(TWO, data, "pgd", until_decided=True, out="run")


def test_a_shift_goes_on_after_the_runs_own_images_have_run_out():
    shift = margins([0.1] * 400, [-0.1 if i % 10 == 1 else 0.1 for i in range(400)], [0.1] * 400)
    given = {"shifts": {"far": shift}, "until_decided": True, **FGSM}
    results = run_unreported(TWO, breaking(30, 0, 2, 0), **given)
    counts = results.summary.query("metric == 'accuracy'").groupby("study").n.max()
    assert counts["clean"] == 30 and counts["shifts"] in (80, 160)
    assert "b is least accurate on the test set far" in results.verdict


def test_groups_are_tested_at_the_looks_level():
    data = labelled(linear(), 40)
    models = {f"m{i}": {"model": linear(seed=i), "group": "xy"[i % 2]} for i in range(4)}
    plain, looked = (
        run_unreported(models, data, "fgsm", eps=0.01, allow_chance=True, until_decided=flag).groups
        for flag in (False, True)
    )
    assert list(looked.p_adjusted) == pytest.approx(np.minimum(1, 10 * plain.p_adjusted))
    assert (looked.high - looked.low > plain.high - plain.low)[plain.study != "clean"].all()


@pytest.mark.slow
@pytest.mark.usefixtures("few_rounds")
@pytest.mark.parametrize("held_out", [True, False])
def test_blocks_end_with_the_records_of_one_run(held_out):
    """The default radii leave these models untouched, so larger ones are added."""
    data, studies = breaking(50, 0, 0, 0), "default,universal,transfer"
    # An odd batch, since the two classes' gradients would cancel exactly.
    settings = {"universal.batches": 2, "universal.batch": 5, "universal.held_out": held_out}
    whole, grown = (
        run_unanalysed(TWO, data, studies, settings=settings, until_decided=flag).records
        for flag in (False, True)
    )
    assert whole.query("study == 'strong'").eps.nunique() > 5
    columns = ["study", "model", "source", "eps", "image", "correct"]
    assert sorted(map(str, grown[columns].values)) == sorted(map(str, whole[columns].values))


@pytest.mark.slow
def test_workers_stop_at_the_same_look():
    given = {"data": breaking(600, 0, 10, 0), "until_decided": True, **FGSM}
    alone, shared = (run_unreported(TWO, **given, workers=n, out=f"run{n}") for n in (None, 2))
    assert looks("runNone") == looks("run2") and 40 < looks("run2")[-1] < 600
    assert alone.verdict == shared.verdict


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--until-decided"], "two or more"),
        (["--margin", 0.05], "Give that as well"),
        (["--until-decided", "--margin", 2], "'margin' can't be 2"),
        (["--time", 30], "with its unit"),
        (["--time", "soon"], "with its unit"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(flags, message, colours, command):
    code, _, err = command("compare", *colours, *flags)
    assert (code, message in err, Path("run").exists()) == (1, True, False)
