"""The Boundary attack on a CPU, against Foolbox's: at the same steps, and at the same distance."""

import argparse

import foolbox
import torch
from digits import robust_digits
from harness import RESNET_18, Peer, Work, arguments, model_and_images
from white_box import run_brittle, run_peer, show

METRIC = "median_distance"


def with_foolbox(steps: int) -> Peer:
    def run(*work: torch.nn.Module | torch.Tensor) -> torch.Tensor:
        model, images, labels = work
        wrapped = foolbox.PyTorchModel(model, (0, 1), device="cpu")
        torch.manual_seed(0)
        with torch.no_grad():
            return foolbox.attacks.BoundaryAttack(steps=steps).run(wrapped, images, labels)

    return run


def measure(title: str, work: Work, steps: int) -> None:
    print(f"{title}, {steps} steps, {len(work[1])} images")
    summary, ours = run_brittle(work, "boundary", settings={"boundary.steps": steps})
    show("brittle", ours, METRIC, summary[summary.metric == METRIC].value.item())
    goal, theirs = run_peer(work, with_foolbox(steps), METRIC)
    show("foolbox", theirs, METRIC, goal, theirs.over(ours))

    # A budget only cuts the same walk short, so the first run says which budget is enough.
    enough = summary[(summary.metric == f"{METRIC}_by_queries") & (summary.value <= goal)]
    if enough.empty:
        print("  brittle never reaches that distance")
        return
    queries = int(enough.condition.astype(int).min())
    settings = {"boundary.steps": steps, "boundary.queries": queries}
    summary, ours = run_brittle(work, "boundary", settings=settings)
    reached = summary[summary.metric == METRIC].value.item()
    show("brittle", ours, METRIC, reached, f"at {queries} queries, {theirs.over(ours)}")


if __name__ == "__main__":
    size = argparse.ArgumentParser(add_help=False)
    size.add_argument("--images", type=int, default=8, help="for ResNet-18")
    size.add_argument("--steps", type=int, default=2000, help="for ResNet-18")
    given = arguments(__doc__, ["digits", "resnet18"], size)
    if "digits" in given.only:
        measure("Boundary, digits", robust_digits(50), 25_000)
    if "resnet18" in given.only:
        work = model_and_images(RESNET_18, given.data, given.images)
        measure("Boundary, ResNet-18", work, given.steps)
