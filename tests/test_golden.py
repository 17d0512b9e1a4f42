"""Pinned behaviour: each study's records, the seeds, and the default folder's name.

`python tests/test_golden.py` writes the records again, to the last bit. The test itself allows for
another processor's rounding.
"""

import io
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from toys import convnet, labelled, rowwise, run_unanalysed, shortest

from brittle.attacks import ATTACKS
from brittle.core.seeding import image_seed, keyed_seed
from brittle.studies import STUDIES

FOLDER = Path(__file__).parent / "fixtures/golden"
RADII = {"linf": "0.004,0.012,0.04", "l2": "0.05,0.15,0.5", "l1": "0.2,0.6,2", "l0": "1,2"}
RADII |= {"patch": "0.02,0.07", "spatial": "5,20"}
UNLESS_EMPTY = ["target", "hit", "parameters", "expected_accuracy", "selection_score"]
UNLESS_EMPTY += ["effort", "confidence", "proved_radius"]
LISTS = (
    "trace_queries",
    "trace_distances",
    "spectrum",
    "parameters",
    "round_passes",
    "round_efforts",
)
IN_THE_PAPER = "fgsm,pgd,cw,deepfool,bandits,boundary,transfer,universal"
COMMANDS = {
    **{name: {"studies": name} for name in STUDIES if name not in ATTACKS},
    **{
        f"{name}-{norm}": {
            "studies": name,
            "norm": norm,
            "settings": {f"{name}.eps": RADII[norm]},
            "seed": 1,
        }
        for name, attack in ATTACKS.items()
        for norm in attack.radii
    },
    "certify": {"studies": "certify", "norm": "l2", "eps": "0.02,0.05,0.15"},
    "quick": {"studies": "quick", "eps": RADII["linf"], "export": "png"},
    "quick-l2": {"studies": "quick", "norm": "l2", "eps": RADII["l2"], "export": "exact"},
    "strong-last-rounds": {"studies": "strong", "eps": 0.008, "settings": {"strong.effort": 1e9}},
    "strong-smooth-rounds": {"studies": "strong", "eps": 0.008, "settings": {"strong.effort": 1e9}},
    "random-start": {"studies": "pgd", "eps": 0.01, "settings": {"pgd.random_start": True}},
    "square-fixed-schedule": {
        "studies": "square",
        "settings": {"square.eps": RADII["linf"], "square.fixed_schedule": True},
        "seed": 1,
    },
    "boundary-original": {
        "studies": "boundary",
        "settings": {"boundary.eps": RADII["l2"], "boundary.original": True},
        "seed": 1,
    },
    "targeted": {"studies": "quick,strong,ddn,transfer", "target": "random"},
    "paper": {
        "studies": IN_THE_PAPER,
        "protocol": "paper",
        "settings": {"universal.fit_images": 0},
    },
}
DEFAULTS = {
    "fgsm": ("linf", "0.1/255,0.3/255,0.5/255,1/255,3/255"),
    "pgd": ("linf", "0.1/255,0.3/255,0.5/255,1/255,3/255"),
    "apgd": ("linf", "4/255"),
    "cw": ("l2", "0.1,0.25,0.5,1,3"),
    "deepfool": ("l2", "0.1,0.25,0.5,1,3"),
    "ddn": ("l2", "0.1,0.25,0.5,1,3"),
    "fmn": ("linf", "0.1/255,0.3/255,0.5/255,1/255,3/255"),
    "sigma_zero": ("l0", "1,2,5,20,50"),
    "autoattack": ("linf", "4/255"),
    "strong": ("linf", "0.1/255,0.3/255,0.5/255,1/255,3/255"),
    "square": ("linf", "4/255"),
    "bandits": ("l2", "5"),
    "boundary": ("l2", "0.5,1,2,3,5"),
    "hopskipjump": ("linf", "1/255,2/255,4/255,8/255,16/255"),
    "patch": ("patch", "0.02,0.05"),
    "spatial": ("spatial", "30"),
}


