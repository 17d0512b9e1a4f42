"""The strong study raises its own effort while accuracy is still falling."""

import json
from pathlib import Path

import pandas as pd
import pytest
from toys import labelled, rowwise, rugged, run, value

from brittle.attacks import strong
from brittle.studies.strong import StrongMeasurement

DATA = labelled(rugged(), 100)


@pytest.fixture(autouse=True)
def _hasty(few_rounds, monkeypatch):
    """Rounds that underrate what is left to gain, so that an effort of 1 is too little."""

    def hasty(plan):
        return plan._replace(share=0.12 * plan.share, factor=0.12 * plan.factor)

    monkeypatch.setattr(strong, "FIRST", hasty(strong.FIRST))
    monkeypatch.setattr(strong, "LATER", [hasty(plan) for plan in strong.LATER])


def search(models=None, effort=None, **given):
    settings = {"strong.effort": effort} if effort else {}
    return run(models or {"m": rugged()}, DATA, "strong", eps=0.008, settings=settings, **given)


def efforts(results):
    return results.records.query("study == 'strong'").groupby("model").effort.agg(set).to_dict()


def test_it_goes_on_to_the_records_of_a_run_that_began_at_that_effort(command):
    raised = search(out="raised", batch_size=7)
    (effort,) = efforts(raised)["m"]
    assert effort > 1 and not raised.notes
    assert f"On m, the effort rose to {effort:g}" in raised.methods
    pd.testing.assert_frame_equal(raised.records, search(effort=effort, out="set").records)
    assert command("check", "raised", "--against", "set")[0] == 0


def test_an_effort_that_the_user_set_is_kept():
    with pytest.warns(UserWarning, match=r"still falling.*--set strong\.effort=4 "):
        assert efforts(search(effort=1)) == {"m": {1}}


def test_it_stops_at_the_most_effort(monkeypatch):
    monkeypatch.setattr("brittle.runner.effort.MOST_EFFORT", 1.25)
    with pytest.warns(UserWarning, match=r"still falling.*--set strong\.effort=5 "):
        assert efforts(search()) == {"m": {1.25}}


def test_a_smooth_model_keeps_its_effort_and_is_compared_all_the_same():
    search({"smooth": rowwise()}, out="run")
    results = search(out="run")
    assert efforts(results)["smooth"] == {1} and min(efforts(results)["m"]) > 1
    assert not results.notes
    assert "worst_case" in set(results.comparisons.study)


def test_an_interrupted_rise_resumes_and_more_images_get_the_effort_reached(monkeypatch):
    load = StrongMeasurement.load

    def interrupted(self, context, task):
        if task.description.effort > 1:
            raise KeyboardInterrupt
        return load(self, context, task)

    monkeypatch.setattr(StrongMeasurement, "load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        search(out="run", limit=95)
    monkeypatch.setattr(StrongMeasurement, "load", load)
    stored = json.loads(Path("run/run.json").read_text())["measurements"]["strong-linf"]
    assert stored["raised_efforts"] == {"m": 2}
    resumed, direct = search(out="run"), search()
    pd.testing.assert_frame_equal(resumed.records, direct.records)
    assert value(resumed, "strong", "accuracy") == value(direct, "strong", "accuracy")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_command_on_fewer_images_leaves_none_behind():
    search(effort=1, out="run")
    assert efforts(search(out="run", limit=50)) == {"m": {1}}


def test_a_run_in_blocks_takes_its_raised_effort_to_every_image():
    results = search(time="10h")
    (effort,) = efforts(results)["m"]
    assert effort > 1 and not results.notes
    pd.testing.assert_frame_equal(results.records, search(effort=effort).records)
