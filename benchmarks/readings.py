"""Which wrong set-ups the check of other readings stops, whether it stops right ones, and its cost.

    python benchmarks/readings.py ROBUST_FOLDER --data neurips2017

The folder is the one that strong.py takes. Each network is given with no metadata. It is given as a
callable that remembers its answers, since the trials share most of their passes.
"""

import argparse
import random
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from harness import VIT_B, arguments, model_and_images
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_pil_image

import brittle
from brittle.runner.preflight import models as preflight

RESNET_18, ROBUST = "timm/resnet18.tv_in1k", "cifar_resnet4b"
SCALES = {
    "ImageNet's": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "rgb"),
    "−1 to 1": ((0.5,) * 3, (0.5,) * 3, "rgb"),
    "0 to 255": ((0.0,) * 3, (1 / 255,) * 3, "rgb"),
    "Caffe's": ((0.485, 0.458, 0.408), (1 / 255,) * 3, "bgr"),
    "BGR": ((0.0,) * 3, (1.0,) * 3, "bgr"),
}
passes: Counter[str] = Counter()
Net = Callable[[Tensor], Tensor]


class Subject(NamedTuple):
    net: Net  # from plain pixels
    images: Tensor
    labels: Tensor


class Case(NamedTuple):
    name: str
    net: Net
    data: Any
    advice: str  # words of a message that names the right reading


def remembered(model: nn.Module) -> Net:
    known: dict[Any, Tensor] = {}

    def net(pixels: Tensor) -> Tensor:
        passes["all"] += len(pixels)
        rows = pixels.flatten(1).double()
        mixer = torch.randn(rows.shape[1], 4, generator=torch.Generator().manual_seed(0)).double()
        sketches = (rows @ mixer / rows.shape[1] ** 0.5).round(decimals=3).tolist()
        keys = [(pixels.shape[1:], *sketch) for sketch in sketches]
        if new := [row for row, key in enumerate(keys) if key not in known]:
            known.update(zip((keys[row] for row in new), model(pixels[new]), strict=True))
        return torch.stack([known[key] for key in keys])

    return net


def files(pictures: list[Image.Image], labels: Tensor, turned: int = 0) -> Path:
    """A label sheet. Every `turned`-th file has an EXIF orientation that training ignored."""
    folder = Path(tempfile.mkdtemp(dir="."))
    for index, picture in enumerate(pictures):
        exif = Image.Exif()
        exif[274] = 6 if turned and index % turned == 0 else 1
        picture.save(folder / f"{index}.png", exif=exif, compress_level=0)
    rows = (f"{index}.png,{label}" for index, label in enumerate(labels.tolist()))
    (sheet := folder / "labels.csv").write_text("\n".join(["image,label", *rows]))
    return sheet


