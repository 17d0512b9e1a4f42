"""Trains a small network on scikit-learn's digits twice: plainly, and on adversarial examples."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import brittle

EPS = 0.15


def train(images: Tensor, labels: Tensor, adversarially: bool) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 8 * 8, 10),
    )
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(15):
        for rows in torch.randperm(len(images)).split(100):
            batch = images[rows]
            if adversarially:
                # A new seed in each epoch gives each image a new random start.
                batch, _ = brittle.attack(
                    model,
                    batch,
                    labels[rows],
                    EPS,
                    method="pgd",
                    steps=10,
                    random_start=True,
                    stop_early=False,
                    seed=epoch,
                )
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(batch), labels[rows]).backward()
            optimiser.step()
    return model.eval()


if __name__ == "__main__":
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
    labels = torch.tensor(digits.target)
    robust_accuracies = []
    for name, adversarially in (("plain", False), ("adversarial", True)):
        model = train(images[:1500], labels[:1500], adversarially)
        clean = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean()
        _, success = brittle.attack(model, images[1500:], labels[1500:], EPS)
        robust_accuracies.append(1 - success.float().mean())
        print(f"{name} training: {clean:.1%} clean, {robust_accuracies[-1]:.1%} under attack")
