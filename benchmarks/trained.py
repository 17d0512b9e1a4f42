"""Small networks trained adversarially on Fashion-MNIST (Zalando Research, MIT licence)."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from timm.models.mlp_mixer import MlpMixer
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

BATCHES, BATCH = 500, 100


def cnn(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, width, 5, 2, 2), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(98 * width, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def cnn_for_pairs(width: int) -> nn.Module:
    """It names both of two images side by side, and so has 100 classes."""
    head = nn.Linear(196 * width, 256), nn.ReLU(), nn.Linear(256, 100)
    return nn.Sequential(*cnn(width)[:5], *head)


def vit(width: int) -> nn.Module:
    return VisionTransformer(28, 7, 1, 10, embed_dim=width, depth=2, num_heads=2, mlp_ratio=2)


def mixer(width: int) -> nn.Module:
    return MlpMixer(10, 28, 1, 7, num_blocks=2, embed_dim=width, mlp_ratio=(0.5, 2))


class Recipe(NamedTuple):
    build: Callable[[int], nn.Module]
    width: int
    norm: str
    eps: float
    steps: int  # of the training attack: 1 is FGSM
    seed: int
    in_pairs: bool = False


# The constants of `strong` were chosen on the first group, and never on the second.
TUNING = {
    "tuning_vit": Recipe(vit, 32, "linf", 0.08, 5, 10),
    "tuning_rugged": Recipe(cnn, 12, "linf", 0.25, 1, 11),
    "tuning_rugged_3": Recipe(cnn, 12, "linf", 0.2, 1, 14),
    "tuning_rugged_4": Recipe(cnn, 20, "linf", 0.18, 1, 15),
    "tuning_mixer": Recipe(mixer, 32, "linf", 0.15, 2, 16),
    "tuning_rugged_2": Recipe(cnn, 16, "linf", 0.15, 1, 12),
    "tuning_l2": Recipe(cnn, 12, "l2", 1.0, 5, 13),
}
HELD_OUT = {
    "cnn": Recipe(cnn, 16, "linf", 0.1, 5, 0),
    "vit": Recipe(vit, 48, "linf", 0.1, 5, 1),
    "mixer": Recipe(mixer, 48, "linf", 0.1, 5, 2),
    "rugged_cnn": Recipe(cnn, 16, "linf", 0.2, 1, 3),
    "cnn_l2": Recipe(cnn, 16, "l2", 1.5, 5, 4),
}
MANY_CLASSES = {"cnn_100_classes": Recipe(cnn_for_pairs, 16, "linf", 0.05, 3, 5, in_pairs=True)}


def fashion_mnist(folder: Path, split: str, in_pairs: bool = False) -> tuple[Tensor, Tensor]:
    """`split` is train or t10k."""

    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    images, labels = (
        read("images-idx3", 16).view(-1, 1, 28, 28) / 255,
        read("labels-idx1", 8).long(),
    )
    if in_pairs:
        return torch.cat([images, images.flip(0)], 3), 10 * labels + labels.flip(0)
    return images, labels


def trained(recipe: Recipe, data: Path, file: Path) -> nn.Module:
    """The weights are kept in `file`, so that each network is trained once."""
    torch.manual_seed(recipe.seed)
    network = recipe.build(recipe.width)
    if not file.exists():
        _train(network, recipe, *fashion_mnist(data, "train", recipe.in_pairs))
        save_file(network.state_dict(), file)
    network.load_state_dict(load_file(file))
    return network.eval().requires_grad_(False)


def _train(network: nn.Module, recipe: Recipe, images: Tensor, labels: Tensor) -> None:
    batches = BATCHES * (4 if recipe.steps == 1 else 1)
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=batches)
    for batch in range(batches):
        rows = torch.randint(len(images), (BATCH,))
        eps = recipe.eps * min(1, 3 * (batch + 1) / batches)
        adversarial = _attack(network, recipe, images[rows], labels[rows], eps)
        optimiser.zero_grad()
        functional.cross_entropy(network(adversarial), labels[rows]).backward()
        optimiser.step()
        schedule.step()


def _attack(network: nn.Module, recipe: Recipe, clean: Tensor, label: Tensor, eps: float) -> Tensor:
    pixels, size = clean.clone(), eps * min(1, 1.5 / recipe.steps)
    if recipe.steps == 1:  # without a random start, FGSM training leaves no robust image at all
        pixels = (clean + eps * (2 * torch.rand_like(clean) - 1)).clamp(0, 1)
    for _ in range(recipe.steps):
        loss = functional.cross_entropy(network(pixels.requires_grad_()), label, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, pixels)
        if recipe.norm == "linf":
            delta = (pixels + size * gradient.sign() - clean).clamp(-eps, eps)
        else:
            step = functional.normalize(gradient.flatten(1)).view_as(clean)
            delta = (pixels + size * step - clean).renorm(2, 0, eps)
        pixels = (clean + delta).clamp(0, 1).detach()
    return pixels