def wrong_set_ups(net: Net, images: Tensor, labels: Tensor) -> Iterator[Case]:
    """Each network gets the same pixels under the right reading, or nearly so after a resize."""
    for name, (mean, std, order) in SCALES.items():
        shift, scale = (torch.tensor(each).view(3, 1, 1) for each in (mean, std))

        def wants(x: Tensor, m: Tensor = shift, s: Tensor = scale, order: str = order) -> Tensor:
            return net((x.flip(1) if order == "bgr" else x) * s + m)

        yield Case(name, wants, (images, labels), name if name != "BGR" else "with the colours")

    pictures, side = list(map(to_pil_image, images)), images.shape[-1]

    def stored_at(width: int, height: int) -> Path:
        return files([picture.resize((width, height)) for picture in pictures], labels)

    if side == 224:
        yield Case("files of 96 px", net, stored_at(96, 96), "size")
    else:
        yield Case("files of 64 px", net, stored_at(64, 64), "size")
    yield Case("no crop", net, stored_at(4 * side // 3, 4 * side // 3), "--crop 1")
    yield Case("squashed", net, stored_at(2 * side, side), "--squash")
    yield Case("EXIF ignored", net, files(pictures, labels, turned=4), "--exif ignore")
    bands = zip(pictures, pictures[1:] + pictures[:1], strict=True)
    four = [Image.merge("RGBA", [*own.split(), other.convert("L")]) for own, other in bands]
    yield Case("alpha dropped", net, files(four, labels), "--alpha drop")

    yield Case("labels from 1", net, (images, labels + 1), "from-1")
    outputs = net(images[:1]).shape[1]
    names = [f"class{5 * output}" for output in range(outputs)]
    if len(labels.unique()) == outputs:
        yield Case("natural order", net, (images, [names[n] for n in labels]), "natural")
    (first, _), (second, _) = Counter(labels.tolist()).most_common(2)
    swapped = torch.where(labels == first, second, torch.where(labels == second, first, labels))
    yield Case("a pair swapped", net, (images, swapped), "swapped")


def accuracy(model: Any, data: Any, **settings: Any) -> float:
    results = brittle.compare({"m": model}, data, "clean", progress=False, **settings)
    return results.metrics["m/clean/accuracy"]


def catch(name: str, subject: Subject) -> None:
    truth = (subject.net(subject.images).argmax(1) == subject.labels).float().mean().item()
    print(f"\n{name}: {truth:.0%} of {len(subject.labels)} images under the right reading")
    for case in wrong_set_ups(*subject):
        is_cropped = case.name in ("no crop", "squashed")
        options = {"size": subject.images.shape[-1]} if is_cropped else {}
        try:
            loss = truth - accuracy({"model": case.net, **options}, case.data)
            outcome = f"not caught; it loses {100 * loss:.0f} points"
        except brittle.BrittleError as error:
            best = str(error).partition("The next best")[0]
            outcome = f"caught, {'rightly' if case.advice in best else 'otherwise'} named: {error}"
        print(f"  {case.name:<16}{outcome}", flush=True)


def spare(subjects: dict[str, Subject], trials: dict[str, int]) -> None:
    """Right set-ups with nothing stated, on random samples, as tensors or as files of two sizes."""
    dice, stops = random.Random(0), 0
    for name, count in trials.items():
        net, images, labels = subjects[name]
        side, costs = images.shape[-1], []
        for _ in range(count):
            size = dice.choice([n for n in (20, 40, 60, 100, 200) if n <= len(labels)])
            rows = dice.sample(range(len(labels)), size)
            data, model = (images[rows], labels[rows]), {"model": net, "channels": images.shape[1]}
            if (form := dice.choice(["tensors", "files", "larger files"])) != "tensors":
                pictures = list(map(to_pil_image, images[rows]))
                if form == "larger files" and name != VIT_B:
                    pictures = [_with_margin(picture) for picture in pictures]
                    model |= {} if side == 224 else {"size": side}
                data = files(pictures, labels[rows])
            passes.clear()
            try:
                accuracy(model, data, seed=dice.randrange(1000))
            except brittle.BrittleError as error:
                stops += 1
                print(f"  stopped on {size} {form}: {error}")
            costs += [passes["check"]] if size >= 100 else []
        cost = f"; on 100 images or more, {min(costs)} to {max(costs)} passes" if costs else ""
        print(f"{name}: {count} right set-ups{cost}", flush=True)
    print(f"{stops} of {sum(trials.values())} right set-ups were stopped")


def _with_margin(picture: Image.Image) -> Image.Image:
    """Mirror the edges, so that the default crop gives the picture back."""
    from torchvision.transforms.functional import pad

    return pad(picture, picture.width // 14, padding_mode="reflect")


class Counted(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        logits = self.model(pixels)
        _count(len(pixels) * (2 if logits.requires_grad else 1))
        return logits


def _count(number: int) -> None:
    passes["all"] += number


def cost(name: str, model: nn.Module, images: Tensor, labels: Tensor, attacked: int) -> None:
    """The check on 100 images, against a default run that is scaled up from `attacked` images."""

    def counted(count: int, studies: str | None) -> tuple[int, int]:
        passes.clear()
        data = files(list(map(to_pil_image, images[:count])), labels[:count])
        brittle.compare(Counted(model), data, studies, progress=False)
        return passes["all"] - passes["check"], passes["check"]

    clean, check = counted(100, "clean")
    attacks = (counted(attacked, None)[0] - counted(attacked, "clean")[0]) * 100 / attacked
    share = check / (clean + attacks)
    print(f"{name}: the check takes {check} passes, the run {clean + attacks:,.0f}: {share:.1%}")


def main() -> None:
    own = argparse.ArgumentParser(add_help=False)
    own.add_argument("robust", type=Path)
    own.add_argument("--vit-images", type=int, default=60)
    given = arguments(__doc__, ["wrong", "right", "cost"], own)
    sys.path.insert(0, str(given.robust.resolve()))
    import zoo

    loaded = {name: (zoo.model(name), *zoo.data(name)) for name in zoo.MODELS}
    for name, count in ((RESNET_18, 300), (VIT_B, given.vit_images)):
        model, images, labels = model_and_images(name, given.data, count)
        model.checkpoint.size = None  # or it would resize its own input
        loaded[name] = model.requires_grad_(False), (255 * images).round() / 255, labels
    subjects = {name: Subject(remembered(m), x, y) for name, (m, x, y) in loaded.items()}
    misreading = preflight.misreading

    def counting(*arguments: Any) -> str:
        before = passes["all"]
        found = misreading(*arguments)
        passes["check"] += passes["all"] - before
        return found

    warnings.simplefilter("ignore")
    counted = patch.object(preflight, "misreading", counting)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), torch.no_grad(), counted:
        for name in (ROBUST, RESNET_18, VIT_B) if "wrong" in given.only else ():
            net, images, labels = subjects[name]
            catch(name, Subject(net, images[:100], labels[:100]))
        if "right" in given.only:
            spare(subjects, dict.fromkeys(zoo.MODELS, 20) | {RESNET_18: 30, VIT_B: 10})
        for name, attacked in ((ROBUST, 100), (RESNET_18, 10)) if "cost" in given.only else ():
            with torch.enable_grad():
                cost(name, *loaded[name], attacked)


if __name__ == "__main__":
    main()
