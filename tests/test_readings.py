"""A wrong set-up stops the run, and the setting that the message names gives the right figure."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from scipy.stats import binomtest
from torch import nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional
from toys import Wrapped, run, run_unanalysed, seeded

from brittle import BrittleError
from brittle.core.decoding import Decoding
from brittle.data.depth import Depth
from brittle.data.pixels import ImageSpace, view
from brittle.runner.preflight import models as preflight
from brittle.runner.preflight.misreading import is_clear

pytestmark = pytest.mark.usefixtures("short_probe", "no_remedies", "no_report")


def blocks(count=60, size=(16, 16), channels=3, seed=0):
    coarse = torch.rand(count, channels, 4, 4, generator=torch.Generator().manual_seed(seed))
    return (255 * nn.functional.interpolate(coarse, size)).round() / 255


def trained_on(inputs, classes=4):
    """A linear model of any size whose answers are spread over its classes, and those answers."""
    last = seeded(lambda: nn.Linear(16 * inputs.shape[1], classes)).requires_grad_(False)
    net = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), last)
    last.bias -= net(inputs).mean(0)
    return net, net(inputs).argmax(1)


def folders(images, labels, turned=()):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder := Path("val", str(label))).mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[274] = 6 if index in turned else 1
        functional.to_pil_image(image).save(folder / f"{index}.png", exif=exif)
    return "val"


def accuracy(model, data, **settings):
    return run_unanalysed({"m": model}, data, "clean", **settings).records.correct.mean()


def as_advised(advice, model, data):
    """The accuracy after doing what a part of a message says."""
    options = re.findall(r"'(\w+)' = (\[.*?\]|\".*?\")", advice)
    flags = re.findall(r"--([\w-]+) ?([\w.-]*\w)?", advice)
    assert options or flags
    model = model | {key: ast.literal_eval(value) for key, value in options}
    return accuracy(model, data, **{key.replace("-", "_"): value or True for key, value in flags})


def stops_and_mends(model, data, what):
    """The message's two accuracies must be those that its two settings give."""
    with pytest.raises(BrittleError, match=rf"\(100%\) with {what}\.") as stop:
        accuracy(model, data, out="run")
    assert not Path("run").exists()
    choose, keep = str(stop.value).partition("that way")[2].split("To go on")
    assert as_advised(choose, model, data) == 1
    right, count = map(int, re.search(r"It gets (\d+) of (\d+)", str(stop.value)).groups())
    try:
        kept = f"It gets {round(count * as_advised(keep, model, data))} of {count}"
    except BrittleError as error:  # what was stated is not asked again, but other things may be
        kept = str(error)
    assert f"It gets {right} of {count}" in kept and f"with {what}." not in kept


IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
INPUTS = {
    "ImageNet's normalisation": lambda x: functional.normalize(x, *IMAGENET),
    "pixels from −1 to 1": lambda x: 2 * x - 1,
    "pixels from 0 to 255": lambda x: 255 * x,
    "the colours in BGR order": lambda x: x.flip(1),
    "pixels from −1 to 1 and the colours in BGR order": lambda x: 2 * x.flip(1) - 1,
}


@pytest.mark.parametrize("what", INPUTS)
def test_another_normalisation_or_colour_order(what):
    net, labels = trained_on(INPUTS[what](images := blocks()))
    stops_and_mends({"model": net}, (images, labels), what)


def test_a_grey_model_is_tried_on_one_channel():
    net, labels = trained_on(((images := blocks(channels=1)) - 0.1307) / 0.3081)
    stops_and_mends({"model": net}, (images, labels), "MNIST's normalisation")


def test_black_boxes_and_random_models_are_checked_too():
    net, labels = trained_on((images := blocks(30)).flip(1))
    box = {"model": lambda x: net(x).argmax(1), "classes": list("abcd")}
    noisy = {"model": Wrapped(net, lambda net, x: net(x + 1e-4 * torch.randn_like(x)))}
    for model in (box, noisy):
        stops_and_mends(model, (images, labels), "the colours in BGR order")


