"""A model meets the pixels that its own library gives it, in its own channels and classes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from published import as_tensor, parquet, tar
from timm.models._hub import save_for_hf
from torch import nn
from torchvision.transforms.functional import to_pil_image, to_tensor
from toys import Wrapped, by_image, distances, exact_distances, labelled, linear, run, seeded, value

from brittle import BrittleError
from brittle.data.pixels import ImageSpace
from brittle.models import hub, preprocessing
from brittle.models.classifier import Checkpoint

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("no_report"),
]

BOTH_ENDS = """
def build():
    def sees_both_ends(x):
        assert x.shape[2:] == (8, 24)
        return (x[:, 0, 4, 22] - x[:, 0, 4, 1] - 0.9)[:, None] * x.new_tensor([9, 0])
    return sees_both_ends
"""
SHAPES = [(50, 75), (81, 47), (32, 32), (20, 33), (64, 64), (45, 202)]


def photographs(count=6):
    draw = np.random.default_rng(0)
    for index in range(count):
        coarse = Image.fromarray(draw.integers(0, 256, (9, 9, 3), np.uint8))
        yield coarse.resize(SHAPES[index % len(SHAPES)], Image.Resampling.NEAREST)


@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
@pytest.mark.parametrize(
    ("crop", "interpolation", "mode"),
    [(1.0, "bicubic", "center"), (0.9, "bilinear", "center"), (0.95, "bicubic", "squash")],
)
def test_timms_pixels(size, crop, interpolation, mode):
    config = {"crop_pct": crop, "interpolation": interpolation, "crop_mode": mode}
    own = timm.data.create_transform((3, *size), mean=(0,) * 3, std=(1,) * 3, **config)
    space = ImageSpace((3, *size), *preprocessing.of_timm(config, size))
    assert all(torch.equal(space.pixels(image), own(image)) for image in photographs())


@pytest.mark.parametrize("name", ["resnet50", "efficientnet_b1", "inception_v3", "swin_t"])
def test_torchvisions_pixels(name):
    own = torchvision.models.get_model_weights(name).DEFAULT.transforms(mean=[0], std=[1])
    space = ImageSpace((3, *own.crop_size * 2), *preprocessing.of_torchvision(own))
    assert all(torch.equal(space.pixels(image), own(image)) for image in photographs())


SQUARE = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": SQUARE}),
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.9}),
        ("Bit", {"size": {"shortest_edge": 37}, "crop_size": SQUARE}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": SQUARE}),
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": SQUARE}),
    ],
)
def test_transformers_pixels(kind, options):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    hub._measure_processor(processor, found := Checkpoint(nn.Identity(), "", channels=3))
    space = ImageSpace((3, 32, 32), *found.preprocessing)
    for image in photographs():
        own = processor(images=image, return_tensors="pt")["pixel_values"][0]
        own = own.flip(0) if found.bgr else own
        own = own * torch.tensor(found.std)[:, None, None] + torch.tensor(found.mean)[:, None, None]
        assert (space.pixels(image) - own).abs().max() < 1e-5


def timm_folder(name, images=None, **config):
    """Saves a small timm checkpoint, and returns its own library's answers for the photographs."""
    net = seeded(lambda: timm.create_model("test_resnet", num_classes=4).eval())
    net.pretrained_cfg = net.pretrained_cfg | {"input_size": (3, 32, 32), **config}
    own = timm.data.create_transform(**timm.data.resolve_data_config(net.pretrained_cfg))
    inputs = torch.stack([own(image) for image in images or photographs(60)])
    with torch.no_grad():
        net.fc.weight *= 50
        net.fc.bias -= net(inputs).mean(0)
    save_for_hf(net, name, safe_serialization=True)
    return net(inputs).argmax(1).tolist()


