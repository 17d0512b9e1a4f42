"""`brittle check` with --max-drop, --confident, a settings file, JSON and Markdown."""

import json
import re
import shlex
from pathlib import Path
from shutil import copytree, rmtree

import pytest
import torch
from markdown_it import MarkdownIt
from statsmodels.stats.proportion import proportion_confint
from toys import Wrapped, colour_folders, colour_model, labelled, linear, run_unreported

from brittle.models.classifier import Checkpoint

MODEL = linear()
DATA = labelled(MODEL, 200)
CORRUPTIONS = {"corruptions.names": "contrast,shot_noise", "corruptions.severities": "1,5"}
DROP = ("check", "new", "--against", "old", "--max-drop")


def wrong_on(rows):
    """The model, with its answers swapped on and around these images."""

    def answers(net, images):
        nearest = torch.cdist(images.flatten(1), DATA[0].flatten(1)).argmin(1)
        return net(images) * (1 - 2 * torch.isin(nearest, torch.as_tensor(rows))[:, None])

    return Wrapped(MODEL, answers)


def outcome(command, *arguments):
    code, out, err = command(*arguments, "--json")
    assert code in (0, 3), err
    assert json.loads(out)["passed"] == (code == 0)
    return code, json.loads(out)["checks"]


def failures(checks, *keys):
    return [tuple(check[key] for key in keys) for check in checks if check["result"] == "fail"]


def test_an_unchanged_model_passes_in_every_study(command):
    for out in ("old", "new"):
        run_unreported(
            {out: MODEL}, DATA, "pgd,corruptions", eps=0.002, settings=CORRUPTIONS, out=out
        )
    code, checks = outcome(command, *DROP, 0.03)
    assert code == 0
    assert [(check["study"], check["value"], check["n"]) for check in checks] == [
        (study, 0, 200) for study in ("clean", "worst_case", "corruptions")
    ]
    code, out, _ = command(*DROP, 0.01)
    assert (code, out.count("Too few images to tell: about 390 such images")) == (3, 3)


def test_a_fall_that_few_images_cannot_prove_fails(command):
    few = tuple(part[:40] for part in DATA)
    run_unreported({"m": MODEL}, few, eps=0.002, out="old")
    run_unreported({"m": wrong_on(range(5))}, few, eps=0.002, out="new")
    code, out, _ = command("check", "new", "--against", "old")
    assert (code, "FAIL  m, clean: -12.5 points" in out) == (3, True)
    measured = [command(*DROP, at, "--study", "clean", "--no-confident") for at in (0.12, 0.125)]
    assert [(code, "rests on too little" in out) for code, out, _ in measured] == [
        (3, False),
        (0, True),
    ]
    for allowed, reason in ((0.02, "worse"), (0.1, "too_few_images"), (0.2, "too_few_images")):
        code, checks = outcome(command, *DROP, allowed, "--study", "clean")
        assert failures(checks, "reason", "value") == [(reason, -5 / 40)]
    assert command(*DROP, 0.3, "--study", "clean")[0] == 0


def test_a_pass_on_enough_images_has_no_remark(command):
    run_unreported({"m": MODEL}, DATA, eps=0.002, out="run")
    code, out, _ = command("check", "run", "--against", "run", "--min-accuracy", 0.3)
    assert (code, "too little" in out) == (0, False)


def test_confident_holds_the_lower_end_to_the_threshold(command):
    run_unreported({"m": wrong_on(range(20))}, DATA, "clean", out="run")
    low, _ = proportion_confint(180, 200, method="wilson")
    rule = ("check", "run", "--study", "clean", "--min-accuracy")
    assert command(*rule, low - 1e-6)[0] == 0
    assert command(*rule, low + 1e-6)[0] == 3
    assert command(*rule, low + 1e-6, "--confident")[0] == 3
    code, out, _ = command(*rule, low + 1e-6, "--no-confident")
    assert (code, "This pass rests on too little" in out) == (0, True)