def records(name, out=None, **rounding):
    """As CSV text, with a column for each entry of a list."""
    given = dict(COMMANDS[name])
    given["settings"] = shortest() | given.get("settings", {})
    images, labels = labelled(rowwise(), 5)
    labels[0] = (labels[0] + 1) % 4
    # The toy models are smooth. A rugged one's rounds would depend on the processor's rounding.
    as_rugged = mock.patch("brittle.attacks.first_estimate.SMOOTH_TURN", -1)
    with (
        warnings.catch_warnings(action="ignore"),
        as_rugged if name == "strong-last-rounds" else nullcontext(),
    ):
        models = {"a": rowwise(**rounding), "b": rowwise(1, **rounding)}
        if name == "certify":  # which needs a network of ReLUs
            models = {"a": convnet(), "b": {"model": convnet(), "smoothing": 0.02}}
            labels, given["settings"]["certify.draws"] = labelled(convnet(), 5)[1], 400
        table = run_unanalysed(
            models, (images, labels), out=out if "export" in given else None, **given
        ).records
    table = table.query("study == 'certify'") if name == "certify" else table
    table = table.drop(columns=[column for column in UNLESS_EMPTY if table[column].isna().all()])
    for column in (c for c in LISTS if c in table):
        lists = [() if value is None else value for value in table.pop(column)]
        table = table.join(
            pd.DataFrame(dict(enumerate(row)) for row in lists).add_prefix(f"{column}_")
        )
    return table.to_csv(index=False, lineterminator="\n")


def rounded(how, total):
    """The toy models with other last bits, as another processor would give them."""
    return pytest.param({"total": total}, id=how, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "rounding",
    [
        pytest.param({}, id="plain"),
        rounded("reordered", lambda terms: terms.flip(3, 4).sum(3).sum(2).sum(2)),
        rounded("float64", lambda terms: terms.double().sum((2, 3, 4)).float()),
    ],
)
@pytest.mark.parametrize("name", COMMANDS)
def test_the_records_are_the_golden_ones(name, rounding):
    found, golden = (
        pd.read_csv(io.StringIO(records(name, "run", **rounding))),
        pd.read_csv(FOLDER / f"{name}.csv"),
    )
    efforts = list(golden.filter(like="round_efforts"))
    pd.testing.assert_frame_equal(
        found.drop(columns=efforts), golden.drop(columns=efforts), rtol=2e-3, atol=1e-6
    )
    # An effort divides by a difference of margins, which can be all rounding. Its inverse holds.
    pd.testing.assert_frame_equal(1 / found[efforts], 1 / golden[efforts], rtol=2e-3, atol=1e-3)


def test_no_golden_is_left_over():
    assert {file.stem for file in FOLDER.iterdir()} == set(COMMANDS)


def test_each_attacks_default_norm_and_radii():
    """The goldens choose their own, to suit the toy models."""
    settings = {name: {s.key: s.default for s in STUDIES[name].settings()} for name in ATTACKS}
    assert {name: (its["norm"], its["eps"]) for name, its in settings.items()} == DEFAULTS


def test_a_seed_depends_on_its_key_and_on_the_types_in_it():
    assert keyed_seed(0, "pgd-linf", 0.5, "pgd", 0, "a.png") == 7807362478392581636
    assert keyed_seed(0, "pgd-linf", 0.5, "pgd", 0.0, "a.png") == 7510301269153751606
    for key in ((0,), (0, "pgd", 0.5, 0), (0, "pgd", 0.5, 0.0)):
        assert image_seed(key, 'é".png') == keyed_seed(*key, 'é".png')


def test_the_default_folder_is_named_by_the_settings_that_decide_the_records(colours, command):
    def folder(flags):
        code, output, _ = command("compare", *colours[:-2], "--eps", "1/255", *flags.split())
        assert code == 0
        return Path(output.split()[-1]).parent

    usual = folder("--study fgsm --set pgd.steps=5 --set fgsm.stable_loss=false")
    assert usual == Path("runs/cf300cc3")
    same = "--set fgsm.stable_loss=false --set pgd.steps=5 --seed 0 --limit 3 --precision fp32"
    assert folder(f"--study fgsm {same}") == usual
    assert folder(f"--study fgsm {same} --seed 2") != usual


if __name__ == "__main__":
    from tempfile import TemporaryDirectory

    FOLDER.mkdir(exist_ok=True)
    for name in COMMANDS:
        with TemporaryDirectory() as scratch:
            (FOLDER / f"{name}.csv").write_text(records(name, scratch), encoding="utf-8")
