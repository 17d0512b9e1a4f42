"""The corruptions beside the imagecorruptions package: pixels, a model's accuracy, and speed."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import cv2
import imagecorruptions
import numpy as np
import torch
from harness import RESNET_18, arguments, model_and_images, wrong
from PIL import Image
from scipy import ndimage, stats
from torch import Tensor

from brittle.core.seeding import keyed_seed
from brittle.distortions.alexnet import STANDARD
from brittle.distortions.corruptions import corrupt

SEVERITIES = range(1, 6)
RANDOM = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "glass_blur", "motion_blur", "snow"),
    *("frost", "fog", "elastic_transform", "speckle_noise", "spatter"),
)


def as_images(pixels: Tensor) -> np.ndarray:
    return (255 * pixels).round().byte().permute(0, 2, 3, 1).contiguous().numpy()


def as_pixels(images: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255


def peer(name: str, image: np.ndarray, severity: int, seed: int) -> np.ndarray:
    np.random.seed(seed % 2**32)
    own_generator = {"seed": seed % 2**32} if name in ("glass_blur", "impulse_noise") else {}
    return imagecorruptions.corrupt(image, severity, name, **own_generator)


def peer_with_our_draws(name: str, image: np.ndarray, severity: int, seed: int) -> np.ndarray:
    generator = np.random.default_rng(seed)

    def normal(size: tuple[int, ...], scale: float, loc: float = 0) -> np.ndarray:
        planes = generator.standard_normal((*size[2:], *size[:2]), np.float32).astype(float)
        return loc + scale * (planes.transpose(1, 2, 0) if len(size) == 3 else planes)

    with mock.patch.multiple(np.random, normal=normal, uniform=generator.uniform):
        return imagecorruptions.corrupt(image, severity, name)


def zoom_with_scipy(image: np.ndarray, severity: int, _: int) -> np.ndarray:
    step, last = ((0.01, 1.11), (0.01, 1.15), (0.02, 1.2), (0.02, 1.24), (0.03, 1.3))[severity - 1]

    def middle(plane: np.ndarray, size: Sequence[int]) -> np.ndarray:
        top, left = np.subtract(plane.shape, size) // 2
        return plane[top : top + size[0], left : left + size[1]]

    def blurred(plane: np.ndarray) -> np.ndarray:
        layers = [plane]
        for factor in np.arange(1, last + step / 2, step):
            crop = middle(plane, [math.ceil(side / factor) for side in plane.shape])
            layers.append(middle(ndimage.zoom(crop, factor, order=1, mode="nearest"), plane.shape))
        return np.mean(layers, axis=0)

    return np.dstack([blurred(plane) for plane in image.astype(float).transpose(2, 0, 1)]) // 1


def pixelate_in_closed_form(image: np.ndarray, severity: int, _: int) -> np.ndarray:
    """Each pixel becomes the mean of the cell that holds its centre."""
    scale = (0.6, 0.5, 0.4, 0.3, 0.25)[severity - 1]

    def averaging(side: int) -> np.ndarray:
        cells = int(side * scale)
        centres = (2 * np.arange(side) + 1) * cells / (2 * side)
        # A centre on a border is averaged into the earlier cell, and shows the later one.
        members = np.floor(centres)[:, None] == np.ceil(centres) - 1
        return members / members.sum(1, keepdims=True)

    down, across = map(averaging, image.shape[:2])
    return np.einsum("ih,hwc,jw->ijc", down, image, across, optimize=True).round()


def elastic_with_opencv(image: np.ndarray, severity: int, seed: int) -> np.ndarray:
    """For 224 × 224 pixels only."""
    alpha = 244 * (2, 2, 0.05, 0.07, 0.12)[severity - 1]
    sigma = 244 * (0.7, 0.08, 0.01, 0.01, 0.01)[severity - 1]
    shift = 244 * (0.1, 0.2, 0.02, 0.02, 0.02)[severity - 1]
    generator = np.random.default_rng(seed)
    corners = np.float32([(186, 186), (186, 38), (38, 38)])
    moved = np.float32(corners + generator.uniform(-shift, shift, (3, 2)))
    affine = cv2.getAffineTransform(corners, moved)
    warped = cv2.warpAffine(
        np.float32(image), affine, (224, 224), borderMode=cv2.BORDER_REFLECT_101
    )
    noise = generator.uniform(-1, 1, (2, 224, 224))
    right, down = alpha * ndimage.gaussian_filter(noise, (0, sigma, sigma), truncate=3)
    places = np.indices((224, 224)) + np.stack([down, right])
    planes = warped.transpose(2, 0, 1)
    return (
        np.dstack([ndimage.map_coordinates(p, places, order=1, mode="reflect") for p in planes])
        // 1
    )


Reference = Callable[[np.ndarray, int, int], np.ndarray]
REFERENCES: dict[str, Reference] = {
    **{
        name: partial(peer, name)
        for name in (
            *("defocus_blur", "brightness", "contrast", "jpeg_compression"),
            *("gaussian_blur", "saturate"),
        )
    },
    **{
        name: partial(peer_with_our_draws, name)
        for name in ("gaussian_noise", "motion_blur", "snow", "speckle_noise", "spatter")
    },
    "zoom_blur": zoom_with_scipy,
    "pixelate": pixelate_in_closed_form,
    "elastic_transform": elastic_with_opencv,
}


def gaps(name: str, image: np.ndarray, severity: int, seed: int) -> np.ndarray:
    """How far each of our values is from its reference's, in grey levels."""
    ours = corrupt(as_pixels([image]), name, severity, torch.tensor([seed]), jpeg=False)
    found = np.abs(as_images(ours)[0].astype(float) - REFERENCES[name](image, severity, seed))
    # The peer trims its snow after the blur, and not before: up to 24 pixels from an edge differ.
    return found[24:-24, 24:-24] if name == "snow" else found