def test_one_class_can_fail_while_the_whole_passes(command):
    ones = DATA[1].nonzero()[:, 0]
    run_unreported({"m": MODEL}, DATA, "clean", out="old")
    run_unreported({"m": wrong_on(ones[:20])}, DATA, "clean", out="new")
    assert command(*DROP, 0.16)[0] == 0
    assert command(*DROP, 0.16, "--class", 0)[0] == 0
    _, checks = outcome(command, *DROP, 0.16, "--class", 1)
    assert failures(checks, "class", "n", "value") == [("1", len(ones), -20 / len(ones))]
    assert failures(outcome(command, *DROP, 0.16, "--class", "cat")[1], "reason") == [("missing",)]


def test_corruptions_are_averaged_for_each_image(command):
    given = {"data": DATA, "studies": "corruptions", "settings": CORRUPTIONS}
    runs = [
        run_unreported({"m": m}, **given, out=o)
        for m, o in ((MODEL, "old"), (wrong_on([0, 1]), "new"))
    ]
    for name, flags in (
        ("/", ["--study", "corruptions"]),
        ("shot", ["--corruption", "shot_noise"]),
    ):
        old, new = (r.records[r.records.condition.str.contains(name)].correct.mean() for r in runs)
        _, checks = outcome(command, *DROP, 0.5, *flags, "--min-accuracy", 0)
        assert old != new
        assert [check["value"] for check in checks] == pytest.approx([new, new - old])
        assert [check["n"] for check in checks] == [200, 200]
    assert command(*DROP, 0.5, "--corruption", "fog")[0] == 3
    run_unreported(
        {"m": MODEL}, DATA, "corruptions", settings={"corruptions.names": "contrast"}, out="other"
    )
    code, out, _ = command("check", "other", "--against", "old", "--max-drop", 0.9)
    assert (code, "met other corruptions" in out) == (3, True)


@pytest.mark.usefixtures("few_rounds")
@pytest.mark.parametrize("skipped", ["pgd", "corruptions", "strong"])
def test_a_run_cannot_pass_by_skipping_a_study(skipped, command):
    few = labelled(MODEL, 20)
    given = {"settings": CORRUPTIONS} if skipped == "corruptions" else {"eps": 0.002}
    kept = ["fgsm"] if skipped == "strong" else ["clean"]
    run_unreported({"m": MODEL}, few, [*kept, skipped], out="old", **given)
    run_unreported({"m": MODEL}, few, kept, out="new", eps=0.002 if skipped == "strong" else None)
    _, checks = outcome(command, *DROP, 0.9, "--allow", "weak_attacks")
    assert failures(checks, "reason") == [("missing",)]
    assert command(*DROP, 0.9, "--study", "clean")[0] == 0


