"""Labels reach the right outputs, or the run stops."""

from pathlib import Path

import pytest
import torch
from torchvision.models import ResNet18_Weights
from toys import COLOURS, colour_folders, colour_model, labelled, linear, run, value

from brittle import BrittleError
from brittle.core import imagenet
from brittle.data import open_source
from brittle.data.labels import map_labels
from brittle.runner.preflight.chance import chance_diagnosis


def outputs(labels, count, classes=None):
    source = open_source((torch.zeros(len(labels), 1, 1, 1), labels))
    return [map_labels(source, "m", count, classes).outputs[label] for label in labels]


@pytest.mark.parametrize(
    "classes",
    [None, imagenet.names(), imagenet.synsets(), ResNet18_Weights.DEFAULT.meta["categories"]],
    ids=["unnamed", "long names", "synsets", "short names"],
)
def test_imagenet_labels_map_by_synset_or_name(classes):
    imagenette = ["n01440764", "n02102040", "N03888257_parachute", "n03126707", "n02012849"]
    assert outputs(imagenette, 1000, classes) == [0, 217, 701, 517, 134]  # the last are both crane
    assert outputs(["Golden_Retriever", "tabby", "n01440764"], 1000, classes) == [207, 281, 0]


def test_synsets_find_their_names_in_a_smaller_head():
    assert outputs(["n01443537", "n01440764"], 3, ["tench", "other", "Goldfish"]) == [2, 0]


def test_names_match_in_any_case_and_unknown_ones_get_near_matches():
    assert outputs(["DOG", "sea-lion"], 3, ["Sea lion", "cat", "dog"]) == [2, 0]
    with pytest.raises(BrittleError, match=r"'dogs' is not a class of m\. Did you mean 'dog'"):
        outputs(["dogs"], 2, ["cat", "dog"])


def test_an_ambiguous_name_is_an_error():
    with pytest.raises(BrittleError, match=r"134 .* or 517"):
        outputs(["crane"], 1000)


def test_numbers_are_outputs_unless_the_model_has_them_as_names():
    assert outputs(["2", "10"], 11) == [2, 10]
    assert outputs(["2", "10"], 3, ["1", "10", "2"]) == [2, 1]
    assert outputs([2, 1], 3, ["1", "10", "2"]) == [2, 1]
    with pytest.raises(BrittleError, match="count from 1"):
        outputs([1, 2, 3], 3)


def test_an_unnamed_model_takes_the_folders_order(tmp_path):
    root = colour_folders(tmp_path / "set", names=("a", "b", "c"))
    assert value(run(colour_model(), root, "clean", size=8, out="run"), "clean", "accuracy") == [1]
    assert "own order (a, b, c)" in Path("run/report.html").read_text()
    with pytest.raises(BrittleError, match="doesn't name them"):
        outputs(["a", "b"], 3)


def test_the_report_says_that_other_outputs_compete(tmp_path):
    model = {"model": colour_model(), "classes": COLOURS, "size": 8}
    run({"m": model}, colour_folders(tmp_path / "set", names=COLOURS[:2]), "clean", out="run")
    assert (
        "2 of its 3 outputs, and the other outputs compete" in Path("run/report.html").read_text()
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda labels: (labels + 1) % 10, "shifted by one: with 1 subtracted"),
        (lambda labels: (labels * 3 + 4) % 10, "permuted"),
        (lambda labels: labels.roll(1), "labels belong to these images"),
    ],
)
def test_chance_level_stops_the_run_before_it_writes(damage, cause):
    model = linear(10)
    images, labels = labelled(model, 100)
    with pytest.raises(BrittleError, match=f"{cause}.*--allow-chance"):
        run(model, (images, damage(labels)), out="run")
    assert not Path("run").exists()
    with pytest.warns(UserWarning, match=cause):
        assert len(run(model, (images, damage(labels)), allow_chance=True).records) == 600


@pytest.mark.parametrize(
    ("labels", "predictions"),
    [
        ([0, 1, 0], [0, 1, 0]),
        ([0, 1], [1, 0]),  # too few to tell
        ([0] * 50, [0] * 50),
        ([0] * 100, [0] * 80 + [1] * 20),
        ([0] * 95 + [1] * 5, [0] * 97 + [1] * 3),
        (list(range(100)), list(range(15)) + [999] * 85),  # weak, but no accident
    ],
)
def test_honest_results_are_not_called_chance(labels, predictions):
    assert chance_diagnosis(labels, predictions, 1000) == ""


def test_a_stray_word_among_numbers_is_not_a_class():
    with pytest.raises(BrittleError, match="but not 'n/a'"):
        outputs(["0", "1", "n/a"], 3)