def as_files(images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path("val", str(label)).mkdir(parents=True, exist_ok=True)
        image.save(f"val/{label}/{index}.png")


def test_a_model_alone_has_its_librarys_accuracy_and_one_that_shares_is_told_the_cost():
    as_files(photographs(60), timm_folder("whole", crop_pct=1.0, crop_mode="squash"))
    timm_folder("centre", crop_pct=0.7)
    alone = run("whole", "val", "clean", out="run")
    assert (value(alone, "clean", "accuracy"), alone.notes) == ([1], [])
    assert "images were squashed (bilinear)." in alone.methods

    shared = run(["whole", "centre"], "val", "clean", allow_chance=True)
    right = round(60 * value(shared, "clean", "accuracy", "whole")[0])
    assert right < 55
    assert f"On the first 60, it gets {right} right, and 60 its own way." in shared.notes[0]
    card = shared.scorecard.set_index("model")
    assert (card.own_clean["whole"], card.clean["whole"]) == (1, pytest.approx(right / 60))

    joined = run(["whole", "centre"], "val", "clean", out="run", allow_chance=True)
    assert "images were squashed" in joined.methods
    chance, cost = joined.notes  # the labels are the other model's answers
    assert chance.startswith("centre: It gets") and "no better than chance" in chance
    assert cost.startswith("centre: Its own library's images")


def test_every_kind_of_file_gets_the_librarys_preprocessing_and_tensors_are_told_the_cost():
    pictures = [image.resize((48, 40)) for image in photographs(60)]
    labels, images = timm_folder("centre", pictures, crop_pct=0.7), np.stack(pictures)
    np.savez("set.npz", images=images, labels=labels)
    np.savez("floats.npz", images=images / 255, labels=labels)
    packed = (
        parquet("set.parquet", images, names=None, label=labels),
        tar("set.tar", images, cls=labels),
    )
    for data in ("set.npz", "floats.npz", *packed):
        run("centre", data, "clean", limit=10, out=f"run-{data}")
        results = run("centre", data, "clean", out=f"run-{data}")
        assert (value(results, "clean", "accuracy"), results.notes) == ([1], [])
    given = run("centre", (as_tensor(images), labels), "clean", allow_chance=True)
    right = round(60 * value(given, "clean", "accuracy")[0])
    assert f"it gets {right} right, and 60 its own way." in " ".join(given.notes)


def test_the_papers_protocol_says_when_its_folder_has_other_preprocessing():
    as_files(photographs(60), timm_folder("whole", crop_pct=1.0, crop_mode="squash"))
    run("whole", "val", "clean", out="run")
    later = run("whole", "val", "clean", protocol="paper", out="run")
    assert "A new folder gets the paper's" in " ".join(later.notes)


def test_a_folder_and_the_papers_protocol_keep_their_crop():
    as_files(photographs(60), timm_folder("whole", crop_pct=1.0, crop_mode="squash"))
    given = {"studies": "clean", "allow_chance": True}
    usual = run("whole", "val", crop=0.875, **given).records
    run("whole", "val", crop=0.875, limit=20, out="run", **given)
    pd.testing.assert_frame_equal(run("whole", "val", out="run", **given).records, usual)
    pd.testing.assert_frame_equal(run("whole", "val", protocol="paper", **given).records, usual)


def test_a_grey_model_on_grey_files_has_the_closed_forms_distances():
    model = nn.Sequential(nn.Flatten(), seeded(lambda: nn.Linear(64, 2)))
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    pictures = [to_pil_image(image[:1]) for image in labelled(linear(), 12)[0]]
    images = torch.stack([to_tensor(picture) for picture in pictures])
    labels = model(images).argmax(1)
    as_files([picture.convert("RGB") for picture in pictures], labels.tolist())
    grey = {"grey": {"model": model, "channels": 1}}
    results = run(grey, "val", "deepfool", size=8, out="run")
    found = results.records.query("study == 'deepfool'").distance
    assert sorted(found) == pytest.approx(
        sorted(exact_distances(model, images, labels, "l2")), rel=0.03
    )

    mixed = run(grey | {"colour": linear()}, "val", "clean", size=8, allow_chance=True)
    assert "grey: It takes one channel" in " ".join(mixed.notes)
    next(photographs()).save("val/0/coloured.png")
    with pytest.raises(BrittleError, match="on grey images"):
        run(grey, "val", "deepfool", size=8, out="run")


def test_grey_arrays_with_three_equal_channels_are_attacked_in_one():
    model = nn.Sequential(nn.Flatten(), seeded(lambda: nn.Linear(64, 2)))
    model[1].bias.data = -0.5 * model[1].weight.data.sum(1)
    levels = np.random.default_rng(0).integers(80, 176, (12, 8, 8, 1), np.uint8)
    labels, thrice = model(as_tensor(levels)).argmax(1), levels.repeat(3, 3)
    np.savez("set.npz", images=thrice, labels=labels)
    table = parquet("set.parquet", thrice, names=None, label=labels.tolist())
    exact = exact_distances(model, as_tensor(levels), labels, "l2")
    grey = {"grey": {"model": model, "channels": 1, "size": 8}}
    for out, data in enumerate(("set.npz", table, (as_tensor(thrice), labels))):
        run(grey, data, "clean", limit=4, out=f"run{out}")
        results = run(grey, data, "deepfool", out=f"run{out}")
        assert distances(results, "deepfool") == pytest.approx(exact, rel=0.03)

    colour = {"colour": {"model": linear(), "channels": 3}}
    joined = run(colour, "set.npz", "clean", allow_chance=True, out="run0")
    assert "its attacks stay grey" in " ".join(joined.notes)


def test_a_dataset_that_starts_with_a_grey_tensor_keeps_its_colours():
    images, _ = labelled(linear(), 8)
    images[0] = images[0, :1]
    rows = list(zip([images[0, :1], *images[1:]], linear()(images).argmax(1), strict=True))
    assert value(run(linear(), rows, "clean"), "clean", "accuracy") == [1]


def test_a_size_that_is_not_square_keeps_the_whole_image(command):
    stripes = np.repeat(np.array([[0, 120, 240]], np.uint8), 16, 0).repeat(16, 1)
    as_files([Image.fromarray(stripes)], [0])
    Path("net.py").write_text(BOTH_ENDS)
    flags = ("net.py:build", "--data", "val", "--study", "clean", "--crop", 1, "--out", "run")
    code, out, err = command("compare", *flags, "--size", "8x24")
    assert (code, "right on 100.0%" in out) == (0, True), err
    for bad in ("8x", "0x8", "8x5000", "8x8x8"):
        code, _, err = command("compare", *flags, "--size", bad)
        assert (code, "28x84" in err) == (1, True)


@pytest.mark.parametrize("probabilities", [False, True])
def test_restricted_classes_alone_compete_before_and_under_attack(probabilities):
    whole, kept = linear(classes=10), [2, 5, 7]
    part = linear(classes=3)
    part[1].weight.data, part[1].bias.data = whole[1].weight[kept], whole[1].bias[kept]
    images, labels = labelled(part, 30)
    model = Wrapped(whole, lambda net, x: net(x).softmax(1) if probabilities else net(x))
    data = (images, torch.tensor(kept)[labels])

    open_set = run(model, data, "clean", allow_chance=True)
    assert value(open_set, "clean", "accuracy")[0] < 0.6
    assert "3 of its 10 classes" in " ".join(open_set.notes)

    results = run(model, data, "deepfool,pgd", restrict_classes=True, eps=0.005, out="run")
    assert value(results, "clean", "accuracy") == [1]
    exact = exact_distances(part, images, labels, "l2")
    assert distances(results, "deepfool") == pytest.approx(exact, rel=0.03, abs=3e-4)
    holds = exact_distances(part, images, labels, "linf") > 0.005
    assert (by_image(results, "pgd").iloc[:, 0].to_numpy(bool) >= holds).all()
    assert list(json.loads(Path("run/classes.json").read_text()).values()) == [["2", "5", "7"]]
    with pytest.raises(BrittleError, match="with --restrict-classes"):
        run(model, data, "clean", out="run")


def test_what_cannot_be_restricted_is_refused():
    images, labels = labelled(linear(), 8)
    with pytest.raises(BrittleError, match="needs labelled images"):
        run(linear(), images, "clean", restrict_classes=True)
    answers = {"model": lambda x: linear()(x).argmax(1), "classes": ["0", "1"]}
    with pytest.raises(BrittleError, match="needs scores"):
        run({"m": answers}, (images, labels), "clean", restrict_classes=True)
