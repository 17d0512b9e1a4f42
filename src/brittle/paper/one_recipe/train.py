"""Trains the packaged models again: python -m brittle.paper.one_recipe.train IDX_FOLDER OUT."""

import math
from pathlib import Path

import numpy as np
import torch
import typer
from safetensors.torch import save_file
from torch import Tensor, nn

from brittle.data.array_files import open_array
from brittle.paper.one_recipe import networks

NETWORKS = {"cnn": networks.cnn, "vit": networks.vit, "mixer": networks.mixer}
SEEDS, EPOCHS, BATCH = 5, 7, 128
RATE, WARM_UP, WEIGHT_DECAY = 4e-3, 0.15, 0.05
TEST_IMAGES = 1000  # the first of the test set


def read_idx(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    """Read the images, as bytes, and the labels of `train` or `t10k`."""
    files = (folder / f"{part}-{kind}-ubyte.gz" for kind in ("images-idx3", "labels-idx1"))
    images, labels = (torch.from_numpy(open_array(file)[:]) for file in files)
    return images.unsqueeze(1), labels.long()


def normalised(images: Tensor) -> Tensor:
    return images / 127.5 - 1


def train(family: str, seed: int, images: Tensor, labels: Tensor) -> nn.Module:
    torch.manual_seed(seed)
    network = NETWORKS[family]()
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    steps = EPOCHS * math.ceil(len(images) / BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, steps, pct_start=WARM_UP)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(normalised(images[rows])), labels[rows]).backward()
            optimiser.step()
            schedule.step()
    return network.eval()


@torch.no_grad()
def accuracy(network: nn.Module, images: Tensor, labels: Tensor) -> float:
    predictions = torch.cat([network(normalised(part)).argmax(1) for part in images.split(250)])
    return float((predictions == labels).float().mean())


def main(idx_folder: Path, out: Path) -> None:
    """Train each family with each seed on Fashion-MNIST's four IDX files."""
    training, (images, labels) = read_idx(idx_folder, "train"), read_idx(idx_folder, "t10k")
    out.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(out / "test.npz", images=images[:TEST_IMAGES], labels=labels[:TEST_IMAGES])
    for seed in range(SEEDS):
        for family in NETWORKS:
            network = train(family, seed, *training).half()
            (out / family).mkdir(exist_ok=True)
            save_file(network.state_dict(), out / family / f"seed{seed}.safetensors")
            right = accuracy(network.float(), images, labels)
            print(f"{family}, seed {seed}: {right:.2%} of {len(images)} test images", flush=True)


if __name__ == "__main__":
    typer.run(main)