def test_a_timm_network_is_the_same_as_a_module_and_from_a_function():
    net, images = seeded(lambda: timm.create_model("test_resnet", num_classes=4)).eval(), blocks()
    with torch.no_grad():
        net.fc.bias -= net(images).mean(0)
        data = images, net(images).argmax(1)
    torch.save(net.state_dict(), "w.pth")
    Path("net.py").write_text(
        "import timm\ndef build(): return timm.create_model('test_resnet', num_classes=4)"
    )
    for model in ({"model": net}, {"model": "net.py:build", "weights": "w.pth"}):
        with pytest.raises(BrittleError, match=r"\(100%\) with pixels from 0 to 1\."):
            accuracy(model, data, size=16)
    with pytest.warns(UserWarning, match="Without labels, nothing can check"):
        run(net, images[:2], "clean")


def test_a_function_with_its_own_mean_and_std_is_the_same_model_without_timms_metadata():
    Path("net.py").write_text(
        "import timm\ndef build(): return timm.create_model('test_resnet', num_classes=4)\n"
        "def bare(): net = build(); net.pretrained_cfg = {}; return net"
    )
    data = blocks(4), None
    first, second = (
        run_unanalysed({"m": {"model": model, "mean": 0, "std": 1}}, data, "clean", out="run")
        for model in ("net.py:bare", "net.py:build")
    )
    assert second.records.equals(first.records)


def test_a_timm_network_may_have_a_head_that_was_put_in_by_hand():
    net, images = seeded(lambda: timm.create_model("test_resnet", num_classes=0)).eval(), blocks(8)
    net.fc = seeded(lambda: nn.Linear(net.num_features, 4))
    with torch.no_grad():
        net.fc.bias -= net(images).mean(0)
        assert accuracy({"model": net, "mean": 0, "std": 1}, (images, net(images).argmax(1))) == 1


@pytest.mark.parametrize("is_callable", [False, True])
def test_small_files_are_enlarged_for_a_model_that_takes_only_the_usual_size(is_callable):
    net, labels = trained_on(images := blocks(12))
    net[0] = nn.AvgPool2d(56)
    model, data = (lambda x: net(x)) if is_callable else net, folders(images, labels.tolist())
    assert accuracy(model, data, out="run") == accuracy(model, data, size=224)
    assert json.loads(Path("run/run.json").read_text())["data"]["shape"] == [3, 224, 224]


def test_small_files_keep_their_size_unless_another_is_better():
    net, labels = trained_on(images := blocks(size=(12, 20)))
    assert accuracy(net, folders(images, labels.tolist()), out="kept") == 1
    assert json.loads(Path("kept/run.json").read_text())["data"]["shape"] == [3, 12, 20]
    net, labels = trained_on(functional.resize(images := blocks(24), [224, 224]))
    only_at_224 = Wrapped(net, lambda net, x: net(x if x.shape[-1] == 224 else x.flip(2)))
    stops_and_mends({"model": only_at_224}, (images, labels), r"images of 224 × 224")


def test_another_crop():
    images = blocks(size=(32, 32))
    images[:, :, 2:-2, 2:-2] = 0.5 + (images[:, :, 2:-2, 2:-2] - 0.5) / 32  # the rim decides
    pictures = [functional.resize(functional.to_pil_image(image), 16) for image in images]
    net, labels = trained_on(torch.stack(list(map(functional.to_tensor, pictures))))
    data = folders(images, labels.tolist())
    stops_and_mends({"model": net, "size": 16}, data, "no margin cropped")


def test_squashed_photographs():
    images = blocks(size=(16, 64))
    pictures = [functional.resize(functional.to_pil_image(image), [16, 16]) for image in images]
    net, labels = trained_on(torch.stack(list(map(functional.to_tensor, pictures))))
    data, model = folders(images, labels.tolist()), {"model": net, "size": 16}
    stops_and_mends(model, data, "the images squashed, and not cropped")
    accuracy(model, data, squash=True, limit=5, out="run")
    assert accuracy(model, data, out="run") == 1
    with pytest.raises(BrittleError, match="are squashed"):
        accuracy(model, data, crop=1, out="run")


