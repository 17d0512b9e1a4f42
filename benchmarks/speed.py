"""Brittle's speed targets, beside the peers. The GPU parts run if there is one."""

import argparse

import torch
from harness import RESNET_18, VIT_B, arguments, model_and_images
from rates import gradient_rate, growth, share_in_model, with_own_answers
from sweeps import PEERS, race_sweeps

from brittle import BrittleError

RESNET_50 = "timm/resnet50.a1_in1k"
ON_CPU = {"cpu-resnet18": (RESNET_18, 40), "cpu-vit": (VIT_B, 8)}
ON_GPU = {"gpu-vit": VIT_B, "gpu-mixer": "mixer-b16", "gpu-resnet50": RESNET_50}


def measure(part: str, given: argparse.Namespace) -> None:
    data, count, device = given.data, given.images, given.device
    if part in ON_CPU:
        name, usual = ON_CPU[part]
        race_sweeps(name, model_and_images(name, data, count or usual), "cpu", given.peers)
    elif part == "growth":
        growth()
    elif device != "cpu" and not torch.cuda.is_available():
        print(f"{part}: not run, since there is no GPU")
    elif part == "gpu-step":
        gradient_rate(model_and_images(VIT_B, data, count or 1000), device)
    elif part == "gpu-queries":
        share_in_model(model_and_images(RESNET_50, data, count or 100), device, given.queries)
    else:
        try:
            title, work = ON_GPU[part], model_and_images(ON_GPU[part], data, count or 1000)
        except BrittleError as error:
            if part != "gpu-mixer":
                raise
            title = f"{error}\nA Mixer with RANDOM weights, whose ratio says nothing of the target"
            images = model_and_images(RESNET_18, data, count or 1000)[1]
            work = with_own_answers("mixer_b16_224", images, device)
        race_sweeps(title, work, device, given.peers)


if __name__ == "__main__":
    more = argparse.ArgumentParser(add_help=False)
    more.add_argument("--peers", choices=list(PEERS), nargs="+", default=list(PEERS))
    more.add_argument("--images", type=int, help="in place of each part's own number")
    more.add_argument("--queries", type=int, default=1000, help="for gpu-queries")
    more.add_argument("--device", default="cuda", help="for the gpu parts")
    given = arguments(__doc__, [*ON_GPU, "gpu-step", "gpu-queries", *ON_CPU, "growth"], more)
    for part in given.only:
        measure(part, given)