def seeds_for(name: str, severity: int, count: int) -> Tensor:
    return torch.tensor([keyed_seed(row, name, severity) for row in range(count)])


def agreement(data: str) -> None:
    images = as_images(model_and_images(RESNET_18, data, 8)[1])
    print(f"Grey levels from the reference, {len(images)} images × 5 severities, no last JPEG")
    for name, reference in REFERENCES.items():
        found = np.stack(
            [
                gaps(name, image, severity, keyed_seed(row, name, severity))
                for severity in SEVERITIES
                for row, image in enumerate(images)
            ]
        )
        print(
            f"  {name:<18} mean {found.mean():.4f}   most {found.max():3.0f}   over 1:"
            f" {(found > 1).mean():.3%}   {getattr(reference, 'func', reference).__name__}"
        )


def accuracy(data: str) -> None:
    model, pixels, labels = model_and_images(RESNET_18, data, 100)
    images = as_images(pixels)
    pixels = as_pixels(images)

    def shares_right(make: Callable[[int], Tensor]) -> np.ndarray:
        """For each image, over the severities."""
        errors = [
            wrong(model, *batch)
            for severity in SEVERITIES
            for batch in zip(make(severity).split(10), labels.split(10), strict=True)
        ]
        return 1 - torch.cat(errors).view(len(SEVERITIES), -1).double().mean(0).numpy()

    def theirs(name: str, severity: int) -> Tensor:
        seeds = seeds_for(name, severity, len(images)).tolist()
        return as_pixels([peer(name, i, severity, s) for i, s in zip(images, seeds, strict=True)])

    def ours(name: str, frost: Sequence[Tensor], severity: int) -> Tensor:
        seeds = seeds_for(name, severity, len(images))
        return corrupt(pixels, name, severity, seeds, frost, jpeg=False)

    files = sorted((Path(imagecorruptions.__file__).parent / "frost").iterdir())
    photographs = [as_pixels([np.array(Image.open(file).convert("RGB"))])[0] for file in files]
    frosts = {
        "frost, drawn": [],
        "frost, all 6 photos": photographs,
        "frost, released 5": photographs[:5],
    }
    print(f"ResNet-18's accuracy, {len(images)} images × 5 severities, no last JPEG")
    print(f"  {'':<21}brittle    peer   difference, and its 95% interval over images")
    for name in RANDOM:
        baseline = shares_right(partial(theirs, name))
        for title, frost in (frosts if name == "frost" else {name: []}).items():
            right = shares_right(partial(ours, name, frost))
            low, high = stats.ttest_rel(right, baseline).confidence_interval()
            print(
                f"  {title:<21}{right.mean():7.1%} {baseline.mean():7.1%}"
                f"   {(right - baseline).mean():+6.1%}  ({low:+.1%}, {high:+.1%})",
                flush=True,
            )


def speed(data: str) -> None:
    images = as_images(model_and_images(RESNET_18, data, 8)[1])
    pixels = as_pixels(images)

    def ours(name: str, severity: int, jpeg: bool = True) -> None:
        corrupt(pixels, name, severity, torch.arange(len(pixels)), jpeg=jpeg)

    def theirs(name: str, severity: int) -> None:
        for image in images:
            imagecorruptions.corrupt(image, severity, name)

    def milliseconds(make: Callable[[str, int], None], name: str) -> float:
        make(name, 1)  # nobody pays for a cold start, or for compiling
        started = time.process_time()
        for severity in SEVERITIES:
            make(name, severity)
        return 1000 * (time.process_time() - started) / len(images)

    makers = ours, theirs, partial(ours, jpeg=False)
    rounds = np.array([[[milliseconds(m, n) for m in makers] for n in STANDARD] for _ in range(3)])
    times = dict(zip(STANDARD, rounds.mean(0), strict=True))
    times |= {f"all 75, round {index}": total for index, total in enumerate(rounds.sum(1), 1)}
    times["all 75, mean"] = rounds.sum(1).mean(0)
    print(f"CPU milliseconds an image for 5 severities, {len(images)} images; only ours has a JPEG")
    for name, (mine, other, bare) in times.items():
        print(
            f"  {name:<18} brittle {mine:6.1f}   peer {other:7.1f}   {other / mine:5.2f}×"
            f"   without the JPEG {bare:6.1f}   {other / bare:5.2f}×"
        )


if __name__ == "__main__":
    parts = {function.__name__: function for function in (agreement, accuracy, speed)}
    given = arguments(__doc__, list(parts))
    for key in given.only:
        parts[key](given.data)