def test_the_exif_turn_is_tried_on_turned_images_anywhere_in_the_run():
    net, labels = trained_on(images := blocks(400))
    data = folders(images, labels.tolist(), turned=range(0, 400, 25))
    with pytest.raises(BrittleError, match=r"EXIF orientation ignored.*--exif ignore"):
        accuracy(net, data)
    accuracy(net, data, exif="ignore", limit=5, out="run")
    assert accuracy(net, data, out="run") == 1
    with pytest.raises(BrittleError, match="with --exif ignore, not apply"):
        accuracy(net, data, exif="apply", out="run")


@pytest.mark.parametrize("what", ["the alpha channel dropped", "transparent pixels made black"])
def test_another_use_of_alpha(what):
    images = blocks(channels=4)
    black = (255 * images[:, :3] * images[:, 3:]).round() / 255
    net, labels = trained_on(images[:, :3] if "dropped" in what else black)
    stops_and_mends({"model": net}, folders(images, labels.tolist()), what)


def test_dropping_alpha_and_ignoring_exif_give_torchvisions_pixels():
    folders(blocks(2, (4, 8), channels=4), "ab", turned=[1])
    space = ImageSpace((3, 4, 8), 1, decoding=Decoding(alpha="drop", exif="ignore"))
    theirs = ImageFolder("val", functional.to_tensor)
    for (file, _), (expected, _) in zip(theirs.samples, theirs, strict=True):
        assert torch.equal(space.pixels(view(Path(file).read_bytes(), Depth())), expected)


@pytest.mark.parametrize(
    ("names", "what"),
    [
        (["c1", "c2", "c10", "c20"], "its classes in natural order"),
        (["-2", "-1", "0.25", "0.5"], "its classes in numeric order"),
        (sorted(map(str, range(12))), "its classes in text order"),
        (["ant", "cat", "bee", "dog"], "the classes 'bee' and 'cat' swapped"),
        (["0", "3", "2", "1"], "the classes '1' and '3' swapped"),
    ],
)
def test_another_class_order(names, what):
    net, labels = trained_on(images := blocks(), len(names))
    stops_and_mends({"model": net}, folders(images, [names[n] for n in labels]), what)


def test_labels_that_count_from_one_and_a_folder_that_remembers_it():
    net, labels = trained_on(images := blocks())
    data = images[labels < 3], labels[labels < 3] + 1
    stops_and_mends({"model": net, "classes": list("abcd")}, data, "labels that count from 1")
    accuracy(net, (images, labels + 1), class_order="from-1", limit=5, out="run")
    assert accuracy(net, (images, labels + 1), out="run") == 1


def test_a_swapped_pair_among_many_classes_is_found_on_more_images():
    labels = torch.arange(400) % 40
    images = torch.eye(40)[labels].view(400, 1, 5, 8)
    swapped = torch.where(labels < 2, 1 - labels, labels)
    with pytest.raises(BrittleError, match=r"380 of 400 .* '0' and '1' swapped"):
        accuracy(nn.Flatten(), (images, swapped))


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        ("sorted", "write text, natural"),
        ("a,b,b,c", "each output's label once"),
        ("a,b", "4 outputs, but the order given has 2"),
        ("a,b,c,x", "lacks 'd'"),
        ("numeric", "labels that are numbers"),
        ("from-1", "is for numbers"),
    ],
)
def test_a_class_order_that_cannot_hold_is_refused(order, cause):
    net, _ = trained_on(images := blocks(4))
    with pytest.raises(BrittleError, match=cause):
        accuracy(net, (images, list("abcd")), class_order=order)


def test_the_flags_and_the_settings_file(command):
    net, labels = trained_on((images := blocks(20, channels=4))[:, :3])
    folders(images, (labels + 1).tolist(), turned=range(10))
    torch.save(net.state_dict(), "w.pth")
    Path("net.py").write_text(
        "from torch.nn import *\n"
        "def build(): return Sequential(AdaptiveAvgPool2d(4), Flatten(), Linear(48, 4))"
    )
    table = '[models.m]\nmodel = "net.py:build"\nweights = "w.pth"\n'
    Path("a.toml").write_text(table)
    Path("b.toml").write_text(f'alpha = "drop"\nexif = "ignore"\n{table}class_order = "from-1"')
    flags = ("--alpha", "drop", "--exif", "ignore", "--class-order", "1,2,3,4", "--squash")
    for given in (("a.toml", *flags), ("b.toml",)):
        code, out, err = command("compare", "--data", "val", "--study", "clean", "--config", *given)
        assert (code, "right on 100.0%" in out) == (0, True), err