@pytest.mark.parametrize("broken", ["old", "new"])
def test_an_unfinished_run_fails(broken, command):
    for out in ("old", "new"):
        run_unreported({"m": MODEL}, DATA, eps=0.002, out=out)
    next(Path(broken, "records").glob("pgd*")).unlink()
    code, out, _ = command(*DROP, 0.9)
    assert (code, f"FAIL  {broken} is unfinished" in out) == (3, True)
    assert command("check", "new", "--against", "old")[0] == 3
    code, out, _ = command("check", broken, "--min-accuracy", 0)
    assert (code, "unfinished" in out) == (3, True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("masked", ["old", "new"])
@pytest.mark.usefixtures("no_remedies")
def test_masked_gradients_fail_a_rule_on_attacks_only(masked, command):
    for out in ("old", "new"):
        model = Wrapped(MODEL, lambda net, x: net(x.detach())) if out == masked else MODEL
        run_unreported({"m": model}, DATA, eps=0.002, out=out)
    assert failures(outcome(command, *DROP, 0.9)[1], "reason") == [("distrusted",)]
    assert command(*DROP, 0.9, "--allow", "zero_gradient")[0] == 0
    assert command(*DROP, 0.03, "--study", "clean")[0] == 0


def test_a_groups_name_means_all_its_members(command):
    models = {"a": MODEL, "b": wrong_on(range(40)), "c": wrong_on(range(50))}
    groups = {"a": {"group": "seeds"}, "b": {"group": "seeds"}, "c": {}}
    run_unreported(
        {name: {"model": m, **groups[name]} for name, m in models.items()}, DATA, "clean", out="run"
    )
    rule = ("check", "run", "--study", "clean", "--min-accuracy", 0.9, "--model")
    _, checks = outcome(command, *rule, "seeds", "--model", "a")
    assert [(c["model"], c["result"]) for c in checks] == [("a", "pass"), ("b", "fail")]
    assert "Did you mean 'seeds'" in command(*rule, "seed")[2]
    assert command(*rule, "")[0] == 1


def test_a_group_cannot_pass_by_losing_a_member(command):
    models = {"a": MODEL, "b": wrong_on(range(40))}
    seeds = {name: {"model": model, "group": "seeds"} for name, model in models.items()}
    run_unreported(seeds, DATA, "clean", out="old")
    run_unreported({"a": seeds["a"]}, DATA, "clean", out="new")
    assert failures(outcome(command, *DROP, 0.03, "--model", "seeds")[1], "reason") == [
        ("missing",)
    ]
    assert outcome(command, *DROP, 0.03, "--model", "a")[0] == 0
    code, out, _ = command(*DROP, 0.03)
    assert (code, "warn  Only old has b" in out) == (0, True)
    run_unreported(seeds, DATA, "clean", out="new")
    code, checks = outcome(command, *DROP, 0.03, "--model", "seeds")
    assert (code, [(c["model"], c["value"]) for c in checks]) == (0, [("a", 0), ("b", 0)])


def test_copies_of_an_image_do_not_convince(command):
    copies = tuple(torch.cat([part[:40]] * 5) for part in DATA)
    for out in ("old", "new"):
        run_unreported({"m": MODEL}, copies, "clean", out=out)
    assert failures(outcome(command, *DROP, 0.03)[1], "reason", "n") == [("too_few_images", 40)]


def test_every_rule_of_a_file_is_applied(command):
    Path("ci").mkdir()
    run_unreported({"m": MODEL}, DATA, eps=0.002, out="ci/old")
    run_unreported({"m": wrong_on(range(30))}, DATA, eps=0.002, out="new")
    Path("ci/rules.toml").write_text(
        '[[check]]\nstudy = "corruptions"\nmin_accuracy = 0\n'
        '[[check]]\nstudy = "clean"\nmin_accuracy = 0.84\nconfident = false\n'
        '[[check]]\nstudy = "clean"\nmax_drop = 0.02\nagainst = "old"\n'
        '[[check]]\neps = 0.002\nclass = 1\nmodel = "m"\nmin_accuracy = 0.1\nconfident = true\n'
    )

    def results(*flags):
        _, checks = outcome(command, "check", "new", "--config", "ci/rules.toml", *flags)
        return [check["result"] for check in checks]

    assert results() == ["fail", "pass", "fail", "pass"]
    copytree("new", "same")
    assert results("--against", "same", "--confident") == ["fail", "fail", "pass", "pass"]
    assert results("--against", "new") == ["fail", "pass", "warn", "pass", "pass"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("seed = 1", [], "has no rules"),
        ("[[check]]\nmin_accuracy = 0\n[[check]]\nmin_acuracy = 0", [], "number 2"),
        ("[[check]]\nmin_accuracy = true", [], "write a share"),
        ("[[check]]\nmin_accuracy = nan", [], "finite"),
        ("[[check]]\nmax_drop = 0.1", [], "needs --against"),
        ("[[check]]\nmin_accuracy = 0", ["--against", "old"], "reaches no rule"),
        ("[[check]]\nmin_accuracy = 0", ["--max-drop", 0.1], "write max_drop in a [[check]]"),
        (None, ["--against", "old", "--max-drop", 2], "less than 1"),
        (None, ["--min-accuracy", 0, "--study", "clean", "--eps", 0.1], "for the worst case"),
        (None, ["--min-accuracy", 0, "--slice", "camera"], "as COLUMN=VALUE"),
        (None, ["--min-accuracy", 0, "--study", "pgd"], "'worst_case'"),
    ],
)
def test_a_rule_that_would_go_unchecked_is_an_error(text, flags, message, command):
    if text:
        Path("rules.toml").write_text(text)
        flags = [*flags, "--config", "rules.toml"]
    code, _, err = command("check", "run", *flags)
    assert (code, message in err) == (1, True), err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[check]\nmin_accuracy = 0", "double brackets"),
        ("max_drop = 0.1\nRULE", "stands above the first table"),
        ("class = 'cat'\nRULE", "'class' is not a setting"),
        ("RULE[[checks]]\nmin_accuracy = 1", "fell into [checks]"),
        ("RULE[pgd]\nmax_drop = 0.1", "fell into [pgd]"),
        ("RULE[[models.m.check]]\nmin_accuracy = 1", "fell into [models.m.check]"),
        ("RULE[checks.a.b]\nagainst = 'old'", "fell into [checks.a.b]"),
        ("RULE[check.robust]\nmin_accuracy = 1", "fell into [check.robust]"),
    ],
)
def test_a_rule_in_the_wrong_place_fails(text, message, command):
    Path("rules.toml").write_text(text.replace("RULE", "[[check]]\nmin_accuracy = 0\n"))
    _, (check,) = outcome(command, "check", "run", "--config", "rules.toml")
    assert (check["result"], check["reason"]) == ("fail", "misplaced")
    assert message in check["text"]


