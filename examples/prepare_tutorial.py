"""Makes the files of docs/tutorial.md in the current folder, in about three minutes on a CPU.

It fine-tunes ResNet-18 twice on Fashion-MNIST (Xiao et al., 2017), and saves test images as if
from two cameras and a second shop. Give it the folder of Fashion-MNIST's four .gz files.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from safetensors.torch import save_file
from torch import Tensor
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

CLASSES = ["t-shirt", "trousers", "pullover", "dress", "coat"]
CLASSES += ["sandal", "shirt", "sneaker", "bag", "boot"]
STEPS, BATCH = 150, 64


def fashion_mnist(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    def read(kind: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    images = functional.pad(read("images-idx3", 16).view(-1, 1, 28, 28), [2])
    return images.expand(-1, 3, -1, -1), read("labels-idx1", 8).long()


def fine_tune(name: str, images: Tensor, labels: Tensor, noise: float) -> None:
    torch.manual_seed(0)
    network = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=len(CLASSES))
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, total_steps=STEPS)
    for rows in torch.randperm(len(images))[: STEPS * BATCH].split(BATCH):
        pixels = images[rows] / 255
        pixels = (pixels + noise * torch.rand(BATCH, 1, 1, 1) * torch.randn_like(pixels)).clamp(
            0, 1
        )
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network((pixels - 0.5) / 0.5), labels[rows]).backward()
        optimiser.step()
        schedule.step()
    save_file(network.state_dict(), f"{name}.safetensors")


def save(image: Tensor, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    functional.to_pil_image(image).save(file)


def save_test_sets(images: Tensor, labels: Tensor) -> None:
    old_camera, rows = v2.GaussianBlur(7, sigma=1.6), []
    for index in range(400):
        camera = "old" if index % 4 == 0 else "new"
        file = f"{index:04}.png"
        save(old_camera(images[index]) if camera == "old" else images[index], Path("photos", file))
        rows.append((file, CLASSES[labels[index]], camera, ("day", "night")[index // 4 % 2]))
    sheet = pd.DataFrame(rows, columns=["image", "label", "camera", "light"])
    sheet.to_csv("photos/labels.csv", index=False)
    for index in range(400, 1000):
        if (name := CLASSES[labels[index]]) in ("sandal", "sneaker", "boot"):
            save(images[index].flip(2), Path("shoe_shop", name, f"{index:04}.png"))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    save_test_sets(*fashion_mnist(folder, "t10k"))
    for name, noise in (("plain", 0), ("noisy", 0.3)):
        fine_tune(name, *fashion_mnist(folder, "train"), noise)
