"""A dataset's own numbers for its classes, alone and joined."""

from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor
from toys import COLOURS, Wrapped, colour_folders, colour_image, colour_model, run_unanalysed

from brittle import BrittleError
from brittle.core import imagenet
from brittle.data import open_source
from brittle.data.labels import map_labels
from brittle.runner.preflight.background import map_with_background

NAMED = {"m": {"model": colour_model(), "classes": COLOURS}}


def folder(numbers=None, root="set", names=COLOURS):
    class Own(ImageFolder):
        def find_classes(self, _):
            return sorted(numbers), numbers

    return (Own if numbers else ImageFolder)(colour_folders(Path(root), 3, names), ToTensor())


def labels(model, data, **arguments):
    records = run_unanalysed(model, data, "clean", **arguments).records
    assert records.correct.all()
    return dict(records.label.value_counts())


def test_class_to_idx_is_honoured_by_named_and_unnamed_models():
    dataset = folder({"red": 0, "green": 1, "blue": 2})
    for model in (NAMED, colour_model()):
        for data in (dataset, Subset(dataset, range(9)), DataLoader(dataset)):
            assert labels(model, data) == {0: 3, 1: 3, 2: 3}


def test_numbers_with_gaps_are_a_larger_models_outputs():
    spread = torch.eye(9)[[7, 2, 5]]
    model = Wrapped(colour_model(), lambda net, images: net(images) @ spread)
    assert labels(model, folder({"red": 7, "green": 2, "blue": 5})) == {7: 3, 2: 3, 5: 3}


def test_classes_that_share_a_number_or_a_name_go_by_number():
    merged = folder({"red": 0, "green": 0, "blue": 1})
    assert [item.label for item in open_source(merged).items] == merged.targets
    (twins := folder()).classes = ["crane", "crane", "tench"]
    assert [item.label for item in open_source(twins).items] == twins.targets


def test_folders_may_be_given_other_names():
    dataset = folder(names=("a", "b", "c"))
    dataset.classes = COLOURS
    assert labels(NAMED, dataset) == {0: 3, 1: 3, 2: 3}


def test_a_class_to_idx_that_the_samples_do_not_follow_is_refused():
    dataset = folder()
    dataset.class_to_idx = {"red": 0, "green": 1, "blue": 2}
    with pytest.raises(BrittleError, match=r"'blue' the number 2, but its samples .* have 0"):
        open_source(dataset)


def test_names_that_are_left_from_other_labels_do_not_block_the_numbers():
    merged = folder()  # blue, green, red
    merged.samples = [(file, int(number > 0)) for file, number in merged.samples]
    assert [item.label for item in open_source(merged).items] == [0] * 3 + [1] * 6
    finer = TensorDataset(torch.zeros(3, 1, 2, 2), torch.tensor([0, 1, 2]))
    finer.classes = ["cat", "dog"]
    assert map_labels(open_source(finer), "m", 3, None).outputs == {0: 0, 1: 1, 2: 2}


def test_joined_datasets_that_disagree_go_by_name_with_a_note():
    joined = folder() + Subset(folder(root="two", names=COLOURS[:2]), range(6))
    assert labels(NAMED, joined) == {0: 6, 1: 6, 2: 3}
    assert labels(NAMED, Subset(ConcatDataset([joined]), range(9, 15))) == {0: 3, 1: 3}
    assert "number their classes differently" in open_source(joined).notes[0]
    assert not open_source(folder() + folder()).notes

    plain = TensorDataset(torch.zeros(2, 3, 8, 8), torch.tensor([0, 1]))
    assert "labels go by number" in open_source(folder() + plain).notes[0]
    with pytest.raises(BrittleError, match="differently, and some don't name them"):
        open_source(joined + plain)


def test_a_folder_that_stored_a_joined_datasets_numbers_takes_no_names():
    parts = [folder({"red": 0, "green": 1, "blue": 2})] * 2
    labels(NAMED, list(ConcatDataset(parts)), limit=6, out="run")
    assert set(pd.read_parquet("run/images.parquet").label) == {"0", "1", "2"}
    with pytest.raises(BrittleError, match="labelled otherwise"):
        labels(NAMED, ConcatDataset(parts), out="run")


@pytest.mark.parametrize("classes", [None, imagenet.names()], ids=["unnamed", "named"])
def test_imagenets_two_cranes_are_told_apart_by_the_datasets_numbers(classes):
    dataset = TensorDataset(torch.zeros(3, 1, 1, 1), torch.tensor([134, 517, 0]))
    dataset.classes = list(imagenet.names())
    dataset.classes[134], dataset.classes[517] = "crane", "crane2"
    outputs = map_labels(open_source(dataset), "m", 1000, classes).outputs
    assert [outputs[name] for name in ("crane", "crane2", imagenet.names()[0])] == [134, 517, 0]


def test_only_the_classes_with_images_compete_in_a_model_without_names():
    whole = folder({"red": 0, "green": 1, "blue": 2})
    part = Subset(whole, [row for row, number in enumerate(whole.targets) if number < 2])
    likes_blue = Wrapped(colour_model(), lambda net, x: net(x) + torch.tensor([0, 0, 99]))
    assert labels(likes_blue, part, restrict_classes=True) == {0: 3, 1: 3}


def test_imagenets_names_pass_over_a_named_background():
    dataset = TensorDataset(torch.zeros(3, 1, 1, 1), torch.tensor([134, 517, 0]))
    dataset.classes = list(imagenet.names())
    dataset.classes[134], dataset.classes[517] = "crane", "crane2"
    found = map_with_background(open_source(dataset), "m", 1001, ["background", *imagenet.names()])
    assert found.used == [1, 135, 518]
    assert found.restricted().outputs == {imagenet.names()[0]: 0, "crane": 1, "crane2": 2}
    numbers = open_source((torch.zeros(2, 1, 1, 1), [0, 1000]))
    assert map_with_background(numbers, "m", 1001, found.class_names).used == [0, 1000]


@pytest.mark.parametrize(
    "sheet", ["ImageId,TrueLabel\na,518", "ImageId,PredictionString\na,n03126707 1 2 3 4"]
)
def test_imagenets_sheets_name_their_classes_for_prompts(sheet):
    Path("labels.csv").write_text(sheet)
    source = open_source("labels.csv")
    assert list(source.classes) == list(imagenet.synsets())
    for classes in (source.classes, None):
        assert map_labels(source, "m", 1000, classes).outputs == {"n03126707": 517}


def test_a_hugging_face_dataset_with_other_names_goes_by_number():
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["b", "a"])
    )
    rows = {"image": [colour_image(0), colour_image(1)], "label": [0, 1]}
    source = open_source(datasets.Dataset.from_dict(rows, features))
    assert map_labels(source, "m", 2, ["LABEL_0", "LABEL_1"]).outputs == {"b": 0, "a": 1}
    assert map_labels(source, "m", 2, ["a", "b"]).outputs == {"b": 1, "a": 0}
    with pytest.raises(BrittleError, match="'b' is not a class"):
        map_labels(source, "m", 2, ["a", "other"])