@pytest.mark.parametrize("name", ["a|b \\| `` <img src=x> **c** [d](e) @f", "猫 `"])
def test_a_name_stays_text_in_markdown_and_json(name, command):
    run_unreported({name: wrong_on(range(40))}, DATA, "fgsm", eps=0.002, out="run")
    rule = ("check", "run", "--min-accuracy", 0.9, "--markdown", "check.md")
    _, checks = outcome(command, *rule, "--study", "clean")
    assert failures(checks, "model") == [(name,)]
    tokens = MarkdownIt("js-default").parse(Path("check.md").read_text(encoding="utf-8"))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert cells[0][0].content.endswith("failed: the model is worse")
    assert len(cells) == 1 + 2 * 6
    assert [(part.type, part.content) for part in cells[8]] == [("code_inline", f"{name}, clean")]
    assert cells[9][0].content.startswith("80.0% (")

    command(*rule, "--study", "corruptions")
    *_, parts = (
        t.children for t in MarkdownIt().parse(Path("check.md").read_text("utf-8")) if t.children
    )
    assert (parts[-1].type, parts[-1].content.startswith(name)) == ("code_inline", True)
    assert "Can't write" in command(*rule[:-1], "absent/check.md")[2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("no_report")
def test_the_manuals_recipe_passes_the_same_model_and_stops_a_worse_one(command, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/ci.md").read_text(encoding="utf-8")
    (settings,) = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    release, change = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    Path("run.toml").write_text(f"size = 8\n{settings}", encoding="utf-8")
    colour_folders(Path("val"), 80, ("cat", "dog", "fox"))

    def job(script, red):
        model = Wrapped(colour_model(), lambda net, x: net(x) + torch.tensor([red, 0, 0]))
        checkpoint = Checkpoint(model, "model", classes=("cat", "dog", "fox"))
        monkeypatch.setattr("brittle.models.hub.from_hub", lambda *_, **__: checkpoint)
        rmtree("runs/today", ignore_errors=True)
        return [command(*shlex.split(line)[1:])[0] for line in script.splitlines()]

    assert job(release, 0) == [0]
    assert job(change, 0) == [0, 0]
    assert "passed" in Path("check.md").read_text(encoding="utf-8")
    assert job(change, -0.4) == [0, 3]
    assert "the model is worse" in Path("check.md").read_text(encoding="utf-8")


def test_rotations_need_no_gradient_attack(command):
    how = {"spatial.rotations": 3, "spatial.shift": 0}
    run_unreported(MODEL, DATA, "spatial", eps=1, settings=how, limit=20, out="run")
    assert command("check", "run", "--min-accuracy", 0.1)[0] == 0