@pytest.fixture
def check_passes(monkeypatch):
    """The passes of each check, for a model that appends its batches' sizes to `seen`."""
    seen, counts, misreading = [], [], preflight.misreading

    def counting(*arguments):
        seen.clear()
        found = misreading(*arguments)
        counts.append(sum(seen))
        return found

    monkeypatch.setattr(preflight, "misreading", counting)
    return seen, counts


def test_a_right_set_up_costs_little_and_a_stated_or_resumed_one_nothing(check_passes):
    (seen, counts), (net, labels) = check_passes, trained_on(images := blocks(100))
    noisy = torch.cat([labels[:70], labels[70:].roll(1)])
    model = {"model": lambda x: seen.append(len(x)) or net(x)}
    stated = model | {"mean": 0, "std": 1, "layout": "rgb", "size": 16}
    for given, truth in ((model, labels), (stated, noisy)):
        accuracy(given, (images, truth))
    for _ in range(2):
        accuracy(model, (images, noisy), out="run")
    assert counts[:2] == [0, 0] and len(counts) == 3
    assert 0 < counts[2] <= 200  # ten readings of every image would take 1,000


@pytest.mark.parametrize("rare", [0, 10])
def test_a_reading_that_only_favours_the_largest_class_does_not_stop_a_run(rare):
    """From 0 to 255, every image is bright, and so of class 1."""
    levels = torch.cat([torch.linspace(0.1, 0.3, rare), torch.linspace(0.4, 0.9, 100 - rare)])
    images, labels = levels.view(-1, 1, 1, 1).repeat(1, 3, 2, 2), (levels > 0.35).long()
    model = Wrapped(nn.Identity(), lambda _, x: x.mean((1, 2, 3))[:, None] - 0.5)
    assert accuracy(model, (images, labels)) == pytest.approx(0.81, abs=0.02)


def test_a_run_that_grows_is_checked_again_but_not_on_what_its_folder_was_told():
    net, labels = trained_on((images := blocks()).flip(1))
    accuracy(net, (images, labels), limit=4, out="small")
    with pytest.raises(BrittleError, match="BGR"):
        accuracy(net, (images, labels), out="small")
    net, labels = trained_on(images)
    data = folders(images, labels.tolist(), turned=range(20))
    accuracy(net, data, limit=4, exif="apply", out="told")
    assert accuracy(net, data, out="told") < 0.9


def test_pixels_that_were_divided_by_255_twice_are_refused():
    net, labels = trained_on((images := blocks(8)) / 255)
    with pytest.raises(BrittleError, match="divided by 255 twice"):
        accuracy(net, (images / 255, labels))
    assert accuracy({"model": net, "mean": 0, "std": 255}, (images, labels)) == 1


def test_the_sign_test_is_scipys():
    for gains, losses in np.ndindex(25, 8):
        p = binomtest(gains, gains + losses, alternative="greater").pvalue if gains else 1
        assert is_clear(gains, losses, 0.001) == (p <= 0.001)


def test_numbers_that_cannot_be_outputs_are_names_of_folders():
    net, labels = trained_on(images := blocks(20))
    assert accuracy(net, folders(images, [("0", "180", "270", "90")[n] for n in labels])) == 1


@pytest.mark.parametrize("classes", [None, ["cat", "dog"]])
def test_a_datasets_stale_names_do_not_block_its_numbers(classes):
    net, labels = trained_on(images := blocks(20), 2)
    dataset = torch.utils.data.TensorDataset(images, labels)
    dataset.classes = ["Abyssinian", "Bengal", "beagle", "pug"]
    assert accuracy({"model": net, "classes": classes}, dataset) == 1
